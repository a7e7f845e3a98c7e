// The way out to a wire: source NAT, rate limits and the link header.
#ifndef LEAVE_P4
#define LEAVE_P4

#include "metadata.p4"

control Leave(inout headers_t hdr, inout meta_t meta, EGRESS_PARAMS) {
    DIRECT_COUNTER(traffic);
    // Indexed by reason. Ingress has already counted these packets as forwarded.
    COUNTER(egress_drops, 64, bit<8>);
    // Index 0 is no limit.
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

    action no_exit() {
        COUNT(traffic);
        meta.no_exit = 1;
    }

    // A session's packet leaves only by its entry here, so it cannot leave untranslated.
    table egress_sessions {
        key = {
            meta.slot : exact @name("slot");
            meta.epoch : exact @name("epoch");
            meta.reply : exact @name("reply");
        }
        actions = { as_is; from_address; from_port; from_echo; @defaultonly no_exit; }
        const default_action = no_exit;
        counters = traffic;
        size = FLOWS;
    }

    action drop(reason_t reason) {
        COUNT_AT(egress_drops, (bit<8>)reason);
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

    // Routed interfaces only: a wire changes nothing.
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
        }
        if (!SESSIONLESS) {
            egress_sessions.apply();
        }
        if (meta.limit != 0) {
            MARK(rate_limits, meta.limit, meta.color);
        }
        if (meta.no_exit == 1) {
            drop_without_session();
        } else if (meta.color != GREEN) {
            drop_over_rate();
        }
    }
}

#endif
