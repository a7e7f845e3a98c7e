// Meters new sessions from the sources that the controller lists here, so that one source cannot
// use up its zone's share of punts.
#pragma once

#include "metadata.p4"

control Throttle(in headers_t hdr, inout meta_t meta) {
    PACKET_METER(source_limits, 1024, bit<10>);

    action throttle(bit<10> index) {
        MARK(source_limits, index, meta.source_color);
    }

#define THROTTLED(sources, ip) \
    THROTTLE_PLACE table sources { \
        key = { ip.src : exact @name("address"); } \
        actions = { throttle; @defaultonly NoAction; } \
        const default_action = NoAction; \
        size = 1024; \
    }

    THROTTLED(throttled4, hdr.ipv4)
    THROTTLED(throttled6, hdr.ipv6)

    apply {
        // A packet with a shim was metered when it first arrived.
        if (!hdr.shim.isValid() && meta.reason == reason_t.NONE) {
            if (hdr.ipv4.isValid()) {
                throttled4.apply();
            } else if (hdr.ipv6.isValid()) {
                throttled6.apply();
            }
        }
    }
}
