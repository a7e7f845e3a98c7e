/* State that the home and helper roles share: the time, the switch link, rules and roster. */
#ifndef FANWALL_SERVER_H
#define FANWALL_SERVER_H

#include "packet.h"
#include "prefilter.h"
#include "profiles.h"
#include "ring.h"
#include "headers.h"
#include "tcp_shadow.h"
#include "workers.h"

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)
#define TICK (HEARTBEAT_INTERVAL_MS * MILLISECOND)
#define NEVER UINT64_MAX

/* A helper never releases a packet that it has held for longer than this. */
#define LEASE (10 * SECOND)

enum {
    SHIM_AT = ETHERNET_BYTES,
    PACKET_AT = SHIM_AT + SHIM_BYTES, /* where the packet's VLAN tags or EtherType start */
    MESSAGE_AT = PACKET_AT + TYPE_BYTES,
    SHORTEST_FRAME = 60,
    STRIPE_PACKETS = 1 << STRIPE_BITS,
};

/* heartbeat_h in messages.p4 describes these. */
struct counters {
    uint64_t received, released, dropped, shed, inspected, spread, helped, adopted, suspect, late;
    uint64_t cleared, offloaded, carried, abandoned, names_lost;
    uint64_t challenged, proofs, bad_proofs, vouched, unfit;
    uint64_t causes[CAUSES];
};

struct server {
    uint64_t now; /* nanoseconds, monotonic */
    struct ring *link;
    uint32_t longest_frame; /* on the link, shim included */
    struct workers workers;
    uint8_t secret[SECRET_BYTES];

    uint64_t digest;             /* 0 while the rules are changing */
    struct prefilter *prefilter; /* of those rules; NULL while the digest is 0 */
    uint32_t generation;         /* of the rule set: counts changes of the digest */

    struct profiles *profiles;    /* NULL until the controller has sent some */
    uint32_t profiles_generation; /* counts their changes */

    uint8_t id; /* 0 until the controller's first roster assigns one */
    uint8_t helpers;
    uint8_t term;
    uint8_t helper_term;
    uint32_t trusted;   /* a server_bit for each helper whose releases the switch accepts */
    uint64_t fenced_at; /* when one last lost that trust */
    enum spread spread;
    uint32_t takeover;  /* the controller's number for its latest takeover from a pair's peer */
    uint16_t takeovers; /* counts them */

    struct counters counters;
};

/* A server's bit, in a set of servers. The id 0 stands for none, and has no bit. */
static inline uint32_t server_bit(uint8_t id)
{
    return (uint32_t)(UINT64_C(1) << id >> 1);
}

/* The switch puts a session's profile where a punt has its reason. */
static inline uint8_t shim_profile(const uint8_t *shim)
{
    return shim_reason(shim);
}

static inline uint32_t stripe_start(uint32_t tag)
{
    return tag - tag % STRIPE_PACKETS;
}

/* A tag's bit, in a set of a stripe's packets. */
static inline uint64_t place_bit(uint32_t tag)
{
    return UINT64_C(1) << tag % STRIPE_PACKETS;
}

/* Parses a packet from its VLAN tag or type on. Returns why it is unfit to inspect, if it is. */
enum cause server_parse(const struct server *server, const uint8_t *bytes, size_t length,
                        struct packet *out);

/* The prefilter's verdict on the payload of a session's frame, which starts with its shim. */
enum verdict server_prefilter(const struct server *server, const struct tuple *session,
                              const uint8_t *frame, size_t payload_at, size_t length);

/* Starts a frame for the switch, zeroed up to `body_bytes` of body, and returns its shim. */
static inline uint8_t *message_begin(struct server *server, enum kind kind, size_t body_bytes)
{
    uint8_t *frame = ring_reserve(server->link);
    memset(frame, 0, larger(MESSAGE_AT + body_bytes, SHORTEST_FRAME));
    set_shim_ether_type(frame + SHIM_AT, TYPE_SHIM);
    set_shim_kind(frame + SHIM_AT, kind);
    set_type_value(frame + PACKET_AT, TYPE_MESSAGE);
    return frame + SHIM_AT;
}

/* Starts a message to a server about a session, and returns its shim. */
static inline uint8_t *message_to(struct server *server, enum kind kind, uint8_t addressee,
                                  uint32_t slot, uint16_t epoch, uint32_t tag)
{
    uint8_t *shim = message_begin(server, kind, 0);
    set_shim_home(shim, addressee);
    set_shim_helper(shim, server->id);
    set_shim_slot(shim, slot);
    set_shim_epoch(shim, epoch);
    set_shim_tag(shim, tag);
    return shim;
}

_Static_assert(MESSAGE_AT + ORDER_BYTES <= SHORTEST_FRAME,
               "an ORDER is not zeroed or checked whole");

static inline uint8_t *message_body(uint8_t *shim)
{
    return shim + SHIM_BYTES + TYPE_BYTES;
}

static inline void message_send(struct server *server, size_t body_bytes)
{
    ring_commit(server->link, larger(MESSAGE_AT + body_bytes, SHORTEST_FRAME));
}

/* Applied each tick, this halves a recent maximum, such as the longest pause, in about 4 s. */
static inline uint64_t decayed(uint64_t peak)
{
    return peak - peak / 64;
}

#endif
