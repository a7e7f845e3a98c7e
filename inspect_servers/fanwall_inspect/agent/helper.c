#include "helper.h"

/* A message costs the home as much as dozens of records, so an unfinished stripe waits for more. */
#define RECORDS_DELAY (2 * MILLISECOND)
#define REMINDER_DELAY (500 * MILLISECOND)
#define LONGEST_WAIT SECOND /* for the prefilter; the home then gets the packet unjudged */

static void forward_frame(struct server *server, const uint8_t *frame, size_t length,
                          enum verdict verdict, bool recalled)
{
    /* Of a frame that is too long, the home needs only enough to see that it is. */
    size_t packet_bytes = smaller(length, server->longest_frame + 1) - PACKET_AT;
    uint8_t *shim = message_begin(server, KIND_FORWARD, 0);
    memcpy(shim - SHIM_AT, frame, PACKET_AT);
    set_shim_kind(shim, KIND_FORWARD);
    uint8_t *body = message_body(shim);
    set_forward_verdict(body, verdict);
    set_forward_recalled(body, recalled);
    memcpy(body + FORWARD_BYTES, frame + PACKET_AT, packet_bytes);
    message_send(server, FORWARD_BYTES + packet_bytes);
}

void helper_forward(struct helper *helper, struct stripe *stripe, uint64_t places,
                    enum verdict verdict, bool recalled)
{
    EACH_PLACE(place, places) {
        const struct kept *kept = stripe->packets[place];
        forward_frame(helper->server, kept->frame, kept->length, verdict, recalled);
    }
    stripe_free_packets(&helper->stripes, stripe, places);
}

static void write_record(uint8_t *record, const struct stripe *stripe, uint64_t place)
{
    const struct kept *kept = stripe->packets[place];
    memset(record, 0, RECORD_BYTES);
    set_record_seq(record, kept->segment.seq);
    set_record_ack(record, kept->segment.ack);
    set_record_timestamp(record, kept->segment.timestamp);
    set_record_length(record, kept->segment.length);
    set_record_window(record, kept->segment.window);
    set_record_place(record, (uint8_t)place);
    set_record_clean(record, stripe->clean >> place & 1);
    set_record_has_timestamp(record, kept->segment.has_timestamp);
    set_record_reply(record, shim_reply(kept->frame + SHIM_AT));
}

static uint8_t *begin_records(struct server *server, const struct stripe *stripe, uint32_t place)
{
    const struct stripe_name *name = &stripe->name;
    const struct kept *first = stripe->packets[place];
    uint8_t *shim =
        message_to(server, KIND_RECORDS, name->home, name->slot, name->epoch, name->start + place);
    set_shim_session_flags(shim, stripe->session_flags);
    set_shim_copy(shim, shim_copy(first->frame + SHIM_AT));
    set_shim_reason(shim, shim_profile(first->frame + SHIM_AT));
    uint8_t *body = message_body(shim);
    set_records_digest(body, server->digest);
    memcpy(body + RECORDS_CLIENT_AT, stripe->tuple.address, sizeof stripe->tuple.address);
    set_records_client_port(body, stripe->tuple.port[0]);
    set_records_server_port(body, stripe->tuple.port[1]);
    set_records_version(body, stripe->tuple.version);
    set_records_protocol(body, stripe->tuple.protocol);
    set_records_vlan(body, stripe->vlan);
    uint64_t age = (server->now - first->arrived) / MILLISECOND;
    set_records_age(body, (uint16_t)smaller(age, UINT16_MAX));
    return body;
}

static void send_records(struct server *server, struct stripe *stripe, uint64_t places,
                         bool is_reminder)
{
    size_t room = (server->longest_frame - MESSAGE_AT - RECORDS_BYTES) / RECORD_BYTES;
    stripe->unrecorded &= ~places;
    while (places) {
        uint8_t *body = begin_records(server, stripe, (uint32_t)__builtin_ctzll(places));
        size_t count = 0;
        for (; places && count < room; places &= places - 1, count++)
            write_record(body + RECORDS_BYTES + count * RECORD_BYTES, stripe,
                         (uint64_t)__builtin_ctzll(places));
        set_records_count(body, (uint8_t)count);
        set_records_reminder(body, is_reminder);
        message_send(server, RECORDS_BYTES + count * RECORD_BYTES);
        stripe->recorded_at = server->now;
    }
}

void helper_send_records(struct helper *helper, struct stripe *stripe, uint64_t places)
{
    send_records(helper->server, stripe, places, false);
}

void helper_remind_homes(struct helper *helper)
{
    EACH_STRIPE(stripe, &helper->stripes) {
        uint64_t recorded = stripe->held & ~stripe->unrecorded;
        if (recorded && helper->server->now >= stripe->recorded_at + REMINDER_DELAY)
            send_records(helper->server, stripe, place_bit(63 - __builtin_clzll(recorded)), true);
    }
}

/* The home can use no record that lies beyond a packet that still waits for the prefilter. */
static uint64_t ready_records(const struct stripe *stripe)
{
    return stripe->unrecorded & (stripe->waiting - 1) & ~stripe->waiting;
}

static void finish_packet(struct helper *helper, struct stripe *stripe)
{
    if (stripe->is_complete && !stripe->waiting)
        helper_send_records(helper, stripe, stripe->unrecorded);
    else if (helper->records_due == NEVER)
        helper->records_due = helper->server->now + RECORDS_DELAY;
    stripe_tidy(&helper->stripes, stripe);
}

void helper_receive(struct helper *helper, const uint8_t *frame, size_t length)
{
    struct server *server = helper->server;
    const uint8_t *shim = frame + SHIM_AT;
    server->counters.carried++;
    struct packet packet;
    if (server_parse(server, frame + PACKET_AT, length - PACKET_AT, &packet) != CAUSE_NONE ||
        !packet.ordinary || shim_slow(shim)) {
        forward_frame(server, frame, length, VERDICT_NONE, false);
        return;
    }
    bool needs_verdict =
        packet.segment.length > 0 && !(shim_session_flags(shim) & SESSION_UNFILTERED);
    struct stripe *stripe = stripes_keep(&helper->stripes, frame, length, &packet);
    if (!stripe) {
        forward_frame(server, frame, length, needs_verdict ? VERDICT_UNJUDGED : VERDICT_NONE,
                      false);
    } else if (needs_verdict) {
        stripe_set_waiting(&helper->stripes, stripe, stripe->waiting | place_bit(shim_tag(shim)));
    } else {
        helper->finished++;
        finish_packet(helper, stripe);
    }
}

static enum verdict judge(struct helper *helper, const struct stripe *stripe,
                          const struct kept *kept)
{
    struct server *server = helper->server;
    if (!server->prefilter || server->now > kept->arrived + LONGEST_WAIT)
        return VERDICT_UNJUDGED;
    server->counters.helped++;
    helper->finished++;
    return server_prefilter(server, &stripe->tuple, kept->frame, kept->payload_at,
                            kept->segment.length);
}

void helper_prefilter(struct helper *helper, unsigned most)
{
    for (; most > 0 && helper_awaits_prefilter(helper); most--) {
        struct stripe *stripe = TAILQ_FIRST(&helper->stripes.waiting);
        uint32_t place = (uint32_t)__builtin_ctzll(stripe->waiting);
        stripe_set_waiting(&helper->stripes, stripe, stripe->waiting & ~place_bit(place));
        enum verdict verdict = judge(helper, stripe, stripe->packets[place]);
        if (verdict == VERDICT_CLEAN)
            stripe->clean |= place_bit(place);
        else
            helper_forward(helper, stripe, place_bit(place), verdict, false);
        finish_packet(helper, stripe);
    }
}

static void send_ready_records(struct helper *helper)
{
    helper->records_due = NEVER;
    EACH_STRIPE(stripe, &helper->stripes)
        helper_send_records(helper, stripe, ready_records(stripe));
}

void helper_settle(struct helper *helper)
{
    if (helper->server->now >= helper->records_due)
        send_ready_records(helper);
}

void helper_forget_verdicts(struct helper *helper)
{
    send_ready_records(helper);
    EACH_STRIPE(stripe, &helper->stripes)
        stripe->clean = 0;
}
