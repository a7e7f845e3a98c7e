#include "route.h"

#include "adopt.h"
#include "probing.h"
#include "recall.h"
#include "screening.h"

/* Suricata hears of a spread flow this often. Its shortest timeout is 10 s (UDP, emergency). */
#define KEEP_ALIVE (4 * SECOND)

enum { RECALL_AHEAD = 256 }; /* packets that are checked, once one has to be recalled */

/* Whether the packet may skip if no rule matches it. `shadow` is the TCP state just before it. */
static bool may_skip(const struct home *home, const struct session *session,
                     const struct tcp_shadow *shadow, const struct held *held)
{
    const struct segment *segment = &held->segment;
    if (held->state == STATE_RETRY || !held->ordinary || !probing_allows_skipping(home, session) ||
        !screening_allows_skipping(home, held))
        return false;
    if (segment->length > 0) {
        if (!session->sides[held->from].tail || probing_needs_test_packet(home, session))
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

static enum verdict current_verdict(const struct home *home, const struct held *held)
{
    return held->generation == home->server->generation ? held->verdict : VERDICT_UNJUDGED;
}

static bool no_rule_matches(const struct home *home, const struct held *held)
{
    return held->segment.length == 0 || current_verdict(home, held) == VERDICT_CLEAN ||
           probing_is_encrypted(home, held->session);
}

/* For a packet that may skip, but that is not known to match no rule. */
static bool wants_prefilter(const struct home *home, const struct held *held)
{
    enum spread spread = home->server->spread;
    return held->frame && current_verdict(home, held) != VERDICT_SUSPECT &&
           spread != SPREAD_NEVER &&
           !(spread == SPREAD_AUTO && density_bypasses_prefilter(&held->session->density));
}

static void prefilter(const struct home *home, struct held *held)
{
    if (held->next && held->next->frame)
        memory_prefetch(held->next->frame, held->next->length);
    held->verdict = server_prefilter(home->server, &held->session->tuple, held->frame,
                                     held->payload_at, held->segment.length);
    held->generation = home->server->generation;
    held->judged_here = true;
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

/* Comes once for each packet, when its route is first chosen. */
static void count_routed(struct session *session, const struct held *held)
{
    track(&session->flow.real, session, held);
    if (held->segment.length > 0 && session->sides[held->from].tail)
        density_count(&session->density, held->verdict == VERDICT_SUSPECT);
}

static void skip(struct session *session, struct held *held, enum state state)
{
    count_routed(session, held);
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
        if (held->helper && !held->recalled &&
            !(may_skip(home, session, &shadow, held) && no_rule_matches(home, held)))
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
    ticket.twin = session->flow.twin;
    suricata_submit(home->suricata, ticket, held->frame + PACKET_AT, held->length - PACKET_AT);
}

static void record_syn(struct session *session, const struct held *held)
{
    struct session_flags *flags = &session->flags;
    if (held->segment.flags & FLAG_SYN && !flags->syn_seen[held->from] &&
        !shadow_is_wrong_answer(&session->flow.real, held->from, &held->segment)) {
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
    count_routed(session, held);
    if (session->flow.record == FLOW_OPEN)
        session->flow.seen = session->flow.real;
    record_syn(session, held);
    session->flow.tcp_flags |= held->segment.flags;
    submit(home, session, held);
    probing_follow(home, session, held);
}

static enum cause why_doomed(const struct home *home, const struct held *held)
{
    if (held->session->fate != FATE_OPEN)
        return CAUSE_BLOCKED_EARLIER;
    if (held->term != home->server->term)
        return CAUSE_STALE;
    return held->cause || session_profile(home, held->session) ? held->cause : CAUSE_NO_PROFILE;
}

static bool has_quota(struct turn *turn, enum resource resource)
{
    turn->starved[resource] = turn->quota[resource] == 0;
    return !turn->starved[resource];
}

/* Returns whether the packet is now routed. */
static bool route_packet(struct home *home, struct session *session, struct held *held,
                         struct turn *turn)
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
    if (skips && !no_rule_matches(home, held)) {
        if (wants_prefilter(home, held)) {
            if (!has_quota(turn, RESOURCE_PREFILTER))
                return false;
            turn->quota[RESOURCE_PREFILTER]--;
            prefilter(home, held);
        }
        skips = current_verdict(home, held) == VERDICT_CLEAN;
    }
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
    if (!has_quota(turn, RESOURCE_SURICATA))
        return false;
    turn->quota[RESOURCE_SURICATA]--;
    if (skips) {
        probing_send_barrier(home, session, held);
        skip(session, held, STATE_BARRIER);
    } else {
        send_home(home, session, held);
    }
    return true;
}

void route_packets(struct home *home, struct session *session, struct turn *turn)
{
    probing_refresh(home, session);
    screening_refresh(home, session);
    if (session->tenure == TENURE_CLOSING && !session->queue.first) {
        if (!has_quota(turn, RESOURCE_SURICATA))
            return;
        session->tenure = TENURE_RETIRED;
        adopt_close_flow(home, session);
    }
    if (session->flow.record == FLOW_FORGOTTEN) {
        if (session->open_tickets > 0)
            return;
        adopt_again(home, session);
    }
    if (session->probing.block_unconfirmed) {
        if (!has_quota(turn, RESOURCE_SURICATA))
            return;
        probing_confirm_block(home, session);
    }
    for (; session->cursor; session->cursor = session->cursor->next) {
        struct held *held = session->cursor;
        __builtin_prefetch(held->next);
        if (needs_route(held) && !route_packet(home, session, held, turn))
            break;
    }
}
