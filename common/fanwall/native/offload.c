#include "offload.h"

#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <string.h>

enum {
    GSO_UDP_L4 = 5, /* VIRTIO_NET_HDR_GSO_UDP_L4, which headers before Linux 6.2 lack */
    TYPE_AT = 2 * ETH_ALEN,
    TAG_BYTES = 4,
    IPV4_BYTES = 20,
    IPV4_LENGTH_AT = 2,
    IPV4_ID_AT = 4,
    IPV4_PROTOCOL_AT = 9,
    IPV4_CHECKSUM_AT = 10,
    IPV6_BYTES = 40,
    IPV6_LENGTH_AT = 4,
    IPV6_PROTOCOL_AT = 6,
    EXTENSION_UNIT = 8,
    TCP_BYTES = 20,
    TCP_SEQUENCE_AT = 4,
    TCP_OFFSET_AT = 12,
    TCP_FLAGS_AT = 13,
    TCP_CHECKSUM_AT = 16,
    ONLY_IN_LAST = 0x09,  /* FIN and PSH */
    ONLY_IN_FIRST = 0x80, /* CWR */
    UDP_BYTES = 8,
    UDP_LENGTH_AT = 4,
    UDP_CHECKSUM_AT = 6,
};

static uint32_t load16(const uint8_t *at)
{
    return (uint32_t)at[0] << 8 | at[1];
}

static void store16(uint8_t *at, uint32_t value)
{
    at[0] = (uint8_t)(value >> 8);
    at[1] = (uint8_t)value;
}

static uint16_t fold(uint64_t sum)
{
    while (sum >> 16)
        sum = (sum & UINT16_MAX) + (sum >> 16);
    return (uint16_t)sum;
}

/* The Internet checksum, which can be summed in either byte order (RFC 1071). */
static uint32_t checksum(const uint8_t *bytes, uint32_t length)
{
    uint64_t sum = 0;
    uint32_t word = 0;
    for (; length >= sizeof word; bytes += sizeof word, length -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        sum += word;
    }
    word = 0;
    memcpy(&word, bytes, length);
    return ntohs((uint16_t)~fold(sum + word));
}

/* The checksum's field holds the sum of the pseudo-header. UDP writes a result of 0 as all ones. */
static void finish(uint8_t *transport, uint32_t length, uint32_t field)
{
    uint32_t sum = checksum(transport, length);
    store16(transport + field, sum == 0 && field == UDP_CHECKSUM_AT ? UINT16_MAX : sum);
}

bool offload_finish_checksum(uint8_t *frame, uint32_t length, const struct virtio_net_hdr *undone)
{
    uint32_t start = undone->csum_start;
    uint32_t field = undone->csum_offset;
    if ((field != TCP_CHECKSUM_AT && field != UDP_CHECKSUM_AT) || start + field + 2 > length)
        return false;
    finish(frame + start, length - start, field);
    return true;
}

/* Finds the first IP header and what follows it. Returns that protocol, or -1. */
static int find_transport(struct segmenter *cut)
{
    const uint8_t *frame = cut->frame;
    uint32_t at = TYPE_AT;
    while (at + 2 <= cut->length &&
           (load16(frame + at) == ETH_P_8021Q || load16(frame + at) == ETH_P_8021AD))
        at += TAG_BYTES;
    cut->network = at + 2;
    if (cut->network + IPV4_BYTES > cut->length)
        return -1;
    const uint8_t *ip = frame + cut->network;
    if (load16(frame + at) == ETH_P_IP) {
        cut->transport = cut->network + (ip[0] & 0x0FU) * 4;
        return cut->transport < cut->network + IPV4_BYTES ? -1 : ip[IPV4_PROTOCOL_AT];
    }
    if (load16(frame + at) != ETH_P_IPV6)
        return -1;
    cut->is_ipv6 = true;
    cut->transport = cut->network + IPV6_BYTES;
    int next = ip[IPV6_PROTOCOL_AT];
    while (next == IPPROTO_HOPOPTS || next == IPPROTO_ROUTING || next == IPPROTO_DSTOPTS) {
        if (cut->transport + EXTENSION_UNIT > cut->length)
            return -1;
        next = frame[cut->transport];
        cut->transport += (frame[cut->transport + 1] + 1U) * EXTENSION_UNIT;
    }
    return next;
}

bool segmenter_start(struct segmenter *segmenter, const uint8_t *frame, uint32_t length,
                     const struct virtio_net_hdr *undone, uint32_t capacity)
{
    unsigned type = undone->gso_type & ~(unsigned)VIRTIO_NET_HDR_GSO_ECN;
    struct segmenter cut = {
        .frame = frame,
        .length = length,
        .segment_bytes = undone->gso_size,
        .is_tcp = type == VIRTIO_NET_HDR_GSO_TCPV4 || type == VIRTIO_NET_HDR_GSO_TCPV6,
    };
    if ((!cut.is_tcp && type != GSO_UDP_L4) || cut.segment_bytes == 0)
        return false;
    /* In a tunnel's frame, the checksum starts at an inner header. */
    if (find_transport(&cut) != (cut.is_tcp ? IPPROTO_TCP : IPPROTO_UDP) ||
        cut.transport != undone->csum_start)
        return false;
    uint32_t least = cut.transport + (cut.is_tcp ? TCP_BYTES : UDP_BYTES);
    if (least > length || length - cut.transport > UINT16_MAX)
        return false;
    cut.next = cut.payload =
        cut.is_tcp ? cut.transport + (frame[cut.transport + TCP_OFFSET_AT] >> 4U) * 4U : least;
    if (cut.payload < least || cut.payload >= length || cut.payload + cut.segment_bytes > capacity)
        return false;
    *segmenter = cut;
    return true;
}

static void write_ip(const struct segmenter *cut, uint8_t *out, uint32_t length)
{
    uint8_t *ip = out + cut->network;
    if (cut->is_ipv6) {
        store16(ip + IPV6_LENGTH_AT, length - cut->network - IPV6_BYTES);
        return;
    }
    uint32_t earlier_segments = (cut->next - cut->payload) / cut->segment_bytes;
    store16(ip + IPV4_LENGTH_AT, length - cut->network);
    store16(ip + IPV4_ID_AT, load16(ip + IPV4_ID_AT) + earlier_segments);
    store16(ip + IPV4_CHECKSUM_AT, 0);
    store16(ip + IPV4_CHECKSUM_AT, checksum(ip, cut->transport - cut->network));
}

static void write_tcp(const struct segmenter *cut, uint8_t *tcp, bool is_last)
{
    uint32_t sequence = load16(tcp + TCP_SEQUENCE_AT) << 16 | load16(tcp + TCP_SEQUENCE_AT + 2);
    sequence += cut->next - cut->payload;
    store16(tcp + TCP_SEQUENCE_AT, sequence >> 16);
    store16(tcp + TCP_SEQUENCE_AT + 2, sequence);
    if (cut->next != cut->payload)
        tcp[TCP_FLAGS_AT] &= (uint8_t)~ONLY_IN_FIRST;
    if (!is_last)
        tcp[TCP_FLAGS_AT] &= (uint8_t)~ONLY_IN_LAST;
}

uint32_t segmenter_next(struct segmenter *segmenter, uint8_t *out)
{
    const struct segmenter *cut = segmenter;
    uint32_t left = cut->length - cut->next;
    uint32_t taken = left < cut->segment_bytes ? left : cut->segment_bytes;
    uint32_t length = cut->payload + taken;
    memcpy(out, cut->frame, cut->payload);
    memcpy(out + cut->payload, cut->frame + cut->next, taken);
    write_ip(cut, out, length);

    uint8_t *transport = out + cut->transport;
    uint32_t transport_bytes = length - cut->transport;
    if (cut->is_tcp)
        write_tcp(cut, transport, taken == left);
    else
        store16(transport + UDP_LENGTH_AT, transport_bytes);
    /* The pseudo-header's sum has the whole frame's length in it, so exchange that for ours. */
    uint32_t field = cut->is_tcp ? TCP_CHECKSUM_AT : UDP_CHECKSUM_AT;
    uint32_t less_whole = UINT16_MAX - (cut->length - cut->transport);
    store16(transport + field, fold(load16(transport + field) + less_whole + transport_bytes));
    finish(transport, transport_bytes, field);
    segmenter->next += taken;
    return length;
}
