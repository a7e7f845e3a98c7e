// Acts on the reason, and counts it.
#ifndef ACT_P4
#define ACT_P4

#include "metadata.p4"

#define ANY_PUNT (reason_t)0x10 &&& (reason_t)0x30

control Act(in headers_t hdr, inout meta_t meta, INGRESS_PARAMS) {
    action drop() {
        DROP;
    }

    action leave() {
        SEND(meta.out_port);
    }

    // Multicast even with no helper, so that home gets a session's packets through one queue.
    action relay() {
        TO_SERVERS(meta.group);
    }

    action punt() {
        TO_CONTROLLER;
    }

    table acts {
        key = {
            meta.reason : ternary @name("reason");
            meta.color : ternary @name("color");
        }
        actions = { drop; leave; relay; punt; }
        const entries = {
            (reason_t.EXPRESS, _) : leave;
            (reason_t.DISPATCHED, _) : relay;
            (reason_t.RELEASED, _) : leave;
            (reason_t.SIGNALLING, _) : relay;
            (reason_t.MONITORED, _) : leave;
            (reason_t.BYPASSED, _) : leave;
            (reason_t.STATELESS, _) : leave;
            (reason_t.LINK_CONTROL, _) : leave;
            (reason_t.ORIGINATED, _) : leave;
            (ANY_PUNT, GREEN) : punt;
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

    apply {
        if (REASON_GROUP == PUNTED) {
            MARK(punts, OUTCOME(punt_index, meta.reason), meta.color);
        } else if (REASON_GROUP == FORWARDED && meta.closes == 1) {
            COPY_TO_CONTROLLER;
        }
        if (meta.copies == 1) {
            COPY_TO_SERVERS(meta.group);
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
