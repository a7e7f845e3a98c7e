#include "probe.h"

#include "checksum.h"

enum {
    PROBE_TTL = 64,
    MARK_BYTES = 1 + SECRET_BYTES + 1, /* end of options, secret, question */
    OPTION_PAD_N = 1,
    OPTION_HOME_ADDRESS = 0xc9, /* the one IPv6 option with room for a mark that raises no event */
};

_Static_assert((int)MARK_BYTES == (int)IPV6_ADDRESS_BYTES, "the mark must fill a home address");

static uint8_t *put_mark(uint8_t *at, const struct probe_plan *plan, const uint8_t *secret)
{
    at[0] = OPTION_END;
    memcpy(at + 1, secret, SECRET_BYTES);
    at[MARK_BYTES - 1] = (uint8_t)plan->question;
    return at + MARK_BYTES;
}

static uint8_t *put_ipv6_mark(uint8_t *at, const struct probe_plan *plan, const uint8_t *secret)
{
    const uint8_t header[] = {
        PROTOCOL_UDP, 2, OPTION_PAD_N, 2, 0, 0, OPTION_HOME_ADDRESS, IPV6_ADDRESS_BYTES,
    };
    memcpy(at, header, sizeof header);
    return put_mark(at + sizeof header, plan, secret);
}

static uint8_t *put_tcp(uint8_t *ports, const struct probe_plan *plan, const uint8_t *secret)
{
    const struct segment *segment = &plan->segment;
    uint8_t *at = ports + TCP_HEADER_BYTES;
    if (segment->has_scale) {
        const uint8_t option[] = {OPTION_NOP, OPTION_SCALE, OPTION_SCALE_BYTES, segment->scale};
        at = mempcpy(at, option, sizeof option);
    }
    if (segment->has_timestamp) {
        const uint8_t option[] = {OPTION_NOP, OPTION_NOP, OPTION_TIMESTAMP, OPTION_TIMESTAMP_BYTES};
        at = mempcpy(at, option, sizeof option);
        store_bytes(at, sizeof(uint64_t), (uint64_t)segment->timestamp << 32 | segment->echo);
        at += sizeof(uint64_t);
    }
    if (plan->question)
        at = put_mark(at, plan, secret);

    uint8_t *tcp = ports + PORTS_BYTES;
    set_tcp_seq(tcp, segment->seq);
    set_tcp_ack(tcp, segment->ack);
    set_tcp_offset(tcp, (uint8_t)((at - ports) / 4));
    set_tcp_flags(tcp, segment->flags);
    set_tcp_window(tcp, segment->window);
    return at;
}

static void put_ipv4(uint8_t *ip, const struct tuple *tuple, size_t header, size_t length)
{
    set_ipv4_version(ip, 4);
    set_ipv4_ihl(ip, (uint8_t)(header / 4));
    set_ipv4_length(ip, (uint16_t)length);
    set_ipv4_ttl(ip, PROBE_TTL);
    set_ipv4_protocol(ip, tuple->protocol);
    memcpy(ip + IPV4_SRC_AT, tuple->address[0], IPV4_ADDRESS_BYTES);
    memcpy(ip + IPV4_DST_AT, tuple->address[1], IPV4_ADDRESS_BYTES);
    uint16_t sum = checksum(ip, header);
    memcpy(ip + IPV4_CHECKSUM_AT, &sum, sizeof sum);
}

static void put_ipv6(uint8_t *ip, const struct tuple *tuple, size_t header, size_t length)
{
    set_ipv6_version(ip, 6);
    set_ipv6_length(ip, (uint16_t)(length - IPV6_BYTES));
    set_ipv6_protocol(ip, header > IPV6_BYTES ? EXTENSION_DESTINATION_OPTIONS
                                              : tuple->protocol);
    set_ipv6_ttl(ip, PROBE_TTL);
    memcpy(ip + IPV6_SRC_AT, tuple->address, sizeof tuple->address);
}

size_t probe_build(uint8_t *out, const struct probe_plan *plan, const uint8_t *secret)
{
    const struct tuple *tuple = &plan->tuple;
    bool is_ipv4 = tuple->version == 4;
    bool is_tcp = tuple->protocol == PROTOCOL_TCP;
    memset(out, 0, LONGEST_PROBE);

    uint8_t *type = out;
    for (uint32_t ids = plan->vlan; ids; ids >>= VLAN_ID_BITS) {
        set_vlan_ether_type(type, TYPE_VLAN);
        set_vlan_id(type, ids % (1U << VLAN_ID_BITS));
        type += VLAN_BYTES;
    }
    set_type_value(type, is_ipv4 ? TYPE_IPV4 : TYPE_IPV6);

    uint8_t *ip = type + TYPE_BYTES;
    uint8_t *ports = ip + (is_ipv4 ? IPV4_BYTES : IPV6_BYTES);
    if (!is_tcp)
        ports = is_ipv4 ? put_mark(ports, plan, secret) : put_ipv6_mark(ports, plan, secret);
    set_ports_src(ports, tuple->port[0]);
    set_ports_dst(ports, tuple->port[1]);
    uint8_t *end = is_tcp ? put_tcp(ports, plan, secret) : ports + UDP_HEADER_BYTES;
    if (!is_tcp)
        set_udp_length(ports + PORTS_BYTES, UDP_HEADER_BYTES);

    (is_ipv4 ? put_ipv4 : put_ipv6)(ip, tuple, (size_t)(ports - ip), (size_t)(end - ip));
    uint16_t sum = transport_checksum(ip, tuple->protocol, ports, (size_t)(end - ports));
    memcpy(ports + PORTS_BYTES + (is_tcp ? TCP_CHECKSUM_AT : UDP_CHECKSUM_AT), &sum, sizeof sum);
    return (size_t)(end - out);
}
