// A packet's headers, and the metadata in which the controls record their results.
#pragma once

#include "sizes.p4"
#include "headers.p4"

typedef bit<SLOT_BITS> slot_t;
typedef bit<6> zone_t;
typedef bit<22> dst_class_t;  // the class of the zone that it is routed to, then the address's own

// What the parser took the packet for.
enum bit<3> packet_type_t {
    MALFORMED = 0,
    FLOW = 1,          // has everything that a session's key needs
    SLOW = 2,          // only the controller can work out its session
    NEIGHBOUR = 3,     // ARP or ND
    LINK_CONTROL = 4,  // such as STP, LACP or LLDP
    OTHER = 5,
    ENCAPSULATED = 6   // may carry IP that the parser cannot reach
}

// The result of looking an address up in the block list.
enum bit<2> block_status_t {
    NONE = 0,
    BLOCKED = 1,
    LINK_ONLY = 2  // listed, but link-scope, so traffic within the link may still use it
}

enum bit<2> rule_verdict_t {
    DENY = 0,
    PERMIT = 1,     // the controller may open a session
    REPORT = 2,     // denied, and the controller rejects or logs it
    STATELESS = 3
}

// What becomes of a first packet that belongs to a flood.
enum bit<2> guard_t { NONE = 0, RATION = 1, CHALLENGE = 2 }

// Which step of the TCP handshake a segment is: the SYN-ACK, the final ACK, or neither.
enum bit<2> step_t { LATER = 0, ANSWER = 1, ESTABLISH = 2 }

// Whether a segment suits its session's TCP state. REOPENS is a SYN on a closed session.
enum bit<2> tcp_validity_t { VALID = 0, INVALID = 1, REOPENS = 2 }

// Whether an inspected session has a live home, and if not, whether it may pass without one.
enum bit<2> server_state_t { NO_SERVER = 0, HOME = 1, BYPASS = 2 }

enum bit<2> route_t { NONE = 0, FOUND = 1, BLACKHOLE = 2 }

// A register cell, stamped with the epoch of the session that wrote it. A session with another
// epoch ignores the bits, so the controller need not clear a slot before reusing it.
struct stamped_t {
    bit<16> epoch;
    bit<16> bits;
}

struct headers_t {
    TARGET_HEADERS
    ethernet_h ethernet;
    shim_h shim;
    vlan_h vlan;
    vlan_h inner_vlan;
    type_h type;
    ipv4_h ipv4;
    ipv6_h ipv6;
    ports_h ports;
    tcp_h tcp;
    short_option_h short_option;
    timestamps_h timestamps;
    md5_signature_h md5_signature;
    mss_h mss;
    udp_h udp;
    icmp_h icmp;
}

// What the IPv4 header checksum covers.
#define IPV4_FIELDS { \
    hdr.ipv4.version, hdr.ipv4.ihl, hdr.ipv4.tos, hdr.ipv4.length, hdr.ipv4.id, hdr.ipv4.flags, \
    hdr.ipv4.more_fragments, hdr.ipv4.offset, hdr.ipv4.ttl, hdr.ipv4.protocol, hdr.ipv4.src, \
    hdr.ipv4.dst }

// Whether the packet is forwarded, punted or dropped; see reason_t.
#define REASON_GROUP ((bit<8>)meta.reason)[5:4]
#define FORWARDED 0
#define PUNTED 1

// Fields are grouped by the control that sets them. KEPT_IN_COPY ones survive cloning on v1model.
struct meta_t {
    // Parser. ICMP has its id as the source port, and its type and code as the destination port.
    bit<9> in_port;
    packet_type_t packet_type;
    bit<1> bad_checksum;
    bit<8> protocol;
    bit<8> ttl;
    bit<16> length;
    bit<12> vlan;  // kept only on a wire, where each VLAN has its own sessions
    bit<12> inner_vlan;
    bit<1> service_tagged;
    KEPT_IN_COPY bit<32> original_dst;  // IPv4, before destination NAT
    KEPT_IN_COPY bit<16> src_port;
    KEPT_IN_COPY bit<16> dst_port;

    // Admit
    kind_t kind;
    reason_t refusal;
    bit<8> server;
    bit<1> stores_flags;
    bit<1> injected;
    bit<1> proven;
    KEPT_IN_COPY bit<8> interface;
    zone_t zone;
    bit<1> generation;
    KEPT_IN_COPY bit<1> wired;
    bit<1> picks_up;  // a midstream TCP segment may open a session
    bit<1> checks_source;

    // Screens and block lists
    reason_t screen_error;
    bit<1> syn;
    bit<1> midstream;
    bit<1> land;
    block_status_t blocked_source;
    block_status_t blocked_destination;

    // Policy
    bit<16> src_class;
    dst_class_t dst_class;
    bit<1> local;         // the destination is the firewall's own address, or a link-scope group
    bit<1> port_forward;  // a session would translate the destination
    bit<16> service;
    bit<8> src_port_class;
    zone_t source_zone;
    bit<1> spoofed;
    bit<16> rule;
    rule_verdict_t verdict;
    bit<1> expected;

    // Throttle
    bit<8> source_color;

    // Sessions
    bit<1> known;
    KEPT_IN_COPY slot_t slot;
    KEPT_IN_COPY bit<16> epoch;
    KEPT_IN_COPY bit<1> reply;
    bit<1> inspect;
    KEPT_IN_COPY bit<1> monitor;
    bit<1> slow;
    bit<8> home_bucket;
    KEPT_IN_COPY bit<8> profile;

    // Hold
    bit<16> credit;  // 0 unless the packet is held

    // TCP state
    bit<32> client_lead;
    bit<32> server_lead;
    bit<16> past_handshake;
    step_t step;
    bit<16> new_milestones;
    bit<16> seen;  // the milestones before this segment; or a hold's credit, or a flood's number
    tcp_validity_t tcp_validity;
    bit<1> closes;

    // Dispatch
    server_state_t server_state;
    KEPT_IN_COPY bit<16> session_flags;
    KEPT_IN_COPY bit<32> tag;
    KEPT_IN_COPY bit<8> home;
    KEPT_IN_COPY bit<8> helper;
    bit<16> group;

    // Floods
    bit<16> flood;
    bit<1> needs_proof;
    guard_t guard;

    // Route
    KEPT_IN_COPY bit<1> translated;
    bit<1> to_self;
    route_t route;
    bit<8> gateway;
    bit<1> resolved;
    bit<1> too_big;
    reason_t route_error;
    bit<9> out_port;
    bit<8> out_interface;

    // Decide
    KEPT_IN_COPY reason_t reason;
    bit<1> copies;

    // Act
    bit<8> color;

    // Egress
    bit<16> replica;
    bit<8> limit;
    bit<1> session_gone;
    bit<1> clamps;
    bit<16> old_mss_complement;  // adding this to a checksum takes the old MSS out

    TARGET_METADATA
}
