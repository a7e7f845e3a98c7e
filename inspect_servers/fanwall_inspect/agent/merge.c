#include "merge.h"

#define SHORTEST_WAIT (10 * MILLISECOND)
#define LONGEST_PAUSE (250 * MILLISECOND)

static void send_asks(struct home *home, struct session *session)
{
    const struct merge *merge = &session->striping->merge;
    for (uint32_t rest = merge->unanswered; rest; rest &= rest - 1) {
        uint8_t helper = (uint8_t)(1 + __builtin_ctz(rest));
        uint8_t *ask = home_message(home, session, KIND_ASK, helper, merge->gap_end);
        set_ask_first(ask, merge->expected);
        set_ask_sync(ask, merge->state == MERGE_SYNCING);
        message_send(home->server, ASK_BYTES);
    }
}

static void ask(struct home *home, struct session *session, enum merge_state state, uint32_t end)
{
    struct merge *merge = &session->striping->merge;
    merge->state = state;
    merge->gap_end = end;
    merge->unanswered = home_helpers(home);
    memset(merge->answered, 0, sizeof merge->answered);
    merge->retry = home_retry(home);
    send_asks(home, session);
}

static uint32_t first_early_tag(struct home *home, const struct session *session)
{
    uint32_t end = session->striping->merge.expected;
    while (!held_find(home, session, end))
        end++;
    return end;
}

static void ask_about_gap(struct home *home, struct session *session)
{
    ask(home, session, MERGE_ASKING, first_early_tag(home, session));
}

void merge_sync(struct home *home, struct session *session, uint32_t tag)
{
    session->striping->merge.expected = tag;
    ask(home, session, MERGE_SYNCING, tag);
}

void merge_add(struct home *home, struct held *held)
{
    held_index(home, held);
    held->session->striping->merge.early++;
}

/* The switch and the links count their own losses, so only a helper's failure is counted here. */
static void count_missing(struct home *home, const struct session *session, uint32_t packets)
{
    uint64_t failed_at = larger(home->server->fenced_at, home->given_up_at);
    if (failed_at == 0 || home->server->now > failed_at + 2 * SECOND)
        return;
    home->server->counters.received += packets;
    home_count_drops(home, session->slot, session->epoch, CAUSE_HELPER_LOST, false, packets);
}

static void skip_missing(struct home *home, struct session *session)
{
    struct merge *merge = &session->striping->merge;
    uint32_t first = merge->expected;
    merge->expected = first_early_tag(home, session);
    count_missing(home, session, merge->expected - first);
}

static void notice_progress(struct home *home, struct merge *merge)
{
    if (merge->state == MERGE_SKIPPING ||
        (merge->state == MERGE_ASKING && before(merge->expected, merge->gap_end)))
        return;
    if (merge->state != MERGE_IN_ORDER) {
        uint64_t pause = smaller(home->server->now - merge->stalled, LONGEST_PAUSE);
        home->helper_pause = larger(home->helper_pause, pause);
    }
    merge->state = MERGE_IN_ORDER;
}

/* Returns whether the expected tag is known never to come. */
static bool notice_gap(struct home *home, struct session *session)
{
    struct merge *merge = &session->striping->merge;
    if (merge->state == MERGE_IN_ORDER) {
        merge->state = MERGE_WAITING;
        merge->stalled = home->server->now;
    } else if (merge->state == MERGE_SKIPPING && !before(merge->expected, merge->gap_end)) {
        ask_about_gap(home, session); /* at once, since losses tend to come together */
        merge->stalled = home->server->now;
    }
    if (merge->state == MERGE_ASKING && !(merge->unanswered & home_helpers(home)))
        merge->state = MERGE_SKIPPING;
    return merge->state == MERGE_SKIPPING;
}

struct held *merge_next(struct home *home, struct session *session)
{
    struct merge *merge = &session->striping->merge;
    if (merge->state == MERGE_SYNCING && !(merge->unanswered & home_helpers(home)))
        merge->state = MERGE_IN_ORDER;
    if (merge->state < MERGE_IN_ORDER)
        return NULL;
    if (merge->early == 0) {
        merge->state = MERGE_IN_ORDER;
        return NULL;
    }
    struct held *held = held_unindex(home, session, merge->expected);
    if (!held) {
        if (!notice_gap(home, session))
            return NULL;
        skip_missing(home, session);
        held = held_unindex(home, session, merge->expected);
    }
    merge->expected++;
    merge->early--;
    notice_progress(home, merge);
    return held;
}

void merge_take_answer(struct session *session, const uint8_t *shim, const uint8_t *answer)
{
    struct merge *merge = &session->striping->merge;
    uint8_t helper = shim_helper(shim);
    if (merge->state != (answer_sync(answer) ? MERGE_SYNCING : MERGE_ASKING) ||
        shim_tag(shim) != merge->gap_end || answer_worker(answer) >= MAX_WORKERS)
        return;
    merge->answered[helper] |= 1U << answer_worker(answer);
    if (__builtin_popcount(merge->answered[helper]) >= answer_workers(answer))
        merge->unanswered &= ~server_bit(helper);
}

void merge_chase(struct home *home, struct session *session)
{
    struct merge *merge = &session->striping->merge;
    uint64_t now = home->server->now;
    /* Helpers under load pause often, and a question costs every one of them some time. */
    if (merge->state == MERGE_WAITING && now >= merge->stalled + SHORTEST_WAIT + home->helper_pause)
        ask_about_gap(home, session);
    if ((merge->state != MERGE_SYNCING && merge->state != MERGE_ASKING) ||
        !retry_fires(&merge->retry, now))
        return;
    merge->unanswered &= home_helpers(home);
    /* A helper gives no answer while it holds any of the gap, so leave out what has come since. */
    if (merge->state == MERGE_ASKING)
        merge->gap_end = first_early_tag(home, session);
    if (retry_is_spent(&merge->retry))
        home_give_up(home, merge->unanswered);
    else
        send_asks(home, session);
}

void merge_abandon(struct home *home, struct session *session)
{
    struct merge *merge = &session->striping->merge;
    for (; merge->early > 0; merge->expected++) {
        struct held *held = held_unindex(home, session, merge->expected);
        if (!held)
            continue;
        if (held->state != STATE_DISCARDED)
            held_discard(home, held, CAUSE_STALE);
        held_free(home, held);
        merge->early--;
    }
    merge->state = MERGE_UNSYNCED;
}
