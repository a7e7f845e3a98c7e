// The ACL. The first tables map addresses and services to class ids, and the rules match on those.
// The classes already account for destination NAT and the destination zone, so the rules need not
// wait for the route. `generation` selects one of the two policies that a commit keeps installed.
#pragma once

#include "metadata.p4"

control Policy(in headers_t hdr, inout meta_t meta) {
    // `zone` is where the route back to the source leads, for the reverse-path check.
    action source(bit<16> class_id, zone_t zone) {
        meta.src_class = class_id;
        meta.source_zone = zone;
    }

    action destination(dst_class_t class_id, bit<1> local) {
        meta.dst_class = class_id;
        meta.local = local;
    }

#define ADDRESS_CLASSES(classes, field, classify, entries) \
    table classes { \
        key = { \
            meta.generation : exact @name("generation"); \
            field : lpm @name("address"); \
        } \
        actions = { classify; NoAction; } \
        const default_action = NoAction; \
        size = entries; \
    }

    ADDRESS_CLASSES(sources4, hdr.ipv4.src, source, PREFIXES4)
    ADDRESS_CLASSES(destinations4, meta.original_dst, destination, PREFIXES4)
    ADDRESS_CLASSES(sources6, hdr.ipv6.src, source, PREFIXES6)
    ADDRESS_CLASSES(destinations6, hdr.ipv6.dst, destination, PREFIXES6)

    action service(bit<16> class_id) {
        meta.service = class_id;
    }

    table services {
        key = {
            meta.generation : exact @name("generation");
            meta.protocol : ternary @name("protocol");
            meta.dst_port : ternary @name("port");
        }
        actions = { service; NoAction; }
        const default_action = NoAction;
        size = SERVICE_ENTRIES;
    }

    action source_port(bit<8> class_id) {
        meta.src_port_class = class_id;
    }

    table source_ports {
        key = {
            meta.generation : exact @name("generation");
            meta.protocol : ternary @name("protocol");
            meta.src_port : ternary @name("port");
        }
        actions = { source_port; NoAction; }
        const default_action = NoAction;
        size = 512;
    }

    action forward(dst_class_t dst_class, bit<16> service_class) {
        destination(dst_class, 0);
        meta.service = service_class;
    }

    // For a forwarded port, replaces the classes with those of the translated destination.
    table forwards {
        key = {
            meta.generation : exact @name("generation");
            meta.interface : ternary @name("interface");
            meta.original_dst : ternary @name("address");
            meta.protocol : ternary @name("protocol");
            meta.dst_port : ternary @name("port");
        }
        actions = { forward; destination; NoAction; }
        const default_action = NoAction;
        size = FORWARD_ENTRIES;
    }

    action rule(bit<16> counter_index, rule_verdict_t verdict) {
        meta.rule = counter_index;
        meta.verdict = verdict;
    }

    table rules {
        key = {
            meta.generation : exact @name("generation");
            meta.interface : ternary @name("interface");
            meta.zone : ternary @name("zone");
            meta.src_class : ternary @name("source");
            meta.dst_class : ternary @name("destination");
            meta.service : ternary @name("service");
            meta.src_port_class : ternary @name("source_port");
        }
        actions = { rule; }
        const default_action = rule(0, rule_verdict_t.DENY);
        size = RULE_ENTRIES;
    }

    action expect() {
        meta.expected = 1;
    }

// Connections that another has announced, such as FTP's for data. They need no rule.
#define EXPECTED(expected, source, destination) \
    table expected { \
        key = { \
            meta.zone : exact @name("zone"); \
            meta.protocol : exact @name("protocol"); \
            source : exact @name("src"); \
            destination : exact @name("dst"); \
            meta.dst_port : exact @name("dst_port"); \
        } \
        actions = { expect; @defaultonly NoAction; } \
        const default_action = NoAction; \
        size = 1024; \
    }

    EXPECTED(expected4, hdr.ipv4.src, meta.original_dst)
    EXPECTED(expected6, hdr.ipv6.src, hdr.ipv6.dst)

    apply {
        services.apply();
        source_ports.apply();
        if (hdr.ipv4.isValid()) {
            destinations4.apply();
        } else if (hdr.ipv6.isValid()) {
            destinations6.apply();
        }
        if (hdr.ipv4.isValid()) {
            sources4.apply();
        } else if (hdr.ipv6.isValid()) {
            sources6.apply();
        }
        if (hdr.ipv4.isValid()) {
            if (forwards.apply().hit) {
                meta.port_forward = 1;
            }
        }
        rules.apply();
        if (hdr.ipv4.isValid()) {
            expected4.apply();
        } else if (hdr.ipv6.isValid()) {
            expected6.apply();
        }
        if (meta.source_zone != meta.zone) {
            meta.spoofed = meta.checks_source;
        }
    }
}
