/* A session passes three tests before a packet of it skips the home Suricata.
 *
 * Vetting  asks the filter whether the rules let the session spread, and be probed, at all.
 * A survey asks home, now and then, whether a side has reached its tail.
 * A gate   asks home again after every packet that it inspects, since that packet may have
 *          dropped the session or set off a pin. Nothing behind a gate leaves before it passes.
 *
 * A watch  may spare it the helpers too. It has a real packet show whether home reads payloads. */
#include "helper.h"
#include "home.h"
#include "probe.h"

enum {
    MOST_FEEDS = 64,
    FIRST_SURVEY = 4,    /* data packets from a side; at least as many lie between surveys */
    AUTO_SURVEY_GAP = 64,
    LONGEST_SURVEY_GAP = 128,
    IDLE_SURVEY_GAP = 512,
    SIP_LINE = 256, /* bytes */
};

/* After this long Suricata may have forgotten a flow. A probe must not start a new one, which
 * for UDP would spoil protocol detection, and for TCP would restore a tail that is not there. */
#define UDP_MEMORY (5 * SECOND)
#define TCP_MEMORY (60 * SECOND)

void inquiry_send(struct home *home, struct session *session, struct ticket ticket,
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
    ticket.era = session->era;
    session->questions++;
    bool to_filter = question == PROBE_FREE || question == PROBE_UNPINNED;
    suricata_submit(to_filter ? home->filter : home->suricata, ticket, bytes, length);
}

static void lose_tails(struct session *session)
{
    session->tail[CLIENT] = session->tail[SERVER] = false;
    session->sight = SIGHT_UNKNOWN;
    session->cleared = false;
    session->survey_failed = true;
}

void inquiry_refresh(struct home *home, struct session *session)
{
    if (session->era == home->server->era)
        return;
    session->era = home->server->era;
    session->unlatched = true;
    session->sight = SIGHT_UNKNOWN;
    session->cleared = false;
    session->survey_failed = true;
    if (session->vetting != VETTING_ASKED)
        session->vetting = VETTING_DUE;
}

void inquiry_forget(struct session *session)
{
    lose_tails(session);
    session->heard[CLIENT] = session->heard[SERVER] = false;
}

void inquiry_notice_idleness(struct session *session, uint64_t idle)
{
    if (idle >= (session_is_tcp(session) ? TCP_MEMORY : UDP_MEMORY))
        inquiry_forget(session);
}

static bool can_be_probed(const struct home *home, const struct session *session)
{
    if (!home->server->digest || session->condemned)
        return false;
    if (session_is_tcp(session))
        return shadow_is_steady(&session->seen);
    return session->tuple.protocol == PROTOCOL_UDP;
}

bool inquiry_allows_skipping(const struct home *home, const struct session *session)
{
    return (session->tail[CLIENT] || session->tail[SERVER]) && session->vetting == VETTING_FREE &&
           can_be_probed(home, session);
}

static bool is_watchable(const struct home *home, const struct session *session)
{
    return home->server->spread == SPREAD_AUTO && session_is_tcp(session);
}

bool inquiry_needs_witness(const struct home *home, const struct session *session)
{
    return is_watchable(home, session) && session->sight <= SIGHT_WATCHED;
}

bool inquiry_spares_helpers(const struct home *home, const struct session *session)
{
    return is_watchable(home, session) && session->sight == SIGHT_ENCRYPTED;
}

/* Starts the vetting if it is due. Returns whether the session has passed it. */
static bool vet(struct home *home, struct session *session)
{
    if (session->vetting == VETTING_DUE && filter_has_room(home->filter)) {
        session->vetting = VETTING_ASKED;
        session->refused = false;
        session->pinnable &= session->gates > 0;
        for (enum side side = CLIENT; side <= SERVER; side++) {
            struct ticket unpinned = {.purpose = FOR_UNPINNED, .from = side};
            struct ticket free = {.purpose = FOR_FREE, .from = side, .last = side == SERVER};
            inquiry_send(home, session, unpinned, PROBE_UNPINNED, NULL);
            inquiry_send(home, session, free, PROBE_FREE, NULL);
        }
    }
    return session->vetting == VETTING_FREE;
}

void inquiry_catch_up(struct home *home, struct session *session)
{
    if (!session->lagging || !session_is_tcp(session))
        return;
    enum side from = CLIENT;
    struct segment feed;
    for (unsigned i = 0; i < MOST_FEEDS; i++) {
        if (!shadow_next_feed(&session->seen, &session->real, &from, &feed))
            break;
        struct ticket ticket = {.purpose = FOR_NOTHING, .from = from};
        inquiry_send(home, session, ticket, PROBE_ALIVE, &feed);
        shadow_track(&session->seen, from, &feed);
    }
    session->seen = session->real;
    session->lagging = false;
}

static void restore_latches(struct home *home, struct session *session)
{
    for (enum side side = CLIENT; side <= SERVER; side++)
        if (session->unlatched && session->tail[side] && session_is_tcp(session))
            inquiry_send(home, session, (struct ticket){.purpose = FOR_NOTHING, .from = side},
                         PROBE_LATCH, NULL);
    session->unlatched = false;
}

/* Asks whether side `tail` is a tail, and whether the other side lets it spread. */
static void ask_both_sides(struct home *home, struct session *session, struct ticket ticket,
                           enum side tail)
{
    restore_latches(home, session);
    ticket.from = !tail;
    if (session_is_tcp(session))
        inquiry_send(home, session, ticket, session->tail[!tail] ? PROBE_TAIL : PROBE_CLEAR, NULL);
    else if (session->heard[!tail])
        inquiry_send(home, session, ticket, PROBE_TAIL, NULL);
    ticket.from = tail;
    ticket.last = true;
    inquiry_send(home, session, ticket, PROBE_TAIL, NULL);
}

void inquiry_gate(struct home *home, struct session *session, struct held *held)
{
    inquiry_catch_up(home, session);
    enum side tail = session->tail[held->from] ? held->from : !held->from;
    ask_both_sides(home, session, (struct ticket){.purpose = FOR_GATE, .held = held}, tail);
    session->gates++;
    session->cleared = true;
    session->contacted = home->server->now;
}

/* A home with no need to spread still looks for tails now and then, because only those that it
 * knows of can be restored after a reload. */
static bool is_time_to_survey(const struct home *home, uint32_t packets)
{
    if (home->server->spread != SPREAD_AUTO)
        return home_wants_spreading(home) && packets >= FIRST_SURVEY;
    return packets % (home_wants_spreading(home) ? AUTO_SURVEY_GAP : IDLE_SURVEY_GAP) == 0;
}

/* Follows a data packet that has just gone home. A watch takes two: the second is its witness. */
static void watch(struct home *home, struct session *session, uint8_t from)
{
    bool is_due = session->sight == SIGHT_UNKNOWN && session->tail[from];
    bool recurs = session->head_packets[from] % IDLE_SURVEY_GAP == 0 &&
                  (session->sight == SIGHT_UNKNOWN || session->sight == SIGHT_READ);
    if (!is_watchable(home, session) || !(is_due || recurs || session->sight == SIGHT_WATCHED) ||
        !vet(home, session))
        return;
    bool is_witness = session->sight == SIGHT_WATCHED;
    struct ticket ticket = {.purpose = is_witness ? FOR_SIGHT : FOR_NOTHING, .from = from};
    inquiry_send(home, session, ticket, is_witness ? PROBE_UNREAD : PROBE_WATCH, NULL);
    session->sight = is_witness ? SIGHT_ASKED : SIGHT_WATCHED;
}

/* Suricata's SIP parser fails on a keep-alive, and on a request from the server. The sender's
 * own words only prompt the question, since a session that passes for SIP outlives its parser. */
static void ask_if_sip(struct home *home, struct session *session, const struct held *held)
{
    static const char version[] = " SIP/2.0\r\n";
    const uint8_t *payload = held->frame + held->length - held->segment.length;
    if (memmem(payload, smaller(held->segment.length, SIP_LINE), version, sizeof version - 1))
        inquiry_send(home, session, (struct ticket){.purpose = FOR_SIP, .from = held->from},
                     PROBE_NOT_SIP, NULL);
}

/* Follows a packet that has just gone home with a watch or a survey, if one is due. */
void inquiry_follow(struct home *home, struct session *session, const struct held *held)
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
    if (!is_time_to_survey(home, count) || !vet(home, session) || session->tail[from] ||
        session->surveying || before(count, session->next_survey[from]))
        return;

    session->next_survey[from] =
        count + (uint32_t)smaller(FIRST_SURVEY + count / 16, LONGEST_SURVEY_GAP);
    session->surveying = true;
    session->survey_failed = false;
    if (session->sight == SIGHT_ENCRYPTED)
        inquiry_send(home, session, (struct ticket){.purpose = FOR_NOTHING, .from = from},
                     PROBE_LATCH_SSH, NULL);
    inquiry_send(home, session, (struct ticket){.purpose = FOR_CONTROL, .from = from},
                 PROBE_CONTROL, NULL);
    ask_both_sides(home, session, (struct ticket){.purpose = FOR_SURVEY}, from);
}

/* A session that cannot be probed counts as blocked until a packet of it passes. */
void inquiry_settle_doubt(struct home *home, struct session *session)
{
    uint8_t from = session->heard[CLIENT] ? CLIENT : SERVER;
    bool can_ask = session->flags.blocked && session->heard[from] && can_be_probed(home, session);
    if (can_ask && vet(home, session))
        inquiry_send(home, session, (struct ticket){.purpose = FOR_ALIVE, .from = from},
                     PROBE_ALIVE, NULL);
    session->doubted = can_ask && session->vetting == VETTING_ASKED;
}

static void take_gate_answer(struct session *session, const struct answer *answer)
{
    struct held *held = answer->ticket.held;
    session->gates -= answer->ticket.last;
    if (held->state != STATE_GATED)
        return;
    if (!answer->passed) {
        lose_tails(session);
        route_recall(session, held);
    } else if (answer->ticket.last) {
        held->state = STATE_SKIPPED;
        session->flags.blocked = false;
    }
}

static void take_vetting_answer(struct session *session, const struct answer *answer)
{
    session->refused |= !answer->passed;
    if (!answer->ticket.last)
        return;
    if (answer->ticket.era != session->era)
        session->vetting = VETTING_DUE;
    else
        session->vetting = session->refused ? VETTING_STAYS_HOME : VETTING_FREE;
}

void inquiry_take_answer(struct session *session, const struct answer *answer)
{
    const struct ticket *ticket = &answer->ticket;
    switch (ticket->purpose) {
    case FOR_NOTHING:
    case FOR_CLOSING:
        break;
    case FOR_GATE:
        take_gate_answer(session, answer);
        break;
    case FOR_CONTROL:
        session->survey_failed |= answer->passed;
        break;
    case FOR_SURVEY:
        session->survey_failed |= !answer->passed;
        session->surveying = !ticket->last;
        if (ticket->last && !session->survey_failed) {
            session->tail[ticket->from] = true;
            session->cleared = false;
            /* Suricata may have started the flow afresh since, and no gate was there to notice. */
            if (session->sight >= SIGHT_READ)
                session->sight = SIGHT_UNKNOWN;
        }
        break;
    case FOR_SIGHT:
        if (session->sight == SIGHT_ASKED && ticket->era == session->era)
            session->sight =
                answer->passed && !session->flags.blocked ? SIGHT_ENCRYPTED : SIGHT_READ;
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
        take_vetting_answer(session, answer);
    }
}
