// Lowers the MSS in a SYN or SYN-ACK to what both of the packet's links can carry, so that TCP works
// where ICMP's "too big" is lost. v1model.p4 and tna.p4 then correct the checksum.
#pragma once

#include "metadata.p4"

control ClampMss(inout headers_t hdr, inout meta_t meta) {
    action note_mss() {
        meta.clamps = 1;
        meta.old_mss_complement = ~hdr.mss.value;
    }

    // The parser cannot tell options from data that looks like them.
    table mss_in_header {
        key = {
            hdr.short_option.isValid() : ternary @name("short_option");
            hdr.timestamps.isValid() : ternary @name("timestamps");
            hdr.md5_signature.isValid() : ternary @name("md5_signature");
            hdr.tcp.offset : range @name("tcp_words");
        }
        actions = { note_mss; NoAction; }
        const entries = {
            (false, false, false, 6 .. 15) : note_mss;
            (true, _, _, 7 .. 15) : note_mss;
            (_, true, _, 9 .. 15) : note_mss;
            (_, _, true, 11 .. 15) : note_mss;
        }
        const default_action = NoAction;
    }

    action clamp(bit<16> mss) {
        hdr.mss.value = LESSER(hdr.mss.value, mss);
    }

#define MSS_LIMITS(limits, link) \
    table limits { \
        key = { \
            link : exact @name("interface"); \
            hdr.ipv6.isValid() : exact @name("ipv6"); \
        } \
        actions = { clamp; @defaultonly NoAction; } \
        const default_action = NoAction; \
        size = 512; \
    }

    MSS_LIMITS(incoming_mss, meta.interface)
    MSS_LIMITS(outgoing_mss, meta.out_interface)

    apply {
        if (hdr.mss.isValid()) {
            if (mss_in_header.apply().hit) {
                incoming_mss.apply();
                outgoing_mss.apply();
            }
        }
    }
}
