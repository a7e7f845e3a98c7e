#include "drop.h"

#include "adopt.h"
#include "probe.h"
#include "tunnels.h"

static void block(struct session *session)
{
    if (session->fate == FATE_OPEN)
        session->fate = FATE_DROPPED;
}

void drop_abandon(struct home *home, struct session *session)
{
    if (session->fate == FATE_OPEN && session_is_tcp(session)) {
        session->fate = FATE_RESET;
        adopt_close_flow(home, session);
    }
    block(session);
}

void drop_restart(struct session *session, struct held *held, enum restart why)
{
    if (held) {
        held->restarts += !session->flow.restart;
        held->state = STATE_RETRY;
        held->verdict = VERDICT_NONE;
        session->cursor = session->queue.first;
    }
    session->flow.restart = why;
    session->flow.record = FLOW_FORGOTTEN;
}

void drop_forgive(struct home *home, struct held *held)
{
    struct session *session = held->session;
    while (held->next && held->next->state == STATE_REJECT) {
        struct held *made = held->next;
        held->next = made->next;
        if (session->queue.last == made)
            session->queue.last = held;
        if (session->cursor == made)
            session->cursor = made->next;
        held_free(home, made);
    }
}

/* Suricata has timed the flow out, or evicted it. */
static void take_lost_flow(struct home *home, struct session *session)
{
    if (session->flags.blocked) {
        block(session);
    } else if (session->flow.tcp_flags & FLAG_RST) {
        drop_abandon(home, session); /* or a forged RST could clear Suricata's state of the session */
    } else {
        session->flow.record = FLOW_FORGOTTEN;
    }
}

static void take_parser_error(struct home *home, struct session *session, const struct held *held)
{
    if (session->tuple.protocol == PROTOCOL_UDP) {
        /* A fragmented datagram cannot be resubmitted, so only the sender's retry gets through. */
        if (held && !held->own && session->sides[held->from].fragments == FRAGMENTS_PARSED)
            session->sides[held->from].fragments = FRAGMENTS_REFUSED;
    } else if (!session->flow.outlives_parser) {
        drop_abandon(home, session);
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
        session->flow.met_memcap = true; /* the exception policy may have dropped the flow too */
        break;
    case CAUSE_BLOCKED_EARLIER:
        if (session->flow.met_memcap)
            drop_abandon(home, session);
        if (session->flow.record != FLOW_FORGOTTEN)
            block(session);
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
                    (record->cause == CAUSE_PARSER_ERROR && session->fate != FATE_OPEN);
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
    bool is_forgotten = session->flow.record == FLOW_FORGOTTEN;
    if (is_forgotten && record.cause == CAUSE_BLOCKED_EARLIER)
        record.cause = CAUSE_FORGOTTEN;
    bool unjudged = session_is_tcp(session) ? is_forgotten && record.cause == CAUSE_FORGOTTEN
                                            : record.cause == CAUSE_PARSER_ERROR;
    /* Retry a packet that met no rule. Not a fragment: alone, it would pass uninspected. */
    if (unjudged && held->own && !held->retried && !record.tunnelled) {
        held->retried = true;
        held->state = STATE_RETRY;
        held->verdict = VERDICT_NONE;
        session->cursor = session->queue.first;
        return;
    }
    held->state = STATE_DROPPED;
    held->cause = record.cause;
    if (session->probing.encryption == ENCRYPTION_ASKED)
        session->probing.encryption = ENCRYPTION_NONE; /* a dropped test packet proves nothing */
    if (may_block(&record)) {
        session->probing.block_unconfirmed |= !session->flags.blocked;
        session->flags.blocked = true;
    }
}

/* Writes a frame from side `from` in answer to `cause`, and returns its length. `packet` starts at
 * its type. */
static size_t make_answer(uint8_t *frame, const struct held *cause, enum side from,
                          const uint8_t *packet, size_t length)
{
    const struct link_header *last = &cause->session->link_header;
    const uint8_t *model = cause->frame ? cause->frame : last->bytes;
    size_t kept = (size_t)PACKET_AT + (cause->frame ? cause->tag_bytes : last->tag_bytes);
    memcpy(frame, model, kept);
    memcpy(frame + kept, packet, length);
    set_shim_reply(frame + SHIM_AT, from);
    if (from != shim_reply(model + SHIM_AT)) {
        set_shim_back(frame + SHIM_AT, 1);
        set_ethernet_dst(frame, ethernet_src(model));
        set_ethernet_src(frame, ethernet_dst(model));
    }
    return kept + length;
}

void drop_take_reject(struct home *home, const uint8_t *frame, size_t length)
{
    bool to_sender = false;
    const struct ticket *ticket = suricata_rejected(home->suricata, frame, length, &to_sender);
    struct packet packet;
    if (!ticket || !ticket->held ||
        length + SHIM_BYTES + MOST_TAG_BYTES > home->server->longest_frame ||
        !packet_parse(frame + ETHERNET_BYTES, length - ETHERNET_BYTES, &packet))
        return;
    struct held *cause = ticket->held;
    struct session *session = cause->session;
    struct held *made = held_new(home, session, cause->tag);
    if (!made)
        return;
    if (!held_take_buffer(home, made)) {
        held_free(home, made);
        return;
    }
    made->state = STATE_REJECT;
    made->term = cause->term;
    uint8_t offender = ticket->purpose == FOR_PACKET ? cause->from : ticket->from;
    size_t type_at = (size_t)ETHERNET_BYTES + packet.ip_at - TYPE_BYTES;
    made->length = (uint16_t)make_answer(made->frame, cause, offender ^ to_sender, frame + type_at,
                                         length - type_at);
    set_shim_slow(made->frame + SHIM_AT, packet.tuple.protocol != PROTOCOL_TCP);
    made->next = cause->next;
    cause->next = made;
    if (session->queue.last == cause)
        session->queue.last = made;
}

static void send_segment(struct home *home, const struct held *cause, enum side from,
                         struct segment segment)
{
    const struct tuple *tuple = &cause->session->tuple;
    struct probe_plan plan = {
        .tuple = from == CLIENT ? *tuple : tuple_reversed(tuple),
        .segment = segment,
    };
    uint8_t packet[LONGEST_PROBE];
    size_t length = probe_build(packet, &plan, NULL);

    uint8_t *frame = ring_reserve(home->server->link);
    length = make_answer(frame, cause, from, packet, length);
    set_shim_kind(frame + SHIM_AT, KIND_RELEASE);
    set_shim_slow(frame + SHIM_AT, 0);
    set_shim_session_flags(frame + SHIM_AT, flags_pack(&cause->session->flags));
    ring_commit(home->server->link, length);
}

static void send_reset(struct home *home, const struct held *cause, enum side from,
                       struct segment segment)
{
    segment.flags = FLAG_RST | FLAG_ACK;
    send_segment(home, cause, from, segment);
}

/* The controller then closes the session in the switch, so that a SYN opens a new one. */
static void report_reset_of(struct home *home, const struct session *session)
{
    set_report_reset(reports_open(&home->reports, session->slot, session->epoch, CAUSE_NONE), 1);
}

/* Runs for every segment of an abandoned session. A host that ignores the reset for its sequence
 * number replies with an ACK, which gives the right number for the next reset. */
static void reset_both_ends(struct home *home, const struct held *held)
{
    const struct segment *segment = &held->segment;
    if (segment->flags & FLAG_RST)
        return;
    bool acknowledges = segment->flags & FLAG_ACK;
    struct segment to_sender = {
        .seq = acknowledges ? segment->ack : 0,
        .ack = segment->seq + segment->length + (segment->flags & (FLAG_SYN | FLAG_FIN) ? 1 : 0),
    };
    send_reset(home, held, !held->from, to_sender);
    if (acknowledges) {
        struct segment to_receiver = {
            .seq = segment->seq + (segment->flags & FLAG_SYN ? 1 : 0),
            .ack = segment->ack,
        };
        send_reset(home, held, held->from, to_receiver);
    }
    report_reset_of(home, held->session);
}

/* The client has forgotten the session's connection, and uses its ports for another. */
static bool reuses_ports(const struct held *held)
{
    const struct session *session = held->session;
    return held_is_first_syn(held) &&
           (session->flow.real.phase >= PHASE_ESTABLISHED || session->screening.is_adopted);
}

/* Sends what the server would, had it got the SYN (RFC 5961). Only a client that has really
 * forgotten the connection answers, with an RST whose number a blind sender does not know. */
static void challenge(struct home *home, const struct held *syn)
{
    struct flow_shadow *flow = &syn->session->flow;
    struct segment ack = shadow_idle_ack(&flow->real, SERVER);
    ack.ack = flow->challenge = flow->real.streams[CLIENT].next_seq;
    ack.has_timestamp = false;
    if (flow->challenge)
        send_segment(home, syn, SERVER, ack);
}

static bool answers_challenge(const struct held *held)
{
    uint32_t number = held->session->flow.challenge;
    return number && held->from == CLIENT && held->segment.flags & FLAG_RST &&
           held->segment.seq == number;
}

static void end_old_connection(struct home *home, const struct held *held)
{
    const struct stream *streams = held->session->flow.real.streams;
    struct segment last = {.seq = streams[CLIENT].last_ack, .ack = streams[SERVER].last_ack};
    if (last.seq)
        send_reset(home, held, CLIENT, last);
    block(held->session);
    report_reset_of(home, held->session);
}

/* If the packet answers the SYN with a wrong acknowledgement, sends the RST that the client would
 * have. A site under a SYN flood waits for that, as does a server that has an older connection. */
static void refute_wrong_answer(struct home *home, const struct held *held)
{
    if (shadow_is_wrong_answer(&held->session->flow.real, held->from, &held->segment))
        send_segment(home, held, CLIENT,
                     (struct segment){.seq = held->segment.ack, .flags = FLAG_RST});
}

void drop_answer(struct home *home, const struct held *held, enum cause cause)
{
    enum fate fate = held->session->fate;
    if (!held->own || held->copy)
        return;
    if (answers_challenge(held) || (reuses_ports(held) && fate != FATE_OPEN))
        end_old_connection(home, held);
    else if (reuses_ports(held) && cause == CAUSE_STREAM_ERROR)
        challenge(home, held);
    else if (fate == FATE_RESET)
        reset_both_ends(home, held);
    else if (fate == FATE_OPEN && cause == CAUSE_STREAM_ERROR)
        refute_wrong_answer(home, held);
}
