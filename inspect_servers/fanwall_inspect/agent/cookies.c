#include "cookies.h"

#include <stdlib.h>

#include "probe.h"

#define GROUP_MAC (UINT64_C(1) << 40)
enum { FIRST_IPV4_GROUP = 224, IPV6_GROUPS = 0xff }; /* in an address's first byte */

/* What a hash covers. It has no padding. */
struct hashed {
    struct tuple tuple;
    uint16_t interface;
    uint32_t vlan;
};

_Static_assert(sizeof(struct hashed) == sizeof(struct tuple) + 6, "struct hashed has padding");

static struct siphash_key random_key(void)
{
    struct siphash_key key;
    arc4random_buf(&key, sizeof key);
    return key;
}

void cookies_open(struct cookies *cookies, struct server *server)
{
    cookies->server = server;
    cookies->key = cookies->previous_key = random_key();
    cookies->key_changed = server->now;
    cookies->source_key = random_key();
}

void cookies_tick(struct cookies *cookies)
{
    if (cookies->server->now < cookies->key_changed + KEY_LIFETIME)
        return;
    cookies->previous_key = cookies->key;
    cookies->key = random_key();
    cookies->key_changed = cookies->server->now;
}

/* A proof is of the address alone, since a NAT may give the repeated SYN another port. */
static uint64_t source_of(const struct cookies *cookies, struct hashed flow)
{
    memset(flow.tuple.address[1], 0, sizeof flow.tuple.address[1]);
    flow.tuple.port[0] = flow.tuple.port[1] = 0;
    return siphash(&cookies->source_key, &flow, sizeof flow);
}

static bool is_cookie(const struct siphash_key *key, const struct hashed *flow, uint32_t number)
{
    return (uint16_t)number == (uint16_t)siphash(key, flow, sizeof *flow);
}

/* A client accepts only an acknowledgement above its SYN's number, and a stateful firewall in front
 * of it only one that is at most 64 KiB lower. So the cookie has 16 bits: it is the low half of the
 * one number in that range that ends in it. The window makes that firewall pass the RST too. */
static void challenge(struct cookies *cookies, const uint8_t *syn, const struct packet *packet,
                      const struct hashed *flow)
{
    uint64_t hash = siphash(&cookies->key, flow, sizeof *flow);
    uint32_t seq = packet->segment.seq;
    struct probe_plan plan = {
        .tuple = tuple_reversed(&packet->tuple),
        .segment = {
            .seq = (uint32_t)(hash >> 32),
            .ack = seq - (uint16_t)(seq - hash),
            .flags = FLAG_SYN | FLAG_ACK,
            .window = UINT16_MAX,
        },
    };
    uint8_t *frame = ring_reserve(cookies->server->link);
    size_t type_at = (size_t)PACKET_AT + packet->ip_at - TYPE_BYTES;
    memcpy(frame, syn, type_at);
    set_ethernet_dst(frame, ethernet_src(syn));
    set_ethernet_src(frame, ethernet_dst(syn) & ~GROUP_MAC);
    set_shim_kind(frame + SHIM_AT, KIND_COOKIE);
    set_shim_back(frame + SHIM_AT, 1);
    ring_commit(cookies->server->link, type_at + probe_build(frame + type_at, &plan, NULL));
    cookies->server->counters.challenged++;
}

static void vouch(struct server *server, const uint8_t *syn, size_t length)
{
    uint8_t *frame = ring_reserve(server->link);
    memcpy(frame, syn, length);
    set_shim_kind(frame + SHIM_AT, KIND_PROVEN);
    ring_commit(server->link, length);
    server->counters.vouched++;
}

static void take_reset(struct cookies *cookies, const struct hashed *flow, uint32_t seq)
{
    struct server *server = cookies->server;
    bool overlaps = server->now < cookies->key_changed + KEY_OVERLAP;
    if (is_cookie(&cookies->key, flow, seq) ||
        (overlaps && is_cookie(&cookies->previous_key, flow, seq))) {
        proven_add(&cookies->proven, source_of(cookies, *flow), server->now);
        server->counters.proofs++;
    } else {
        server->counters.bad_proofs++;
    }
}

static bool is_one_host(const uint8_t *address, uint8_t version)
{
    static const uint8_t UNSPECIFIED[IPV6_ADDRESS_BYTES];
    return address[0] < (version == 4 ? FIRST_IPV4_GROUP : IPV6_GROUPS) &&
           memcmp(address, UNSPECIFIED, sizeof UNSPECIFIED) != 0;
}

static bool parse(const struct server *server, const uint8_t *frame, size_t length,
                  struct packet *out)
{
    const uint8_t *bytes = frame + PACKET_AT;
    if (length > server->longest_frame || !packet_parse(bytes, length - PACKET_AT, out))
        return false;
    const struct tuple *tuple = &out->tuple;
    if (ethernet_src(frame) & GROUP_MAC || !is_one_host(tuple->address[0], tuple->version) ||
        !is_one_host(tuple->address[1], tuple->version))
        return false; /* an answer would reach many hosts */
    /* The flags are 0 unless it is TCP, and no fragment. */
    uint8_t flags = out->segment.flags & (FLAG_SYN | FLAG_RST | FLAG_ACK | FLAG_FIN);
    return (flags == FLAG_SYN || flags == FLAG_RST) && packet_checksums_hold(bytes, out);
}

void cookies_take(struct cookies *cookies, const uint8_t *frame, size_t length)
{
    struct server *server = cookies->server;
    struct packet packet;
    if (!parse(server, frame, length, &packet)) {
        server->counters.unfit++;
        return;
    }
    struct hashed flow = {packet.tuple, shim_interface(frame + SHIM_AT), packet.vlan};
    if (packet.segment.flags & FLAG_RST)
        take_reset(cookies, &flow, packet.segment.seq);
    else if (proven_spend(&cookies->proven, source_of(cookies, flow), server->now))
        vouch(server, frame, length);
    else
        challenge(cookies, frame, &packet, &flow);
}
