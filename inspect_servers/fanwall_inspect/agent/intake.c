#include "home.h"

enum { ALWAYS_HELD = 512 }; /* a home sheds nothing while it holds fewer packets than this */
#define LEAST_TARGET (20 * MILLISECOND)
#define GREATEST_TARGET SECOND

/* Fragments and the ICMP errors that quote a session do not show its tuple. */
static bool shows_tuple(const uint8_t *shim, const struct packet *packet)
{
    uint8_t protocol = packet->tuple.protocol;
    return !packet->fragment &&
           !(shim_slow(shim) && (protocol == PROTOCOL_ICMP || protocol == PROTOCOL_ICMP6));
}

static void take_over(struct home *home, struct session *session, uint16_t stamped)
{
    session->flags = flags_unpack(stamped);
    session->flags.spread = false;
    session->terminated = session->flags.blocked;
    session->flags.known = true;
    session->stay = STAY_NONE;
    flags_count_adoption(&session->flags);
    home->server->counters.adopted++;
}

static uint32_t *latest_slot(const struct home *home, const struct tuple *tuple)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t words[(sizeof *tuple + 7) / 8] = {0};
    memcpy(words, tuple, sizeof *tuple);
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        hash = (hash ^ hash >> 32 ^ words[i]) * golden_ratio;
    return &home->by_tuple[(hash >> 40) % SLOTS];
}

/* Suricata refuses a SYN on a flow that it holds open, and each retry renews that flow. A session
 * that ended without FIN or RST leaves such a flow, so the next use of its tuple or slot closes
 * it. */
static bool leaves_flow_open(const struct home *home, const struct session *session)
{
    return session->seen.phase == PHASE_ESTABLISHED &&
           *latest_slot(home, &session->tuple) == session->slot;
}

static void take_tuple(struct home *home, struct session *session, const struct tuple *tuple,
                       const struct packet *packet)
{
    session->has_tuple = true;
    session->tuple = *tuple;
    session->vlan = packet->vlan;
    if (!session_is_tcp(session))
        return;
    uint32_t *latest = latest_slot(home, tuple);
    const struct session *old = home->slots[*latest];
    if (old && old != session && packet->segment.flags & FLAG_SYN && old->vlan == session->vlan &&
        memcmp(&old->tuple, tuple, sizeof *tuple) == 0) {
        session->seen = old->seen;
        session->returned = true;
    }
    *latest = session->slot;
}

static struct session *open_session(struct home *home, const uint8_t *shim, uint16_t stamped)
{
    struct session **slot = &home->slots[shim_slot(shim)];
    struct session *old = *slot;
    if (old) {
        old->retired = true;
        old->closing = old->epoch != shim_epoch(shim) && leaves_flow_open(home, old);
        home_advance(home, old);
    }
    struct session *session = *slot = pool_take(&home->sessions);
    if (!session)
        return NULL;
    *session = (struct session){
        .slot = shim_slot(shim),
        .epoch = shim_epoch(shim),
        .flags.known = true,
        .adopting = true,
        .stored_flags = shim_session_flags(shim),
        .active = home->server->now,
        .generation = home->server->generation,
        .term = home->server->term,
        .stay = STAY_HEAD,
    };
    /* After a restart of the switch, the controller restores only the blocked bit. */
    if (flags_unpack(stamped).known || stamped & SESSION_BLOCKED)
        take_over(home, session, stamped);
    return session;
}

/* `tuple` has the client first, and is NULL if the packet does not show it. */
static struct session *find_session(struct home *home, const uint8_t *shim,
                                    const struct tuple *tuple)
{
    struct session *session = home->slots[shim_slot(shim)];
    if (!session || session->epoch != shim_epoch(shim))
        return open_session(home, shim, shim_session_flags(shim));
    /* A restarted controller can reuse an epoch. The stamped flags are then the old session's. */
    if (tuple && session->has_tuple && memcmp(tuple, &session->tuple, sizeof *tuple) != 0)
        return open_session(home, shim, 0);
    if (!flags_is_overtaken(&session->flags, shim_session_flags(shim)))
        return session;

    struct tcp_shadow outdated = session->seen;
    session = open_session(home, shim, shim_session_flags(shim));
    if (session) {
        session->seen = outdated;
        session->returned = true;
    }
    return session;
}

static enum cause why_shed(struct home *home, struct session *session, const struct packet *packet)
{
    uint32_t spare = home->buffers.capacity - home->buffers.used;
    if (!session || session->held >= spare)
        return CAUSE_SERVER_FULL;
    if (!session->first || packet->segment.length == 0)
        return CAUSE_NONE;
    /* Under a CPU cap Suricata works in bursts, and the queue has to bridge its pauses. */
    uint64_t target = smaller(LEAST_TARGET + 2 * home->pause, GREATEST_TARGET);
    uint64_t now = home->server->now;
    bool is_heavy = (uint64_t)session->held * home->holding * 2 >= home->held;
    uint64_t delay = home->held >= ALWAYS_HELD && is_heavy ? now - session->first->arrived : 0;
    return shedder_drops(&session->shedder, now, delay, target) ? CAUSE_SERVER_BEHIND : CAUSE_NONE;
}

static struct held *hold(struct home *home, struct session *session, const uint8_t *frame,
                         size_t length, const struct packet *packet)
{
    const uint8_t *shim = frame + SHIM_AT;
    bool own = shows_tuple(shim, packet);
    struct held *held = pool_take(&home->buffers);
    if (home->buffers.spare)
        memory_prefetch(home->buffers.spare, sizeof *held + length);
    *held = (struct held){
        .session = session,
        .arrived = home->server->now,
        .segment = packet->segment,
        .generation = home->server->generation,
        .fragment_id = packet->fragment_id,
        .length = (uint16_t)length,
        .from = shim_reply(shim),
        .term = home->server->term,
        .tag_bytes = (uint8_t)(packet->ip_at - TYPE_BYTES),
        .own = own,
        .ordinary = packet->ordinary && !shim_slow(shim) && packet->vlan == session->vlan,
        .untrackable = packet->fragment || packet->rerouted ||
                       (own && packet->vlan != session->vlan),
    };
    memcpy(held->frame, frame, length);

    *(session->first ? &session->last->next : &session->first) = held;
    session->last = held;
    if (!session->cursor)
        session->cursor = held;
    home->holding += session->held++ == 0;
    home->held++;
    return held;
}

/* Suricata also decodes headers in tunnels and fragments, so search the whole of such packets. */
static bool has_probe_mark(const struct server *server, const uint8_t *bytes,
                       const struct packet *packet)
{
    size_t from = packet->ordinary ? packet->transport_at + TCP_HEADER_BYTES : packet->ip_at;
    size_t to = packet->ordinary ? packet->end - packet->segment.length : packet->end;
    return to >= from + SECRET_BYTES &&
           memmem(bytes + from, to - from, server->secret, SECRET_BYTES) != NULL;
}

static enum cause why_refused(const struct home *home, const uint8_t *frame, size_t length,
                              const struct packet *packet)
{
    if (length > home->server->longest_frame)
        return CAUSE_OVERSIZE;
    if (!packet || shim_slot(frame + SHIM_AT) >= SLOTS)
        return CAUSE_MALFORMED;
    if (!packet_checksums_hold(frame + PACKET_AT, packet))
        return CAUSE_BAD_CHECKSUM;
    if (has_probe_mark(home->server, frame + PACKET_AT, packet))
        return CAUSE_PROBE_MARK;
    return home->suricata->up ? CAUSE_NONE : CAUSE_SERVER_RESTART;
}

static struct held *admit(struct home *home, const uint8_t *frame, size_t length,
                          const struct packet *packet)
{
    const uint8_t *shim = frame + SHIM_AT;
    enum cause cause = why_refused(home, frame, length, packet);
    if (cause != CAUSE_NONE) {
        drop_count(home, shim, cause);
        return NULL;
    }
    struct tuple tuple = shim_reply(shim) ? tuple_reversed(&packet->tuple) : packet->tuple;
    bool own = shows_tuple(shim, packet);
    struct session *session = find_session(home, shim, own ? &tuple : NULL);
    cause = why_shed(home, session, packet);
    if (cause != CAUSE_NONE) {
        drop_count(home, shim, cause);
        return NULL;
    }
    if (own && !session->has_tuple)
        take_tuple(home, session, &tuple, packet);
    probing_notice_idleness(session, home->server->now - session->active);
    session->active = home->server->now;
    /* A new term means an outage, in which `on_failure: pass` may have let data bypass Suricata. */
    session->outlives_parser |= session->term != home->server->term;
    session->term = home->server->term;
    return hold(home, session, frame, length, packet);
}

void home_receive(struct home *home, const uint8_t *frame, size_t length,
                  const struct packet *packet)
{
    home->server->counters.received++;
    const uint8_t *shim = frame + SHIM_AT;
    uint8_t helper = shim_helper(shim);
    bool awaits = helper > 0 && helper <= MAX_SERVERS && packet && packet_needs_verdict(packet);
    if (awaits)
        waits_make_room(home, helper, shim);
    struct held *held = admit(home, frame, length, packet);
    if (awaits)
        waits_add(home, helper, shim, held);
    if (held && held == held->session->cursor)
        home_advance(home, held->session);
}
