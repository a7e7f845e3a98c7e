// Copies chosen packets to the controller, for `fanwall capture`: as they arrive, whatever then
// becomes of them, and again as they leave. The copies are clones, so only v1model.p4 has this.
#pragma once

#include "metadata.p4"

// It runs after the firewall, and so sees a session's inside addresses in both directions.
control Capture(in headers_t hdr, inout meta_t meta, INGRESS_PARAMS) {
    PACKET_METER(capture_limit, 1, bit<1>);
    // Packets that matched, by whether they were copied (0) or over the limit (1).
    COUNTER(captured, 2, bit<1>);

    action capture() {}

    table captures {
        key = {
            meta.interface : ternary @name("interface");
            meta.slot : ternary @name("slot");
            meta.epoch : ternary @name("epoch");
            hdr.ipv4.isValid() : ternary @name("ipv4");
            hdr.ipv4.src : ternary @name("src4");
            hdr.ipv4.dst : ternary @name("dst4");
            meta.original_dst : ternary @name("original_dst4");
            hdr.ipv6.isValid() : ternary @name("ipv6");
            hdr.ipv6.src : ternary @name("src6");
            hdr.ipv6.dst : ternary @name("dst6");
            meta.protocol : ternary @name("protocol");
            hdr.ports.isValid() : ternary @name("ports");
            hdr.ports.src : ternary @name("src_port");
            hdr.ports.dst : ternary @name("dst_port");
        }
        actions = { capture; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 64;
    }

#define LEAVES (REASON_GROUP == FORWARDED && meta.reason != reason_t.DISPATCHED && \
                meta.reason != reason_t.SIGNALLING && meta.reason != reason_t.NOTED && \
                meta.reason != reason_t.CHALLENGED)

    apply {
        if (captures.apply().hit) {
            if (!hdr.shim.isValid() || LEAVES) {
                bit<8> color;
                MARK(capture_limit, 0, color);
                COUNT_AT(captured, (bit<1>)(color != GREEN));
                if (color == GREEN) {
                    meta.captures_departure = 1;
                    meta.captures_arrival = (bit<1>)!hdr.shim.isValid();
                    meta.capture_port = meta.in_port;
                    if (meta.color != GREEN) {
                        meta.reason = reason_t.PUNT_RATE;
                    }
                    // A copy for the servers already has a replica for the controller.
                    if (meta.captures_arrival == 1 && meta.copies == 0) {
                        CLONE(CONTROLLER_GROUP);
                    }
                }
            }
        }
    }
}

// Gives a copy its shim, which CAPTURED in headers.p4 describes.
control LabelCapture(inout headers_t hdr, in meta_t meta, in bit<1> departure) {
    apply {
        hdr.shim = {
            ether_type = TYPE_SHIM, kind = kind_t.PUNT, reason = reason_t.CAPTURED,
            slot = (bit<32>)meta.slot, tag = 0, epoch = meta.epoch,
            session_flags = (bit<16>)meta.capture_port, home = (bit<8>)meta.reason, helper = 0,
            interface = meta.interface, pad = 0, back = departure, slow = 0, copy = 1,
            reply = meta.reply
        };
    }
}
