#include "orders.h"

static void send_done(struct server *server, struct stripe_name name, uint32_t turn)
{
    message_to(server, KIND_DONE, name.home, name.slot, name.epoch, turn);
    message_send(server, 0);
}

static void release(struct server *server, struct kept *kept)
{
    if (server->now > kept->arrived + LEASE) {
        server->counters.abandoned++;
    } else if (!shim_copy(kept->frame + SHIM_AT)) { /* a monitored packet has left already */
        set_shim_kind(kept->frame + SHIM_AT, KIND_HELPER_RELEASE);
        ring_send(server->link, kept->frame, kept->length);
    }
}

/* Carries out the stripe's order if its turn has come. The stripe may be gone afterwards. Returns
 * the next stripe if this worker holds that too, and so need not tell itself through the switch. */
static struct stripe *obey_one(struct helper *helper, struct stripe *stripe)
{
    struct server *server = helper->server;
    struct order *order = &stripe->order;
    if (!order->is_pending || before(stripe->turn, order->first))
        return NULL;
    order->is_pending = false;
    stripe->turn = order->last + 1;
    uint64_t settled = stripe_places_before(stripe, stripe->turn);
    stripe_abandon(&helper->stripes, stripe, stripe_places_before(stripe, order->first));
    EACH_PLACE(place, order->release & settled & stripe->held & ~stripe->waiting)
        release(server, stripe->packets[place]);
    stripe_free_packets(&helper->stripes, stripe, settled);

    /* These follow the packets on the same link, so the switch queues the packets first. */
    struct stripe_name name = stripe->name;
    struct stripe_name next_name = name;
    next_name.start = stripe_start(order->next_tag);
    struct stripe *next = order->next_helper == server->id && next_name.start != name.start
                              ? stripes_find(&helper->stripes, next_name)
                              : NULL;
    if (next) {
        next->turn = later(next->turn, order->next_tag);
    } else if (order->next_helper) {
        uint8_t *shim =
            message_to(server, KIND_GO, order->next_helper, name.slot, name.epoch, order->next_tag);
        set_go_home(message_body(shim), name.home);
        message_send(server, GO_BYTES);
    }
    if (!order->next_helper || order->repeat)
        send_done(server, name, stripe->turn);
    stripe_tidy(&helper->stripes, stripe);
    return next;
}

static void obey(struct helper *helper, struct stripe *stripe)
{
    while (stripe)
        stripe = obey_one(helper, stripe);
}

static void take_order(struct helper *helper, const uint8_t *shim, const uint8_t *body)
{
    struct stripe_name name = stripe_named(shim, shim_helper(shim));
    struct stripe *stripe = stripes_find(&helper->stripes, name);
    if (!stripe || after(stripe->turn, order_last(body))) {
        if (order_go(body))
            send_done(helper->server, name, order_last(body) + 1);
        return;
    }
    struct order *order = &stripe->order;
    /* A repetition names no next helper, so the original order stands. */
    if (!order->is_pending || order->first != shim_tag(shim))
        *order = (struct order){
            .is_pending = true,
            .next_helper = order_next_helper(body),
            .first = shim_tag(shim),
            .last = order_last(body),
            .next_tag = order_next_tag(body),
            .release = order_release(body),
        };
    order->repeat |= order_repeat(body);
    if (order_go(body))
        stripe->turn = later(stripe->turn, order->first);
    obey(helper, stripe);
}

static void take_go(struct helper *helper, const uint8_t *shim, const uint8_t *body)
{
    struct stripe *stripe = stripes_find(&helper->stripes, stripe_named(shim, go_home(body)));
    if (!stripe)
        return;
    stripe->turn = later(stripe->turn, shim_tag(shim));
    obey(helper, stripe);
}

static void take_recall(struct helper *helper, const uint8_t *shim, const uint8_t *body)
{
    struct stripe_name name = stripe_named(shim, shim_helper(shim));
    struct stripe *stripe = stripes_find(&helper->stripes, name);
    uint64_t present = stripe ? recall_places(body) & stripe->held : 0;
    EACH_PLACE(place, recall_places(body) & ~present) {
        uint8_t *empty = message_to(helper->server, KIND_FORWARD, name.home, name.slot, name.epoch,
                                    name.start + (uint32_t)place);
        set_forward_recalled(message_body(empty), 1);
        message_send(helper->server, FORWARD_BYTES);
    }
    if (stripe) {
        helper_forward(helper, stripe, present, VERDICT_NONE, true);
        stripe_tidy(&helper->stripes, stripe);
    }
}

/* A new home starts at `first_tag`, so nothing older, or ordered before, may leave after this. */
static void cancel(struct helper *helper, struct stripe *stripe, uint8_t home, uint32_t first_tag)
{
    if (stripe->name.home == home && stripe->order.is_pending) {
        stripe->order.is_pending = false;
        first_tag = later(first_tag, stripe->order.last + 1);
    }
    stripe_abandon(&helper->stripes, stripe, stripe_places_before(stripe, first_tag));
    stripe_tidy(&helper->stripes, stripe);
}

static void take_ask(struct helper *helper, const uint8_t *shim, const uint8_t *body)
{
    struct server *server = helper->server;
    uint8_t home = shim_helper(shim);
    bool is_final = true;
    EACH_STRIPE(stripe, &helper->stripes) {
        if (stripe->name.slot != shim_slot(shim) || stripe->name.epoch != shim_epoch(shim))
            continue;
        if (ask_sync(body)) {
            cancel(helper, stripe, home, shim_tag(shim));
        } else if (stripe->name.home == home) {
            uint64_t in_gap = stripe->held & stripe_places_before(stripe, shim_tag(shim)) &
                              ~stripe_places_before(stripe, ask_first(body));
            helper_send_records(helper, stripe, in_gap & ~stripe->waiting);
            is_final &= !in_gap;
        }
    }
    /* An answer lets the home skip the gap, so it must not depend on records that may be lost. */
    if (!is_final)
        return;
    uint8_t *answer = message_body(
        message_to(server, KIND_ANSWER, home, shim_slot(shim), shim_epoch(shim), shim_tag(shim)));
    set_answer_sync(answer, ask_sync(body));
    set_answer_worker(answer, (uint8_t)server->workers.index);
    set_answer_workers(answer, (uint8_t)(server->workers.others + 1));
    message_send(server, ANSWER_BYTES);
}

void orders_take(struct helper *helper, const uint8_t *frame)
{
    const uint8_t *shim = frame + SHIM_AT;
    const uint8_t *body = frame + MESSAGE_AT;
    if (shim_kind(shim) == KIND_ORDER)
        take_order(helper, shim, body);
    else if (shim_kind(shim) == KIND_GO)
        take_go(helper, shim, body);
    else if (shim_kind(shim) == KIND_RECALL)
        take_recall(helper, shim, body);
    else
        take_ask(helper, shim, body);
}
