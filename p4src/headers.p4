// The one definition of each header. fanwall.headers parses this file and messages.p4 for Python
// and C, so keep to plain constants, enums with values, and headers of bit<N> or enum fields.
#pragma once

const bit<16> TYPE_IPV4 = 0x0800;
const bit<16> TYPE_ARP = 0x0806;
const bit<16> TYPE_IPV6 = 0x86dd;
const bit<16> TYPE_SHIM = 0x88b5;
const bit<16> TYPE_MESSAGE = 0x88b6;  // follows a shim that carries no packet; see messages.p4

// A wire (transparent mode) carries up to two VLAN tags, each of any of these types. A routed
// interface accepts only a single TYPE_VLAN tag.
const bit<16> TYPE_VLAN = 0x8100;
const bit<16> TYPE_SERVICE_VLAN = 0x88a8;
const bit<16> TYPE_OLD_SERVICE_VLAN = 0x9100;
const bit<8> MAX_VLANS = 2;

const bit<8> PROTOCOL_ICMP = 1;
const bit<8> PROTOCOL_TCP = 6;
const bit<8> PROTOCOL_UDP = 17;
const bit<8> PROTOCOL_DCCP = 33;
const bit<8> PROTOCOL_ICMP6 = 58;
const bit<8> PROTOCOL_SCTP = 132;
const bit<8> PROTOCOL_UDP_LITE = 136;

// The IPv6 extension headers. Any other number is the protocol of the packet's session.
enum bit<8> extension_t {
    HOP_BY_HOP = 0,
    ROUTING = 43,
    FRAGMENT = 44,
    AUTHENTICATION = 51,
    DESTINATION_OPTIONS = 60,
    MOBILITY = 135,
    HOST_IDENTITY = 139,
    SHIM6 = 140
}

// Each server has a multicast group, whose id is the server's id << 8. Server ids start at 1, which
// leaves the ids below 256 free for other uses.
const bit<16> CONTROLLER_GROUP = 1;
// Replication ids, which tell egress whom a multicast copy is for. A unicast packet has 0.
const bit<16> CONTROLLER_REPLICA = 1;
const bit<16> SERVER_REPLICA = 2;
const bit<8> MAX_SERVERS = 32;
// A stripe is the packets of a session whose tags differ only in this many low bits.
const bit<8> STRIPE_BITS = 6;
// This many low bits of a source's address pick the server that challenges it.
const bit<8> CHALLENGER_BITS = 6;

// What a shim asks for. Names in backquotes are fields of shim_h.
enum bit<8> kind_t {
    DATA = 0,       // no shim: came from a data port
    INSPECT = 1,    // switch -> the helper if one is named, or else home
    RELEASE = 2,    // home or controller -> data port: the packet has passed, and may leave
    SET_FLAGS = 3,  // home -> switch: only store the session flags
    RELAYED = 4,    // used only inside the switch, for a message between servers
    HEARTBEAT = 5,  // server -> controller; the switch fills in `home`
    ROSTER = 6,     // controller -> the server named in `home`
    PUNT = 7,       // switch -> controller, for `reason`
    INJECT = 8,     // controller -> switch: as if it had just arrived on `interface`
    STEER = 9,      // controller -> home: inspect a slow-path packet. `home` holds its home bucket
    SEND = 10,      // controller -> data port: route it as if it came from `interface`
    EMIT = 11,      // controller -> data port: send it out of `interface` without routing
    QUERY = 12,     // controller -> switch: add the milestones in `session_flags`, and punt all
    REFUSED = 13,   // used only inside the switch, for a shim that its port may not send
    ALERTS = 14,    // server -> controller; the switch fills in `home`
    RECEIPT = 15,   // controller -> the server named in `home`
    SITE = 16,      // controller -> the server named in `home`
    END_HOLD = 17,  // controller -> switch: end a hold; `session_flags` is the last credit seen
    HELPER_RELEASE = 18,  // helper -> data port: as RELEASE, but it stores no session flags
    // Messages between servers; see messages.p4. `home` is the addressee, and `helper` the sender.
    RECORDS = 19,   // helper -> home
    FORWARD = 20,   // helper -> home
    DONE = 21,      // helper -> home
    ANSWER = 22,    // helper -> home
    GO = 23,        // helper -> helper
    ORDER = 24,     // home -> helper
    RECALL = 25,    // home -> helper
    ASK = 26,       // home -> helper
    // During a SYN flood; see floods.p4. `interface` is where the client's segment came in.
    CHALLENGE = 27, // switch -> server: a SYN or an RST that has no session
    COOKIE = 28,    // server -> data port: the answer to an unproven SYN, sent as an EMIT is
    PROVEN = 29     // server -> switch: the SYN of a source that has proven its address
}

// What became of a packet. Each is counted per zone. Bits 5:4 tell the three groups apart.
enum bit<8> reason_t {
    NONE = 0,
    // Forwarded
    EXPRESS = 1,      // its session needs no inspection
    DISPATCHED = 2,   // sent to its home for inspection
    RELEASED = 3,     // came back from a server or the controller
    BYPASSED = 4,     // passed uninspected: no server is live, and the policy has on_failure: pass
    STATELESS = 5,
    LINK_CONTROL = 6, // ARP, ND or a link's control frame, across a wire
    SIGNALLING = 7,   // a message relayed to a server
    ORIGINATED = 8,   // sent by the controller, or a server's COOKIE
    NOTED = 9,        // consumed by the switch: a SET_FLAGS, an END_HOLD or the RELEASE of a copy
    MONITORED = 10,   // forwarded at once, with a copy to its home if it has one
    // A capture's copy; not counted. `home` is the packet's own reason, `back` says that it is
    // leaving, and `session_flags` is the port by which it arrives or leaves.
    CAPTURED = 11,
    CLOSED = 12,      // the controller's copy of the segment that closed a session; not counted
    CHALLENGED = 13,  // sent to a server, which makes its source prove its address
    // Punted, that is, sent to the controller
    NEW_SESSION = 16,
    REOPEN = 17,      // a SYN on a closed session
    REPORT = 18,      // denied by a rule that rejects or logs
    NEIGHBOUR = 19,   // ARP or ND
    SLOW = 20,        // fragment, IP options, extension header or ICMP error
    SLOW_RELEASED = 21,  // such a packet after inspection, for the controller to forward
    UNRESOLVED = 22,  // the next hop's MAC address is unknown
    TTL_EXPIRED = 23,
    TOO_BIG = 24,
    HEARTBEAT = 25,
    STATE = 26,       // the answer to QUERY
    RATIONED = 27,    // a first packet of the flood whose number is in `session_flags`
    ALERTS = 28,
    HELD = 29,        // its session is in a hold, whose credit is in `session_flags`; see hold.p4
    LOCAL = 30,       // its session leads to the firewall's own stack, or through the controller
    NEW_LOCAL = 31,   // for the firewall itself, with no session, and no rule denies it
    // Dropped
    POLICY = 32,
    NO_INTERFACE = 33,
    FORGED_SHIM = 34,
    NOT_IP = 35,
    NO_SESSION = 36,
    TCP_STATE = 37,
    NO_ROUTE = 38,
    NO_SERVER = 39,
    NO_EXIT = 40,     // its session has no entry in egress_sessions
    PUNT_RATE = 41,
    RULE_RATE = 42,
    BLOCK_LIST = 43,
    MALFORMED = 44,
    BAD_CHECKSUM = 45,
    BAD_LENGTH = 46,
    BAD_FLAGS = 47,
    LAND = 48,        // the source address equals the destination
    SPOOFED = 49,
    DEAD_SERVER = 50,
    SOURCE_LIMIT = 51,
    ENCAPSULATED = 52,  // may carry IP that the parser cannot reach
    BLACKHOLE = 53
}

// The milestones of a TCP session. Once set, a bit stays set. A STATE punt reports them in
// `session_flags`.
const bit<16> TCP_ANSWERED = 0x01;
const bit<16> TCP_ESTABLISHED = 0x02;
const bit<16> TCP_CLIENT_FIN = 0x04;
const bit<16> TCP_SERVER_FIN = 0x08;
const bit<16> TCP_RESET = 0x10;

// A session whose epoch has this bit starts in a hold; see hold.p4.
const bit<16> EPOCH_HELD = 0x8000;
// The most packets that one hold sends to the controller.
const bit<16> HOLD_CREDIT = 1000;

// The switch stores the session flags from a session's latest RELEASE or SET_FLAGS, and copies them
// into each INSPECT, so that they survive a change of home. The switch itself reads only the first
// two bits, and helpers read the third. The others belong to the home.
const bit<16> SESSION_SPREAD = 0x0001;   // send each packet to its stripe's helper
const bit<16> SESSION_BLOCKED = 0x0002;  // Suricata dropped the session: never bypass it
const bit<16> SESSION_UNFILTERED = 0x8000;  // it is encrypted, so helpers need not filter it

header ethernet_h {
    bit<48> dst;
    bit<48> src;
}

// The shim is on every frame between the switch and a server or the controller. It sits where a
// VLAN tag would: after the MAC addresses, and before the packet's own tag or type.
header shim_h {
    bit<16> ether_type;
    kind_t kind;
    reason_t reason;    // in a PUNT. An INSPECT or a STEER has its session's profile here
    bit<32> slot;       // the session's index in the switch's registers
    bit<32> tag;        // numbers a session's packets in both directions; wraps, and is never reset
    bit<16> epoch;      // tells apart the sessions that use one slot in turn
    bit<16> session_flags;
    bit<8> home;
    bit<8> helper;      // 0 for none. It may equal `home`
    bit<8> interface;   // where the packet came in
    bit<4> pad;
    bit<1> back;        // on a wire, leave by `interface` and not by its other end
    bit<1> slow;        // on release, the packet goes to the controller and not to a data port
    bit<1> copy;        // the original has already left, so a RELEASE only stores the session flags
    bit<1> reply;       // the packet is from the side that did not open the session
}

header vlan_h {
    bit<16> ether_type;
    bit<4> priority;
    bit<12> id;
}

header type_h {
    bit<16> value;
}

header ipv4_h {
    bit<4> version;
    bit<4> ihl;
    bit<8> tos;
    bit<16> length;
    bit<16> id;
    bit<2> flags;
    bit<1> more_fragments;
    bit<13> offset;
    bit<8> ttl;
    bit<8> protocol;
    bit<16> checksum;
    bit<32> src;
    bit<32> dst;
}

header ipv6_h {
    bit<4> version;
    bit<28> label;
    bit<16> length;
    bit<8> protocol;
    bit<8> ttl;
    bit<128> src;
    bit<128> dst;
}

header ports_h {
    bit<16> src;
    bit<16> dst;
}

header tcp_h {
    bit<32> seq;
    bit<32> ack;
    bit<4> offset;
    bit<4> reserved;
    bit<8> flags;
    bit<16> window;
    bit<16> checksum;
    bit<16> urgent;
}

// The TCP options that may come before the MSS, each padded to whole words.
header short_option_h {
    bit<32> bytes;
}

header timestamps_h {
    bit<32> start;
    bit<64> values;
}

header md5_signature_h {
    bit<32> start;
    bit<128> digest;
}

header mss_h {
    bit<16> kind_and_length;
    bit<16> value;
}

header udp_h {
    bit<16> length;
    bit<16> checksum;
}

header icmp_h {
    bit<16> type_code;
    bit<16> checksum;
    bit<16> id;
    bit<16> sequence;
}
