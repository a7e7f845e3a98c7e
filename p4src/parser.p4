// The parser's states, from Ethernet on. v1model.p4 and tna.p4 include them inside a parser, and
// define the AFTER_ hooks to do their checksum work. A truncated packet never reaches a state that
// sets its packet type, which therefore stays MALFORMED.

// Tofino's parser can copy a field only in the state that extracts it.
#define EXTRACT_PORTS \
    pkt.extract(hdr.ports); \
    meta.src_port = hdr.ports.src; \
    meta.dst_port = hdr.ports.dst;
#define EXTRACT_ICMP \
    pkt.extract(hdr.icmp); \
    meta.src_port = hdr.icmp.id; \
    meta.dst_port = hdr.icmp.type_code;

#define LEAVE_TCP \
    transition select(hdr.tcp.offset, hdr.tcp.flags) { \
        (5, _): flow; \
        (_, SYN &&& SYN): SYN_OPTIONS; \
        default: flow; \
    }

#define OUTER_TAGS \
    TYPE_VLAN: vlan; \
    TYPE_SERVICE_VLAN: service_vlan; \
    TYPE_OLD_SERVICE_VLAN: service_vlan;
#define ANY_TAG(next) \
    TYPE_VLAN: next; \
    TYPE_SERVICE_VLAN: next; \
    TYPE_OLD_SERVICE_VLAN: next;

state link {
    pkt.extract(hdr.ethernet);
    transition select(pkt.lookahead<bit<16>>()) {
        SHIM_CASE
        OUTER_TAGS
        default: ether_type;
    }
}

state shim {
    pkt.extract(hdr.shim);
    transition select(pkt.lookahead<bit<16>>()) {
        OUTER_TAGS
        default: ether_type;
    }
}

state vlan {
    pkt.extract(hdr.vlan);
    meta.vlan = hdr.vlan.id;
    transition select(pkt.lookahead<bit<16>>()) {
        ANY_TAG(inner_vlan)
        default: ether_type;
    }
}

state service_vlan {
    meta.service_tagged = 1;
    transition vlan;
}

state inner_vlan {
    pkt.extract(hdr.inner_vlan);
    meta.inner_vlan = hdr.inner_vlan.id;
    transition ether_type;
}

// A wire passes link_control frames without policy or inspection, so no protocol that can carry an
// IP packet may lead there.
state ether_type {
    pkt.extract(hdr.type);
    transition select(hdr.type.value) {
        TYPE_IPV4: ipv4;
        TYPE_IPV6: ipv6;
        TYPE_ARP: neighbour;
        0 &&& 0xfc00: llc;       // a value below 0x0600 is an 802.3 length
        0x0400 &&& 0xfe00: llc;
        0x8870: llc;             // LLC in a jumbo frame
        0x22ea: link_control;    // MSRP
        0x8035: link_control;    // RARP, by which a virtual machine says that it has moved
        0x8809: link_control;    // LACP, link OAM and ESMC
        0x888e: link_control;    // EAPOL
        0x88cc: link_control;    // LLDP
        0x88e3: link_control;    // MRP rings
        0x88f5: link_control;    // MVRP
        0x88f6: link_control;    // MMRP
        0x88f7: link_control;    // PTP
        0x8902: link_control;    // CFM, Y.1731 and G.8032 rings
        0x9000: link_control;    // loop detection
        ANY_TAG(encapsulated)
        0x22f3: encapsulated;    // TRILL
        0x8847: encapsulated;    // MPLS
        0x8848: encapsulated;
        0x8863: encapsulated;    // PPPoE
        0x8864: encapsulated;
        0x88e5: encapsulated;    // MACsec
        0x88e7: encapsulated;    // provider backbone bridging
        0x894f: encapsulated;    // NSH
        default: other;
    }
}

// Matches LLC's two service access points, its control byte, and the byte after them.
state llc {
    transition select(pkt.lookahead<bit<32>>()) {
        0x42420300 &&& 0xffffff00: link_control;  // STP, RSTP, MSTP and GVRP
        0xfefe0383: link_control;                 // IS-IS
        0xaaaa0300: snap;
        0xfe000000 &&& 0xff000000: encapsulated;  // the rest of OSI, which has a number for IP
        0x06000000 &&& 0xff000000: encapsulated;  // IP
        default: other;
    }
}

// Matches the last two bytes of the SNAP header's OUI, and its protocol id.
state snap {
    transition select(pkt.lookahead<bit<64>>()[31:0]) {
        0x000c0104: link_control;             // PAgP
        0x000c010b: link_control;             // PVST+
        0x000c0111: link_control;             // UDLD
        0x000c2000: link_control;             // CDP
        0x000c2003: link_control;             // VTP
        0x000c2004: link_control;             // DTP
        0 &&& 0xffff0000: encapsulated;       // any Ethernet type, by RFC 1042
        0x00f80000 &&& 0xffff0000: encapsulated;  // and by 802.1H
        default: other;
    }
}

state ipv4 {
    pkt.extract(hdr.ipv4);
    meta.protocol = hdr.ipv4.protocol;
    meta.ttl = hdr.ipv4.ttl;
    meta.length = hdr.ipv4.length;
    meta.original_dst = hdr.ipv4.dst;
    AFTER_IPV4
    transition select(hdr.ipv4.version, hdr.ipv4.ihl) {
        (4, 5): ipv4_without_options;
        (4, 0 &&& 0xc): accept;
        (4, 4): accept;
        (4, _): slow;
        default: accept;
    }
}

state ipv4_without_options {
    AFTER_IPV4_WITHOUT_OPTIONS
    transition select(hdr.ipv4.more_fragments, hdr.ipv4.offset, hdr.ipv4.protocol) {
        (0, 0, PROTOCOL_TCP): tcp4;
        (0, 0, PROTOCOL_UDP): udp4;
        (0, 0, PROTOCOL_ICMP): icmp4;
        (0, 0, PROTOCOL_DCCP): ports;
        (0, 0, PROTOCOL_SCTP): ports;
        (0, 0, PROTOCOL_UDP_LITE): ports;
        (0, 0, _): flow;
        default: slow;
    }
}

state tcp4 {
    EXTRACT_PORTS
    pkt.extract(hdr.tcp);
    AFTER_TCP4
    LEAVE_TCP
}

state udp4 {
    EXTRACT_PORTS
    pkt.extract(hdr.udp);
    AFTER_UDP4
    transition select(hdr.udp.checksum) {
        0: flow;
        default: summed_udp4;
    }
}

state summed_udp4 {
    AFTER_SUMMED_UDP4
    transition flow;
}

state icmp4 {
    EXTRACT_ICMP
    AFTER_ICMP4
    transition select(hdr.icmp.type_code[15:8]) {
        3: slow;   // unreachable
        4: slow;   // source quench
        5: slow;   // redirect
        11: slow;  // time exceeded
        12: slow;  // parameter problem
        default: flow;
    }
}

state ipv6 {
    pkt.extract(hdr.ipv6);
    meta.protocol = hdr.ipv6.protocol;
    meta.ttl = hdr.ipv6.ttl;
    meta.length = hdr.ipv6.length;
    transition select(hdr.ipv6.version, hdr.ipv6.protocol) {
        (6, PROTOCOL_TCP): tcp6;
        (6, PROTOCOL_UDP): udp6;
        (6, PROTOCOL_ICMP6): icmp6;
        (6, PROTOCOL_DCCP): ports;
        (6, PROTOCOL_SCTP): ports;
        (6, PROTOCOL_UDP_LITE): ports;
        (6, (bit<8>)extension_t.HOP_BY_HOP): slow;
        (6, (bit<8>)extension_t.ROUTING): slow;
        (6, (bit<8>)extension_t.FRAGMENT): slow;
        (6, (bit<8>)extension_t.AUTHENTICATION): slow;
        (6, (bit<8>)extension_t.DESTINATION_OPTIONS): slow;
        (6, (bit<8>)extension_t.MOBILITY): slow;
        (6, (bit<8>)extension_t.HOST_IDENTITY): slow;
        (6, (bit<8>)extension_t.SHIM6): slow;
        (6, _): flow;
        default: accept;
    }
}

state tcp6 {
    EXTRACT_PORTS
    pkt.extract(hdr.tcp);
    LEAVE_TCP
}

state udp6 {
    EXTRACT_PORTS
    pkt.extract(hdr.udp);
    transition flow;
}

state icmp6 {
    EXTRACT_ICMP
    transition select(hdr.icmp.type_code[15:8]) {
        0 &&& 0x80: slow;  // errors
        133: neighbour;
        134: neighbour;
        135: neighbour;
        136: neighbour;
        137: neighbour;
        default: flow;
    }
}

// Nearly every stack puts the MSS first. Solaris answers with its timestamps first, and Linux puts
// an MD5 signature first. mss.p4 checks that the option lies inside the TCP header.
state syn_options {
    meta.packet_type = packet_type_t.FLOW;
    transition select(pkt.lookahead<bit<32>>()) {
        0x02040000 &&& 0xffff0000: mss;
        0x01030300 &&& 0xffffff00: short_option;  // NOP, window scale
        0x03030001 &&& 0xffff00ff: short_option;  // window scale, NOP
        0x01010402: short_option;                 // NOP, NOP, SACK permitted
        0x0101080a: timestamps;                   // after NOP, NOP
        0x0402080a: timestamps;                   // after SACK permitted
        0x01011312: md5_signature;                // after NOP, NOP
        default: accept;
    }
}

#define BEFORE_MSS(option) \
    state option { \
        pkt.extract(hdr.option); \
        transition select(pkt.lookahead<bit<16>>()) { \
            0x0204: mss; \
            default: accept; \
        } \
    }

BEFORE_MSS(short_option)
BEFORE_MSS(timestamps)
BEFORE_MSS(md5_signature)

state mss {
    pkt.extract(hdr.mss);
    transition accept;
}

// The ports of DCCP, SCTP and UDP-Lite only identify the session. NAT never rewrites them.
state ports {
    EXTRACT_PORTS
    transition flow;
}

state flow {
    meta.packet_type = packet_type_t.FLOW;
    transition accept;
}

state slow {
    meta.packet_type = packet_type_t.SLOW;
    transition accept;
}

state neighbour {
    meta.packet_type = packet_type_t.NEIGHBOUR;
    transition accept;
}

state link_control {
    meta.packet_type = packet_type_t.LINK_CONTROL;
    transition accept;
}

state encapsulated {
    meta.packet_type = packet_type_t.ENCAPSULATED;
    transition accept;
}

state other {
    meta.packet_type = packet_type_t.OTHER;
    transition accept;
}

#undef AFTER_IPV4
#undef AFTER_IPV4_WITHOUT_OPTIONS
#undef AFTER_TCP4
#undef AFTER_UDP4
#undef AFTER_SUMMED_UDP4
#undef AFTER_ICMP4
#undef SHIM_CASE
#undef SYN_OPTIONS
