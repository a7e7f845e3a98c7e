#include "packet.h"

#include "checksum.h"

enum { SACK_BLOCK_BYTES = 8, SHORTEST_EXTENSION = 8, FRAGMENT_ID_AT = 4, TEREDO_ORIGIN_BYTES = 8 };
enum { VXLAN_PORT = 4789, GENEVE_PORT = 6081 }; /* ruleset.py keeps other tunnel ports at home */

static bool parse_ipv4(const uint8_t *ip, size_t length, struct packet *out)
{
    if (length < IPV4_BYTES || ipv4_version(ip) != 4)
        return false;
    size_t header = (size_t)ipv4_ihl(ip) * 4;
    if (header < IPV4_BYTES || ipv4_length(ip) < header || ipv4_length(ip) > length)
        return false;

    memcpy(out->tuple.address[0], ip + IPV4_SRC_AT, IPV4_ADDRESS_BYTES);
    memcpy(out->tuple.address[1], ip + IPV4_DST_AT, IPV4_ADDRESS_BYTES);
    out->tuple.version = 4;
    out->tuple.protocol = ipv4_protocol(ip);
    out->transport_at = (uint16_t)(out->ip_at + header);
    out->end = out->ip_at + ipv4_length(ip);
    out->fragment = ipv4_more_fragments(ip) || ipv4_offset(ip);
    out->fragment_id = ipv4_id(ip);
    out->ordinary = header == IPV4_BYTES && ipv4_ttl(ip) > 0;
    return true;
}

static bool parse_ipv6(const uint8_t *ip, size_t length, struct packet *out)
{
    if (length < IPV6_BYTES || ipv6_version(ip) != 6 || ipv6_length(ip) > length - IPV6_BYTES)
        return false;
    size_t end = IPV6_BYTES + (size_t)ipv6_length(ip);
    size_t at = IPV6_BYTES;
    uint8_t protocol = ipv6_protocol(ip);
    while (is_extension(protocol) && !out->fragment) {
        if (end - at < SHORTEST_EXTENSION)
            return false;
        out->fragment = protocol == EXTENSION_FRAGMENT;
        out->fragment_id = (uint32_t)load_bytes(ip + at + FRAGMENT_ID_AT, sizeof(uint32_t));
        out->rerouted |= protocol == EXTENSION_ROUTING;
        size_t units = out->fragment ? 0 : ip[at + 1];
        size_t bytes = SHORTEST_EXTENSION + units * (protocol == EXTENSION_AUTHENTICATION ? 4 : 8);
        if (end - at < bytes)
            return false;
        protocol = ip[at];
        at += bytes;
    }

    memcpy(out->tuple.address, ip + IPV6_SRC_AT, sizeof out->tuple.address);
    out->tuple.version = 6;
    out->tuple.protocol = protocol;
    out->transport_at = (uint16_t)(out->ip_at + at);
    out->end = (uint16_t)(out->ip_at + end);
    out->ordinary = at == IPV6_BYTES && ipv6_ttl(ip) > 0;
    return true;
}

/* Returns whether the options are ones that a data segment may carry without a decoder event. */
static bool parse_tcp_options(const uint8_t *at, const uint8_t *end, struct segment *out)
{
    bool ordinary = true;
    bool has_sack = false;
    while (at < end && *at != OPTION_END) {
        if (*at == OPTION_NOP) {
            at++;
            continue;
        }
        if (end - at < 2 || at[1] < 2 || at[1] > end - at)
            return false;
        uint8_t kind = at[0];
        uint8_t bytes = at[1];
        if (kind == OPTION_TIMESTAMP && bytes == OPTION_TIMESTAMP_BYTES && !out->has_timestamp) {
            out->has_timestamp = true;
            out->timestamp = (uint32_t)load_bytes(at + 2, 4);
            out->echo = (uint32_t)load_bytes(at + 6, 4);
        } else if (kind == OPTION_SACK && bytes % SACK_BLOCK_BYTES == 2 && !has_sack) {
            has_sack = true;
        } else if (kind == OPTION_SCALE && bytes == OPTION_SCALE_BYTES && !out->has_scale) {
            out->has_scale = true;
            out->scale = (uint8_t)smaller(at[2], LARGEST_SCALE);
            out->scale_too_large = at[2] > LARGEST_SCALE;
            ordinary = false;
        } else if (kind != OPTION_MULTIPATH) {
            ordinary = false;
        }
        at += bytes;
    }
    return ordinary;
}

static bool parse_tcp(const uint8_t *ports, size_t length, struct packet *out)
{
    if (length < TCP_HEADER_BYTES)
        return false;
    const uint8_t *tcp = ports + PORTS_BYTES;
    size_t header = (size_t)tcp_offset(tcp) * 4;
    if (header < TCP_HEADER_BYTES || header > length)
        return false;

    struct segment *segment = &out->segment;
    segment->seq = tcp_seq(tcp);
    segment->ack = tcp_ack(tcp);
    segment->length = (uint16_t)(length - header);
    segment->window = tcp_window(tcp);
    segment->flags = tcp_flags(tcp);
    out->ordinary &= parse_tcp_options(ports + TCP_HEADER_BYTES, ports + header, segment);
    out->ordinary &= (segment->flags & ~(FLAG_PSH | FLAG_ECE | FLAG_CWR)) == FLAG_ACK;
    return true;
}

/* Suricata may be set to look for Teredo on every port. */
static bool may_be_teredo(const uint8_t *payload, size_t length)
{
    size_t at = length > 0 && payload[0] == 0 ? TEREDO_ORIGIN_BYTES : 0;
    return length >= at + IPV6_BYTES && ipv6_version(payload + at) == 6 &&
           ipv6_length(payload + at) == length - at - IPV6_BYTES;
}

static bool parse_udp(const uint8_t *ports, size_t length, struct packet *out)
{
    if (length < UDP_HEADER_BYTES)
        return false;
    size_t claimed = udp_length(ports + PORTS_BYTES);
    if (claimed < UDP_HEADER_BYTES || claimed > length)
        return false;

    out->segment.length = (uint16_t)(claimed - UDP_HEADER_BYTES);
    out->ordinary &= claimed == length && out->segment.length > 0 &&
                     !may_be_teredo(ports + UDP_HEADER_BYTES, out->segment.length);
    out->ordinary &= ports_src(ports) != VXLAN_PORT && ports_dst(ports) != VXLAN_PORT &&
                     ports_src(ports) != GENEVE_PORT && ports_dst(ports) != GENEVE_PORT;
    return true;
}

bool is_vlan_tag(const uint8_t *bytes)
{
    uint16_t type = type_value(bytes);
    return type == TYPE_VLAN || type == TYPE_SERVICE_VLAN || type == TYPE_OLD_SERVICE_VLAN;
}

bool packet_parse(const uint8_t *bytes, size_t length, struct packet *out)
{
    *out = (struct packet){.ip_at = TYPE_BYTES};
    if (length < MOST_TAG_BYTES + TYPE_BYTES || length > UINT16_MAX)
        return false;
    for (size_t i = 0; i < MAX_VLANS && is_vlan_tag(bytes + i * VLAN_BYTES); i++) {
        out->vlan |= (uint32_t)vlan_id(bytes + i * VLAN_BYTES) << i * VLAN_ID_BITS;
        out->ip_at += VLAN_BYTES;
    }
    const uint8_t *ip = bytes + out->ip_at;
    uint16_t type = type_value(ip - TYPE_BYTES);
    if (!(type == TYPE_IPV4 && parse_ipv4(ip, length - out->ip_at, out)) &&
        !(type == TYPE_IPV6 && parse_ipv6(ip, length - out->ip_at, out)))
        return false;

    uint8_t protocol = out->tuple.protocol;
    if (out->fragment || (protocol != PROTOCOL_TCP && protocol != PROTOCOL_UDP)) {
        out->ordinary = false;
        return true;
    }
    const uint8_t *ports = bytes + out->transport_at;
    size_t rest = (size_t)out->end - out->transport_at;
    if (protocol == PROTOCOL_TCP ? !parse_tcp(ports, rest, out) : !parse_udp(ports, rest, out))
        return false;
    out->tuple.port[0] = ports_src(ports);
    out->tuple.port[1] = ports_dst(ports);
    return true;
}

bool packet_checksums_hold(const uint8_t *bytes, const struct packet *packet)
{
    const uint8_t *ip = bytes + packet->ip_at;
    const uint8_t *ports = bytes + packet->transport_at;
    bool is_ipv4 = packet->tuple.version == 4;
    if (is_ipv4 && checksum(ip, (size_t)(ports - ip)) != 0)
        return false;
    if (packet->fragment || packet->rerouted)
        return true;

    switch (packet->tuple.protocol) {
    case PROTOCOL_TCP:
        return !transport_checksum(ip, PROTOCOL_TCP, ports, packet->end - packet->transport_at);
    case PROTOCOL_UDP:
        return udp_checksum(ports + PORTS_BYTES) == 0 ||
               !transport_checksum(ip, PROTOCOL_UDP, ports, udp_length(ports + PORTS_BYTES));
    default:
        return true;
    }
}

struct tuple tuple_reversed(const struct tuple *tuple)
{
    struct tuple reversed = {
        .port = {tuple->port[1], tuple->port[0]},
        .version = tuple->version,
        .protocol = tuple->protocol,
    };
    memcpy(reversed.address[0], tuple->address[1], IPV6_ADDRESS_BYTES);
    memcpy(reversed.address[1], tuple->address[0], IPV6_ADDRESS_BYTES);
    return reversed;
}
