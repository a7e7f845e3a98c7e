#include "intake.h"

#include "advance.h"
#include "depart.h"
#include "merge.h"
#include "probing.h"
#include "slots.h"
#include "striping.h"

/* A packet with its bytes. A helper's FORWARD has a header between the shim and the packet. */
struct arrival {
    const uint8_t *frame;
    const uint8_t *bytes; /* from the VLAN tag or type on */
    size_t length;
    bool direct; /* straight from the switch */
    uint8_t verdict;
    struct packet packet;
};

static enum cause parse(const struct home *home, struct arrival *arrival)
{
    enum cause cause =
        server_parse(home->server, arrival->bytes, arrival->length, &arrival->packet);
    if (cause == CAUSE_NONE && shim_slot(arrival->frame + SHIM_AT) >= SLOTS)
        return CAUSE_MALFORMED;
    return cause == CAUSE_NONE && !home->suricata->up ? CAUSE_SERVER_RESTART : cause;
}

/* Fragments, and the ICMP errors that quote a session, do not show its tuple. */
static bool shows_tuple(const uint8_t *shim, const struct packet *packet)
{
    uint8_t protocol = packet->tuple.protocol;
    return !packet->fragment &&
           !(shim_slow(shim) && (protocol == PROTOCOL_ICMP || protocol == PROTOCOL_ICMP6));
}

static void notice_activity(struct home *home, struct session *session, const uint8_t *shim)
{
    if (session->screening.profile != shim_profile(shim))
        session->screening.generation = 0;
    session->screening.profile = shim_profile(shim);
    probing_notice_idleness(session, home->server->now - session->active);
    session->active = home->server->now;
    /* While the server counted as dead, `on_failure: pass` may have let data by. */
    session->flow.outlives_parser |= session->term != home->server->term;
    session->term = home->server->term;
}

static bool store(struct home *home, struct held *held, const struct arrival *arrival)
{
    const uint8_t *shim = arrival->frame + SHIM_AT;
    const struct packet *packet = &arrival->packet;
    if (!held_take_buffer(home, held))
        return false;
    if (home->buffers.spare)
        memory_prefetch(home->buffers.spare, PACKET_AT + arrival->length);
    memcpy(held->frame, arrival->frame, PACKET_AT);
    memcpy(held->frame + PACKET_AT, arrival->bytes, arrival->length);
    bool same_vlan = packet->vlan == held->session->vlan;
    held->length = (uint16_t)(PACKET_AT + arrival->length);
    held->payload_at = PACKET_AT + packet_payload_at(packet);
    held->segment = packet->segment;
    held->fragment_id = packet->fragment_id;
    held->from = shim_reply(shim);
    held->tag_bytes = (uint8_t)(packet->ip_at - TYPE_BYTES);
    held->own = shows_tuple(shim, packet);
    uint8_t protocol = packet->tuple.protocol;
    held->is_foreign = packet->fragment && protocol != PROTOCOL_TCP && protocol != PROTOCOL_UDP;
    held->ordinary = packet->ordinary && !shim_slow(shim) && same_vlan;
    held->untrackable = packet->fragment || packet->rerouted || (held->own && !same_vlan);
    return true;
}

static struct session *claim_for_packet(struct home *home, const struct arrival *arrival)
{
    const uint8_t *shim = arrival->frame + SHIM_AT;
    const struct packet *packet = &arrival->packet;
    struct tuple tuple = shim_reply(shim) ? tuple_reversed(&packet->tuple) : packet->tuple;
    bool own = shows_tuple(shim, packet);
    struct session *session =
        slots_claim(home, shim, own ? &tuple : NULL, own ? &packet->segment : NULL, arrival->direct);
    if (session && own && !session->tuple.version)
        slots_name(home, session, &tuple, packet->vlan, packet->segment.flags & FLAG_SYN);
    if (session)
        notice_activity(home, session, shim);
    return session;
}

static bool expects(struct home *home, struct session *session, const uint8_t *shim, uint32_t tag,
                    bool direct)
{
    if (!striping_expects(home, session, tag, shim_session_flags(shim), direct))
        return false;
    session->last_tag = direct ? tag : later(session->last_tag, tag);
    return true;
}

/* The shim's session, if a packet of it has come since the server was last declared dead. */
static struct session *find_current(const struct home *home, const uint8_t *shim)
{
    struct session *session = slots_find(home, shim);
    return session && session->term == home->server->term ? session : NULL;
}

/* A new term reaches the home behind all that the switch sent it, but may overtake what comes by
 * way of a helper. Adopting such a packet's session would give that session two homes. */
static bool may_have_moved(const struct home *home, const uint8_t *shim)
{
    return home->wary_ticks > 0 && !find_current(home, shim);
}

/* A session with a gap in its tags must not fill the home with later ones. A record that finds no
 * room is not lost: its helper repeats it when asked about the gap. */
static bool has_room(const struct home *home, const struct session *session, uint32_t tag)
{
    return !session->striping || session->held < pool_spare(&home->packets) ||
           (pool_spare(&home->packets) > 0 &&
            tag - session->striping->merge.expected < STRIPE_PACKETS);
}

static void take_packet(struct home *home, struct arrival *arrival)
{
    const uint8_t *shim = arrival->frame + SHIM_AT;
    enum cause cause = parse(home, arrival);
    struct session *session = NULL;
    if (arrival->direct || !may_have_moved(home, shim))
        session = cause ? slots_find(home, shim) : claim_for_packet(home, arrival);
    if (session && session->striping)
        striping_refresh(home, session);
    bool is_expected = session && expects(home, session, shim, shim_tag(shim), arrival->direct);
    bool fits = is_expected && has_room(home, session, shim_tag(shim));
    struct held *held = fits ? held_new(home, session, shim_tag(shim)) : NULL;
    home->server->counters.received++;
    if (!held) {
        enum cause otherwise = is_expected || arrival->direct ? CAUSE_SERVER_FULL : CAUSE_STALE;
        home_count_drops(home, shim_slot(shim), shim_epoch(shim), cause ? cause : otherwise,
                         shim_copy(shim), 1);
        return;
    }
    home->held++;
    held->copy = shim_copy(shim);
    held->verdict = arrival->verdict;
    if (cause || !store(home, held, arrival))
        held_discard(home, held, cause ? cause : CAUSE_SERVER_FULL);
    bool waits_behind_others = session->cursor && !session->striping;
    advance_add(home, held);
    if (!waits_behind_others)
        advance_session(home, session);
}

void intake_packet(struct home *home, const uint8_t *frame, size_t length)
{
    struct arrival arrival = {frame, frame + PACKET_AT, length - PACKET_AT, .direct = true};
    take_packet(home, &arrival);
}

static void take_recalled(struct home *home, struct arrival *arrival)
{
    const uint8_t *shim = arrival->frame + SHIM_AT;
    struct session *session = slots_find(home, shim);
    struct held *held = session ? held_find(home, session, shim_tag(shim)) : NULL;
    if (!held || !held->recalled)
        return;
    held_detach(home, held);
    if (parse(home, arrival) != CAUSE_NONE)
        held->cause = CAUSE_HELPER_LOST;
    else if (!store(home, held, arrival))
        held->cause = CAUSE_SERVER_FULL;
    session->striping->recall = home_retry(home);
    advance_session(home, session);
}

static void take_forward(struct home *home, const uint8_t *frame, size_t length)
{
    const uint8_t *body = frame + MESSAGE_AT;
    struct arrival arrival = {frame, body + FORWARD_BYTES, length - MESSAGE_AT - FORWARD_BYTES,
                              .verdict = forward_verdict(body) == VERDICT_CLEAN
                                             ? VERDICT_NONE /* only a record's digest is checked */
                                             : forward_verdict(body)};
    if (forward_recalled(body))
        take_recalled(home, &arrival);
    else
        take_packet(home, &arrival);
}

static struct session *claim_for_records(struct home *home, const uint8_t *shim,
                                         const uint8_t *body)
{
    struct tuple tuple = {
        .port = {records_client_port(body), records_server_port(body)},
        .version = records_version(body),
        .protocol = records_protocol(body),
    };
    memcpy(tuple.address, body + RECORDS_CLIENT_AT, sizeof tuple.address);
    if (!home->suricata->up || shim_slot(shim) >= SLOTS ||
        (tuple.version != 4 && tuple.version != 6))
        return NULL;
    struct session *session = slots_claim(home, shim, &tuple, NULL, false);
    if (session && !session->tuple.version)
        slots_name(home, session, &tuple, records_vlan(body), false);
    return session;
}

static struct segment segment_of(const struct session *session, const uint8_t *record)
{
    return (struct segment){
        .seq = record_seq(record),
        .ack = record_ack(record),
        .timestamp = record_timestamp(record),
        .length = record_length(record),
        .window = record_window(record),
        .flags = session_is_tcp(session) ? FLAG_ACK : 0,
        .has_timestamp = record_has_timestamp(record),
    };
}

static void take_records(struct home *home, const uint8_t *shim, const uint8_t *body, size_t length)
{
    struct server *server = home->server;
    if (length < RECORDS_BYTES || records_count(body) > (length - RECORDS_BYTES) / RECORD_BYTES ||
        !(home_helpers(home) & server_bit(shim_helper(shim))) || may_have_moved(home, shim))
        return;
    /* A reminder may be from before the session moved away, so it is no reason to adopt it. */
    struct session *session = records_reminder(body) ? find_current(home, shim)
                                                     : claim_for_records(home, shim, body);
    if (!session)
        return;
    if (session->striping)
        striping_refresh(home, session);
    bool same_rules = records_digest(body) == server->digest;
    uint64_t arrived = server->now - smaller(records_age(body) * MILLISECOND, server->now);
    for (size_t i = 0; i < records_count(body); i++) {
        const uint8_t *record = body + RECORDS_BYTES + i * RECORD_BYTES;
        uint32_t tag = stripe_start(shim_tag(shim)) + record_place(record) % STRIPE_PACKETS;
        if (!expects(home, session, shim, tag, false) || !has_room(home, session, tag))
            continue;
        notice_activity(home, session, shim); /* not for a repetition, which would hide idleness */
        struct held *held = held_new(home, session, tag);
        held->arrived = arrived;
        held->segment = segment_of(session, record);
        held->helper = shim_helper(shim);
        held->verdict = !record_clean(record) ? VERDICT_NONE
                        : same_rules          ? VERDICT_CLEAN
                                              : VERDICT_UNJUDGED;
        held->from = record_reply(record);
        held->copy = shim_copy(shim);
        held->own = true;
        held->ordinary = records_vlan(body) == session->vlan;
        server->counters.received++;
        home->held++;
        advance_add(home, held);
    }
    /* Helpers' releases store no flags, so the home repeats them while records show old ones. */
    session->stored_flags = shim_session_flags(shim);
    advance_session(home, session);
}

void intake_message(struct home *home, const uint8_t *frame, size_t length)
{
    const uint8_t *shim = frame + SHIM_AT;
    const uint8_t *body = frame + MESSAGE_AT;
    struct session *session = slots_find(home, shim);
    if (shim_kind(shim) == KIND_RECORDS) {
        take_records(home, shim, body, length - MESSAGE_AT);
    } else if (shim_kind(shim) == KIND_FORWARD) {
        take_forward(home, frame, length);
    } else if (session && session->striping) {
        if (shim_kind(shim) == KIND_DONE)
            depart_take_done(home, session, shim_tag(shim));
        else
            merge_take_answer(session, shim, body);
        advance_session(home, session);
    }
}
