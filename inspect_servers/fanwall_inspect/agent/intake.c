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
    session->note = note_unpack(stamped);
    session->note.spread = false;
    session->condemned = session->note.blocked;
    session->note.known = true;
    session->stay = STAY_NONE;
    note_count_adoption(&session->note);
    home->server->counters.adopted++;
}

static struct session *open_session(struct home *home, const uint8_t *shim, uint16_t stamped)
{
    struct session **slot = &home->slots[shim_slot(shim)];
    struct session *old = *slot;
    if (old) {
        old->retired = true;
        home_advance(home, old);
    }
    struct session *session = *slot = pool_take(&home->sessions);
    if (!session)
        return NULL;
    *session = (struct session){
        .slot = shim_slot(shim),
        .epoch = shim_epoch(shim),
        .note.known = true,
        .adopting = true,
        .noted = shim_note(shim),
        .active = home->server->now,
        .era = home->server->era,
        .stay = STAY_HEAD,
    };
    /* After a restart of the switch, the controller restores only the blocked bit. */
    if (note_unpack(stamped).known || stamped & NOTE_BLOCKED)
        take_over(home, session, stamped);
    return session;
}

/* `tuple` has the client first, and is NULL if the packet does not show it. */
static struct session *find_session(struct home *home, const uint8_t *shim,
                                    const struct tuple *tuple)
{
    struct session *session = home->slots[shim_slot(shim)];
    if (!session || session->epoch != shim_epoch(shim))
        return open_session(home, shim, shim_note(shim));
    /* A restarted controller can use an epoch again. The note is then the old session's. */
    if (tuple && session->has_tuple && memcmp(tuple, &session->tuple, sizeof *tuple) != 0)
        return open_session(home, shim, 0);
    if (!note_is_overtaken(&session->note, shim_note(shim)))
        return session;

    struct mirror outdated = session->seen;
    session = open_session(home, shim, shim_note(shim));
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
        .era = home->server->era,
        .length = (uint16_t)length,
        .from = shim_reply(shim),
        .term = home->server->term,
        .tag_bytes = (uint8_t)(packet->ip_at - TYPE_BYTES),
        .own = own,
        .ordinary = packet->ordinary && !shim_slow(shim) && packet->vlan == session->vlan,
        .confuses = packet->fragment || packet->rerouted || (own && packet->vlan != session->vlan),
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

/* Suricata looks for headers inside a tunnel or a fragment too, so there any byte counts. */
static bool bears_mark(const struct server *server, const uint8_t *bytes,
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
    if (bears_mark(home->server, frame + PACKET_AT, packet))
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
    if (own && !session->has_tuple) {
        session->has_tuple = true;
        session->tuple = tuple;
        session->vlan = packet->vlan;
    }
    inquiry_notice_idleness(session, home->server->now - session->active);
    session->active = home->server->now;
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
