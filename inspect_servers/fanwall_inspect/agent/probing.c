#include "probing.h"

#include "probe.h"

enum {
    MOST_UPDATES = 64,
    FIRST_DEPTH_PROBE = 4, /* a side's data packets before its first depth probe */
    OVERLOAD_PROBE_GAP = 64,
    LONGEST_PROBE_GAP = 128,
    WATCH_GAP = 512,
    SIP_LINE = 256, /* bytes of a first payload to search for the SIP version */
};

/* After this much idle time Suricata may have forgotten a flow. A probe must not start a new one:
 * for UDP that would spoil protocol detection, and for TCP restore a tail that is not there. */
#define UDP_MEMORY (5 * SECOND)
#define TCP_MEMORY (60 * SECOND)

void probing_send(struct home *home, struct session *session, struct ticket ticket,
                  enum probe question, const struct segment *segment)
{
    struct probe_plan plan = {
        .tuple = ticket.from == CLIENT ? session->tuple : tuple_reversed(&session->tuple),
        .vlan = session->vlan,
        .segment = segment ? *segment : shadow_idle_ack(&session->flow.seen, ticket.from),
        .question = question,
    };
    uint8_t bytes[LONGEST_PROBE];
    size_t length = probe_build(bytes, &plan, home->server->secret);
    ticket.session = session;
    ticket.twin = session->flow.twin;
    ticket.generation = session->probing.generation;
    session->open_tickets++;
    suricata_submit(home->suricata, ticket, bytes, length);
}

/* What was learnt before this moment no longer shows that packets may skip. */
static void doubt(struct probing *probing)
{
    probing->encryption = ENCRYPTION_UNKNOWN;
    probing->cleared = false;
    if (probing->depth == DEPTH_ASKED)
        probing->depth = DEPTH_FAILED;
}

static void lose_tails(struct session *session)
{
    session->sides[CLIENT].tail = session->sides[SERVER].tail = false;
    doubt(&session->probing);
}

void probing_refresh(struct home *home, struct session *session)
{
    if (session->probing.generation == home->server->generation)
        return;
    session->probing.generation = home->server->generation;
    session->probing.unlatched = true;
    doubt(&session->probing);
    session->probing.eligibility = ELIGIBILITY_DUE;
}

void probing_forget(struct session *session)
{
    lose_tails(session);
    session->sides[CLIENT].heard = session->sides[SERVER].heard = false;
}

void probing_notice_idleness(struct session *session, uint64_t idle)
{
    if (idle >= (session_is_tcp(session) ? TCP_MEMORY : UDP_MEMORY))
        probing_forget(session);
}

static bool can_be_probed(const struct home *home, const struct session *session)
{
    if (!home->server->digest || session->fate != FATE_OPEN)
        return false;
    if (session_is_tcp(session))
        return shadow_is_steady(&session->flow.seen);
    return session->tuple.protocol == PROTOCOL_UDP;
}

bool probing_allows_skipping(const struct home *home, const struct session *session)
{
    return (session_has_tail(session)) &&
           session->probing.eligibility == ELIGIBILITY_FREE && can_be_probed(home, session);
}

static bool is_watchable(const struct home *home, const struct session *session)
{
    return home->server->spread == SPREAD_AUTO && session_is_tcp(session);
}

bool probing_needs_test_packet(const struct home *home, const struct session *session)
{
    return is_watchable(home, session) && session->probing.encryption <= ENCRYPTION_WATCHED;
}

bool probing_is_encrypted(const struct home *home, const struct session *session)
{
    return is_watchable(home, session) && session->probing.encryption == ENCRYPTION_FOUND;
}

/* Only for a session that can be probed. */
static bool is_eligible(const struct home *home, struct session *session)
{
    const struct prefilter *prefilter = home->server->prefilter;
    struct probing *probing = &session->probing;
    if (probing->eligibility == ELIGIBILITY_DUE) {
        /* A pin of the earlier rules may still fail an open barrier. */
        probing->pinnable = (probing->pinnable && probing->barriers > 0) ||
                            prefilter_may_pin(prefilter, &session->tuple);
        probing->eligibility = prefilter_keeps_home(prefilter, &session->tuple)
                                   ? ELIGIBILITY_STAYS_HOME
                                   : ELIGIBILITY_FREE;
    }
    return probing->eligibility == ELIGIBILITY_FREE;
}

void probing_catch_up(struct home *home, struct session *session)
{
    if (!session->flow.lagging || !session_is_tcp(session))
        return;
    enum side from = CLIENT;
    struct segment update;
    for (unsigned i = 0; i < MOST_UPDATES; i++) {
        if (!shadow_next_update(&session->flow.seen, &session->flow.real, &from, &update))
            break;
        struct ticket ticket = {.purpose = FOR_NOTHING, .from = from};
        probing_send(home, session, ticket, PROBE_ALIVE, &update);
        shadow_track(&session->flow.seen, from, &update);
    }
    session->flow.seen = session->flow.real;
    session->flow.lagging = false;
}

static void restore_latches(struct home *home, struct session *session)
{
    for (enum side side = CLIENT; side <= SERVER; side++)
        if (session->probing.unlatched && session->sides[side].tail && session_is_tcp(session))
            probing_send(home, session, (struct ticket){.purpose = FOR_NOTHING, .from = side},
                         PROBE_LATCH, NULL);
    session->probing.unlatched = false;
}

/* Asks whether side `tail` has reached its tail, and whether the other side allows spreading. */
static void ask_both_sides(struct home *home, struct session *session, struct ticket ticket,
                           enum side tail)
{
    restore_latches(home, session);
    ticket.from = !tail;
    if (session_is_tcp(session))
        probing_send(home, session, ticket,
                     session->sides[!tail].tail ? PROBE_TAIL : PROBE_CLEAR, NULL);
    else if (session->sides[!tail].heard)
        probing_send(home, session, ticket, PROBE_TAIL, NULL);
    ticket.from = tail;
    ticket.last = true;
    probing_send(home, session, ticket, PROBE_TAIL, NULL);
}

void probing_send_barrier(struct home *home, struct session *session, struct held *held)
{
    probing_catch_up(home, session);
    enum side tail = session->sides[held->from].tail ? held->from : !held->from;
    ask_both_sides(home, session, (struct ticket){.purpose = FOR_BARRIER, .held = held}, tail);
    session->probing.barriers++;
    session->probing.cleared = true;
    session->flow.contacted = home->server->now;
}

static bool is_depth_probe_due(const struct home *home, uint32_t packets)
{
    if (home->server->spread != SPREAD_AUTO)
        return home->server->spread == SPREAD_ALWAYS && packets >= FIRST_DEPTH_PROBE;
    return packets % (home->overload.ticks_left ? OVERLOAD_PROBE_GAP : LONGEST_PROBE_GAP) == 0;
}

/* Tests for encryption in two steps. One data packet is followed by a probe that sets a flowbit.
 * The next is the test packet, and the probe after it asks whether reading it cleared the bit. */
static void watch(struct home *home, struct session *session, uint8_t from)
{
    enum encryption state = session->probing.encryption;
    bool is_due = state == ENCRYPTION_UNKNOWN && session->sides[from].tail;
    bool recurs = session->sides[from].inspected % WATCH_GAP == 0 &&
                  (state == ENCRYPTION_UNKNOWN || state == ENCRYPTION_NONE);
    bool is_test_packet = state == ENCRYPTION_WATCHED;
    if (!is_watchable(home, session) || !(is_due || recurs || is_test_packet) ||
        !is_eligible(home, session))
        return;
    struct ticket ticket = {.purpose = is_test_packet ? FOR_ENCRYPTION : FOR_NOTHING, .from = from};
    probing_send(home, session, ticket, is_test_packet ? PROBE_UNREAD : PROBE_WATCH, NULL);
    session->probing.encryption = is_test_packet ? ENCRYPTION_ASKED : ENCRYPTION_WATCHED;
}

/* Suricata's SIP parser fails on keep-alives and on requests from the server, so a SIP session
 * survives parser errors. A sender could fake the SIP line, so Suricata must confirm it. */
static void ask_if_sip(struct home *home, struct session *session, const struct held *held)
{
    static const char version[] = " SIP/2.0\r\n";
    const uint8_t *payload = held->frame + held->payload_at;
    if (memmem(payload, smaller(held->segment.length, SIP_LINE), version, sizeof version - 1))
        probing_send(home, session, (struct ticket){.purpose = FOR_SIP, .from = held->from},
                     PROBE_NOT_SIP, NULL);
}

/* Sends the probes that are due after a packet that has just gone to the home Suricata. */
void probing_follow(struct home *home, struct session *session, const struct held *held)
{
    uint8_t from = held->from;
    session->sides[from].heard |= held->own;
    if (!held->ordinary || held->segment.length == 0)
        return;
    uint32_t count = ++session->sides[from].inspected;
    if (count == 1 && session_is_tcp(session) && shadow_is_steady(&session->flow.seen))
        ask_if_sip(home, session, held);
    if (session->flags.blocked || !can_be_probed(home, session))
        return;
    watch(home, session, from);
    if (!is_depth_probe_due(home, count) || !is_eligible(home, session) ||
        session->sides[from].tail || session->probing.depth != DEPTH_IDLE ||
        before(count, session->sides[from].next_depth_probe))
        return;

    session->sides[from].next_depth_probe =
        count + (uint32_t)smaller(FIRST_DEPTH_PROBE + count / 16, LONGEST_PROBE_GAP);
    session->probing.depth = DEPTH_ASKED;
    if (session->probing.encryption == ENCRYPTION_FOUND)
        probing_send(home, session, (struct ticket){.purpose = FOR_NOTHING, .from = from},
                     PROBE_LATCH_SSH, NULL);
    probing_send(home, session, (struct ticket){.purpose = FOR_CONTROL, .from = from},
                 PROBE_CONTROL, NULL);
    ask_both_sides(home, session, (struct ticket){.purpose = FOR_DEPTH}, from);
}

/* Asks if a drop took the whole flow. If it cannot ask, the block holds until a packet passes. */
void probing_confirm_block(struct home *home, struct session *session)
{
    uint8_t from = session->sides[CLIENT].heard ? CLIENT : SERVER;
    bool can_ask =
        session->flags.blocked && session->sides[from].heard && can_be_probed(home, session);
    if (can_ask && is_eligible(home, session))
        probing_send(home, session, (struct ticket){.purpose = FOR_ALIVE, .from = from},
                     PROBE_ALIVE, NULL);
    session->probing.block_unconfirmed = false;
}

/* Sends the packets that skipped behind a failed barrier to Suricata after all. */
static void rewind_to(struct session *session, struct held *from)
{
    for (struct held *held = from; held && held->state != STATE_QUEUED; held = held->next)
        if (held->state == STATE_BARRIER || held->state == STATE_SKIPPED)
            held->state = STATE_RETRY;
    session->cursor = from;
}

static void take_barrier_answer(struct session *session, const struct answer *answer)
{
    struct held *held = answer->ticket.held;
    session->probing.barriers -= answer->ticket.last;
    if (held->state != STATE_BARRIER)
        return;
    if (!answer->passed) {
        lose_tails(session);
        rewind_to(session, held);
    } else if (answer->ticket.last) {
        held->state = STATE_SKIPPED;
        session->flags.blocked = false;
    }
}

static void take_depth_answer(struct session *session, const struct answer *answer)
{
    struct probing *probing = &session->probing;
    bool must_pass = answer->ticket.purpose == FOR_DEPTH;
    if (answer->passed != must_pass)
        probing->depth = DEPTH_FAILED;
    if (!answer->ticket.last)
        return;
    if (probing->depth == DEPTH_ASKED) {
        session->sides[answer->ticket.from].tail = true;
        probing->cleared = false;
        /* Suricata may have restarted the flow unnoticed, so test for encryption again. */
        if (probing->encryption >= ENCRYPTION_NONE)
            probing->encryption = ENCRYPTION_UNKNOWN;
    }
    probing->depth = DEPTH_IDLE;
}

void probing_take_answer(struct session *session, const struct answer *answer)
{
    const struct ticket *ticket = &answer->ticket;
    switch (ticket->purpose) {
    case FOR_BARRIER:
        take_barrier_answer(session, answer);
        break;
    case FOR_CONTROL:
    case FOR_DEPTH:
        take_depth_answer(session, answer);
        break;
    case FOR_ENCRYPTION:
        if (session->probing.encryption == ENCRYPTION_ASKED &&
            ticket->generation == session->probing.generation)
            session->probing.encryption =
                answer->passed && !session->flags.blocked ? ENCRYPTION_FOUND : ENCRYPTION_NONE;
        break;
    case FOR_ALIVE:
        session->flags.blocked &= !answer->passed;
        break;
    case FOR_SIP:
        session->flow.outlives_parser |=
            !answer->passed && answer->drop.signature >= FIRST_PROBE_SID;
        break;
    case FOR_HANDSHAKE:
        if (!answer->passed)
            session->flow.real.phase = session->flow.seen.phase = PHASE_UNTRACKED;
        break;
    default:
        break;
    }
}
