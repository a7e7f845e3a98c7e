#include "striping.h"

#include "depart.h"
#include "merge.h"

/* By then no frame that asks the switch to spread the session can still be on its way there. */
#define SETTLING_TIME (2 * SECOND)

void striping_start(struct home *home, struct session *session, bool synced)
{
    session->striping = pool_take(&home->stripings); /* there is one for each slot */
    *session->striping = (struct striping){
        .session = session,
        .term = home->server->term,
        .spread_at = home->server->now,
        .merge.state = synced ? MERGE_IN_ORDER : MERGE_UNSYNCED,
        .merge.expected = session->last_tag + 1,
    };
}

static void set_listed(struct home *home, struct striping *striping, bool is_listed)
{
    if (is_listed && !striping->is_listed)
        LIST_INSERT_HEAD(&home->busy, striping, among_busy);
    else if (!is_listed && striping->is_listed)
        LIST_REMOVE(striping, among_busy);
    striping->is_listed = is_listed;
}

static void end(struct home *home, struct session *session)
{
    set_listed(home, session->striping, false);
    pool_give(&home->stripings, session->striping);
    session->striping = NULL;
}

/* The packets in the queue go too, because they could overtake a run that is already ordered. */
static void abandon(struct home *home, struct session *session)
{
    merge_abandon(home, session);
    depart_abandon(home, session);
    for (struct held *held = session->queue.first; held; held = held->next) {
        held_detach(home, held);
        held->cause = held->cause ? held->cause : CAUSE_STALE;
    }
}

void striping_abort(struct home *home, struct session *session)
{
    abandon(home, session);
    end(home, session);
}

void striping_refresh(struct home *home, struct session *session)
{
    struct striping *striping = session->striping;
    if (striping->term != home->server->term)
        abandon(home, session);
    striping->term = home->server->term;
    set_listed(home, striping, session->held > 0);
}

static bool is_over(const struct home *home, const struct session *session, uint32_t tag)
{
    const struct striping *striping = session->striping;
    if (home->server->now < striping->spread_at + SETTLING_TIME || striping->departures.first ||
        striping->merge.state != MERGE_IN_ORDER || striping->merge.expected != tag)
        return false;
    return session->held == session->buffers; /* so every packet's bytes are here */
}

bool striping_expects(struct home *home, struct session *session, uint32_t tag, uint16_t stamped,
                      bool direct)
{
    if (!session->striping && !direct && after(tag, session->last_tag))
        striping_start(home, session, false);
    if (!session->striping)
        return direct;
    if (stamped & SESSION_SPREAD || session->flags.spread)
        session->striping->spread_at = home->server->now;
    if (direct && is_over(home, session, tag)) {
        end(home, session);
        return true;
    }

    const struct merge *merge = &session->striping->merge;
    if (merge->state != MERGE_UNSYNCED && tag - merge->expected >= MERGE_WINDOW) {
        if (!direct && before(tag, merge->expected))
            return false;
        abandon(home, session); /* as after a restart of the switch */
    }
    if (merge->state == MERGE_UNSYNCED)
        merge_sync(home, session, tag);
    return !held_find(home, session, tag);
}
