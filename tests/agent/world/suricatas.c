/* A model of Suricata: a head of DEPTH bytes each way, and one rule for each kind of content. */
#include "world.h"

bool flow_inspect(struct flow_state *state, enum side from, const struct packet *packet,
                  enum content content)
{
    if (state->dropped)
        return false;
    if (packet->tuple.protocol == PROTOCOL_TCP)
        shadow_track(&state->shadow, from, &packet->segment);
    bool was_head = state->bytes[from] < DEPTH;
    state->bytes[from] += packet->segment.length;
    state->latched[from] |= was_head && state->bytes[from] >= DEPTH;
    state->dropped = content == DROPS_FLOW;
    state->pinned |= content == SETS_PIN;
    state->watched &= packet->segment.length == 0 || content == ENCRYPTED;
    return content != IS_DROPPED && content != DROPS_FLOW;
}

struct observation {
    struct packet packet;
    unsigned index;
    enum side from;
    enum probe probe; /* 0 for a real packet */
    enum content content;
    struct destiny *fate;
};

/* Returns false for a fence, and for a packet of a flow that has since been replaced. */
static bool recognise(struct world *world, const struct frame *frame, struct observation *out)
{
    const uint8_t *bytes = frame->bytes + ETHERNET_BYTES;
    struct packet *packet = &out->packet;
    if (!packet_parse(bytes, frame->length - ETHERNET_BYTES, packet))
        return false;
    CHECK(world->garbled || packet_checksums_hold(bytes, packet));
    out->from = (unsigned)(packet->tuple.port[0] - FIRST_PORT) >= FLOWS;
    out->index = (unsigned)(packet->tuple.port[out->from] - FIRST_PORT);
    if (out->index >= FLOWS || packet->tuple.port[!out->from] != world->flows[out->index].epoch)
        return false;

    const uint8_t *payload = bytes + packet->end - packet->segment.length;
    const uint8_t *mark_end =
        packet->tuple.protocol == PROTOCOL_TCP ? payload : bytes + packet->transport_at;
    out->probe = memcmp(mark_end - 1 - SECRET_BYTES, SECRET, SECRET_BYTES) ? 0 : mark_end[-1];
    out->content = packet->segment.length ? payload[0] % CONTENTS : PLAIN;
    const uint8_t *ip = bytes + packet->ip_at;
    uint32_t tag = packet->tuple.version == 4 ? ipv4_id(ip) : ipv6_label(ip);
    out->fate = &world->flows[out->index].fates[tag % REMEMBERED];
    return true;
}

/* The agent's catch-up ACKs cannot give a window more finely than its scale. */
static bool shadows_agree(const struct tcp_shadow *a, const struct tcp_shadow *b)
{
    for (unsigned side = CLIENT; side <= SERVER; side++) {
        const struct stream *x = &a->streams[side];
        const struct stream *y = &b->streams[side];
        if (x->next_seq != y->next_seq || x->last_ack != y->last_ack ||
            x->next_win != y->next_win || x->last_ts != y->last_ts ||
            x->window >> x->scale != y->window >> y->scale)
            return false;
    }
    return a->phase == b->phase;
}

static bool answer_probe(struct flow_state *state, const struct observation *seen, bool exact)
{
    bool is_tcp = seen->packet.tuple.protocol == PROTOCOL_TCP;
    if (seen->packet.segment.flags == FLAG_SYN && state->shadow.phase == PHASE_UNTRACKED)
        *state = (struct flow_state){0};
    if (exact && is_tcp && !state->dropped)
        CHECK(shadow_accepts(&state->shadow, seen->from, &seen->packet.segment));
    if (!flow_inspect(state, seen->from, &seen->packet, PLAIN))
        return false;
    state->latched[seen->from] |= seen->probe == PROBE_LATCH;
    state->watched |= seen->probe == PROBE_WATCH;
    if (seen->probe == PROBE_UNREAD)
        return state->watched;
    bool held_by_pin = is_tcp && state->pinned && flow_is_pinnable(seen->index);
    if (seen->probe == PROBE_TAIL)
        return !held_by_pin && (!is_tcp || state->latched[seen->from]);
    return seen->probe == PROBE_CLEAR ? !held_by_pin : seen->probe != PROBE_CONTROL;
}

static void log_drop(struct machine *machine, const struct frame *frame, const char *source,
                     const char *reason, size_t cut)
{
    const uint8_t *mac = frame->bytes;
    char line[256];
    (void)snprintf(line, sizeof line - cut,
                   "{\"in_iface\":\"home0-in\",\"src_port\":%d,\"proto\":\"TCP\","
                   "\"pkt_src\":\"%s\","
                   "\"ether\":{\"dest_mac\":\"02:00:%02x:%02x:%02x:%02x\"},\"reason\":\"%s\"}",
                   FIRST_PORT, source, mac[2], mac[3], mac[4], mac[5], reason);
    drop_log_take(machine->drop_log, line);
}

void home_drops_at_random(struct world *world, struct machine *machine, const struct frame *frame)
{
    static const char *const reasons[] = {
        "applayer error", "stream midstream", "stream reassembly", "flow drop", "stream error", "?",
    };
    static const char *const sources[] = {"wire/pcap", "wire/pcap", "defrag", "gre tunnel"};
    world->garbled = true;
    const char *source = sources[choose(world, 4)];
    log_drop(machine, frame, source, reasons[choose(world, 6)], choose(world, 256));
    if (source[0] != 'w')
        log_drop(machine, frame, sources[0], "tunnel packet drop", 0);
}

bool home_passes(struct world *world, struct machine *machine, const struct frame *frame)
{
    struct observation seen;
    if (!recognise(world, frame, &seen))
        return true;
    struct flow_state *state = &machine->flows[seen.index];
    bool exact = world->flows[seen.index].exact && !world->garbled;
    const char *reason = state->dropped ? "flow drop" : "rules";
    bool passes = false;
    if (seen.probe) {
        CHECK(!exact || !flow_stays_home(seen.index));
        passes = answer_probe(state, &seen, exact);
    } else {
        seen.fate->seen_at_home = true;
        if (exact && !state->dropped)
            CHECK(shadows_agree(&state->shadow, &seen.fate->before));
        passes = flow_inspect(state, seen.from, &seen.packet, seen.content);
    }
    if (!passes)
        log_drop(machine, frame, "wire/pcap", reason, 0);
    return passes;
}
