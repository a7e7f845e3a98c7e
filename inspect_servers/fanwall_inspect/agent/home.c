#include "home.h"

enum {
    /* Frames inside the home Suricata: enough to keep it busy through a burst of its CPU quota.
     * More would only delay the next short session, which has to wait behind them. */
    HOME_BACKLOG = 128,
    QUANTUM = 4,
    OVERLOAD_TICKS = 2 * SECOND / TICK,
    OVERLOAD_PACKETS = 32, /* a busy tick with fewer answers is a stall, not overload */
};

#define SLOTS_BYTES (SLOTS * sizeof(struct session *))
#define BY_TUPLE_BYTES (SLOTS * sizeof(uint32_t))
#define WAITS_BYTES (sizeof(struct waits) * (MAX_SERVERS + 1) * MAX_WORKERS)

bool home_open(struct home *home, uint32_t buffers)
{
    size_t buffer_bytes = sizeof(struct held) + home->server->longest_frame;
    home->slots = (struct session **)memory_reserve(SLOTS_BYTES, false);
    home->waits = memory_reserve(WAITS_BYTES, false);
    home->by_tuple = memory_reserve(BY_TUPLE_BYTES, false);
    return home->slots && home->waits && home->by_tuple &&
           pool_open(&home->buffers, buffers, buffer_bytes, true) &&
           pool_open(&home->sessions, SLOTS, sizeof(struct session), false);
}

void home_close(struct home *home)
{
    memory_release((void *)home->slots, SLOTS_BYTES);
    memory_release(home->by_tuple, BY_TUPLE_BYTES);
    memory_release(home->waits, WAITS_BYTES);
    pool_close(&home->buffers);
    pool_close(&home->sessions);
}

bool home_has_help(const struct home *home)
{
    return home->server->helpers > 1 || home->server->workers.others > 0;
}

bool home_wants_spreading(const struct home *home)
{
    const struct server *server = home->server;
    return server->spread == SPREAD_ALWAYS ||
           (server->spread == SPREAD_AUTO && home_has_help(home) && home->overload.ticks_left > 0);
}

static void send_flags(struct home *home, struct session *session, uint16_t flags)
{
    uint8_t *shim = message_begin(home->server, KIND_SET_FLAGS, 0);
    set_shim_slot(shim, session->slot);
    set_shim_epoch(shim, session->epoch);
    set_shim_home(shim, home->server->id);
    set_shim_session_flags(shim, flags);
    message_send(home->server, 0);
    session->stored_flags = flags;
}

static enum cause why_withheld(struct home *home, const struct held *held)
{
    const struct session *session = held->session;
    if (held->state == STATE_DROPPED)
        return held->cause;
    if (held->term != home->server->term)
        return CAUSE_STALE;
    if (held->state != STATE_REJECT &&
        (session->terminated || (session->has_bans && tunnels_is_banned(home, held))))
        return CAUSE_BLOCKED_EARLIER;
    return CAUSE_NONE;
}

static void finish(struct home *home, struct session *session, struct held *held, uint16_t flags)
{
    struct counters *counters = &home->server->counters;
    uint8_t *shim = held->frame + SHIM_AT;
    enum cause cause = why_withheld(home, held);
    if (cause != CAUSE_NONE) {
        if (held->state != STATE_REJECT)
            drop_count(home, shim, cause);
        if (session->resets && held->term == home->server->term)
            drop_reset(home, held, flags);
        session->stored_flags = shim_session_flags(shim);
    } else {
        set_shim_kind(shim, KIND_RELEASE);
        set_shim_session_flags(shim, flags);
        ring_send(home->server->link, held->frame, held->length);
        session->stored_flags = flags;
        counters->released += held->state != STATE_REJECT;
        counters->spread += held->state == STATE_SKIPPED && held->verdict == HELPER_CLEAN;
    }
    home->held -= held->state != STATE_REJECT;
    home->holding -= --session->held == 0;
    waits_cancel(held);
    pool_give(&home->buffers, held);
}

static void release(struct home *home, struct session *session)
{
    session->flags.blocked |= session->terminated;
    session->flags.spread = home_wants_spreading(home) && probing_allows_skipping(home, session) &&
                           !session->flags.blocked && !probing_spares_helpers(home, session);
    uint16_t flags = flags_pack(&session->flags);
    while (session->first && session->first->state >= STATE_SKIPPED) {
        struct held *held = session->first;
        session->first = held->next;
        if (session->cursor == held)
            session->cursor = held->next;
        if (held->next && held->next->state >= STATE_SKIPPED)
            memory_prefetch(held->next->frame, held->next->length);
        finish(home, session, held, flags);
    }
    /* Flags normally travel with a release, but the switch must learn of these two at once. */
    bool urgent = (flags ^ session->stored_flags) & (SESSION_BLOCKED | SESSION_SPREAD);
    if (session->retired || session->term != home->server->term)
        return; /* the slot may now belong to another session or another home */
    if (urgent)
        send_flags(home, session, flags);
    stay_report(home, session);
}

static void advance(struct home *home, struct session *session, unsigned quantum)
{
    if (route_packets(home, session, quantum) && !session->runnable) {
        session->runnable = true;
        session->next = NULL;
        *(home->first_runnable ? &home->last_runnable->next : &home->first_runnable) = session;
        home->last_runnable = session;
    }
    release(home, session);
    if (session->retired && !session->first && !session->open_tickets && !session->runnable)
        pool_give(&home->sessions, session);
}

static bool has_room(const struct home *home)
{
    return suricata_backlog(home->suricata) < HOME_BACKLOG;
}

void home_advance(struct home *home, struct session *session)
{
    advance(home, session, !home->first_runnable && has_room(home) ? QUANTUM : 0);
}

void home_serve(struct home *home)
{
    while (home->first_runnable && has_room(home)) {
        struct session *session = home->first_runnable;
        home->first_runnable = session->next;
        session->runnable = false;
        advance(home, session, QUANTUM);
    }
}

void home_take_verdicts(struct home *home, uint8_t helper, const uint8_t *body, size_t length)
{
    if (helper > MAX_SERVERS || length < VERDICTS_BYTES ||
        verdicts_count(body) > (length - VERDICTS_BYTES) / VERDICT_BYTES)
        return;
    bool same_rules = verdicts_digest(body) == home->server->digest;
    for (size_t i = 0; i < verdicts_count(body); i++)
        waits_take_verdict(home, helper, body + VERDICTS_BYTES + i * VERDICT_BYTES, same_rules);
}

static void take_home_verdict(struct home *home, const struct answer *answer, const uint8_t *frame,
                           size_t length)
{
    struct held *held = answer->ticket.held;
    struct session *session = held->session;
    size_t untagged = (size_t)held->length - PACKET_AT - held->tag_bytes;
    if (!answer->passed) {
        drop_take_packet(session, held, answer->drop);
    } else if (length < ETHERNET_BYTES + untagged) {
        drop_take_packet(session, held, (struct drop_record){.cause = CAUSE_SURICATA_LOST});
    } else {
        /* Copy the packet back, since Suricata rewrites a retransmission that contradicts the
         * original. Keep the original VLAN tags, which Suricata may change or leave out. */
        memcpy(held->frame + held->length - untagged, frame + length - untagged, untagged);
        held->state = STATE_PASSED;
        if (held->own && !answer->ticket.unparsed) {
            session->flags.blocked = session->met_memcap = false;
            session->rules_passed[held->from] = true;
        }
    }
    home->server->counters.inspected += held->state != STATE_RECALLED;
}

void home_take_answer(struct home *home, const struct answer *answer, const uint8_t *frame,
                      size_t length)
{
    struct session *session = answer->ticket.session;
    if (!session)
        return;
    session->open_tickets--;
    probing_refresh(home, session);
    if (!answer->passed && answer->ticket.purpose != FOR_CLOSING)
        drop_take_record(home, session, answer);
    if (answer->ticket.purpose == FOR_PACKET)
        take_home_verdict(home, answer, frame, length);
    else
        probing_take_answer(session, answer);
    home_advance(home, session);
}

/* The reject is queued behind the offending packet, and leaves with that packet's shim. */
void home_take_reject(struct home *home, const uint8_t *frame, size_t length)
{
    bool to_sender = false;
    const struct ticket *ticket = suricata_rejected(home->suricata, frame, length, &to_sender);
    struct packet packet;
    if (!ticket || !ticket->held ||
        length + SHIM_BYTES + ticket->held->tag_bytes > home->server->longest_frame ||
        !packet_parse(frame + ETHERNET_BYTES, length - ETHERNET_BYTES, &packet))
        return;
    struct held *cause = ticket->held;
    struct held *made = pool_take(&home->buffers);
    if (!made)
        return;
    struct session *session = cause->session;
    *made = (struct held){
        .next = cause->next,
        .session = session,
        .arrived = cause->arrived,
        .state = STATE_REJECT,
        .term = cause->term,
    };
    uint8_t offender = ticket->purpose == FOR_PACKET ? cause->from : ticket->from;
    size_t type_at = (size_t)ETHERNET_BYTES + packet.ip_at - TYPE_BYTES;
    made->length = (uint16_t)drop_make_answer(made->frame, cause, offender ^ to_sender,
                                              frame + type_at, length - type_at);
    set_shim_slow(made->frame + SHIM_AT, packet.tuple.protocol != PROTOCOL_TCP);
    cause->next = made;
    if (session->last == cause)
        session->last = made;
    session->held++;
}

/* Overload starts when Suricata is busy for 3/4 of a tick. Spreading then empties its backlog, so
 * the end is told from the offered load: under half of Suricata's peak for OVERLOAD_TICKS. */
static void update_overload(struct home *home, struct workload work, uint64_t elapsed)
{
    struct overload *overload = &home->overload;
    uint64_t offered = home->server->counters.received - overload->received;
    overload->received += offered;
    bool behind = work.answered >= OVERLOAD_PACKETS && work.busy >= elapsed / 4 * 3;
    if (behind)
        overload->peak = (uint32_t)larger(overload->ticks_left ? overload->peak : 0, work.answered);
    if (behind || (overload->ticks_left > 0 && offered >= overload->peak / 2))
        overload->ticks_left = OVERLOAD_TICKS;
    else if (overload->ticks_left > 0)
        overload->ticks_left--;
}

void home_tick(struct home *home, struct workload work, uint64_t elapsed)
{
    update_overload(home, work, elapsed);
    home->pause = home->suricata->pause;
    for (unsigned i = 0; i < waits_in_use(home); i++) {
        struct waits *waits = &home->waits[i];
        if (waits->pause > 0)
            waits->pause = decayed(waits->pause);
        home->pause = larger(home->pause, waits->pause);
    }
}

static void report_loss(struct home *home, struct session *session)
{
    if (!session || !session->held)
        return;
    uint8_t *report =
        reports_open(&home->reports, session->slot, session->epoch, CAUSE_SERVER_RESTART);
    set_report_packets(report, report_packets(report) + session->held);
    session->held = 0;
}

void home_forget(struct home *home)
{
    for (uint32_t i = 0; i < suricata_backlog(home->suricata); i++)
        report_loss(home, suricata_ticket(home->suricata, i)->session);
    for (struct session *session = home->first_runnable; session; session = session->next)
        report_loss(home, session);
    home->server->counters.shed += home->held;
    home->server->counters.causes[CAUSE_SERVER_RESTART] += home->held;

    for (uint32_t i = 0; i < suricata_backlog(home->filter); i++)
        suricata_ticket(home->filter, i)->session = NULL;
    for (unsigned i = 0; i < waits_in_use(home); i++)
        home->waits[i].oldest = home->waits[i].next;
    memory_clear((void *)home->slots, SLOTS_BYTES);
    pool_give_all(&home->buffers);
    pool_give_all(&home->sessions);
    home->held = home->holding = 0;
    home->first_runnable = NULL;
}
