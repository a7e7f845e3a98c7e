/* Decides what follows when the home Suricata drops a packet or a probe.
 *
 * After a parser error Suricata drops only that packet. A failed TCP parser stays off, which would
 * let a sender switch off its rules, so the agent ends the session unless that parser is known to
 * fail on ordinary traffic. A UDP datagram is inspected again by the packet rules. */
#include "home.h"
#include "probe.h"

void drop_count(struct home *home, const uint8_t *shim, enum cause cause)
{
    struct counters *counters = &home->server->counters;
    bool is_shed = cause >= CAUSE_SERVER_FULL;
    counters->shed += is_shed;
    counters->dropped += !is_shed;
    counters->causes[shim_copy(shim) && !is_shed ? CAUSE_MONITORED : cause]++;
    uint8_t *report = reports_open(&home->reports, shim_slot(shim), shim_epoch(shim), cause);
    set_report_packets(report, report_packets(report) + 1);
}

/* Resets a session that no rule has dropped, but that can no longer be inspected. */
static void abandon(struct home *home, struct session *session)
{
    if (!session->terminated && session->has_tuple && session_is_tcp(session)) {
        session->resets = true;
        adopt_close_flow(home, session);
    }
    session->terminated = true;
}

/* Suricata has timed the flow out, or evicted it. */
static void take_lost_flow(struct home *home, struct session *session)
{
    if (session->flags.blocked) {
        session->terminated = true;
    } else if (session->flags_seen & FLAG_RST) {
        abandon(home, session); /* or a forged RST could clear Suricata's state of the session */
    } else {
        session->forgotten = true;
    }
}

static void take_parser_error(struct home *home, struct session *session, const struct held *held)
{
    if (session->has_tuple && session->tuple.protocol == PROTOCOL_UDP) {
        /* A fragmented datagram cannot be resubmitted, so only the sender's retry gets through. */
        if (held && !held->own)
            session->unparsable[held->from] = true;
    } else if (!session->outlives_parser) {
        abandon(home, session);
    }
}

static void learn(struct home *home, struct session *session, const struct answer *answer)
{
    const struct held *held = answer->ticket.purpose == FOR_PACKET ? answer->ticket.held : NULL;
    switch (answer->drop.cause) {
    case CAUSE_FORGOTTEN:
        take_lost_flow(home, session);
        break;
    case CAUSE_PARSER_ERROR:
        take_parser_error(home, session, held);
        break;
    case CAUSE_STREAM_MEMCAP:
    case CAUSE_REASSEMBLY_MEMCAP:
        session->met_memcap = true; /* the exception policy may have dropped the flow too */
        break;
    case CAUSE_BLOCKED_EARLIER:
        if (session->met_memcap)
            abandon(home, session);
        session->terminated |= !session->forgotten;
        break;
    default:
        break;
    }
}

void drop_take_record(struct home *home, struct session *session, const struct answer *answer)
{
    const struct drop_record *record = &answer->drop;
    if (!record->tunnelled)
        learn(home, session, answer);
    else if (record->cause == CAUSE_PARSER_ERROR && (record->ports[0] || record->ports[1]))
        tunnels_ban(home, session, record->ports);

    /* Suricata defers some inspection to the next packet, so a user's rule can fire on a probe. */
    bool by_rule = record->signature && record->signature < FIRST_PROBE_SID;
    session->flags.blocked |= by_rule && answer->ticket.purpose != FOR_PACKET;
    bool is_fatal = record->cause == CAUSE_STREAM_MEMCAP ||
                    (record->cause == CAUSE_PARSER_ERROR && session->terminated);
    if (!by_rule && !is_fatal)
        return;
    uint8_t *report = reports_open(&home->reports, session->slot, session->epoch, record->cause);
    if (by_rule)
        set_report_signature(report, record->signature);
}

/* Whether Suricata may have dropped the whole flow, and not only this packet. */
static bool may_block(const struct drop_record *record)
{
    switch (record->cause) {
    case CAUSE_STREAM_ERROR:
    case CAUSE_PARSER_ERROR:
    case CAUSE_FLOW_MEMCAP:
    case CAUSE_DEFRAG_MEMCAP:
    case CAUSE_FORGOTTEN:
        return record->signature != 0;
    default:
        return !record->tunnelled;
    }
}

void drop_take_packet(struct session *session, struct held *held, struct drop_record record)
{
    if (session->forgotten && record.cause == CAUSE_BLOCKED_EARLIER)
        record.cause = CAUSE_FORGOTTEN;
    bool unjudged = session_is_tcp(session) ? session->forgotten && record.cause == CAUSE_FORGOTTEN
                                            : record.cause == CAUSE_PARSER_ERROR;
    /* Retry a packet that met no rule. Not a fragment: alone, it would pass uninspected. */
    if (unjudged && held->own && !held->retried && !record.tunnelled) {
        held->retried = true;
        held->state = STATE_RECALLED;
        held->verdict = HELPER_UNASKED;
        session->cursor = session->first;
        return;
    }
    held->state = STATE_DROPPED;
    held->cause = record.cause;
    if (session->encryption == ENCRYPTION_ASKED)
        session->encryption = ENCRYPTION_NONE; /* a dropped test packet proves nothing */
    if (may_block(&record)) {
        session->block_unconfirmed |= !session->flags.blocked;
        session->flags.blocked = true;
    }
}

size_t drop_make_answer(uint8_t *frame, const struct held *cause, enum side from,
                        const uint8_t *packet, size_t length)
{
    size_t kept = (size_t)PACKET_AT + cause->tag_bytes;
    memcpy(frame, cause->frame, kept);
    memcpy(frame + kept, packet, length);
    set_shim_reply(frame + SHIM_AT, from);
    if (from != cause->from) {
        set_shim_back(frame + SHIM_AT, 1);
        set_ethernet_dst(frame, ethernet_src(cause->frame));
        set_ethernet_src(frame, ethernet_dst(cause->frame));
    }
    return kept + length;
}

static void send_reset(struct home *home, const struct held *cause, enum side from,
                       struct segment segment, uint16_t flags)
{
    const struct tuple *tuple = &cause->session->tuple;
    segment.flags = FLAG_RST | FLAG_ACK;
    struct probe_plan plan = {
        .tuple = from == CLIENT ? *tuple : tuple_reversed(tuple),
        .segment = segment,
    };
    uint8_t reset[LONGEST_PROBE];
    size_t length = probe_build(reset, &plan, NULL);

    uint8_t *frame = ring_reserve(home->server->link);
    length = drop_make_answer(frame, cause, from, reset, length);
    set_shim_kind(frame + SHIM_AT, KIND_RELEASE);
    set_shim_slow(frame + SHIM_AT, 0);
    set_shim_session_flags(frame + SHIM_AT, flags);
    ring_commit(home->server->link, length);
}

/* Runs for every segment of an abandoned session. A host that ignores the reset for its sequence
 * number replies with an ACK, which gives the right number for the next reset. */
void drop_reset(struct home *home, const struct held *held, uint16_t flags)
{
    const struct segment *segment = &held->segment;
    const uint8_t *shim = held->frame + SHIM_AT;
    if (!held->own || shim_copy(shim) || segment->flags & FLAG_RST)
        return;
    bool acknowledges = segment->flags & FLAG_ACK;
    struct segment to_sender = {
        .seq = acknowledges ? segment->ack : 0,
        .ack = segment->seq + segment->length + (segment->flags & (FLAG_SYN | FLAG_FIN) ? 1 : 0),
    };
    send_reset(home, held, !held->from, to_sender, flags);
    if (acknowledges) {
        struct segment to_receiver = {
            .seq = segment->seq + (segment->flags & FLAG_SYN ? 1 : 0),
            .ack = segment->ack,
        };
        send_reset(home, held, held->from, to_receiver, flags);
    }
    uint8_t *report = reports_open(&home->reports, shim_slot(shim), shim_epoch(shim), CAUSE_NONE);
    set_report_reset(report, 1);
}
