// Destination NAT, then the route and next hop. Servers see the packet with its destination
// translated, but before source NAT.
#pragma once

#include "metadata.p4"

control Route(inout headers_t hdr, inout meta_t meta) {
    action to_address(bit<32> address) {
        hdr.ipv4.dst = address;
        meta.translated = 1;
    }

    action to_port(bit<32> address, bit<16> port) {
        to_address(address);
        hdr.ports.dst = port;
    }

    action to_echo(bit<32> address, bit<16> id) {
        to_address(address);
        hdr.icmp.id = id;
    }

    table destination_nat {
        key = {
            meta.slot : exact @name("slot");
            meta.reply : exact @name("reply");
        }
        actions = { to_address; to_port; to_echo; NoAction; }
        const default_action = NoAction;
        size = SESSIONS;
    }

    // Gateway 0 leaves the choice to the routes.
    action use_gateway(bit<8> gateway) {
        meta.gateway = gateway;
    }

    // The controller gets the packets that arrive. Any that it sends on take the gateway.
    action to_self(bit<8> gateway) {
        use_gateway(gateway);
        meta.to_self = 1;
    }

    // The controller's choice of next hop for one direction of a session. The key is in every shim,
    // so a packet that comes back from a server or the controller takes the same hop.
    table session_routes {
        key = {
            meta.slot : exact @name("slot");
            meta.epoch : exact @name("epoch");
            meta.reply : exact @name("reply");
        }
        actions = { use_gateway; to_self; @defaultonly NoAction; }
        const default_action = NoAction;
        size = SESSION_ROUTES;
    }

    // Gateway 0 means that the destination is on the link.
    action via(bit<8> interface, bit<9> port, bit<8> gateway) {
        meta.route = route_t.FOUND;
        meta.out_interface = interface;
        meta.out_port = port;
        meta.gateway = gateway;
    }

    action blackhole() {
        meta.route = route_t.BLACKHOLE;
    }

    // A miss must not fall back to the routes, or a session could leave by one uplink with the NAT
    // address of another.
    table gateway_links {
        key = { meta.gateway : exact @name("gateway"); }
        actions = { via; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 256;
    }

    action address_to(bit<48> mac) {
        hdr.ethernet.dst = mac;
        meta.resolved = 1;
    }

#define ROUTES(routes, ip, entries) \
    table routes { \
        key = { ip.dst : lpm @name("address"); } \
        actions = { via; blackhole; NoAction; } \
        const default_action = NoAction; \
        size = entries; \
    }

#define NEIGHBOURS(neighbours, ip) \
    table neighbours { \
        key = { \
            meta.out_interface : exact @name("interface"); \
            ip.dst : exact @name("address"); \
        } \
        actions = { address_to; NoAction; } \
        const default_action = NoAction; \
        size = 4096; \
    }

    ROUTES(routes4, hdr.ipv4, ROUTES4)
    ROUTES(routes6, hdr.ipv6, ROUTES6)
    NEIGHBOURS(neighbours4, hdr.ipv4)
    NEIGHBOURS(neighbours6, hdr.ipv6)

    table gateways {
        key = { meta.gateway : exact @name("gateway"); }
        actions = { address_to; NoAction; }
        const default_action = NoAction;
        size = 256;
    }

    action too_big() {
        meta.too_big = 1;
    }

    // `length` is the IP header's own field, which in IPv6 leaves out 40 bytes.
    table mtus {
        key = {
            meta.out_interface : ternary @name("interface");
            hdr.ipv6.isValid() : ternary @name("ipv6");
            meta.length : ternary @name("length");
        }
        actions = { too_big; NoAction; }
        const default_action = NoAction;
        size = MTU_ENTRIES;
    }

    action unroutable(reason_t reason) {
        meta.route_error = reason;
    }

    table route_errors {
        key = {
            meta.kind : ternary @name("kind");
            meta.route : ternary @name("route");
            meta.ttl : ternary @name("ttl");
            meta.too_big : ternary @name("too_big");
            meta.resolved : ternary @name("resolved");
        }
        actions = { unroutable; NoAction; }
        const entries = {
            (_, route_t.NONE, _, _, _) : unroutable(reason_t.NO_ROUTE);
            (_, route_t.BLACKHOLE, _, _, _) : unroutable(reason_t.BLACKHOLE);
            (kind_t.DATA, _, 0 &&& 0xfe, _, _) : unroutable(reason_t.TTL_EXPIRED);
            (kind_t.DATA, _, _, 1, _) : unroutable(reason_t.TOO_BIG);
            (_, _, _, _, 0) : unroutable(reason_t.UNRESOLVED);
        }
        const default_action = NoAction;
    }

#define NEEDS_ROUTE \
    (meta.wired == 0 && meta.kind != kind_t.EMIT && meta.reason == reason_t.NONE)

    apply {
        if (meta.known == 1 && hdr.ipv4.isValid() && meta.reason == reason_t.NONE) {
            destination_nat.apply();
        }
        session_routes.apply();
        if (NEEDS_ROUTE) {
            if (meta.gateway != 0) {
                gateway_links.apply();
            } else if (hdr.ipv4.isValid()) {
                routes4.apply();
            } else if (hdr.ipv6.isValid()) {
                routes6.apply();
            }
        }
        // A packet for the controller's own use keeps the MAC address that it was sent to.
        if (meta.route == route_t.FOUND && (meta.to_self == 0 || meta.known == 0)) {
            if (meta.gateway != 0) {
                gateways.apply();
            } else if (hdr.ipv4.isValid()) {
                neighbours4.apply();
            } else {
                neighbours6.apply();
            }
            mtus.apply();
        }
        if (NEEDS_ROUTE) {
            route_errors.apply();
        }
    }
}
