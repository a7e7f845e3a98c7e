#include "slots.h"

#include "advance.h"
#include "striping.h"

/* After this long the slot's tags may have gone round, and no longer tell old from new. */
#define TAGS_COMPARABLE (60 * SECOND)

struct session *slots_find(const struct home *home, const uint8_t *shim)
{
    struct session *session = shim_slot(shim) < SLOTS ? home->slots[shim_slot(shim)] : NULL;
    return session && session->epoch == shim_epoch(shim) ? session : NULL;
}

static uint32_t *latest_slot(const struct home *home, const struct tuple *tuple)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t words[(sizeof *tuple + 7) / 8] = {0};
    memcpy(words, tuple, sizeof *tuple);
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        hash = (hash ^ hash >> 32 ^ words[i]) * golden_ratio;
    return &home->by_tuple[(hash >> 40) % TUPLE_CELLS];
}

/* Suricata refuses a SYN on a flow that it holds open, and each try renews that flow. A session
 * that ended unclosed leaves one behind, which the next use of its tuple or slot closes. */
static bool leaves_flow_open(const struct home *home, const struct session *session)
{
    return session->flow.seen.phase == PHASE_ESTABLISHED &&
           *latest_slot(home, &session->tuple) == session->slot;
}

static void inherit_flow(struct session *session, const struct tcp_shadow *outdated)
{
    session->flow.seen = *outdated;
    session->flow.record = FLOW_OUTDATED;
}

void slots_name(struct home *home, struct session *session, const struct tuple *tuple,
                uint32_t vlan, bool is_syn)
{
    session->tuple = *tuple;
    session->vlan = vlan;
    if (!session_is_tcp(session))
        return;
    uint32_t *latest = latest_slot(home, tuple);
    const struct session *old = home->slots[*latest];
    if (old && old != session && is_syn && old->vlan == vlan &&
        memcmp(&old->tuple, tuple, sizeof *tuple) == 0)
        inherit_flow(session, &old->flow.seen);
    *latest = session->slot;
}

static void take_over(struct home *home, struct session *session, uint16_t stamped)
{
    session->flags = flags_unpack(stamped);
    session->flags.spread = false;
    session->fate = session->flags.blocked ? FATE_DROPPED : FATE_OPEN;
    session->flags.known = true;
    session->stay = STAY_NONE;
    session->screening.is_adopted = true;
    flags_count_adoption(&session->flags);
    home->server->counters.adopted++;
}

static void retire(struct home *home, struct session *old, uint16_t new_epoch)
{
    bool must_close = old->epoch != new_epoch && leaves_flow_open(home, old);
    old->tenure = must_close ? TENURE_CLOSING : TENURE_RETIRED;
    if (old->striping)
        striping_abort(home, old);
    advance_session(home, old);
}

/* `inherited` is the part of the shim's flags that belongs to this session. */
static struct session *open_session(struct home *home, const uint8_t *shim, uint16_t inherited)
{
    struct session **slot = &home->slots[shim_slot(shim)];
    if (*slot)
        retire(home, *slot, shim_epoch(shim));
    struct session *session = *slot = pool_take(&home->sessions);
    if (!session)
        return NULL;
    *session = (struct session){
        .slot = shim_slot(shim),
        .epoch = shim_epoch(shim),
        .last_tag = shim_tag(shim) - 1,
        .flags.known = true,
        .stored_flags = shim_session_flags(shim),
        .active = home->server->now,
        .probing.generation = home->server->generation,
        .term = home->server->term,
        .takeovers = home->server->takeovers,
        .stay = STAY_HEAD,
    };
    /* The controller sets the blocked bit alone for a session whose start no home has judged. */
    if (flags_unpack(inherited).known || inherited & SESSION_BLOCKED)
        take_over(home, session, inherited);
    if (shim_session_flags(shim) & SESSION_STRIPED)
        striping_start(home, session, false);
    return session;
}

/* A restart of the switch loses the count of adoptions. So once the server has lost its sessions,
 * one goes on only if the switch still has this home's flags, and acknowledges nothing unseen. */
static bool was_elsewhere(const struct home *home, const struct session *old, const uint8_t *shim,
                          const struct segment *segment)
{
    uint16_t stamped = shim_session_flags(shim);
    if (old->takeovers != home->server->takeovers || flags_is_overtaken(&old->flags, stamped))
        return true;
    if (old->term == home->server->term)
        return false;
    const struct tcp_shadow *shadow = &old->flow.real;
    return flags_are_foreign(&old->flags, stamped) ||
           (segment && segment->flags & FLAG_ACK && shadow->phase == PHASE_ESTABLISHED &&
            after(segment->ack, shadow->streams[!shim_reply(shim)].next_seq));
}

struct session *slots_claim(struct home *home, const uint8_t *shim, const struct tuple *tuple,
                            const struct segment *segment, bool direct)
{
    uint16_t stamped = shim_session_flags(shim);
    struct session *old = home->slots[shim_slot(shim)];
    if (!old)
        return open_session(home, shim, stamped);
    bool same_epoch = old->epoch == shim_epoch(shim);
    bool same_tuple = !tuple || !old->tuple.version || !memcmp(tuple, &old->tuple, sizeof *tuple);
    if (same_epoch && same_tuple && !was_elsewhere(home, old, shim, segment))
        return old;
    if (!direct && !after(shim_tag(shim), old->last_tag) &&
        home->server->now < old->active + TAGS_COMPARABLE)
        return NULL;
    /* A restarted controller can use an epoch again. The flags are then the old session's. */
    if (!same_epoch || !same_tuple)
        return open_session(home, shim, same_epoch ? 0 : stamped);

    /* The session has been at another home, and has come back. */
    struct tcp_shadow outdated = old->flow.seen;
    uint16_t inherited = flags_unpack(stamped).known ? stamped : stamped | flags_pack(&old->flags);
    if (old->fate != FATE_OPEN)
        inherited |= SESSION_BLOCKED;
    /* The controller changes the flags once a pair's other member has judged the start. */
    bool is_unjudged = stamped == flags_pack(&old->flags) && !old->screening.is_adopted &&
                       old->screening.application == APPLICATION_NONE;
    struct session *session = open_session(home, shim, inherited);
    if (session) {
        inherit_flow(session, &outdated);
        session->screening.is_adopted &= !is_unjudged;
    }
    return session;
}
