// The parser's states, from Ethernet on. A shell includes them and defines the AFTER_ hooks, which
// serve its checksums. A packet that ends early never gets a shape, and so is MALFORMED.

// Tofino's parser can copy a field only in the state that extracts it.
#define EXTRACT_PORTS \
    pkt.extract(hdr.ports); \
    meta.src_port = hdr.ports.src; \
    meta.dst_port = hdr.ports.dst;
#define EXTRACT_ICMP \
    pkt.extract(hdr.icmp); \
    meta.src_port = hdr.icmp.id; \
    meta.dst_port = hdr.icmp.type_code;

state link {
    pkt.extract(hdr.ethernet);
    transition select(pkt.lookahead<bit<16>>()) {
        TYPE_SHIM: shim;
        TYPE_VLAN: vlan;
        default: ether_type;
    }
}

state shim {
    pkt.extract(hdr.shim);
    transition select(pkt.lookahead<bit<16>>()) {
        TYPE_VLAN: vlan;
        default: ether_type;
    }
}

state vlan {
    pkt.extract(hdr.vlan);
    meta.vlan = hdr.vlan.id;
    transition ether_type;
}

state ether_type {
    pkt.extract(hdr.type);
    transition select(hdr.type.value) {
        TYPE_IPV4: ipv4;
        TYPE_IPV6: ipv6;
        TYPE_ARP: neighbour;
        TYPE_LACP: link_control;
        TYPE_LLDP: link_control;
        default: other;
    }
}

state ipv4 {
    pkt.extract(hdr.ipv4);
    meta.protocol = hdr.ipv4.protocol;
    meta.ttl = hdr.ipv4.ttl;
    meta.length = hdr.ipv4.length;
    meta.arrived_dst = hdr.ipv4.dst;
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
        (0, 0, _): flow;
        default: slow;
    }
}

state tcp4 {
    EXTRACT_PORTS
    pkt.extract(hdr.tcp);
    AFTER_TCP4
    transition flow;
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
        (6, 0): slow;    // hop-by-hop options
        (6, 43): slow;   // routing
        (6, 44): slow;   // fragment
        (6, 51): slow;   // authentication
        (6, 60): slow;   // destination options
        (6, 135): slow;  // mobility
        (6, 139): slow;  // host identity
        (6, 140): slow;  // shim6
        (6, _): flow;
        default: accept;
    }
}

state tcp6 {
    EXTRACT_PORTS
    pkt.extract(hdr.tcp);
    transition flow;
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

state flow {
    meta.shape = shape_t.FLOW;
    transition accept;
}

state slow {
    meta.shape = shape_t.SLOW;
    transition accept;
}

state neighbour {
    meta.shape = shape_t.NEIGHBOUR;
    transition accept;
}

state link_control {
    meta.shape = shape_t.LINK_CONTROL;
    transition accept;
}

state other {
    meta.shape = shape_t.OTHER;
    transition accept;
}

#undef AFTER_IPV4
#undef AFTER_IPV4_WITHOUT_OPTIONS
#undef AFTER_TCP4
#undef AFTER_UDP4
#undef AFTER_SUMMED_UDP4
#undef AFTER_ICMP4
