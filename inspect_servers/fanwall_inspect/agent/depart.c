#include "depart.h"

enum { LONGEST_CHAIN = 32 }; /* runs */

static void run_add(struct run *run, const struct held *held)
{
    run->last = held->tag;
    if (held->state == STATE_DISCARDED || held->state == STATE_REJECT)
        return;
    run->release |= place_bit(held->tag);
    if (held->state != STATE_SKIPPED || held->segment.length == 0)
        return;
    bool is_clean = held->verdict == VERDICT_CLEAN;
    run->cleared += is_clean;
    run->spread += held->helper != 0 || (is_clean && !held->judged_here);
}

static void count_release(struct home *home, struct held *first)
{
    struct counters *counters = &home->server->counters;
    uint32_t packets = (uint32_t)__builtin_popcountll(first->run.release);
    home->held -= packets;
    counters->released += packets;
    counters->offloaded += first->helper != 0 && first->helper != home->server->id ? packets : 0;
    counters->cleared += first->run.cleared;
    counters->spread += first->run.spread;
    held_free(home, first);
}

static void send_from_here(struct home *home, struct held *held)
{
    struct session *session = held->session;
    session->stored_flags = flags_pack(&session->flags);
    set_shim_kind(held->frame + SHIM_AT, KIND_RELEASE);
    set_shim_session_flags(held->frame + SHIM_AT, session->stored_flags);
    ring_send(home->server->link, held->frame, held->length);
    count_release(home, held);
}

static bool extends(const struct held *first, const struct held *held)
{
    return held->helper && held->helper == first->helper && !first->run.is_ordered &&
           held->copy == first->copy && stripe_start(held->tag) == stripe_start(first->tag);
}

void depart_add(struct home *home, struct held *held)
{
    struct striping *striping = held->session->striping;
    if (held->state == STATE_DISCARDED && !held->helper) {
        held_free(home, held);
    } else if (striping && striping->departures.first && extends(striping->departures.last, held)) {
        run_add(&striping->departures.last->run, held);
        held_follow(home, striping->departures.last, held);
    } else {
        run_add(&held->run, held);
        if (striping)
            queue_push(&striping->departures, held);
        else
            send_from_here(home, held);
    }
}

static void lose(struct home *home, struct held *first, enum cause cause)
{
    const struct session *session = first->session;
    uint32_t packets = (uint32_t)__builtin_popcountll(first->run.release);
    if (packets > 0)
        home_count_drops(home, session->slot, session->epoch, cause, first->copy, packets);
    home->held -= packets;
    held_free(home, first);
}

static bool has_helper(const struct home *home, const struct held *held)
{
    return home_helpers(home) & server_bit(held->helper);
}

static uint8_t *begin_order(struct home *home, const struct held *first)
{
    uint8_t *order = home_message(home, first->session, KIND_ORDER, first->helper, first->tag);
    set_order_release(order, first->run.release);
    set_order_last(order, first->run.last);
    return order;
}

static void order_chain(struct home *home, struct striping *striping)
{
    struct held *next = striping->departures.first;
    while (next) {
        struct held *first = next;
        first->run.is_ordered = true;
        striping->ordered++;
        next = first->next;
        /* A helper keeps only one order for each stripe. */
        if (next && (striping->ordered == LONGEST_CHAIN || !has_helper(home, next) ||
                     stripe_start(next->tag) == stripe_start(first->tag)))
            next = NULL;
        uint8_t *order = begin_order(home, first);
        set_order_go(order, striping->ordered == 1);
        set_order_next_helper(order, next ? next->helper : 0);
        set_order_next_tag(order, next ? next->tag : 0);
        message_send(home->server, ORDER_BYTES);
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
    uint8_t *order = begin_order(home, departures->first);
    set_order_go(order, 1);
    set_order_repeat(order, 1);
    message_send(home->server, ORDER_BYTES);
}

void depart_take_done(struct home *home, struct session *session, uint32_t turn)
{
    struct striping *striping = session->striping;
    uint32_t ordered = striping->ordered;
    for (; striping->ordered > 0 && before(striping->departures.first->run.last, turn);
         striping->ordered--)
        count_release(home, queue_pop(&striping->departures));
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
