// Forwards, punts or drops the packet as its reason says, limits the rate of punts, and counts.
#pragma once

#include "metadata.p4"

#define ANY_PUNT (reason_t)0x10 &&& (reason_t)0x30

control Act(in headers_t hdr, inout meta_t meta, INGRESS_PARAMS) {
    action drop() {
        DROP;
    }

    action to_data_port() {
        SEND(meta.out_port);
    }

    // A server's packets and messages all go through its multicast group, so none overtakes another.
    action to_servers() {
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
        actions = { drop; to_data_port; to_servers; punt; }
        const entries = {
            (reason_t.EXPRESS, _) : to_data_port;
            (reason_t.DISPATCHED, _) : to_servers;
            (reason_t.RELEASED, _) : to_data_port;
            (reason_t.SIGNALLING, _) : to_servers;
            (reason_t.MONITORED, _) : to_data_port;
            (reason_t.BYPASSED, _) : to_data_port;
            (reason_t.STATELESS, _) : to_data_port;
            (reason_t.LINK_CONTROL, _) : to_data_port;
            (reason_t.ORIGINATED, _) : to_data_port;
            (reason_t.CHALLENGED, GREEN) : to_servers;
            (ANY_PUNT, GREEN) : punt;
        }
        const default_action = drop;
    }

    // The meter and the counters are all indexed by reason << 6 | zone.
    PACKET_METER(punts, OUTCOMES / 2, bit<12>);
    COUNTER(outcomes, OUTCOMES, bit<12>);
    // What each cell of the meter has refused, by which the controller finds a flood.
    COUNTER(overflows, OUTCOMES / 2, bit<12>);
    PAIRER(punt_index);
    PAIRER(overflow_index);
    PAIRER(outcome_index);
    PAIRER(excess_index);
#define OUTCOME(pairer, reason) PAIR(pairer, ((bit<8>)reason)[5:0], meta.zone)

    PACKET_METER(rations, FLOODS, bit<16>);
    // Indexed by server, so that a flood leaves room on its link for inspection.
    PACKET_METER(challenges, 256, bit<8>);
    // Each flood's packets, whether or not they passed those meters.
    COUNTER(rationed, FLOODS, bit<16>);
    COUNTER(challenged_syns, FLOODS, bit<16>);

    apply {
        if (meta.reason == reason_t.RATIONED) {
            MARK(rations, meta.flood, meta.color);
        } else if (meta.reason == reason_t.CHALLENGED) {
            MARK(challenges, meta.home, meta.color);
        } else if (REASON_GROUP == PUNTED) {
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
        if (meta.reason == reason_t.RATIONED) {
            COUNT_AT(rationed, meta.flood);
        } else if (meta.reason == reason_t.CHALLENGED && meta.syn == 1) {
            COUNT_AT(challenged_syns, meta.flood);
        } else if (meta.color != GREEN) {
            COUNT_AT(overflows, OUTCOME(overflow_index, meta.reason));
        }
    }
}
