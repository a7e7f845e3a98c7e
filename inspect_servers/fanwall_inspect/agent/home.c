#include "home.h"

enum {
    OVERLOAD_TICKS = 2 * SECOND / TICK,
    OVERLOAD_PACKETS = 32, /* fewer in a busy tick mean a pause, not a load */
    /* By then the controller has fenced a helper that paused, even if only one worker did. */
    WARY_TICKS = 3 * SECOND / 2 / TICK,
    RECORDS_PER_BUFFER = 4,
    FEW_SESSIONS = 8, /* with more, one or another is always ready */
};

#define GIVE_UP_TIME (60 * SECOND)
#define SLOTS_BYTES (SLOTS * sizeof(struct session *))
#define BY_TUPLE_BYTES (TUPLE_CELLS * sizeof(uint32_t))

bool home_open(struct home *home, uint32_t buffers)
{
    home->slots = (struct session **)memory_reserve(SLOTS_BYTES, false);
    home->by_tuple = memory_reserve(BY_TUPLE_BYTES, false);
    return home->slots && home->by_tuple &&
           pool_open(&home->packets, RECORDS_PER_BUFFER * buffers, sizeof(struct held), false) &&
           pool_open(&home->buffers, buffers, home->server->longest_frame, true) &&
           pool_open(&home->sessions, SLOTS, sizeof(struct session), false) &&
           pool_open(&home->stripings, SLOTS, sizeof(struct striping), false);
}

void home_close(struct home *home)
{
    memory_release((void *)home->slots, SLOTS_BYTES);
    memory_release(home->by_tuple, BY_TUPLE_BYTES);
    pool_close(&home->packets);
    pool_close(&home->buffers);
    pool_close(&home->sessions);
    pool_close(&home->stripings);
}

void home_notice_new_term(struct home *home)
{
    home->wary_ticks = WARY_TICKS;
}

bool home_has_help(const struct home *home)
{
    return home->server->helpers > 1 || home->server->workers.others > 0;
}

bool home_wants_spreading(const struct home *home, const struct session *session)
{
    /* The switch would go on sending stripes to a helper that only this home has given up. */
    if (home->server->trusted & home->given_up)
        return false;
    if (home->server->spread != SPREAD_AUTO)
        return home->server->spread == SPREAD_ALWAYS;
    return home_has_help(home) && home->overload.ticks_left > 0 && !home_finds_dense(home, session);
}

bool home_awaits_done(const struct home *home)
{
    const struct striping *each = LIST_FIRST(&home->busy);
    for (unsigned count = 0; each && each->ordered > 0 && count < FEW_SESSIONS; count++)
        each = LIST_NEXT(each, among_busy);
    return !each && !LIST_EMPTY(&home->busy);
}

void home_give_up(struct home *home, uint32_t helpers)
{
    home->given_up |= helpers;
    home->given_up_at = home->server->now;
}

uint8_t *home_message(struct home *home, const struct session *session, enum kind kind,
                      uint8_t helper, uint32_t tag)
{
    return message_body(message_to(home->server, kind, helper, session->slot, session->epoch, tag));
}

void home_count_drops(struct home *home, uint32_t slot, uint16_t epoch, enum cause cause, bool copy,
                      uint32_t packets)
{
    struct counters *counters = &home->server->counters;
    bool is_shed = cause >= CAUSE_SERVER_FULL;
    *(is_shed ? &counters->shed : &counters->dropped) += packets;
    counters->causes[copy && !is_shed ? CAUSE_MONITORED : cause] += packets;
    uint8_t *report = reports_open(&home->reports, slot, epoch, cause);
    set_report_packets(report, report_packets(report) + packets);
}

/* Spreading empties the backlog, so the backlog cannot say when to stop. The offered load can. */
static void weigh(struct overload *overload, uint64_t busy, uint64_t offered, uint64_t elapsed)
{
    bool behind = offered >= OVERLOAD_PACKETS && busy >= elapsed / 4 * 3;
    /* An average, since one tick after a pause can show far more than the server sustains. */
    uint64_t earlier_limit = overload->ticks_left ? overload->limit : offered;
    if (behind)
        overload->limit = (uint32_t)((3 * earlier_limit + offered) / 4);
    if (behind || (overload->ticks_left > 0 && offered >= overload->limit / 2))
        overload->ticks_left = OVERLOAD_TICKS;
    else if (overload->ticks_left > 0)
        overload->ticks_left--;
}

void home_tick(struct home *home, uint64_t busy, uint64_t elapsed)
{
    uint64_t offered = home->server->counters.received - home->received;
    home->received += offered;
    weigh(&home->overload, busy, offered, elapsed);
    home->wary_ticks -= home->wary_ticks > 0;
    home->agent_pause = decayed(home->agent_pause);
    home->helper_pause = decayed(home->helper_pause);
    home->given_up &=
        home->server->now < home->given_up_at + GIVE_UP_TIME ? home->server->trusted : 0;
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
    for (enum resource resource = 0; resource < RESOURCES; resource++) {
        struct session **first = &home->waiting[resource].first;
        for (; *first; *first = (*first)->next_waiting[resource])
            report_loss(home, *first);
    }
    for (struct striping *each = LIST_FIRST(&home->busy); each; each = LIST_NEXT(each, among_busy))
        report_loss(home, each->session);
    home->server->counters.shed += home->held;
    home->server->counters.causes[CAUSE_SERVER_RESTART] += home->held;

    memory_clear((void *)home->slots, SLOTS_BYTES);
    memset((void *)home->index, 0, sizeof home->index);
    pool_give_all(&home->packets);
    pool_give_all(&home->buffers);
    pool_give_all(&home->sessions);
    pool_give_all(&home->stripings);
    LIST_INIT(&home->busy);
    home->held = home->holding = 0;
}
