// Prepares a packet for a data port: source NAT, rate limits, the TTL, the MSS and the link header.
#pragma once

#include "metadata.p4"
#include "mss.p4"

control Leave(inout headers_t hdr, inout meta_t meta, EGRESS_PARAMS) {
    ClampMss() clamp_mss;

    DIRECT_COUNTER(traffic);
    // Indexed by reason. Ingress has already counted these packets as forwarded.
    COUNTER(egress_drops, 64, bit<8>);
    // A session with no rate limit has index 0, which is never metered.
    BYTE_METER(rate_limits, 256, bit<8>);

    action as_is(bit<8> limit) {
        COUNT(traffic);
        meta.limit = limit;
    }

    action from_address(bit<32> address, bit<8> limit) {
        as_is(limit);
        hdr.ipv4.src = address;
        meta.translated = 1;
    }

    action from_port(bit<32> address, bit<16> port, bit<8> limit) {
        from_address(address, limit);
        hdr.ports.src = port;
    }

    action from_echo(bit<32> address, bit<16> id, bit<8> limit) {
        from_address(address, limit);
        hdr.icmp.id = id;
    }

    action session_gone() {
        COUNT(traffic);
        meta.session_gone = 1;
    }

    // A miss drops the packet, so one whose session has just ended cannot leave without its NAT.
    table egress_sessions {
        key = {
            meta.slot : exact @name("slot");
            meta.epoch : exact @name("epoch");
            meta.reply : exact @name("reply");
        }
        actions = { as_is; from_address; from_port; from_echo; @defaultonly session_gone; }
        const default_action = session_gone;
        counters = traffic;
        size = FLOWS;
    }

    action drop(reason_t reason) {
        COUNT_AT(egress_drops, (bit<8>)reason);
        meta.reason = reason;
        DROP;
    }

    action drop_without_session() {
        drop(reason_t.NO_EXIT);
    }

    action drop_over_rate() {
        drop(reason_t.RULE_RATE);
    }

    action untagged(bit<48> mac) {
        hdr.ethernet.src = mac;
    }

    action tagged(bit<48> mac, bit<12> vlan) {
        hdr.ethernet.src = mac;
        hdr.vlan.setValid();
        hdr.vlan.ether_type = TYPE_VLAN;
        hdr.vlan.priority = 0;
        hdr.vlan.id = vlan;
    }

    // Only routed interfaces have entries, because a wire leaves frames unchanged.
    table links {
        key = { meta.out_interface : exact @name("interface"); }
        actions = { untagged; tagged; NoAction; }
        const default_action = NoAction;
        size = 256;
    }

#define SESSIONLESS (meta.reason == reason_t.STATELESS || meta.reason == reason_t.LINK_CONTROL || \
                     meta.reason == reason_t.ORIGINATED)

    apply {
        hdr.shim.setInvalid();
        if (links.apply().hit) {
            if (hdr.ipv4.isValid() && meta.reason != reason_t.ORIGINATED) {
                hdr.ipv4.ttl = hdr.ipv4.ttl - 1;
            } else if (hdr.ipv6.isValid() && meta.reason != reason_t.ORIGINATED) {
                hdr.ipv6.ttl = hdr.ipv6.ttl - 1;
            }
            clamp_mss.apply(hdr, meta);
        }
        if (!SESSIONLESS) {
            egress_sessions.apply();
        }
        if (meta.limit != 0) {
            MARK(rate_limits, meta.limit, meta.color);
        }
        if (meta.session_gone == 1) {
            drop_without_session();
        } else if (meta.color != GREEN) {
            drop_over_rate();
        }
    }
}
