#include "stay.h"

#include "probing.h"

enum { SHORT_SESSION = 32 }; /* data packets; reports on shorter sessions would be too many */

static enum stay why_no_tail(const struct session *session)
{
    if (session->probing.depth != DEPTH_IDLE)
        return session->stay;
    if (!session->sides[CLIENT].next_depth_probe && !session->sides[SERVER].next_depth_probe)
        return STAY_HEAD;
    if (!session_is_tcp(session))
        return STAY_PARSED;
    return session->probing.pinnable ? STAY_PINNED : STAY_HEAD;
}

static enum stay why_home(const struct home *home, const struct session *session)
{
    const struct server *server = home->server;
    bool has_tail = session_has_tail(session);
    if (session->flags.blocked)
        return STAY_BLOCKED;
    if (session->flags.spread)
        return STAY_SPREADING;
    if (!has_tail &&
        session->sides[CLIENT].inspected + session->sides[SERVER].inspected < SHORT_SESSION)
        return STAY_HEAD;
    if (session->flow.tcp_flags & (FLAG_FIN | FLAG_RST) && session->stay != STAY_BLOCKED)
        return session->stay;
    if (server->spread == SPREAD_NEVER)
        return STAY_SPREAD_OFF;
    if (!server->digest)
        return STAY_RELOADING;
    if (session->probing.eligibility == ELIGIBILITY_STAYS_HOME)
        return STAY_RULE;
    if (session->flow.real.phase == PHASE_UNTRACKED)
        return STAY_IRREGULAR;
    if (!has_tail)
        return why_no_tail(session);
    if (probing_is_encrypted(home, session))
        return STAY_ENCRYPTED;
    if (home_finds_dense(home, session))
        return STAY_SUSPECTS;
    if (home_wants_spreading(home, session))
        return STAY_SPREADING; /* it will spread once its TCP shadow state is steady */
    return home_has_help(home) ? STAY_KEEPS_UP : STAY_ALONE;
}

void stay_report(struct home *home, struct session *session)
{
    enum stay stay = why_home(home, session);
    if (stay == session->stay)
        return;
    home->has_new_block |= stay == STAY_BLOCKED || session->stay == STAY_BLOCKED;
    session->stay = stay;
    set_report_stay(reports_open(&home->reports, session->slot, session->epoch, CAUSE_NONE), stay);
}
