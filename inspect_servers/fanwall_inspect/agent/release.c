#include "release.h"

#include "depart.h"
#include "drop.h"
#include "probing.h"
#include "stay.h"
#include "striping.h"
#include "tunnels.h"

/* A change to any other flag can wait for the next packet that the home itself releases. */
enum { URGENT_FLAGS = SESSION_BLOCKED | SESSION_SPREAD | SESSION_STRIPED | SESSION_UNFILTERED };

static void update_flags(struct home *home, struct session *session)
{
    struct session_flags *flags = &session->flags;
    flags->blocked |= session->fate != FATE_OPEN;
    flags->spread = !flags->blocked && session->tenure == TENURE_CURRENT &&
                    probing_allows_skipping(home, session) && home_wants_spreading(home, session);
    if (flags->spread && !session->striping)
        striping_start(home, session, true);
    flags->unfiltered = flags->spread && probing_is_encrypted(home, session);
    flags->striped = session->striping != NULL;
}

static void send_flags(struct home *home, struct session *session, uint16_t flags)
{
    struct server *server = home->server;
    uint8_t *shim =
        message_to(server, KIND_SET_FLAGS, server->id, session->slot, session->epoch, 0);
    set_shim_session_flags(shim, flags);
    message_send(server, 0);
    session->stored_flags = flags;
}

static enum cause why_withheld(struct home *home, const struct held *held)
{
    const struct session *session = held->session;
    if (held->cause != CAUSE_NONE)
        return held->cause;
    if (held->term != home->server->term)
        return CAUSE_STALE;
    if (held->state != STATE_REJECT &&
        (session->fate != FATE_OPEN || tunnels_is_banned(home, held)))
        return CAUSE_BLOCKED_EARLIER;
    return CAUSE_NONE;
}

static void settle(struct home *home, struct session *session, struct held *held)
{
    enum cause cause = held->state == STATE_DISCARDED ? CAUSE_NONE : why_withheld(home, held);
    if (cause == CAUSE_BLOCKED_EARLIER && session->screening.refusal) {
        cause = session->screening.refusal;
        session->screening.refusal = CAUSE_NONE;
    }
    if (cause != CAUSE_NONE) {
        if (held->frame && held->term == home->server->term)
            drop_answer(home, held, cause);
        if (held->frame)
            session->stored_flags = shim_session_flags(held->frame + SHIM_AT);
        held_discard(home, held, cause);
        if (cause == CAUSE_BLOCKED_EARLIER && session->fate != FATE_OPEN) /* reports can be lost */
            set_report_stay(reports_open(&home->reports, session->slot, session->epoch, cause),
                            STAY_BLOCKED);
    }
    depart_add(home, held);
}

void release_packets(struct home *home, struct session *session)
{
    update_flags(home, session);
    struct queue *queue = &session->queue;
    while (queue->first && queue->first->state >= STATE_SKIPPED) {
        struct held *held = queue_pop(queue);
        if (session->cursor == held)
            session->cursor = queue->first;
        if (queue->first && queue->first->frame && queue->first->state >= STATE_SKIPPED)
            memory_prefetch(queue->first->frame, queue->first->length);
        settle(home, session, held);
    }
    if (session->striping)
        depart_proceed(home, session);

    if (session->tenure != TENURE_CURRENT || session->term != home->server->term)
        return; /* the flags in the switch may now be another session's, or another home's */
    uint16_t flags = flags_pack(&session->flags);
    if ((flags ^ session->stored_flags) & URGENT_FLAGS)
        send_flags(home, session, flags);
    stay_report(home, session);
}
