/* Probes decide when a session's packets may skip the home Suricata.
 *
 * The eligibility check asks the filter whether the rules let the session spread at all.
 * A depth probe asks the home Suricata, now and then, whether a side has reached its tail.
 * A barrier asks again after a packet that Suricata inspected, which may have dropped the session
 * or triggered a pin (see probes.py). No packet behind a barrier leaves until it has passed.
 * The encryption test shows whether Suricata still reads payloads. If not, no helper is needed. */
#include "helper.h"
#include "home.h"
#include "probe.h"

enum {
    MOST_UPDATES = 64,
    FIRST_DEPTH_PROBE = 4, /* a side's data packets before its first depth probe */
    AUTO_PROBE_GAP = 64,
    LONGEST_PROBE_GAP = 128,
    IDLE_PROBE_GAP = 512,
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
        .segment = segment ? *segment : shadow_idle_ack(&session->seen, ticket.from),
        .question = question,
    };
    uint8_t bytes[LONGEST_PROBE];
    size_t length = probe_build(bytes, &plan, home->server->secret);
    ticket.session = session;
    ticket.generation = session->generation;
    session->open_tickets++;
    bool to_filter = question == PROBE_FREE || question == PROBE_UNPINNED;
    suricata_submit(to_filter ? home->filter : home->suricata, ticket, bytes, length);
}

static void lose_tails(struct session *session)
{
    session->tail[CLIENT] = session->tail[SERVER] = false;
    session->encryption = ENCRYPTION_UNKNOWN;
    session->cleared = false;
    session->depth_probe_failed = true;
}

void probing_refresh(struct home *home, struct session *session)
{
    if (session->generation == home->server->generation)
        return;
    session->generation = home->server->generation;
    session->unlatched = true;
    session->encryption = ENCRYPTION_UNKNOWN;
    session->cleared = false;
    session->depth_probe_failed = true;
    if (session->eligibility != ELIGIBILITY_ASKED)
        session->eligibility = ELIGIBILITY_DUE;
}

void probing_forget(struct session *session)
{
    lose_tails(session);
    session->heard[CLIENT] = session->heard[SERVER] = false;
}

void probing_notice_idleness(struct session *session, uint64_t idle)
{
    if (idle >= (session_is_tcp(session) ? TCP_MEMORY : UDP_MEMORY))
        probing_forget(session);
}

static bool can_be_probed(const struct home *home, const struct session *session)
{
    if (!home->server->digest || session->terminated)
        return false;
    if (session_is_tcp(session))
        return shadow_is_steady(&session->seen);
    return session->tuple.protocol == PROTOCOL_UDP;
}

bool probing_allows_skipping(const struct home *home, const struct session *session)
{
    return (session->tail[CLIENT] || session->tail[SERVER]) &&
           session->eligibility == ELIGIBILITY_FREE && can_be_probed(home, session);
}

static bool is_watchable(const struct home *home, const struct session *session)
{
    return home->server->spread == SPREAD_AUTO && session_is_tcp(session);
}

bool probing_needs_test_packet(const struct home *home, const struct session *session)
{
    return is_watchable(home, session) && session->encryption <= ENCRYPTION_WATCHED;
}

bool probing_spares_helpers(const struct home *home, const struct session *session)
{
    return is_watchable(home, session) && session->encryption == ENCRYPTION_FOUND;
}

/* Starts the eligibility check if it is due. Returns whether the session has passed it. */
static bool is_eligible(struct home *home, struct session *session)
{
    if (session->eligibility == ELIGIBILITY_DUE && filter_has_room(home->filter)) {
        session->eligibility = ELIGIBILITY_ASKED;
        session->refused = false;
        session->pinnable &= session->barriers > 0;
        for (enum side side = CLIENT; side <= SERVER; side++) {
            struct ticket unpinned = {.purpose = FOR_UNPINNED, .from = side};
            struct ticket free = {.purpose = FOR_FREE, .from = side, .last = side == SERVER};
            probing_send(home, session, unpinned, PROBE_UNPINNED, NULL);
            probing_send(home, session, free, PROBE_FREE, NULL);
        }
    }
    return session->eligibility == ELIGIBILITY_FREE;
}

void probing_catch_up(struct home *home, struct session *session)
{
    if (!session->lagging || !session_is_tcp(session))
        return;
    enum side from = CLIENT;
    struct segment update;
    for (unsigned i = 0; i < MOST_UPDATES; i++) {
        if (!shadow_next_update(&session->seen, &session->real, &from, &update))
            break;
        struct ticket ticket = {.purpose = FOR_NOTHING, .from = from};
        probing_send(home, session, ticket, PROBE_ALIVE, &update);
        shadow_track(&session->seen, from, &update);
    }
    session->seen = session->real;
    session->lagging = false;
}

static void restore_latches(struct home *home, struct session *session)
{
    for (enum side side = CLIENT; side <= SERVER; side++)
        if (session->unlatched && session->tail[side] && session_is_tcp(session))
            probing_send(home, session, (struct ticket){.purpose = FOR_NOTHING, .from = side},
                         PROBE_LATCH, NULL);
    session->unlatched = false;
}

/* Asks whether side `tail` has reached its tail, and whether the other side allows spreading. */
static void ask_both_sides(struct home *home, struct session *session, struct ticket ticket,
                           enum side tail)
{
    restore_latches(home, session);
    ticket.from = !tail;
    if (session_is_tcp(session))
        probing_send(home, session, ticket, session->tail[!tail] ? PROBE_TAIL : PROBE_CLEAR, NULL);
    else if (session->heard[!tail])
        probing_send(home, session, ticket, PROBE_TAIL, NULL);
    ticket.from = tail;
    ticket.last = true;
    probing_send(home, session, ticket, PROBE_TAIL, NULL);
}

void probing_send_barrier(struct home *home, struct session *session, struct held *held)
{
    probing_catch_up(home, session);
    enum side tail = session->tail[held->from] ? held->from : !held->from;
    ask_both_sides(home, session, (struct ticket){.purpose = FOR_BARRIER, .held = held}, tail);
    session->barriers++;
    session->cleared = true;
    session->contacted = home->server->now;
}

/* A home that need not spread still probes the depth now and then, because a reload erases
 * Suricata's record of tails and the agent can restore only those that it knows. */
static bool is_depth_probe_due(const struct home *home, uint32_t packets)
{
    if (home->server->spread != SPREAD_AUTO)
        return home_wants_spreading(home) && packets >= FIRST_DEPTH_PROBE;
    return packets % (home_wants_spreading(home) ? AUTO_PROBE_GAP : IDLE_PROBE_GAP) == 0;
}

/* Tests for encryption in two steps. One data packet is followed by a probe that sets a flowbit.
 * The next is the test packet, and the probe after it asks whether reading it cleared the bit. */
static void watch(struct home *home, struct session *session, uint8_t from)
{
    enum encryption state = session->encryption;
    bool is_due = state == ENCRYPTION_UNKNOWN && session->tail[from];
    bool recurs = session->head_packets[from] % IDLE_PROBE_GAP == 0 &&
                  (state == ENCRYPTION_UNKNOWN || state == ENCRYPTION_NONE);
    bool is_test_packet = state == ENCRYPTION_WATCHED;
    if (!is_watchable(home, session) || !(is_due || recurs || is_test_packet) ||
        !is_eligible(home, session))
        return;
    struct ticket ticket = {.purpose = is_test_packet ? FOR_ENCRYPTION : FOR_NOTHING, .from = from};
    probing_send(home, session, ticket, is_test_packet ? PROBE_UNREAD : PROBE_WATCH, NULL);
    session->encryption = is_test_packet ? ENCRYPTION_ASKED : ENCRYPTION_WATCHED;
}

/* Suricata's SIP parser fails on keep-alives and on requests from the server, so a SIP session
 * survives parser errors. A sender could fake the SIP line, so Suricata must confirm it. */
static void ask_if_sip(struct home *home, struct session *session, const struct held *held)
{
    static const char version[] = " SIP/2.0\r\n";
    const uint8_t *payload = held->frame + held->length - held->segment.length;
    if (memmem(payload, smaller(held->segment.length, SIP_LINE), version, sizeof version - 1))
        probing_send(home, session, (struct ticket){.purpose = FOR_SIP, .from = held->from},
                     PROBE_NOT_SIP, NULL);
}

/* Sends the probes that are due after a packet that has just gone to the home Suricata. */
void probing_follow(struct home *home, struct session *session, const struct held *held)
{
    uint8_t from = held->from;
    session->heard[from] |= held->own;
    if (!held->ordinary || held->segment.length == 0)
        return;
    uint32_t count = ++session->head_packets[from];
    if (count == 1 && session_is_tcp(session) && shadow_is_steady(&session->seen))
        ask_if_sip(home, session, held);
    if (session->flags.blocked || !can_be_probed(home, session))
        return;
    watch(home, session, from);
    if (!is_depth_probe_due(home, count) || !is_eligible(home, session) || session->tail[from] ||
        session->probing_depth || before(count, session->next_depth_probe[from]))
        return;

    session->next_depth_probe[from] =
        count + (uint32_t)smaller(FIRST_DEPTH_PROBE + count / 16, LONGEST_PROBE_GAP);
    session->probing_depth = true;
    session->depth_probe_failed = false;
    if (session->encryption == ENCRYPTION_FOUND)
        probing_send(home, session, (struct ticket){.purpose = FOR_NOTHING, .from = from},
                     PROBE_LATCH_SSH, NULL);
    probing_send(home, session, (struct ticket){.purpose = FOR_CONTROL, .from = from},
                 PROBE_CONTROL, NULL);
    ask_both_sides(home, session, (struct ticket){.purpose = FOR_DEPTH}, from);
}

/* Asks if a drop took the whole flow. If it cannot ask, the block holds until a packet passes. */
void probing_confirm_block(struct home *home, struct session *session)
{
    uint8_t from = session->heard[CLIENT] ? CLIENT : SERVER;
    bool can_ask = session->flags.blocked && session->heard[from] && can_be_probed(home, session);
    if (can_ask && is_eligible(home, session))
        probing_send(home, session, (struct ticket){.purpose = FOR_ALIVE, .from = from},
                     PROBE_ALIVE, NULL);
    session->block_unconfirmed = can_ask && session->eligibility == ELIGIBILITY_ASKED;
}

static void take_barrier_answer(struct session *session, const struct answer *answer)
{
    struct held *held = answer->ticket.held;
    session->barriers -= answer->ticket.last;
    if (held->state != STATE_BARRIER)
        return;
    if (!answer->passed) {
        lose_tails(session);
        route_recall(session, held);
    } else if (answer->ticket.last) {
        held->state = STATE_SKIPPED;
        session->flags.blocked = false;
    }
}

static void take_eligibility_answer(struct session *session, const struct answer *answer)
{
    session->refused |= !answer->passed;
    if (!answer->ticket.last)
        return;
    if (answer->ticket.generation != session->generation)
        session->eligibility = ELIGIBILITY_DUE;
    else
        session->eligibility = session->refused ? ELIGIBILITY_STAYS_HOME : ELIGIBILITY_FREE;
}

void probing_take_answer(struct session *session, const struct answer *answer)
{
    const struct ticket *ticket = &answer->ticket;
    switch (ticket->purpose) {
    case FOR_NOTHING:
    case FOR_CLOSING:
        break;
    case FOR_BARRIER:
        take_barrier_answer(session, answer);
        break;
    case FOR_CONTROL:
        session->depth_probe_failed |= answer->passed;
        break;
    case FOR_DEPTH:
        session->depth_probe_failed |= !answer->passed;
        session->probing_depth = !ticket->last;
        if (ticket->last && !session->depth_probe_failed) {
            session->tail[ticket->from] = true;
            session->cleared = false;
            /* Suricata may have restarted the flow unnoticed, so test for encryption again. */
            if (session->encryption >= ENCRYPTION_NONE)
                session->encryption = ENCRYPTION_UNKNOWN;
        }
        break;
    case FOR_ENCRYPTION:
        if (session->encryption == ENCRYPTION_ASKED && ticket->generation == session->generation)
            session->encryption =
                answer->passed && !session->flags.blocked ? ENCRYPTION_FOUND : ENCRYPTION_NONE;
        break;
    case FOR_ALIVE:
        session->flags.blocked &= !answer->passed;
        break;
    case FOR_SIP:
        session->outlives_parser |= !answer->passed && answer->drop.signature >= FIRST_PROBE_SID;
        break;
    case FOR_HANDSHAKE:
        if (!answer->passed)
            session->real.phase = session->seen.phase = PHASE_UNTRACKED;
        break;
    case FOR_UNPINNED:
        session->pinnable |= !answer->passed;
        break;
    default:
        take_eligibility_answer(session, answer);
    }
}
