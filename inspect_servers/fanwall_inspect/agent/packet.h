/* Parses a packet as far as the agent needs: its tuple, its TCP fields, and anything unusual. */
#ifndef FANWALL_PACKET_H
#define FANWALL_PACKET_H

#include "headers.h"

enum {
    FLAG_FIN = 0x01,
    FLAG_SYN = 0x02,
    FLAG_RST = 0x04,
    FLAG_PSH = 0x08,
    FLAG_ACK = 0x10,
    FLAG_URG = 0x20,
    FLAG_ECE = 0x40,
    FLAG_CWR = 0x80,
};

enum {
    OPTION_END = 0,
    OPTION_NOP = 1,
    OPTION_SCALE = 3,
    OPTION_SCALE_BYTES = 3,
    OPTION_SACK = 5,
    OPTION_TIMESTAMP = 8,
    OPTION_TIMESTAMP_BYTES = 10,
    OPTION_MULTIPATH = 30,
    LARGEST_SCALE = 14,
};

enum {
    MOST_TAG_BYTES = MAX_VLANS * VLAN_BYTES,
    VLAN_ID_BITS = 12,
    IPV4_ADDRESS_BYTES = 4,
    IPV6_ADDRESS_BYTES = 16,
    TCP_HEADER_BYTES = PORTS_BYTES + TCP_BYTES,
    UDP_HEADER_BYTES = PORTS_BYTES + UDP_BYTES,
};

/* Index 0 is a packet's sender, or a session's client. There is no padding, so memcmp works. */
struct tuple {
    uint8_t address[2][IPV6_ADDRESS_BYTES];
    uint16_t port[2];
    uint8_t version;
    uint8_t protocol;
};

/* Of a UDP datagram only `length` is set. */
struct segment {
    uint32_t seq;
    uint32_t ack;
    uint32_t timestamp;
    uint32_t echo;
    uint16_t length; /* of the payload */
    uint16_t window;
    uint8_t flags;
    uint8_t scale;
    bool has_scale;
    bool scale_too_large; /* `scale` is then the largest, as hosts take it */
    bool has_timestamp;
};

struct packet {
    struct tuple tuple;
    struct segment segment;
    uint32_t vlan;    /* the ids of its tags, the outermost in the lowest VLAN_ID_BITS */
    uint32_t fragment_id;
    uint16_t ip_at;
    uint16_t transport_at;
    uint16_t end;     /* of the IP packet; padding may follow */
    bool fragment;    /* if so, nothing past the IP header was parsed */
    bool rerouted;    /* a routing header hides the address that the checksum covers */
    bool ordinary;    /* plain TCP or UDP, of a kind that may skip the home Suricata */
};

/* `bytes` starts at the VLAN tag or type. Returns false unless it is IP of consistent lengths. */
bool packet_parse(const uint8_t *bytes, size_t length, struct packet *out);

bool packet_checksums_hold(const uint8_t *bytes, const struct packet *packet);

static inline uint16_t packet_payload_at(const struct packet *packet)
{
    return packet->end - packet->segment.length;
}

bool is_vlan_tag(const uint8_t *bytes);
struct tuple tuple_reversed(const struct tuple *tuple);

#endif
