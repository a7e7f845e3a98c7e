// Checks that the port may send the packet's shim, and finds the packet's interface and zone.
#pragma once

#include "metadata.p4"

control Admit(inout headers_t hdr, inout meta_t meta) {
    action signal(bit<8> server, bit<1> stores_flags) {
        meta.kind = hdr.shim.kind;
        meta.server = server;
        meta.stores_flags = stores_flags;
    }

    // For the kinds that the rest of the pipeline need not tell apart.
    action treat_as(kind_t kind) {
        meta.kind = kind;
    }

    action inject() {
        meta.injected = 1;
    }

    action vouch() {
        meta.proven = 1;
    }

    action refuse(reason_t reason) {
        meta.kind = kind_t.REFUSED;
        meta.refusal = reason;
    }

    // The kinds of shim that each port may send. Data ports have no entry.
    FIRST_STAGE table signals {
        key = {
            meta.in_port : exact @name("port");
            hdr.shim.kind : exact @name("kind");
        }
        actions = { signal; treat_as; inject; vouch; refuse; }
        const default_action = refuse(reason_t.FORGED_SHIM);
        size = 512;
    }

    // The output defaults to the same interface, because an EMIT leaves by it without a route.
    action routed(bit<8> interface, zone_t zone, bit<1> generation, bit<1> picks_up,
                  bit<1> checks_source, bit<9> port) {
        meta.interface = interface;
        meta.zone = zone;
        meta.generation = generation;
        meta.picks_up = picks_up;
        meta.checks_source = checks_source;
        meta.out_interface = interface;
        meta.out_port = port;
        meta.vlan = 0;
        hdr.vlan.setInvalid();
    }

    action wired(bit<8> interface, zone_t zone, bit<1> generation, bit<1> picks_up,
                 bit<9> out_port) {
        meta.interface = interface;
        meta.zone = zone;
        meta.generation = generation;
        meta.picks_up = picks_up;
        meta.out_port = out_port;
        meta.wired = 1;
    }

    table interfaces {
        key = {
            meta.in_port : ternary @name("port");
            hdr.vlan.isValid() : ternary @name("tagged");
            hdr.vlan.id : ternary @name("vlan");
            hdr.ethernet.dst : ternary @name("mac");
            hdr.shim.isValid() : ternary @name("shim");
            hdr.shim.interface : ternary @name("shim_interface");
            hdr.shim.back : ternary @name("shim_back");
        }
        actions = { routed; wired; NoAction; }
        const default_action = NoAction;
        size = INTERFACE_ENTRIES;
    }

    apply {
        if (hdr.shim.isValid()) {
            signals.apply();
        }
        interfaces.apply();
    }
}
