// Acts on the reason, and counts it.
#ifndef ACT_P4
#define ACT_P4

#include "metadata.p4"

#define PUNTED (reason_t)0x10 &&& (reason_t)0x30

control Act(inout headers_t hdr, inout meta_t meta, INGRESS_PARAMS) {
    action drop() {
        DROP;
    }

    action leave(bit<1> needs_exit, bit<1> ages) {
        FOR_EGRESS.leaving = 1;
        FOR_EGRESS.needs_exit = needs_exit;
        FOR_EGRESS.ages = ages;
        SEND(meta.out_port);
    }

    action relay() {
        MULTICAST(meta.group);
    }

    action add_shim() {
        hdr.shim.setValid();
        hdr.shim.ether_type = TYPE_SHIM;
        hdr.shim.slot = (bit<32>)meta.slot;
        hdr.shim.tag = meta.tag;
        hdr.shim.epoch = meta.epoch;
        hdr.shim.helper = meta.group[7:0];
        hdr.shim.interface = meta.interface;
        hdr.shim.pad = 0;
        hdr.shim.back = 0;
        hdr.shim.slow = meta.slow;
        hdr.shim.reply = meta.reply;
    }

    // Multicast even with no helper, so that home gets a session's packets through one queue.
    action dispatch() {
        add_shim();
        hdr.shim.kind = kind_t.INSPECT;
        hdr.shim.reason = reason_t.NONE;
        hdr.shim.home = meta.group[15:8];
        hdr.shim.note = meta.note;
        MULTICAST(meta.group);
    }

    action punt() {
        add_shim();
        hdr.shim.kind = kind_t.PUNT;
        hdr.shim.reason = meta.reason;
        hdr.shim.home = meta.server;
        hdr.shim.note = meta.seen;
        FOR_EGRESS.punted = 1;
        MULTICAST(CONTROLLER_GROUP);
    }

    table acts {
        key = {
            meta.reason : ternary @name("reason");
            meta.color : ternary @name("color");
        }
        actions = { drop; leave; relay; dispatch; punt; }
        const entries = {
            (reason_t.EXPRESS, _) : leave(1, 1);
            (reason_t.RELEASED, _) : leave(1, 1);
            (reason_t.BYPASSED, _) : leave(1, 1);
            (reason_t.STATELESS, _) : leave(0, 1);
            (reason_t.LINK_CONTROL, _) : leave(0, 0);
            (reason_t.ORIGINATED, _) : leave(0, 0);
            (reason_t.DISPATCHED, _) : dispatch;
            (reason_t.SIGNALLING, _) : relay;
            (PUNTED, GREEN) : punt;
        }
        const default_action = drop;
    }

    // Both are indexed by reason << 6 | zone.
    PACKET_METER(punts, OUTCOMES / 2, bit<12>);
    COUNTER(outcomes, OUTCOMES, bit<12>);
    PAIRER(punt_index);
    PAIRER(outcome_index);
    PAIRER(excess_index);
#define OUTCOME(pairer, reason) PAIR(pairer, ((bit<8>)reason)[5:0], meta.zone)
#define REASON_GROUP ((bit<8>)meta.reason)[5:4]

    apply {
        if (REASON_GROUP == 1) {
            MARK(punts, OUTCOME(punt_index, meta.reason), meta.color);
        } else if (REASON_GROUP == 0 && meta.closes == 1) {
            COPY_TO_CONTROLLER;
        }
        acts.apply();
        if (meta.color == GREEN) {
            COUNT_AT(outcomes, OUTCOME(outcome_index, meta.reason));
        } else {
            COUNT_AT(outcomes, OUTCOME(excess_index, reason_t.PUNT_RATE));
        }
    }
}

#endif
