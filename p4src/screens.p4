// Stateless checks: Screens finds bad lengths and TCP flags, and BlockLists finds the addresses
// that are refused whatever the policy says.
#pragma once

#include "metadata.p4"

const bit<8> FIN = 0x01;
const bit<8> SYN = 0x02;
const bit<8> RST = 0x04;
const bit<8> ACK = 0x10;
const bit<8> CONTROL_FLAGS = FIN | SYN | RST | ACK;

control Screens(in headers_t hdr, inout meta_t meta) {
    action fail(reason_t reason) {
        meta.screen_error = reason;
    }

    action syn() {
        meta.syn = 1;
    }

    action midstream() {
        meta.midstream = 1;
    }

// Matches a packet with under `bytes` bytes after its IP header. IPv4's length field includes the
// 20 bytes of that header, and IPv6's does not include its own.
#define TOO_SHORT(tcp, udp, icmp, words, bytes) \
    (true, false, tcp, udp, icmp, 0 .. bytes + 19, words, _, _) : fail(reason_t.BAD_LENGTH); \
    (false, true, tcp, udp, icmp, 0 .. bytes - 1, words, _, _) : fail(reason_t.BAD_LENGTH);
#define TCP_TOO_SHORT(words) TOO_SHORT(true, _, _, words, 4 * words)

    table screens {
        key = {
            hdr.ipv4.isValid() : ternary @name("ipv4");
            hdr.ipv6.isValid() : ternary @name("ipv6");
            hdr.tcp.isValid() : ternary @name("tcp");
            hdr.udp.isValid() : ternary @name("udp");
            hdr.icmp.isValid() : ternary @name("icmp");
            meta.length : range @name("length");
            hdr.tcp.offset : ternary @name("tcp_words");
            hdr.tcp.flags : ternary @name("flags");
            hdr.udp.length : ternary @name("udp_length");
        }
        actions = { fail; syn; midstream; NoAction; }
        const entries = {
            (true, _, _, _, _, 0 .. 19, _, _, _) : fail(reason_t.BAD_LENGTH);
            TOO_SHORT(_, true, _, _, 8)
            TOO_SHORT(_, _, true, _, 8)
            TCP_TOO_SHORT(5)
            TCP_TOO_SHORT(6)
            TCP_TOO_SHORT(7)
            TCP_TOO_SHORT(8)
            TCP_TOO_SHORT(9)
            TCP_TOO_SHORT(10)
            TCP_TOO_SHORT(11)
            TCP_TOO_SHORT(12)
            TCP_TOO_SHORT(13)
            TCP_TOO_SHORT(14)
            TCP_TOO_SHORT(15)
            (_, _, _, true, _, _, _, _, 0 &&& 0xfff8) : fail(reason_t.BAD_LENGTH);
            (_, _, true, _, _, _, 0 &&& 0xc, _, _) : fail(reason_t.BAD_LENGTH);
            (_, _, true, _, _, _, 4, _, _) : fail(reason_t.BAD_LENGTH);
            (_, _, true, _, _, _, _, SYN &&& CONTROL_FLAGS, _) : syn;
            (_, _, true, _, _, _, _, (SYN | ACK) &&& CONTROL_FLAGS, _) : midstream;
            (_, _, true, _, _, _, _, ACK &&& (SYN | RST | ACK), _) : midstream;
            (_, _, true, _, _, _, _, RST &&& (FIN | SYN | RST), _) : midstream;
            (_, _, true, _, _, _, _, _, _) : fail(reason_t.BAD_FLAGS);
        }
        const default_action = NoAction;
    }

    apply {
        screens.apply();
        // Tofino cannot compare two IPv6 addresses, so the controller does that check for IPv6.
        if (hdr.ipv4.isValid() && hdr.ipv4.src == hdr.ipv4.dst) {
            meta.land = 1;
        }
    }
}

control BlockLists(in headers_t hdr, inout meta_t meta) {
    action block_source() {
        meta.blocked_source = block_status_t.BLOCKED;
    }

    action block_destination() {
        meta.blocked_destination = block_status_t.BLOCKED;
    }

    action link_source() {
        meta.blocked_source = block_status_t.LINK_ONLY;
    }

    action link_destination() {
        meta.blocked_destination = block_status_t.LINK_ONLY;
    }

#define ADDRESS_LIST(list, field, blocked, link_only, entries) \
    table list { \
        key = { field : lpm @name("address"); } \
        actions = { blocked; link_only; NoAction; } \
        const default_action = NoAction; \
        size = entries; \
    }

    ADDRESS_LIST(blocked_sources4, hdr.ipv4.src, block_source, link_source, BLOCKS4)
    ADDRESS_LIST(blocked_destinations4, hdr.ipv4.dst, block_destination, link_destination, BLOCKS4)
    ADDRESS_LIST(blocked_sources6, hdr.ipv6.src, block_source, link_source, BLOCKS6)
    ADDRESS_LIST(blocked_destinations6, hdr.ipv6.dst, block_destination, link_destination, BLOCKS6)

    apply {
        if (hdr.ipv4.isValid()) {
            blocked_sources4.apply();
            blocked_destinations4.apply();
        } else if (hdr.ipv6.isValid()) {
            blocked_sources6.apply();
            blocked_destinations6.apply();
        }
    }
}
