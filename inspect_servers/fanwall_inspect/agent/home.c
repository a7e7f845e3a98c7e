#include "home.h"

enum {
    /* Enough to keep Suricata busy through a burst of its quota. Any more would only delay the
     * next short session, which has to wait behind them. */
    HOME_BACKLOG = 128,
    TURNS = 4,
    STRAIN_TICKS = 2 * SECOND / TICK,
    STRAIN_PACKETS = 32, /* fewer in a busy tick mean a pause, not a load */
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
           (server->spread == SPREAD_AUTO && home_has_help(home) && home->strain.ticks_left > 0);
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
    if (held->state != STATE_MADE &&
        (session->condemned || (session->has_bans && tunnels_is_banned(home, held))))
        return CAUSE_BLOCKED_EARLIER;
    return CAUSE_NONE;
}

static void finish(struct home *home, struct session *session, struct held *held, uint16_t flags)
{
    struct counters *counters = &home->server->counters;
    uint8_t *shim = held->frame + SHIM_AT;
    enum cause cause = why_withheld(home, held);
    if (cause != CAUSE_NONE) {
        if (held->state != STATE_MADE)
            drop_count(home, shim, cause);
        if (session->resets && held->term == home->server->term)
            drop_reset(home, held, flags);
        session->stored_flags = shim_session_flags(shim);
    } else {
        set_shim_kind(shim, KIND_RELEASE);
        set_shim_session_flags(shim, flags);
        ring_send(home->server->link, held->frame, held->length);
        session->stored_flags = flags;
        counters->released += held->state != STATE_MADE;
        counters->spread += held->state == STATE_SKIPPED && held->opinion == OPINION_CLEAN;
    }
    home->held -= held->state != STATE_MADE;
    home->holding -= --session->held == 0;
    waits_cancel(held);
    pool_give(&home->buffers, held);
}

static void release(struct home *home, struct session *session)
{
    session->flags.blocked |= session->condemned;
    session->flags.spread = home_wants_spreading(home) && inquiry_allows_skipping(home, session) &&
                           !session->flags.blocked && !inquiry_spares_helpers(home, session);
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
    /* Only a change of standing cannot wait for the next release. */
    bool urgent = (flags ^ session->stored_flags) & (SESSION_BLOCKED | SESSION_SPREAD);
    if (session->retired || session->term != home->server->term)
        return; /* the session flags may now be another session's, or another home's */
    if (urgent)
        send_flags(home, session, flags);
    stay_report(home, session);
}

static void advance(struct home *home, struct session *session, unsigned turns)
{
    if (route_packets(home, session, turns) && !session->in_line) {
        session->in_line = true;
        session->next_in_line = NULL;
        *(home->first_in_line ? &home->last_in_line->next_in_line : &home->first_in_line) = session;
        home->last_in_line = session;
    }
    release(home, session);
    if (session->retired && !session->first && !session->questions && !session->in_line)
        pool_give(&home->sessions, session);
}

static bool has_room(const struct home *home)
{
    return suricata_backlog(home->suricata) < HOME_BACKLOG;
}

void home_advance(struct home *home, struct session *session)
{
    advance(home, session, !home->first_in_line && has_room(home) ? TURNS : 0);
}

void home_serve(struct home *home)
{
    while (home->first_in_line && has_room(home)) {
        struct session *session = home->first_in_line;
        home->first_in_line = session->next_in_line;
        session->in_line = false;
        advance(home, session, TURNS);
    }
}

void home_take_verdicts(struct home *home, uint8_t helper, const uint8_t *body, size_t length)
{
    if (helper > MAX_SERVERS || length < VERDICTS_BYTES ||
        verdicts_count(body) > (length - VERDICTS_BYTES) / VERDICT_BYTES)
        return;
    bool same_rules = verdicts_digest(body) == home->server->digest;
    for (size_t i = 0; i < verdicts_count(body); i++)
        waits_settle(home, helper, body + VERDICTS_BYTES + i * VERDICT_BYTES, same_rules);
}

static void take_judgement(struct home *home, const struct answer *answer, const uint8_t *frame,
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
        /* Suricata replaces the bytes of a retransmission that contradicts the original. It may
         * also change or leave out a VLAN tag, so those stay as they came. */
        memcpy(held->frame + held->length - untagged, frame + length - untagged, untagged);
        held->state = STATE_PASSED;
        if (held->own && !answer->ticket.unparsed) {
            session->flags.blocked = session->met_memcap = false;
            session->judged[held->from] = true;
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
    session->questions--;
    inquiry_refresh(home, session);
    if (!answer->passed && answer->ticket.purpose != FOR_CLOSING)
        drop_take_record(home, session, answer);
    if (answer->ticket.purpose == FOR_PACKET)
        take_judgement(home, answer, frame, length);
    else
        inquiry_take_answer(session, answer);
    home_advance(home, session);
}

/* It leaves right after the packet that it answers is dropped, with that packet's shim. */
void home_take_reject(struct home *home, const uint8_t *frame, size_t length)
{
    bool to_sender = false;
    const struct ticket *ticket = suricata_rejected(home->suricata, frame, length, &to_sender);
    struct packet packet;
    if (!ticket || !ticket->held ||
        length + SHIM_BYTES + ticket->held->tag_bytes > home->server->longest_frame ||
        !packet_parse(frame + ETHERNET_BYTES, length - ETHERNET_BYTES, &home->server->tunnels,
                      &packet))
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
        .state = STATE_MADE,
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

/* Spreading relieves the home, so its backlog cannot say when to stop. Its load can. */
static void weigh_strain(struct home *home, struct workload work, uint64_t elapsed)
{
    struct strain *strain = &home->strain;
    uint64_t offered = home->server->counters.received - strain->received;
    strain->received += offered;
    bool behind = work.answered >= STRAIN_PACKETS && work.busy >= elapsed / 4 * 3;
    if (behind)
        strain->limit = (uint32_t)larger(strain->ticks_left ? strain->limit : 0, work.answered);
    if (behind || (strain->ticks_left > 0 && offered >= strain->limit / 2))
        strain->ticks_left = STRAIN_TICKS;
    else if (strain->ticks_left > 0)
        strain->ticks_left--;
}

void home_tick(struct home *home, struct workload work, uint64_t elapsed)
{
    weigh_strain(home, work, elapsed);
    home->pause = home->suricata->pause;
    for (unsigned i = 0; i < waits_in_use(home); i++) {
        struct waits *waits = &home->waits[i];
        if (waits->pause > 0)
            waits->pause = faded(waits->pause);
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
    for (struct session *session = home->first_in_line; session; session = session->next_in_line)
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
    home->first_in_line = NULL;
}
