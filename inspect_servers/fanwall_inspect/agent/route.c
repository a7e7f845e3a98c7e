#include "route.h"

#include "adopt.h"
#include "probing.h"
#include "recall.h"

/* Suricata hears of a spread flow this often. Its shortest timeout is 10 s (UDP, emergency). */
#define KEEP_ALIVE (4 * SECOND)

enum { RECALL_AHEAD = 256 }; /* packets that are checked, once one has to be recalled */

/* `shadow` is the TCP state just before the packet. */
static bool may_skip(const struct home *home, const struct session *session,
                     const struct tcp_shadow *shadow, const struct held *held)
{
    const struct segment *segment = &held->segment;
    if (held->state == STATE_RETRY || !held->ordinary || !probing_allows_skipping(home, session))
        return false;
    if (segment->length > 0) {
        bool is_clean =
            held->verdict == VERDICT_CLEAN && held->generation == home->server->generation;
        if (!session->sides[held->from].tail || probing_needs_test_packet(home, session) ||
            !(is_clean || probing_spares_helpers(home, session)))
            return false;
    } else if (!session->probing.cleared && held->frame) {
        return false; /* inspecting an empty ACK that is here costs less than a new barrier */
    }
    if (!session_is_tcp(session))
        return true;
    /* Suricata must see an ACK that advances a head, because ACKs drive its reassembly. */
    bool moves_head =
        !session->sides[!held->from].tail && segment->ack != shadow->streams[!held->from].last_ack;
    return !moves_head && shadow_accepts(shadow, held->from, segment);
}

static bool barrier_holds(const struct home *home, const struct session *session)
{
    const struct flow_shadow *flow = &session->flow;
    return session->probing.cleared && home->server->now - flow->contacted < KEEP_ALIVE &&
           !shadow_is_far_ahead(&flow->seen, &flow->real);
}

static bool needs_route(const struct held *held)
{
    return held->state == STATE_QUEUED || held->state == STATE_RETRY;
}

static void track(struct tcp_shadow *shadow, const struct session *session, const struct held *held)
{
    if (held->untrackable)
        shadow->phase = PHASE_UNTRACKED;
    else if (held->own && session_is_tcp(session))
        shadow_track(shadow, held->from, &held->segment);
}

static void skip(struct session *session, struct held *held, enum state state)
{
    track(&session->flow.real, session, held);
    session->flow.lagging = true;
    held->state = state;
}

/* A recall takes a round trip, so fetch with `first` the later packets that will need one too. */
static void recall_from(struct home *home, struct session *session, struct held *first)
{
    struct tcp_shadow shadow = session->flow.real;
    struct recall recall = {0};
    struct held *held = first;
    for (unsigned count = 0; held && count < RECALL_AHEAD; count++, held = held->next) {
        if (!needs_route(held))
            continue;
        if (held->helper && !held->recalled && !may_skip(home, session, &shadow, held))
            recall_add(home, &recall, held);
        if (held->state == STATE_QUEUED)
            track(&shadow, session, held);
    }
    recall_send(home, &recall);
}

static bool goes_unparsed(struct session *session, const struct held *held)
{
    if (held->own)
        return held->retried && !session_is_tcp(session);
    if (!held->untrackable)
        return false; /* an ICMP error */
    /* The controller sends a datagram's fragments together, and all must reach the same flow. */
    struct side_state *side = &session->sides[held->from];
    if (held->fragment_id != side->fragment_id && side->fragments == FRAGMENTS_REFUSED)
        side->fragments = FRAGMENTS_UNPARSED;
    side->fragment_id = held->fragment_id;
    return side->fragments == FRAGMENTS_UNPARSED;
}

static void submit(struct home *home, struct session *session, struct held *held)
{
    struct counters *counters = &home->server->counters;
    counters->suspect += held->verdict == VERDICT_SUSPECT;
    counters->late += held->verdict == VERDICT_UNJUDGED;
    session->link_header.tag_bytes = held->tag_bytes;
    memcpy(session->link_header.bytes, held->frame, sizeof session->link_header.bytes);
    held->state = STATE_AT_HOME;
    session->probing.cleared = false;
    session->flow.contacted = home->server->now;
    session->open_tickets++;
    struct ticket ticket = {.purpose = FOR_PACKET, .session = session, .held = held};
    ticket.unparsed = goes_unparsed(session, held);
    if (ticket.unparsed)
        adopt_unparsed(home, session, held->from);
    suricata_submit(home->suricata, ticket, held->frame + PACKET_AT, held->length - PACKET_AT);
}

static void record_syn(struct session_flags *flags, const struct held *held)
{
    if (held->segment.flags & FLAG_SYN && !flags->syn_seen[held->from]) {
        flags->syn_seen[held->from] = true;
        flags->scale[held->from] = held->segment.scale;
    }
}

static void send_home(struct home *home, struct session *session, struct held *held)
{
    if (held->state == STATE_RETRY) {
        if (session->flow.lagging)
            track(&session->flow.seen, session, held);
        submit(home, session, held);
        return;
    }
    if (session->flow.record != FLOW_OPEN && held->own)
        adopt_session(home, session, held);
    probing_catch_up(home, session);
    track(&session->flow.real, session, held);
    if (session->flow.record == FLOW_OPEN)
        session->flow.seen = session->flow.real;
    record_syn(&session->flags, held);
    session->flow.tcp_flags |= held->segment.flags;
    submit(home, session, held);
    probing_follow(home, session, held);
}

static enum cause why_doomed(const struct home *home, const struct held *held)
{
    if (held->session->fate != FATE_OPEN)
        return CAUSE_BLOCKED_EARLIER;
    return held->term != home->server->term ? CAUSE_STALE : held->cause;
}

/* Returns whether the packet is now routed. */
static bool route_packet(struct home *home, struct session *session, struct held *held,
                         unsigned *quantum, bool *starved)
{
    held->cause = why_doomed(home, held);
    if (held->cause != CAUSE_NONE) {
        if (session->probing.barriers > 0)
            return false; /* the open barriers' tickets may still point to it */
        held->state = STATE_DROPPED;
        return true;
    }
    if (held->recalled)
        return false;
    bool skips = may_skip(home, session, &session->flow.real, held);
    if (skips && barrier_holds(home, session)) {
        skip(session, held, STATE_SKIPPED);
        return true;
    }
    if (!skips && !held->frame) {
        recall_from(home, session, held);
        return false;
    }
    /* A pin may fail the open barrier, and Suricata must then get the packets behind it first. */
    if (session->probing.pinnable && session->probing.barriers > 0)
        return false;
    *starved = *quantum == 0;
    if (*starved)
        return false;
    --*quantum;
    if (skips) {
        probing_send_barrier(home, session, held);
        skip(session, held, STATE_BARRIER);
    } else {
        send_home(home, session, held);
    }
    return true;
}

bool route_packets(struct home *home, struct session *session, unsigned quantum)
{
    probing_refresh(home, session);
    if (session->tenure == TENURE_CLOSING && !session->queue.first) {
        if (quantum == 0)
            return true;
        session->tenure = TENURE_RETIRED;
        adopt_close_flow(home, session);
    }
    if (session->flow.record == FLOW_FORGOTTEN) {
        if (session->open_tickets > 0)
            return false;
        adopt_again(session);
    }
    if (session->probing.block_unconfirmed) {
        if (quantum == 0)
            return true;
        probing_confirm_block(home, session);
    }
    bool starved = false;
    for (; session->cursor; session->cursor = session->cursor->next) {
        struct held *held = session->cursor;
        __builtin_prefetch(held->next);
        if (needs_route(held) && !route_packet(home, session, held, &quantum, &starved))
            break;
    }
    return starved;
}
