#include "adopt.h"

#include "probing.h"

static void send_opening(struct home *home, struct session *session, enum side from,
                         struct segment segment)
{
    struct ticket ticket = {.purpose = FOR_HANDSHAKE, .from = from};
    /* Suricata runs IP-only rules on a side's first packet alone. PROBE_HANDSHAKE bypasses the
     * rules, so use it only for a side that an earlier home has already checked. */
    bool known = session_is_tcp(session) ? session->flags.syn_seen[from] : session->flags.adoptions;
    enum probe question = known || session->flow.twin ? PROBE_HANDSHAKE : PROBE_ALIVE;
    probing_send(home, session, ticket, session->flow.shuns_pass ? PROBE_UNSEEN : question, &segment);
    if (session_is_tcp(session))
        shadow_track(&session->flow.real, from, &segment);
}

void adopt_close_flow(struct home *home, struct session *session)
{
    struct segment reset = shadow_idle_ack(&session->flow.seen, CLIENT);
    reset.flags |= FLAG_RST;
    struct ticket ticket = {.purpose = FOR_CLOSING, .from = CLIENT};
    probing_send(home, session, ticket, PROBE_HANDSHAKE, &reset);
    session->flow.seen.phase = PHASE_UNTRACKED;
}

static struct segment synthetic(const struct session *session, const struct held *next,
                              enum side from, uint8_t flags)
{
    const struct segment *real = &next->segment;
    bool same_side = from == next->from;
    bool is_syn = flags & FLAG_SYN;
    return (struct segment){
        .seq = (same_side ? real->seq : real->ack) - is_syn,
        .ack = flags & FLAG_ACK ? (same_side ? real->ack : real->seq) : 0,
        .window = UINT16_MAX,
        .flags = flags,
        .has_scale = is_syn,
        .scale = session->flags.syn_seen[from] ? session->flags.scale[from] : LARGEST_SCALE,
        .has_timestamp = real->has_timestamp && real->timestamp && real->echo,
        .timestamp = same_side ? real->timestamp : real->echo,
        .echo = flags & FLAG_ACK ? (same_side ? real->echo : real->timestamp) : 0,
    };
}

/* An address's signature would drop each new twin of a UDP flow too, so hide the twin's start from
 * the rules. That rules out every parser, which DNS cannot do without. */
static void move_to_twin(struct home *home, struct session *session)
{
    session->flow.twin = (uint16_t)(UNPARSED_VLAN - 1 - home->twins++ % (UNPARSED_VLAN - 1));
    session->flow.shuns_pass |= session->flow.restart == RESTART_UNREAD;
    if (session->flow.restart == RESTART_FORGIVEN && session->tuple.protocol == PROTOCOL_UDP &&
        session->screening.application != APPLICATION_DNS) {
        send_opening(home, session, CLIENT, (struct segment){0});
        send_opening(home, session, SERVER, (struct segment){0});
    }
    session->flow.restart = RESTART_NONE;
}

/* Suricata takes a SYN with a closed flow's own number for a repeat, and then reads no stream. A
 * made-up SYN has that number if the client has sent no data yet. */
static bool repeats_old_syn(const struct session *session, const struct held *next)
{
    const struct segment *real = &next->segment;
    uint32_t isn = next->from == SERVER ? real->ack - 1 : real->seq - !(real->flags & FLAG_SYN);
    return session->flow.seen.phase >= PHASE_ESTABLISHED && session->flow.seen.isn == isn;
}

static void adopt_tcp(struct home *home, struct session *session, const struct held *next,
                      bool is_outdated)
{
    uint8_t flags = next->segment.flags;
    bool needs_twin = is_outdated && repeats_old_syn(session, next);
    if (is_outdated && session->flow.seen.phase == PHASE_ESTABLISHED)
        adopt_close_flow(home, session); /* a SYN starts a new flow only once the old is closed */
    if (needs_twin)
        move_to_twin(home, session);
    if (flags & FLAG_SYN && next->from == CLIENT)
        return;
    if (!(flags & FLAG_ACK)) {
        /* Wait for an ACK, which gives both sides' sequence numbers. */
        session->flow.record = FLOW_ABSENT;
        return;
    }
    if (!session->flags.syn_seen[CLIENT] && session->flags.adoptions == 0)
        home->server->counters.adopted++; /* its first home, yet it is already midstream */
    send_opening(home, session, CLIENT, synthetic(session, next, CLIENT, FLAG_SYN));
    if (flags & FLAG_SYN)
        return;
    session->flow.outlives_parser = true;
    send_opening(home, session, SERVER, synthetic(session, next, SERVER, FLAG_SYN | FLAG_ACK));
    send_opening(home, session, CLIENT, synthetic(session, next, CLIENT, FLAG_ACK));
    send_opening(home, session, SERVER, synthetic(session, next, SERVER, FLAG_ACK));
}

void adopt_session(struct home *home, struct session *session, const struct held *next)
{
    bool is_outdated = session->flow.record == FLOW_OUTDATED;
    session->flow.record = FLOW_OPEN;
    if (session_is_tcp(session))
        adopt_tcp(home, session, next, is_outdated);
    else if (session->tuple.protocol == PROTOCOL_UDP && next->from == SERVER && !is_outdated)
        send_opening(home, session, CLIENT, (struct segment){0}); /* the client must send first */
}

void adopt_again(struct home *home, struct session *session)
{
    if (session->flow.restart)
        move_to_twin(home, session);
    probing_forget(session);
    session->flow.real = session->flow.seen = (struct tcp_shadow){0};
    session->flow.lagging = false;
    session->flow.record = FLOW_ABSENT;
    for (struct held *held = session->queue.first; held; held = held->next)
        if (held->state == STATE_RETRY || held->state == STATE_SKIPPED)
            held->state = STATE_QUEUED;
    session->cursor = session->queue.first;
}

/* Suricata detects a protocol only in each side's first datagram, so an empty one rules out every
 * parser. The twin flow may have timed out since its last use, so open it each time. */
void adopt_unparsed(struct home *home, struct session *session, enum side from)
{
    for (enum side side = CLIENT; side <= SERVER; side++) {
        struct ticket ticket = {.purpose = FOR_NOTHING, .from = side, .unparsed = true};
        if (side <= from || session->sides[side].rules_passed)
            probing_send(home, session, ticket,
                         session->sides[side].rules_passed ? PROBE_HANDSHAKE : PROBE_ALIVE, NULL);
    }
}
