// The egress pipeline. It adds a shim to a packet for the controller or a server, and passes a
// packet for a data port to Leave.
#pragma once

#include "leave.p4"

control Deliver(inout headers_t hdr, inout meta_t meta, EGRESS_PARAMS) {
    Leave() leave;

    action add_shim() {
        hdr.shim.setValid();
        hdr.shim.ether_type = TYPE_SHIM;
        hdr.shim.slot = (bit<32>)meta.slot;
        hdr.shim.tag = meta.tag;
        hdr.shim.epoch = meta.epoch;
        hdr.shim.helper = meta.helper;
        hdr.shim.interface = meta.interface;
        hdr.shim.pad = 0;
        hdr.shim.back = 0;
        hdr.shim.slow = meta.slow;
        hdr.shim.reply = meta.reply;
    }

    action for_server() {
        add_shim();
        hdr.shim.kind = kind_t.INSPECT;
        hdr.shim.reason = (reason_t)meta.profile;
        hdr.shim.home = meta.home;
        hdr.shim.session_flags = meta.session_flags;
        hdr.shim.copy = meta.monitor;
    }

    action for_challenger() {
        add_shim();
        hdr.shim.kind = kind_t.CHALLENGE;
        hdr.shim.reason = reason_t.NONE;
        hdr.shim.home = meta.home;
        hdr.shim.session_flags = 0;
        hdr.shim.copy = 0;
    }

    action for_controller(reason_t reason) {
        add_shim();
        hdr.shim.kind = kind_t.PUNT;
        hdr.shim.reason = reason;
        hdr.shim.home = meta.server;
        hdr.shim.session_flags = meta.seen;
        hdr.shim.copy = 0;
    }

    action punt() {
        for_controller(meta.reason);
    }

    action announce_close() {
        for_controller(reason_t.CLOSED);
    }

    apply {
        if (meta.replica == CONTROLLER_REPLICA) {
            if (REASON_GROUP == PUNTED) {
                punt();
            } else {
                announce_close();
            }
        } else if (meta.replica == SERVER_REPLICA) {
            if (meta.reason == reason_t.CHALLENGED) {
                for_challenger();
            } else if (meta.reason != reason_t.SIGNALLING) {
                for_server();
            }
        } else {
            leave.apply(hdr, meta, EGRESS_ARGS);
        }
    }
}
