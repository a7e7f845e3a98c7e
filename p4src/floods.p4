// Takes a flood's first packets off their zone's meter. The controller lists each flood here, and
// Act gives it a meter of its own. In a SYN flood, a server first makes each source prove its
// address: it answers the SYN with a cookie, which a real client's RST brings back, and returns
// that client's next SYN as PROVEN.
#pragma once

#include "metadata.p4"

control Floods(in headers_t hdr, inout meta_t meta) {
    action ration(bit<16> flood, bit<1> needs_proof) {
        meta.guard = guard_t.RATION;
        meta.flood = flood;
        meta.needs_proof = needs_proof;
    }

#define FLOOD_TABLE(floods, destination) \
    table floods { \
        key = { \
            meta.zone : ternary @name("zone"); \
            meta.local : ternary @name("local"); \
            meta.protocol : ternary @name("protocol"); \
            destination : ternary @name("address"); \
            meta.dst_port : ternary @name("port"); \
        } \
        actions = { ration; @defaultonly NoAction; } \
        const default_action = NoAction; \
        size = FLOODS; \
    }

    FLOOD_TABLE(floods4, meta.original_dst)
    FLOOD_TABLE(floods6, hdr.ipv6.dst)

    action challenge(bit<8> server) {
        meta.guard = guard_t.CHALLENGE;
        meta.home = server;
        meta.group[15:8] = server;
    }

// A source's SYNs and RSTs all meet one server. With no live server, they are only rationed.
#define CHALLENGERS(challengers, ip) \
    table challengers { \
        key = { ip.src[CHALLENGER_BITS - 1:0] : exact @name("bucket"); } \
        actions = { challenge; @defaultonly NoAction; } \
        const default_action = NoAction; \
        size = 256; \
    }

    CHALLENGERS(challengers4, hdr.ipv4)
    CHALLENGERS(challengers6, hdr.ipv6)

    apply {
        if (meta.kind == kind_t.DATA && meta.known == 0 && meta.injected == 0) {
            if (hdr.ipv4.isValid()) {
                floods4.apply();
            } else if (hdr.ipv6.isValid()) {
                floods6.apply();
            }
        }
        // Of the segments that pass Screens, only a SYN and an RST can lack the ACK flag.
        if (meta.needs_proof == 1 && meta.proven == 0 && hdr.tcp.flags[4:4] == 0) {
            if (hdr.ipv4.isValid()) {
                challengers4.apply();
            } else {
                challengers6.apply();
            }
        }
    }
}
