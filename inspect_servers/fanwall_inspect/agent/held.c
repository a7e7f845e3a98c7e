#include "held.h"

#include "home.h"

struct held *held_new(struct home *home, struct session *session, uint32_t tag)
{
    struct held *held = pool_take(&home->packets);
    if (!held)
        return NULL;
    *held = (struct held){
        .session = session,
        .arrived = home->server->now,
        .tag = tag,
        .generation = home->server->generation,
        .term = home->server->term,
    };
    home->holding += session->held++ == 0;
    return held;
}

bool held_take_buffer(struct home *home, struct held *held)
{
    /* A session may use no more buffers than remain free, so it cannot crowd out the others. */
    if (held->session->buffers >= pool_spare(&home->buffers))
        return false;
    held->frame = pool_take(&home->buffers);
    held->session->buffers++;
    return true;
}

static void give_buffer(struct home *home, struct held *held)
{
    if (!held->frame)
        return;
    pool_give(&home->buffers, held->frame);
    held->frame = NULL;
    held->session->buffers--;
}

void held_free(struct home *home, struct held *held)
{
    held_detach(home, held);
    give_buffer(home, held);
    held->session->held -= 1 + held->run.followers;
    home->holding -= held->session->held == 0;
    pool_give(&home->packets, held);
}

void held_follow(struct home *home, struct held *first, struct held *held)
{
    first->run.followers++;
    pool_give(&home->packets, held);
}

/* A session's successive tags use successive cells, which keeps them in the CPU's cache. */
static struct held **first_alike(struct home *home, const struct session *session, uint32_t tag)
{
    return &home->index[(session->slot * GOLDEN_RATIO + tag) % INDEX_CELLS];
}

static struct held **link_to(struct home *home, const struct session *session, uint32_t tag)
{
    struct held **link = first_alike(home, session, tag);
    while (*link && ((*link)->tag != tag || (*link)->session != session))
        link = &(*link)->next_alike;
    return link;
}

void held_index(struct home *home, struct held *held)
{
    struct held **first = first_alike(home, held->session, held->tag);
    held->next_alike = *first;
    *first = held;
}

struct held *held_find(struct home *home, const struct session *session, uint32_t tag)
{
    return *link_to(home, session, tag);
}

struct held *held_unindex(struct home *home, const struct session *session, uint32_t tag)
{
    struct held **link = link_to(home, session, tag);
    struct held *held = *link;
    if (held)
        *link = held->next_alike;
    return held;
}

void held_detach(struct home *home, struct held *held)
{
    if (held->recalled)
        held_unindex(home, held->session, held->tag);
    held->recalled = false;
    held->helper = 0;
}

void held_discard(struct home *home, struct held *held, enum cause cause)
{
    const struct session *session = held->session;
    if (held->state != STATE_REJECT) {
        home_count_drops(home, session->slot, session->epoch, cause, held->copy, 1);
        home->held--;
    }
    if (held->recalled)
        held_detach(home, held);
    give_buffer(home, held);
    held->state = STATE_DISCARDED;
}
