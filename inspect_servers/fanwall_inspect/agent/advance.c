#include "advance.h"

#include "depart.h"
#include "drop.h"
#include "merge.h"
#include "probing.h"
#include "recall.h"
#include "release.h"
#include "route.h"
#include "screening.h"
#include "striping.h"

enum {
    /* Enough to keep Suricata busy through a burst of its CPU quota. Any more would only delay the
     * next short session, which has to wait behind them. */
    HOME_BACKLOG = 128,
    QUANTUM = 4,            /* packets that a session may send to Suricata in its turn */
    PREFILTER_QUANTUM = 16, /* and to the prefilter */
    MOST_RESTARTS = 3,      /* for one packet */
    ALWAYS_HELD = 512,      /* a home sheds nothing while it holds fewer packets than this */
};
#define LEAST_TARGET (20 * MILLISECOND)
#define GREATEST_TARGET SECOND

static bool must_shed(struct home *home, struct session *session, const struct held *held)
{
    const struct striping *striping = session->striping;
    const struct held *oldest =
        striping && striping->departures.first ? striping->departures.first : session->queue.first;
    uint64_t arrived = smaller(held->arrived, oldest ? oldest->arrived : NEVER);
    uint64_t now = home->server->now;
    bool is_heavy = (uint64_t)session->held * home->holding * 2 >= home->held;
    uint64_t delay = home->held >= ALWAYS_HELD && is_heavy ? now - arrived : 0;
    /* Under a CPU cap servers work in bursts, and the queue has to bridge their pauses. */
    uint64_t pause = larger(home->suricata->pause, larger(home->agent_pause, home->helper_pause));
    uint64_t target = smaller(LEAST_TARGET + 2 * pause, GREATEST_TARGET);
    return shedder_drops(&session->shedder, now, delay, target);
}

static void enqueue(struct home *home, struct session *session, struct held *held)
{
    if (held->state != STATE_DISCARDED && held->segment.length > 0 &&
        must_shed(home, session, held))
        held_discard(home, held, CAUSE_SERVER_BEHIND);
    if (held->state == STATE_DISCARDED && !held->helper) {
        held_free(home, held);
        return;
    }
    queue_push(&session->queue, held);
    if (!session->cursor)
        session->cursor = held;
}

void advance_add(struct home *home, struct held *held)
{
    if (held->session->striping)
        merge_add(home, held);
    else
        enqueue(home, held->session, held);
}

static void wait_for(struct home *home, struct session *session, enum resource resource)
{
    struct waiting_list *list = &home->waiting[resource];
    session->waits[resource] = true;
    session->next_waiting[resource] = NULL;
    *(list->first ? &list->last->next_waiting[resource] : &list->first) = session;
    list->last = session;
}

static struct session *next_in_turn(struct home *home, enum resource resource)
{
    struct session *session = home->waiting[resource].first;
    home->waiting[resource].first = session->next_waiting[resource];
    session->waits[resource] = false;
    return session;
}

static void advance(struct home *home, struct session *session, struct turn *turn)
{
    if (session->striping) {
        striping_refresh(home, session);
        for (struct held *held = NULL; (held = merge_next(home, session));)
            enqueue(home, session, held);
    }
    route_packets(home, session, turn);
    for (enum resource resource = 0; resource < RESOURCES; resource++)
        if (turn->starved[resource] && !session->waits[resource])
            wait_for(home, session, resource);
    release_packets(home, session);
    if (session->striping)
        striping_refresh(home, session);
    if (session->tenure != TENURE_CURRENT && !session->held && !session->open_tickets &&
        !session->waits[RESOURCE_SURICATA] && !session->waits[RESOURCE_PREFILTER])
        pool_give(&home->sessions, session);
}

static bool has_room(const struct home *home)
{
    return suricata_backlog(home->suricata) < HOME_BACKLOG;
}

/* A session need not wait for its turn at Suricata if no other does. */
static struct turn out_of_turn(const struct home *home)
{
    bool is_free = !home->waiting[RESOURCE_SURICATA].first && has_room(home);
    return (struct turn){.quota[RESOURCE_SURICATA] = is_free ? QUANTUM : 0};
}

void advance_session(struct home *home, struct session *session)
{
    struct turn turn = out_of_turn(home);
    advance(home, session, &turn);
}

void advance_waiting(struct home *home)
{
    while (home->waiting[RESOURCE_SURICATA].first && has_room(home))
        advance(home, next_in_turn(home, RESOURCE_SURICATA),
                &(struct turn){.quota[RESOURCE_SURICATA] = QUANTUM});
}

void advance_prefilter(struct home *home, unsigned most)
{
    while (most > 0 && home->waiting[RESOURCE_PREFILTER].first) {
        unsigned quota = (unsigned)smaller(most, PREFILTER_QUANTUM);
        struct turn turn = out_of_turn(home);
        turn.quota[RESOURCE_PREFILTER] = quota;
        advance(home, next_in_turn(home, RESOURCE_PREFILTER), &turn);
        most -= quota - turn.quota[RESOURCE_PREFILTER];
        advance_waiting(home); /* or each suspect might end its session's part in this slice */
    }
}

void advance_chase(struct home *home)
{
    struct striping *next = NULL;
    for (struct striping *striping = LIST_FIRST(&home->busy); striping; striping = next) {
        next = LIST_NEXT(striping, among_busy);
        struct session *session = striping->session;
        striping_refresh(home, session);
        merge_chase(home, session);
        recall_chase(home, session);
        depart_chase(home, session);
        advance_session(home, session);
    }
}

static void pass(struct session *session, const struct answer *answer)
{
    struct held *held = answer->ticket.held;
    held->state = STATE_PASSED;
    /* Suricata can count a connection as closed while the switch keeps its session for the next. */
    if (held_is_first_syn(held) && session->flow.tcp_flags & (FLAG_FIN | FLAG_RST))
        session->screening = (struct screening){.profile = session->screening.profile};
    if (held->own && !answer->ticket.unparsed) {
        session->flags.blocked = session->flow.met_memcap = false;
        session->sides[held->from].rules_passed = true;
    }
}

static void take_verdict(const struct answer *answer, const uint8_t *frame, size_t length)
{
    struct held *held = answer->ticket.held;
    struct session *session = held->session;
    size_t untagged = (size_t)held->length - PACKET_AT - held->tag_bytes;
    if (!answer->passed) {
        drop_take_packet(session, held, answer->drop);
    } else if (length < ETHERNET_BYTES + untagged) {
        drop_take_packet(session, held, (struct drop_record){.cause = CAUSE_SURICATA_LOST});
    } else {
        /* Suricata replaces the bytes of a retransmission that contradicts the original. It may
         * also change or leave out a VLAN tag, so the tags stay as they came. */
        memcpy(held->frame + held->length - untagged, frame + length - untagged, untagged);
        pass(session, answer);
    }
}

/* Suricata takes a new session's SYN for part of any dropped or unclosed flow on the same ports. */
static bool meets_earlier_flow(const struct held *held, const struct answer *answer)
{
    const struct session *session = held->session;
    if (answer->passed || !held_is_first_syn(held) || session->flags.blocked ||
        session->flow.met_memcap || session->sides[CLIENT].rules_passed)
        return false;
    return answer->drop.cause == CAUSE_BLOCKED_EARLIER ||
           (answer->drop.cause == CAUSE_STREAM_ERROR && !answer->drop.signature);
}

/* Returns whether the answer is void, because the session must move to a twin of its flow. */
static bool must_restart(const struct home *home, struct session *session,
                         const struct answer *answer, struct held *held)
{
    bool is_lost = !answer->passed && answer->drop.cause == CAUSE_BLOCKED_EARLIER &&
                   !answer->drop.tunnelled && answer->ticket.purpose != FOR_CLOSING &&
                   !session->flags.blocked && !session->flow.met_memcap &&
                   session->flow.record != FLOW_FORGOTTEN &&
                   screening_may_have_forgiven(home, session) &&
                   (!held || held->restarts < MOST_RESTARTS);
    if (is_lost && answer->ticket.purpose == FOR_HANDSHAKE)
        return true; /* the packet behind it counts the restart */
    /* The session was here under another slot, whose flow refuses the made-up handshake. */
    if (!answer->passed && answer->ticket.purpose == FOR_HANDSHAKE && session->fate == FATE_OPEN &&
        answer->drop.cause == CAUSE_STREAM_ERROR && session->screening.is_adopted &&
        !session->flow.twin && !session->flow.restart)
        session->flow.restart = RESTART_OUTDATED;
    if (held && meets_earlier_flow(held, answer) && !session->flow.twin && !session->flow.restart)
        session->flow.restart = RESTART_OUTDATED;
    if (session->fate != FATE_OPEN || !(is_lost || session->flow.restart))
        return false;
    drop_restart(session, held, is_lost ? RESTART_FORGIVEN : session->flow.restart);
    return true;
}

void advance_take_answer(struct home *home, const struct answer *answer, const uint8_t *frame,
                         size_t length)
{
    struct session *session = answer->ticket.session;
    if (!session)
        return;
    session->open_tickets--;
    probing_refresh(home, session);
    struct held *held = answer->ticket.purpose == FOR_PACKET ? answer->ticket.held : NULL;
    bool is_void = must_restart(home, session, answer, held);
    bool is_forgiven = !answer->passed && screening_forgives(home, session, answer);
    session->flow.forgiven |= is_forgiven;
    if (!answer->passed && !is_void && !is_forgiven && answer->ticket.purpose != FOR_CLOSING)
        drop_take_record(home, session, answer);
    if (answer->ticket.held && (is_forgiven || is_void))
        drop_forgive(home, answer->ticket.held);
    if (!held)
        probing_take_answer(session, answer);
    else if (is_forgiven && !is_void)
        pass(session, answer);
    else if (!is_void)
        take_verdict(answer, frame, length);
    if (!is_void)
        screening_take_answer(home, session, answer);
    home->server->counters.inspected += held && held->state != STATE_RETRY;
    advance_session(home, session);
}
