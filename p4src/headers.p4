// Every wire format, once. fanwall.headers reads this file and messages.p4 for Python and C,
// so keep to plain constants, enums with values, and headers of bit<N> or enum fields.
#ifndef HEADERS_P4
#define HEADERS_P4

const bit<16> TYPE_IPV4 = 0x0800;
const bit<16> TYPE_ARP = 0x0806;
const bit<16> TYPE_IPV6 = 0x86dd;
const bit<16> TYPE_SHIM = 0x88b5;
const bit<16> TYPE_MESSAGE = 0x88b6;  // follows a shim that carries no packet; see messages.p4

// A wire carries up to two tags, each of any of these types. A routed interface takes only one,
// of the first type.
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

// A multicast group's id is home << 8 | helper. Servers count from 1, so low ids are free.
const bit<16> CONTROLLER_GROUP = 1;
// The instances of a group's replicas. A packet that is no replica has 0.
const bit<16> CONTROLLER_REPLICA = 1;
const bit<16> SERVER_REPLICA = 2;
const bit<8> MAX_SERVERS = 32;

enum bit<8> kind_t {
    DATA = 0,       // no shim: came from a data port
    INSPECT = 1,    // switch -> home, and to the helper if one is named
    RELEASE = 2,    // home or controller -> wire: judged, may leave
    SET_FLAGS = 3,  // home -> switch: only store the session flags
    VERDICT = 4,    // helper -> home
    HEARTBEAT = 5,  // server -> controller; the switch fills in `home`
    ROSTER = 6,     // controller -> the server named in `home`
    PUNT = 7,       // switch -> controller, for `reason`
    INJECT = 8,     // controller -> switch: as if it had just arrived on `interface`
    STEER = 9,      // controller -> home of the home bucket in `home`: a slow packet of a session
    SEND = 10,      // controller -> wire: route it as if it came from `interface`
    EMIT = 11,      // controller -> wire: out of `interface`, unrouted
    QUERY = 12,     // controller -> switch: add `session_flags` to the TCP milestones, and punt them back
    REFUSED = 13,   // never sent: a shim that its port may not send
    ALERTS = 14,    // server -> controller; the switch fills in `home`
    RECEIPT = 15,   // controller -> the server named in `home`
    SITE = 16,      // controller -> the server named in `home`
    END_HOLD = 17   // controller -> switch: end the session's hold, if `session_flags` is still its credit
}

// What became of a packet. Each is counted per zone. Bits 5:4 tell the three groups apart.
enum bit<8> reason_t {
    NONE = 0,
    // Forwarded
    EXPRESS = 1,
    DISPATCHED = 2,
    RELEASED = 3,
    BYPASSED = 4,     // on_failure: pass, and no live server
    STATELESS = 5,
    LINK_CONTROL = 6, // ARP, ND or a link's control frame, across a wire
    SIGNALLING = 7,   // between servers, controller and switch
    ORIGINATED = 8,   // sent by the controller
    NOTED = 9,        // a SET_FLAGS, an END_HOLD or the RELEASE of a copy, which end in the switch
    MONITORED = 10,   // left at once, and home got a copy if there is one
    // Punted
    NEW_SESSION = 16,
    REOPEN = 17,      // a SYN on a closed session
    REPORT = 18,      // denied by a rule that rejects or logs
    NEIGHBOUR = 19,   // ARP or ND
    SLOW = 20,        // fragment, IP options, extension header or ICMP error
    SLOW_RELEASED = 21,
    UNRESOLVED = 22,  // the next hop's MAC address is unknown
    TTL_EXPIRED = 23,
    TOO_BIG = 24,
    HEARTBEAT = 25,
    STATE = 26,       // the answer to QUERY
    CLOSED = 27,      // a copy of the segment that closed a session; not counted
    ALERTS = 28,
    HELD = 29,        // must follow its session's first packets; `session_flags` is the hold's credit
    // Dropped
    POLICY = 32,
    NO_INTERFACE = 33,
    FORGED_SHIM = 34,
    NOT_IP = 35,
    NO_SESSION = 36,
    TCP_STATE = 37,
    NO_ROUTE = 38,
    NO_SERVER = 39,
    NO_EXIT = 40,
    PUNT_RATE = 41,
    RULE_RATE = 42,
    BLOCK_LIST = 43,
    MALFORMED = 44,
    BAD_CHECKSUM = 45,
    BAD_LENGTH = 46,
    BAD_FLAGS = 47,
    LAND = 48,
    SPOOFED = 49,
    DEAD_SERVER = 50,
    SOURCE_LIMIT = 51,
    ENCAPSULATED = 52 // may carry IP that the parser cannot reach
}

// Sticky bits of a TCP session, as the `session_flags` of a STATE punt reports them.
const bit<16> TCP_ANSWERED = 0x01;
const bit<16> TCP_ESTABLISHED = 0x02;
const bit<16> TCP_CLIENT_FIN = 0x04;
const bit<16> TCP_SERVER_FIN = 0x08;
const bit<16> TCP_RESET = 0x10;

// A session whose epoch has this bit starts in a hold; see hold.p4.
const bit<16> EPOCH_HELD = 0x8000;
// The most packets that one hold sends to the controller.
const bit<16> HOLD_CREDIT = 1000;

// The switch keeps the session flags of a session's latest RELEASE or SET_FLAGS and stamps it on each INSPECT,
// so the session flags outlives a home. It reads these two bits; the rest belong to the agent.
const bit<16> SESSION_SPREAD = 0x0001;   // send a copy to a helper
const bit<16> SESSION_BLOCKED = 0x0002;  // Suricata dropped the session: never bypass it

header ethernet_h {
    bit<48> dst;
    bit<48> src;
}

// Sits where a VLAN tag would: after the MAC addresses, before the packet's own tag or type.
header shim_h {
    bit<16> ether_type;
    kind_t kind;
    reason_t reason;    // PUNT only
    bit<32> slot;
    bit<32> tag;        // one sequence for both directions; never reset, and it wraps
    bit<16> epoch;      // which use of the slot this is
    bit<16> session_flags;
    bit<8> home;
    bit<8> helper;      // 0: none. It may equal `home`, which then gets a single copy
    bit<8> interface;   // where the packet came in
    bit<4> pad;
    bit<1> back;        // RELEASE only: on a wire, leave by `interface` and not by its other end
    bit<1> slow;        // goes to the controller on release, not to the wire
    bit<1> copy;        // the packet itself has already left, so its RELEASE only stores the session flags
    bit<1> reply;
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

#endif
