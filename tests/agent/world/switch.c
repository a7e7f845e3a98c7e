/* A model of the switch, and the checks on every packet that leaves. */
#include "checksum.h"
#include "world.h"

enum { INBOX_FRAMES = RING_FRAMES / 2 };

/* With this few losses between two drains, no lease ends while a message is repeated. */
enum { MOST_HARMLESS_LOSSES = 8 };

void switch_doubt_stripes(struct world *world)
{
    for (unsigned index = 0; index < FLOWS; index++)
        world->flows[index].exact &= !(world->flows[index].flags & SESSION_STRIPED);
}

/* Which of two workers takes a frame, as link_filter has the kernel decide; -1 for both. */
static int worker_for(const uint8_t *shim)
{
    uint8_t kind = shim_kind(shim);
    if (kind == KIND_ROSTER || kind == KIND_ASK)
        return -1;
    if (kind == KIND_INSPECT ? shim_helper(shim) == 0 : kind < KIND_GO)
        return (int)(shim_slot(shim) % 2);
    return (int)(((shim_tag(shim) >> STRIPE_BITS) * GOLDEN_RATIO >> 16) % 2);
}

static void enqueue(struct world *world, struct machine *machine, const uint8_t *frame,
                    size_t length)
{
    struct ring *inbox = &machine->inbox;
    if (!machine->agent || ring_count(inbox) >= INBOX_FRAMES) {
        CHECK(!world->reliable);
        world->flows[shim_slot(frame + SHIM_AT) % FLOWS].exact &=
            shim_kind(frame + SHIM_AT) == KIND_ROSTER;
        return;
    }
    ring_send(inbox, frame, length);
    ring_flush(inbox);
    if (world->hostile && choose(world, 64) == 63) {
        struct frame *garbled = &inbox->frames[(inbox->next - 1) % inbox->capacity];
        garbled->bytes[choose(world, 128)] = (uint8_t)choose(world, 256);
        garbled->length -= choose(world, 4) ? 0 : choose(world, garbled->length);
        world->garbled = true;
    }
}

static void deliver(struct world *world, uint8_t server, const uint8_t *frame, size_t length)
{
    if (server == 0 || server > SERVERS)
        return;
    int worker = server == SERVERS && world->has_second_worker ? worker_for(frame + SHIM_AT) : 0;
    if (worker != 1)
        enqueue(world, &world->machines[server], frame, length);
    if (worker != 0)
        enqueue(world, &world->machines[SECOND_WORKER], frame, length);
}

/* How many times a frame arrives: 0 if it is lost, and 2 if it is doubled. */
static unsigned copies_of(struct world *world, uint8_t kind)
{
    bool is_repeatable = kind >= KIND_RECORDS && kind != KIND_FORWARD;
    world->totals->sent[kind]++;
    world->is_active |= kind != KIND_HEARTBEAT && kind != KIND_ROSTER;
    if (!world->mishap_odds ||
        (world->reliable && (!is_repeatable || world->losses >= MOST_HARMLESS_LOSSES)))
        return 1;
    bool is_packet = kind == KIND_INSPECT || kind == KIND_RELEASE || kind == KIND_HELPER_RELEASE;
    uint32_t luck = choose(world, is_packet ? 128 : world->mishap_odds);
    if (luck == 1) {
        world->losses++;
        world->totals->lost[kind]++;
        return 0;
    }
    bool is_doubled = luck == 2 && !is_packet;
    world->totals->doubled[kind] += is_doubled;
    return 1 + is_doubled;
}

void switch_relay(struct world *world, const uint8_t *frame, size_t length)
{
    const uint8_t *shim = frame + SHIM_AT;
    unsigned copies = copies_of(world, shim_kind(shim));
    if (copies == 0 && shim_kind(shim) == KIND_FORWARD)
        world->flows[shim_slot(shim) % FLOWS].exact = false;
    while (copies-- > 0)
        deliver(world, shim_home(shim), frame, length);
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
    struct destiny *fate = &flow->fates[flow->tag % REMEMBERED];
    *fate = (struct destiny){
        .before = reference->shadow,
        .content = has_data ? bytes[length - packet.segment.length] : PLAIN,
        .from = from,
        .in_head = is_tcp && has_data && !reference->dropped && reference->bytes[from] < DEPTH,
        .must_go_home = is_tcp && ((reference->pinned && flow_is_pinnable(index)) ||
                                   !shadow_accepts(&reference->shadow, from, &packet.segment)),
        .filtered_by = has_data ? 0 : UINT64_MAX,
        .sum = checksum(bytes, length),
    };
    fate->passes = flow_inspect(reference, from, &packet, fate->content);
    world->expected += fate->passes;
}

/* Whether the switch accepts the helper's messages, and the flow's home knows that it does. */
static bool is_trusted(struct world *world, const struct flow *flow, uint8_t helper)
{
    uint32_t trusted = world->tables.helpers;
    EACH_MACHINE(machine, world)
        if (machine->server == flow->home && machine->agent)
            trusted &= machine->agent->server.trusted;
    return trusted & server_bit(helper);
}

void switch_dispatch(struct world *world, unsigned index, enum side from, const uint8_t *bytes,
                     size_t length)
{
    struct flow *flow = &world->flows[index];
    uint8_t bucket = (flow->tag >> STRIPE_BITS) % BUCKETS;
    uint8_t helper = flow->flags & SESSION_SPREAD ? world->tables.buckets[bucket] : 0;
    flow->exact &= !helper || is_trusted(world, flow, helper);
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

    if (flow->home && copies_of(world, KIND_INSPECT)) {
        foresee(world, index, from, bytes, length);
        deliver(world, helper ? helper : flow->home, frame, PACKET_AT + length);
    } else if (flow->reference.shadow.phase < PHASE_ESTABLISHED) {
        flow->exact = false; /* its home will take it up midstream */
    }
    flow->tag++;
}

static void check_release(struct world *world, const struct machine *sender,
                          const struct frame *frame)
{
    const uint8_t *shim = frame->bytes + SHIM_AT;
    struct flow *flow = &world->flows[shim_slot(shim)];
    uint32_t tag = shim_tag(shim);
    struct destiny *fate = &flow->fates[tag % REMEMBERED];
    bool by_helper = shim_kind(shim) == KIND_HELPER_RELEASE;
    CHECK(!fate->has_left);
    fate->has_left = true;
    /* Only a fence can stop frames that a frozen helper has already put in its ring. Without a
     * controller they leave when it wakes, even if their home has long gone on. */
    CHECK(after(tag, flow->released_tag) || (by_helper && sender->overdue > 0));
    flow->released_tag = later(flow->released_tag, tag);
    CHECK(checksum(frame->bytes + PACKET_AT, frame->length - PACKET_AT) == fate->sum);
    CHECK(fate->content != IS_DROPPED && fate->content != DROPS_FLOW);
    if (!fate->seen_at_home) {
        CHECK(fate->content == ENCRYPTED || (fate->filtered_by != 0 && fate->content == PLAIN));
        world->totals->spared += fate->filtered_by == 0;
        world->totals->unfiltered += fate->filtered_by == 0 && by_helper;
        world->totals->cleared_at_home += fate->filtered_by != 0 &&
                                          fate->filtered_by != UINT64_MAX && !by_helper;
        CHECK(!fate->in_head && !flow_stays_home(shim_slot(shim)));
        CHECK(!flow->exact || !fate->must_go_home);
    }
    CHECK(!flow->exact || fate->passes);
    world->released++;
    world->offloaded += by_helper && sender->server != flow->home;
    world->totals->second_worker_releases += by_helper && sender == &world->machines[SECOND_WORKER];
}

/* As signals.py has it. */
static bool accepts(const struct tables *tables, uint8_t server, uint8_t kind)
{
    bool from_helper = kind >= KIND_HELPER_RELEASE && kind <= KIND_GO;
    return (from_helper ? tables->helpers : tables->homes) & server_bit(server);
}

void switch_take(struct world *world, struct machine *sender, const struct frame *frame)
{
    const uint8_t *shim = frame->bytes + SHIM_AT;
    const uint8_t *body = frame->bytes + MESSAGE_AT;
    uint8_t kind = shim_kind(shim);
    CHECK(kind < KINDS);
    if (kind == KIND_HEARTBEAT) {
        for (unsigned copies = copies_of(world, kind); copies > 0; copies--)
            if (heartbeat_topic(body) == TOPIC_SERVER)
                controller_take_heartbeat(world, sender->server, body);
        return;
    }
    if (!accepts(&world->tables, sender->server, kind))
        return;
    if (kind >= KIND_RECORDS) {
        switch_relay(world, frame->bytes, frame->length);
        return;
    }
    struct flow *flow = &world->flows[shim_slot(shim) % FLOWS];
    if (shim_slot(shim) >= FLOWS || flow->epoch != shim_epoch(shim) || !copies_of(world, kind))
        return;
    if (kind != KIND_HELPER_RELEASE) {
        CHECK(world->garbled || sender->server == flow->home);
        flow->flags = shim_session_flags(shim);
    }
    if (kind != KIND_SET_FLAGS && !world->garbled)
        check_release(world, sender, frame);
}
