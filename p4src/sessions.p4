// Finds the packet's session from its addresses and ports, or takes it from the packet's shim.
#pragma once

#include "metadata.p4"

control Sessions(in headers_t hdr, inout meta_t meta) {
    // Inspected sessions are divided among home buckets. Dispatch maps each bucket to a server.
    action session(slot_t slot, bit<16> epoch, bit<1> reply, bit<1> inspect, bit<1> monitor,
                   bit<8> home_bucket, bit<8> profile) {
        meta.known = 1;
        meta.slot = slot;
        meta.epoch = epoch;
        meta.reply = reply;
        meta.inspect = inspect;
        meta.monitor = monitor;
        meta.home_bucket = home_bucket;
        meta.profile = profile;
    }

#define SESSION_TABLE(sessions, ip, entries) \
    table sessions { \
        key = { \
            meta.zone : exact @name("zone"); \
            meta.vlan : exact @name("vlan"); \
            meta.inner_vlan : exact @name("inner_vlan"); \
            meta.protocol : exact @name("protocol"); \
            ip.src : exact @name("src"); \
            ip.dst : exact @name("dst"); \
            meta.src_port : exact @name("src_port"); \
            meta.dst_port : exact @name("dst_port"); \
        } \
        actions = { session; @defaultonly NoAction; } \
        const default_action = NoAction; \
        size = entries; \
    }

    SESSION_TABLE(sessions4, hdr.ipv4, FLOWS)
    SESSION_TABLE(sessions6, hdr.ipv6, 2 * SESSIONS6)

    action from_shim(bit<1> inspect) {
        meta.slot = (slot_t)hdr.shim.slot;
        meta.epoch = hdr.shim.epoch;
        meta.reply = hdr.shim.reply;
        meta.slow = hdr.shim.slow;
        meta.monitor = hdr.shim.copy;
        meta.inspect = inspect;
        meta.home_bucket = hdr.shim.home;
        meta.profile = (bit<8>)hdr.shim.reason;
    }

    apply {
        if (meta.kind == kind_t.STEER) {
            from_shim(1);
        } else if (meta.kind != kind_t.DATA) {
            from_shim(0);
        } else if (hdr.ipv4.isValid()) {
            sessions4.apply();
        } else if (hdr.ipv6.isValid()) {
            sessions6.apply();
        }
    }
}
