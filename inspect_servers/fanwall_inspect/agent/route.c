#include "home.h"

/* Suricata hears of a spread flow this often. Its shortest timeout is 10 s (UDP, emergency). */
#define KEEP_ALIVE (4 * SECOND)

enum route { ROUTE_WAIT, ROUTE_HOME, ROUTE_BARRIER, ROUTE_SKIP };

static bool could_skip(const struct home *home, const struct session *session,
                       const struct held *held)
{
    const struct segment *segment = &held->segment;
    if (!held->ordinary || !probing_allows_skipping(home, session))
        return false;
    /* An empty ACK skips only behind an earlier barrier; a new one would cost more. */
    if (segment->length == 0 ? !session->cleared : !session->tail[held->from])
        return false;
    if (!session_is_tcp(session))
        return true;
    if (segment->length > 0 && probing_needs_test_packet(home, session))
        return false;
    /* Suricata must see an ACK that advances a head, because ACKs drive its reassembly. */
    bool moves_head = !session->tail[!held->from] &&
                      segment->ack != session->real.streams[!held->from].last_ack;
    return !moves_head && shadow_accepts(&session->real, held->from, segment);
}

static enum route choose_route(const struct home *home, const struct session *session,
                               const struct held *held)
{
    if (held->state == STATE_RECALLED || !could_skip(home, session, held))
        return ROUTE_HOME;
    if (held->segment.length > 0 && !probing_spares_helpers(home, session)) {
        if (held->verdict == HELPER_AWAITED)
            return ROUTE_WAIT;
        if (held->verdict != HELPER_CLEAN || held->generation != home->server->generation)
            return ROUTE_HOME;
    }
    bool barrier_holds = session->cleared && home->server->now - session->contacted < KEEP_ALIVE &&
                      !shadow_is_far_ahead(&session->seen, &session->real);
    return barrier_holds ? ROUTE_SKIP : ROUTE_BARRIER;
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
    track(&session->real, session, held);
    session->lagging = true;
    held->state = state;
}

static bool goes_unparsed(struct session *session, const struct held *held)
{
    if (held->own)
        return held->retried && !session_is_tcp(session);
    if (!held->untrackable)
        return false; /* an ICMP error */
    /* The controller sends a datagram's fragments together, and all must reach the same flow. */
    if (held->fragment_id != session->fragment_id[held->from])
        session->diverted[held->from] = session->unparsable[held->from];
    session->fragment_id[held->from] = held->fragment_id;
    return session->diverted[held->from];
}

static void submit(struct home *home, struct session *session, struct held *held)
{
    struct counters *counters = &home->server->counters;
    counters->suspect += held->verdict == HELPER_SUSPECT;
    counters->late += held->verdict == HELPER_LATE;
    waits_cancel(held);
    held->state = STATE_AT_HOME;
    session->cleared = false;
    session->contacted = home->server->now;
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
    if (held->state == STATE_RECALLED) {
        if (session->lagging)
            track(&session->seen, session, held);
        submit(home, session, held);
        return;
    }
    if (session->adopting && held->own)
        adopt_session(home, session, held);
    probing_catch_up(home, session);
    track(&session->real, session, held);
    if (!session->adopting)
        session->seen = session->real;
    record_syn(&session->flags, held);
    session->flags_seen |= held->segment.flags;
    submit(home, session, held);
    probing_follow(home, session, held);
}

/* Returns whether the packet is now routed. */
static bool route_packet(struct home *home, struct session *session, struct held *held,
                         unsigned *quantum, bool *starved)
{
    if (session->terminated || held->term != home->server->term) {
        if (session->barriers > 0)
            return false; /* the open barriers' tickets still point to these packets */
        waits_cancel(held);
        held->state = STATE_DROPPED;
        held->cause = session->terminated ? CAUSE_BLOCKED_EARLIER : CAUSE_STALE;
        return true;
    }
    enum route route = choose_route(home, session, held);
    if (route == ROUTE_SKIP) {
        skip(session, held, STATE_SKIPPED);
        return true;
    }
    /* A pin may fail the open barrier, and Suricata must then get the recalled packets first. */
    if (route == ROUTE_WAIT || (session->pinnable && session->barriers > 0))
        return false;
    *starved = *quantum == 0;
    if (*starved)
        return false;
    --*quantum;
    if (route == ROUTE_HOME) {
        send_home(home, session, held);
    } else {
        probing_send_barrier(home, session, held);
        skip(session, held, STATE_BARRIER);
    }
    return true;
}

bool route_packets(struct home *home, struct session *session, unsigned quantum)
{
    probing_refresh(home, session);
    if (session->closing && !session->first) {
        if (quantum == 0)
            return true;
        session->closing = false;
        adopt_close_flow(home, session);
    }
    if (session->forgotten) {
        if (session->open_tickets > 0)
            return false;
        adopt_again(session);
    }
    if (session->block_unconfirmed) {
        if (quantum == 0)
            return true;
        probing_confirm_block(home, session);
    }
    bool starved = false;
    for (; session->cursor; session->cursor = session->cursor->next) {
        struct held *held = session->cursor;
        __builtin_prefetch(held->next);
        bool is_routed = held->state != STATE_QUEUED && held->state != STATE_RECALLED;
        if (!is_routed && !route_packet(home, session, held, &quantum, &starved))
            break;
    }
    return starved;
}

void route_recall(struct session *session, struct held *from)
{
    for (struct held *held = from; held && held->state != STATE_QUEUED; held = held->next)
        if (held->state == STATE_BARRIER || held->state == STATE_SKIPPED)
            held->state = STATE_RECALLED;
    session->cursor = from;
}
