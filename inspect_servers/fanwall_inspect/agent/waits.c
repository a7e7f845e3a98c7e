#include "waits.h"

#include "home.h"

enum { PREFETCH_AHEAD = 4 };
#define SHORTEST_DEADLINE (100 * MILLISECOND)
#define LONGEST_DEADLINE SECOND

static struct wait *entry(struct waits *waits, uint32_t position)
{
    return &waits->entries[position % WAITS];
}

static struct waits *waits_for(struct home *home, uint8_t helper, uint32_t tag)
{
    uint32_t worker = tag % (home->other_workers[helper] + 1U);
    return &home->waits[worker * (MAX_SERVERS + 1) + helper];
}

unsigned waits_in_use(const struct home *home)
{
    return (home->most_other_workers + 1U) * (MAX_SERVERS + 1);
}

void waits_cancel(struct held *held)
{
    if (held->wait)
        held->wait->held = NULL;
    held->wait = NULL;
}

static void end_wait(struct home *home, struct wait *wait, enum helper_verdict verdict)
{
    struct held *held = wait->held;
    if (!held)
        return;
    waits_cancel(held);
    held->verdict = verdict;
    if (held == held->session->cursor)
        home_advance(home, held->session);
}

void waits_make_room(struct home *home, uint8_t helper, const uint8_t *shim)
{
    struct waits *waits = waits_for(home, helper, shim_tag(shim));
    if (waits->next - waits->oldest == WAITS)
        end_wait(home, entry(waits, waits->oldest++), HELPER_LATE);
}

void waits_add(struct home *home, uint8_t helper, const uint8_t *shim, struct held *held)
{
    struct waits *waits = waits_for(home, helper, shim_tag(shim));
    struct wait *wait = entry(waits, waits->next++);
    *wait = (struct wait){
        .held = waits->silent ? NULL : held,
        .since = home->server->now,
        .slot = shim_slot(shim),
        .tag = shim_tag(shim),
        .epoch = shim_epoch(shim),
    };
    if (held) {
        held->wait = wait->held ? wait : NULL;
        held->verdict = wait->held ? HELPER_AWAITED : HELPER_LATE;
    }
}

/* Finds a verdict's entry. A session's tags are in order, so the search stops once past the tag. */
static bool find(struct waits *waits, const uint8_t *verdict, bool backwards, uint32_t *position)
{
    uint32_t tag = verdict_tag(verdict);
    for (uint32_t i = 0; i < waits->next - waits->oldest; i++) {
        *position = backwards ? waits->next - 1 - i : waits->oldest + i;
        const struct wait *wait = entry(waits, *position);
        if (wait->slot != verdict_slot(verdict) || wait->epoch != verdict_epoch(verdict))
            continue;
        if (wait->tag == tag)
            return !wait->answered;
        if (backwards ? before(wait->tag, tag) : after(wait->tag, tag))
            return false;
    }
    return false;
}

static uint64_t silence(const struct waits *waits, const struct wait *wait, uint64_t now)
{
    return now - larger(wait->since, waits->heard);
}

void waits_take_verdict(struct home *home, uint8_t helper, const uint8_t *verdict, bool same_rules)
{
    uint8_t others = verdict_other_workers(verdict);
    if (others >= MAX_WORKERS || !workers_is_mine(&home->server->workers, verdict_slot(verdict)))
        return;
    home->other_workers[helper] = others;
    home->most_other_workers = (uint8_t)larger(home->most_other_workers, others);

    struct waits *waits = waits_for(home, helper, verdict_tag(verdict));
    uint8_t result = verdict_result(verdict);
    bool judged = result == VERDICT_CLEAN || result == VERDICT_SUSPECT;
    uint32_t position = 0;
    if (!find(waits, verdict, !judged, &position))
        return;

    struct wait *wait = entry(waits, position);
    __builtin_prefetch(entry(waits, position + PREFETCH_AHEAD)->held);
    if (judged) {
        uint64_t pause = smaller(silence(waits, wait, home->server->now), LONGEST_DEADLINE);
        waits->pause = larger(waits->pause, pause);
        waits->heard = home->server->now;
        waits->silent = false;
        while (waits->oldest != position)
            end_wait(home, entry(waits, waits->oldest++), HELPER_LATE);
    }
    wait->answered = true;
    if (judged && same_rules)
        end_wait(home, wait, result == VERDICT_CLEAN ? HELPER_CLEAN : HELPER_SUSPECT);
    else
        end_wait(home, wait, HELPER_LATE);
    while (waits->oldest != waits->next && entry(waits, waits->oldest)->answered)
        waits->oldest++;
}

void waits_expire(struct home *home)
{
    for (unsigned i = 0; i < waits_in_use(home); i++) {
        struct waits *waits = &home->waits[i];
        uint64_t deadline = smaller(SHORTEST_DEADLINE + 2 * waits->pause, LONGEST_DEADLINE);
        if (waits->silent || waits->oldest == waits->next ||
            silence(waits, entry(waits, waits->oldest), home->server->now) < deadline)
            continue;
        waits->silent = true;
        for (uint32_t position = waits->oldest; position != waits->next; position++)
            end_wait(home, entry(waits, position), HELPER_LATE);
    }
}
