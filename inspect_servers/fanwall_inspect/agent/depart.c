#include "depart.h"

enum { LONGEST_CHAIN = 32 }; /* runs */

struct run {
    const struct held *first;
    const struct held *after;
    uint32_t last;
    uint32_t packets;
    uint64_t release;
};

static void count_release(struct home *home, const struct held *held)
{
    struct counters *counters = &home->server->counters;
    if (held->state == STATE_REJECT)
        return;
    home->held--;
    counters->released++;
    counters->offloaded += held->helper != 0 && held->helper != home->server->id;
    if (held->state != STATE_SKIPPED || held->segment.length == 0)
        return;
    bool is_clean = held->verdict == VERDICT_CLEAN;
    counters->cleared += is_clean;
    counters->spread += held->helper != 0 || (is_clean && !held->judged_here);
}

static void send_from_here(struct home *home, struct held *held)
{
    struct session *session = held->session;
    session->stored_flags = flags_pack(&session->flags);
    set_shim_kind(held->frame + SHIM_AT, KIND_RELEASE);
    set_shim_session_flags(held->frame + SHIM_AT, session->stored_flags);
    ring_send(home->server->link, held->frame, held->length);
    count_release(home, held);
    held_free(home, held);
}

void depart_add(struct home *home, struct held *held)
{
    struct striping *striping = held->session->striping;
    if (held->state == STATE_DISCARDED && !held->helper)
        held_free(home, held);
    else if (striping)
        queue_push(&striping->departures, held);
    else
        send_from_here(home, held);
}

static void lose(struct home *home, struct held *held, enum cause cause)
{
    if (held->state != STATE_DISCARDED)
        held_discard(home, held, cause);
    held_free(home, held);
}

static bool has_helper(const struct home *home, const struct held *held)
{
    return home_helpers(home) & server_bit(held->helper);
}

static struct run run_from(const struct held *first, uint32_t most)
{
    struct run run = {.first = first, .after = first};
    while (run.after && run.packets < most && run.after->helper == first->helper &&
           stripe_start(run.after->tag) == stripe_start(first->tag)) {
        run.last = run.after->tag;
        run.packets++;
        run.release |= run.after->state == STATE_DISCARDED ? 0 : place_bit(run.last);
        run.after = run.after->next;
    }
    return run;
}

static uint8_t *begin_order(struct home *home, const struct run *run)
{
    const struct held *first = run->first;
    uint8_t *order = home_message(home, first->session, KIND_ORDER, first->helper, first->tag);
    set_order_release(order, run->release);
    set_order_last(order, run->last);
    return order;
}

static void order_chain(struct home *home, struct striping *striping)
{
    const struct held *next = striping->departures.first;
    for (unsigned runs = 1; next; runs++) {
        struct run run = run_from(next, STRIPE_PACKETS);
        next = run.after;
        /* A helper keeps only one order for each stripe. */
        if (next && (runs == LONGEST_CHAIN || !has_helper(home, next) ||
                     stripe_start(next->tag) == stripe_start(run.last)))
            next = NULL;
        uint8_t *order = begin_order(home, &run);
        set_order_go(order, runs == 1);
        set_order_next_helper(order, next ? next->helper : 0);
        set_order_next_tag(order, next ? next->tag : 0);
        message_send(home->server, ORDER_BYTES);
        striping->ordered += run.packets;
    }
    striping->order = home_retry(home);
}

void depart_proceed(struct home *home, struct session *session)
{
    struct striping *striping = session->striping;
    struct queue *departures = &striping->departures;
    while (departures->first && striping->ordered == 0) {
        if (has_helper(home, departures->first))
            order_chain(home, striping);
        else if (departures->first->helper)
            lose(home, queue_pop(departures), CAUSE_HELPER_LOST);
        else
            send_from_here(home, queue_pop(departures));
    }
}

/* A chain that is overdue may have broken anywhere, so the home follows it run by run. */
static void repeat_first_run(struct home *home, struct striping *striping)
{
    struct queue *departures = &striping->departures;
    for (; striping->ordered > 0 && !has_helper(home, departures->first); striping->ordered--)
        lose(home, queue_pop(departures), CAUSE_HELPER_LOST);
    if (striping->ordered == 0)
        return;
    struct run run = run_from(departures->first, striping->ordered);
    uint8_t *order = begin_order(home, &run);
    set_order_go(order, 1);
    set_order_repeat(order, 1);
    message_send(home->server, ORDER_BYTES);
}

void depart_take_done(struct home *home, struct session *session, uint32_t turn)
{
    struct striping *striping = session->striping;
    uint32_t ordered = striping->ordered;
    for (; striping->ordered > 0 && before(striping->departures.first->tag, turn);
         striping->ordered--) {
        struct held *held = queue_pop(&striping->departures);
        if (held->state != STATE_DISCARDED)
            count_release(home, held);
        held_free(home, held);
    }
    if (striping->ordered != ordered) {
        striping->order = home_retry(home);
        repeat_first_run(home, striping);
    }
}

void depart_chase(struct home *home, struct session *session)
{
    struct striping *striping = session->striping;
    if (striping->ordered == 0)
        return;
    const struct held *first = striping->departures.first;
    if (has_helper(home, first) && !retry_fires(&striping->order, home->server->now))
        return;
    if (retry_is_spent(&striping->order))
        home_give_up(home, server_bit(first->helper));
    if (!has_helper(home, first))
        striping->order = home_retry(home);
    repeat_first_run(home, striping);
}

void depart_abandon(struct home *home, struct session *session)
{
    struct striping *striping = session->striping;
    while (striping->departures.first)
        lose(home, queue_pop(&striping->departures), CAUSE_STALE);
    striping->ordered = 0;
}
