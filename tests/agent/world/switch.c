/* A model of the switch, and the checks on every packet that leaves. */
#include "checksum.h"
#include "world.h"

uint64_t world_spared;

static void deliver(struct world *world, uint8_t server, const uint8_t *frame, size_t length)
{
    struct ring *inbox = &world->machines[server].inbox;
    ring_send(inbox, frame, length);
    ring_flush(inbox);
    if (world->hostile && choose(world, 64) == 63) {
        struct frame *garbled = &inbox->frames[(inbox->next - 1) % inbox->capacity];
        garbled->bytes[choose(world, 128)] = (uint8_t)choose(world, 256);
        garbled->length -= choose(world, 4) ? 0 : choose(world, garbled->length);
        world->garbled = true;
    }
}

static bool is_lost(struct world *world)
{
    return !world->reliable && choose(world, 128) == 127;
}

static void foresee(struct world *world, unsigned index, enum side from, const uint8_t *bytes,
                    size_t length)
{
    struct flow *flow = &world->flows[index];
    struct flow_state *reference = &flow->reference;
    struct packet packet;
    CHECK(packet_parse(bytes, length, &packet));
    bool is_tcp = packet.tuple.protocol == PROTOCOL_TCP;
    bool has_data = packet.segment.length > 0;
    struct fate *fate = &flow->fates[flow->tag % REMEMBERED];
    *fate = (struct fate){
        .before = reference->shadow,
        .content = has_data ? bytes[length - packet.segment.length] : PLAIN,
        .in_head = is_tcp && has_data && reference->bytes[from] < DEPTH,
        .must_go_home = is_tcp && ((reference->pinned && flow_is_pinnable(index)) ||
                                   !shadow_accepts(&reference->shadow, from, &packet.segment)),
        .filtered_by = has_data ? 0 : UINT64_MAX,
        .sum = checksum(bytes, length),
    };
    fate->passes = flow_inspect(reference, from, &packet, fate->content);
    world->expected += fate->passes;
}

void switch_dispatch(struct world *world, unsigned index, enum side from, const uint8_t *bytes,
                     size_t length)
{
    struct flow *flow = &world->flows[index];
    uint8_t helper = flow->flags & SESSION_SPREAD ? (uint8_t)(1 + choose(world, SERVERS)) : 0;
    uint8_t frame[FRAME_BYTES] = {0};
    uint8_t *shim = frame + SHIM_AT;
    set_shim_ether_type(shim, TYPE_SHIM);
    set_shim_kind(shim, KIND_INSPECT);
    set_shim_slot(shim, index);
    set_shim_epoch(shim, flow->epoch);
    set_shim_tag(shim, flow->tag);
    set_shim_session_flags(shim, flow->flags);
    set_shim_home(shim, flow->home);
    set_shim_helper(shim, helper);
    set_shim_reply(shim, from);
    memcpy(frame + PACKET_AT, bytes, length);

    if (!is_lost(world)) {
        foresee(world, index, from, bytes, length);
        deliver(world, flow->home, frame, PACKET_AT + length);
    } else if (flow->reference.shadow.phase < PHASE_ESTABLISHED) {
        flow->exact = false; /* its home will take it up midstream */
    }
    if (helper && helper != flow->home && !is_lost(world))
        deliver(world, helper, frame, PACKET_AT + length);
    flow->tag++;
}

static void check_release(struct world *world, unsigned index, const struct frame *frame)
{
    struct flow *flow = &world->flows[index];
    uint32_t tag = shim_tag(frame->bytes + SHIM_AT);
    const struct fate *fate = &flow->fates[tag % REMEMBERED];
    CHECK(after(tag, flow->released_tag));
    flow->released_tag = tag;
    CHECK(checksum(frame->bytes + PACKET_AT, frame->length - PACKET_AT) == fate->sum);
    CHECK(fate->content != IS_DROPPED && fate->content != DROPS_FLOW);
    if (!fate->seen_at_home) {
        CHECK(fate->content == ENCRYPTED || (fate->filtered_by != 0 && fate->content == PLAIN));
        world_spared += fate->filtered_by == 0;
        CHECK(!fate->in_head && !flow_stays_home(index));
        CHECK(!flow->exact || !fate->must_go_home);
    }
    CHECK(!flow->exact || fate->passes);
    world->released++;
}

void switch_take(struct world *world, uint8_t server, struct frame *frame)
{
    const uint8_t *shim = frame->bytes + SHIM_AT;
    uint8_t kind = shim_kind(shim);
    if (kind == KIND_VERDICT && shim_home(shim) > 0 && shim_home(shim) <= SERVERS &&
        !is_lost(world))
        deliver(world, shim_home(shim), frame->bytes, frame->length);
    if ((kind != KIND_RELEASE && kind != KIND_SET_FLAGS) || shim_slot(shim) >= FLOWS)
        return;
    struct flow *flow = &world->flows[shim_slot(shim)];
    if (flow->epoch != shim_epoch(shim) || flow->home != server)
        return;
    flow->flags = shim_session_flags(shim);
    if (kind == KIND_RELEASE && !world->garbled)
        check_release(world, shim_slot(shim), frame);
}
