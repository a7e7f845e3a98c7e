// Combines the other controls' results into one reason, which says what becomes of the packet. Each
// packet meets one of these tables, in which the first match wins.
#pragma once

#include "metadata.p4"

#define REASON(name) set_reason(reason_t.name)

control Decide(in headers_t hdr, inout meta_t meta) {
    action set_reason(reason_t reason) {
        meta.reason = reason;
    }

    action set_reason_and_copy(reason_t reason) {
        set_reason(reason);
        meta.copies = 1;
    }

    action use_route_error() {
        meta.reason = meta.route_error;
    }

    action use_refusal() {
        meta.reason = meta.refusal;
    }

    action hold() {
        meta.reason = reason_t.HELD;
        meta.seen = meta.credit;
    }

    action ration() {
        meta.reason = reason_t.RATIONED;
        meta.seen = meta.flood;
    }

    table in_session {
        key = {
            meta.tcp_validity : ternary @name("tcp_validity");
            meta.route_error : ternary @name("route_error");
            meta.inspect : ternary @name("inspect");
            meta.monitor : ternary @name("monitor");
            meta.server_state : ternary @name("server_state");
            meta.session_flags : ternary @name("session_flags");
            meta.credit : ternary @name("credit");
        }
        actions = { set_reason; set_reason_and_copy; use_route_error; hold; }
        const entries = {
            (tcp_validity_t.INVALID, _, _, _, _, _, 0) : REASON(TCP_STATE);
            (_, reason_t.NONE, 0, _, _, _, 0) : REASON(EXPRESS);
            (_, reason_t.NONE, 1, 0, server_state_t.HOME, _, 0) : REASON(DISPATCHED);
            // Inspect before punting: the controller forwards the packet once it has the next hop.
            (_, reason_t.UNRESOLVED, 1, 0, server_state_t.HOME, _, 0) : REASON(DISPATCHED);
            (_, _, 1, 0, server_state_t.NO_SERVER, _, 0) : REASON(NO_SERVER);
            (_, _, 1, 0, server_state_t.BYPASS, SESSION_BLOCKED &&& SESSION_BLOCKED, 0) :
                REASON(NO_SERVER);
            (_, reason_t.NONE, 1, 0, server_state_t.BYPASS, _, 0) : REASON(BYPASSED);
            (_, reason_t.NONE, 1, 1, server_state_t.HOME, _, 0) :
                set_reason_and_copy(reason_t.MONITORED);
            (_, reason_t.UNRESOLVED, 1, 1, server_state_t.HOME, _, 0) :
                set_reason_and_copy(reason_t.UNRESOLVED);
            (_, reason_t.NONE, 1, 1, _, _, 0) : REASON(MONITORED);
            (_, _, _, _, _, _, 0) : use_route_error;
        }
        const default_action = hold;
    }

    table by_policy {
        key = {
            meta.spoofed : ternary @name("spoofed");
            meta.verdict : ternary @name("verdict");
            meta.route_error : ternary @name("route_error");
            meta.midstream : ternary @name("midstream");
            meta.picks_up : ternary @name("picks_up");
            meta.injected : ternary @name("injected");
            meta.source_color : ternary @name("source_color");
            meta.known : ternary @name("known");
            meta.port_forward : ternary @name("port_forward");
            meta.guard : ternary @name("guard");
        }
        actions = { set_reason; use_route_error; ration; }
        const entries = {
            (1, _, _, _, _, _, _, _, _, _) : REASON(SPOOFED);
            (_, rule_verdict_t.DENY, _, _, _, _, _, _, _, _) : REASON(POLICY);
            // Stateless packets must not be translated, so they pass only with no session's NAT.
            (_, rule_verdict_t.STATELESS, reason_t.NONE, _, _, _, _, 0, _, _) :
                REASON(STATELESS);
            (_, rule_verdict_t.STATELESS, _, _, _, _, _, 0, _, _) : use_route_error;
            // A forwarded port's first packet is not yet translated, so its route says nothing.
            (_, rule_verdict_t.PERMIT, reason_t.BLACKHOLE, _, _, _, _, 0, 0, _) : REASON(BLACKHOLE);
            (_, rule_verdict_t.PERMIT, _, _, _, _, GREEN, _, _, guard_t.CHALLENGE) :
                REASON(CHALLENGED);
            (_, _, _, 1, 0, _, _, _, _, _) : REASON(NO_SESSION);
            (_, _, _, _, _, 1, _, _, _, _) : REASON(NO_SESSION);
            (_, rule_verdict_t.REPORT, _, _, _, _, _, _, _, _) : REASON(REPORT);
            (_, _, _, _, _, _, GREEN, _, _, guard_t.RATION) : ration;
            (_, _, _, _, _, _, GREEN, 0, _, _) : REASON(NEW_SESSION);
            (_, _, _, _, _, _, GREEN, 1, _, _) : REASON(REOPEN);
        }
        const default_action = REASON(SOURCE_LIMIT);
    }

    // The controller checks the source of these, since a DHCP client's has no route back.
    table for_self {
        key = {
            meta.verdict : ternary @name("verdict");
            meta.injected : ternary @name("injected");
            meta.source_color : ternary @name("source_color");
            meta.guard : ternary @name("guard");
        }
        actions = { set_reason; ration; }
        const entries = {
            (rule_verdict_t.DENY, _, _, _) : REASON(POLICY);
            (_, 1, _, _) : REASON(NO_SESSION);
            (_, _, GREEN, guard_t.CHALLENGE) : REASON(CHALLENGED);
            (_, _, GREEN, guard_t.RATION) : ration;
            (_, _, GREEN, _) : REASON(NEW_LOCAL);
        }
        const default_action = REASON(SOURCE_LIMIT);
    }

    table as_expected {
        key = {
            meta.midstream : ternary @name("midstream");
            meta.injected : ternary @name("injected");
            meta.source_color : ternary @name("source_color");
            meta.known : ternary @name("known");
        }
        actions = { set_reason; }
        const entries = {
            (1, _, _, _) : REASON(NO_SESSION);
            (_, 1, _, _) : REASON(NO_SESSION);
            (_, _, GREEN, 0) : REASON(NEW_SESSION);
            (_, _, GREEN, 1) : REASON(REOPEN);
        }
        const default_action = REASON(SOURCE_LIMIT);
    }

    table by_shim {
        key = {
            meta.kind : ternary @name("kind");
            meta.interface : ternary @name("interface");
            meta.monitor : ternary @name("copy");
            meta.slow : ternary @name("slow");
            meta.packet_type : ternary @name("packet_type");
            meta.route_error : ternary @name("route_error");
            meta.server_state : ternary @name("server_state");
            meta.session_flags : ternary @name("session_flags");
        }
        actions = { set_reason; use_route_error; use_refusal; }
        const entries = {
            (kind_t.REFUSED, _, _, _, _, _, _, _) : use_refusal;
            (kind_t.RELAYED, _, _, _, _, _, _, _) : REASON(SIGNALLING);
            (kind_t.ROSTER, _, _, _, _, _, _, _) : REASON(SIGNALLING);
            (kind_t.RECEIPT, _, _, _, _, _, _, _) : REASON(SIGNALLING);
            (kind_t.SITE, _, _, _, _, _, _, _) : REASON(SIGNALLING);
            (kind_t.END_HOLD, _, _, _, _, _, _, _) : REASON(NOTED);
            (kind_t.SET_FLAGS, _, _, _, _, _, _, _) : REASON(NOTED);
            (kind_t.HEARTBEAT, _, _, _, _, _, _, _) : REASON(HEARTBEAT);
            (kind_t.ALERTS, _, _, _, _, _, _, _) : REASON(ALERTS);
            (kind_t.QUERY, _, _, _, _, _, _, _) : REASON(STATE);
            (_, 0, _, _, _, _, _, _) : REASON(NO_INTERFACE);
            (kind_t.RELEASE, _, 1, _, _, _, _, _) : REASON(NOTED);
            (kind_t.RELEASE, _, _, 1, _, _, _, _) : REASON(SLOW_RELEASED);
            (kind_t.RELEASE, _, _, _, packet_type_t.FLOW, reason_t.NONE, _, _) : REASON(RELEASED);
            (kind_t.RELEASE, _, _, _, packet_type_t.FLOW, _, _, _) : use_route_error;
            (kind_t.STEER, _, _, _, _, _, server_state_t.HOME, _) : REASON(DISPATCHED);
            (kind_t.STEER, _, 0, _, _, _, server_state_t.BYPASS, 0 &&& SESSION_BLOCKED) :
                REASON(SLOW_RELEASED);
            (kind_t.STEER, _, _, _, _, _, _, _) : REASON(NO_SERVER);
            (kind_t.SEND, _, _, _, _, reason_t.NONE, _, _) : REASON(ORIGINATED);
            (kind_t.SEND, _, _, _, _, _, _, _) : use_route_error;
            (kind_t.EMIT, _, _, _, _, _, _, _) : REASON(ORIGINATED);
        }
        const default_action = REASON(MALFORMED);
    }

    COUNTER(rule_hits, RULE_COUNTERS, bit<16>);

    apply {
        if (meta.kind != kind_t.DATA) {
            by_shim.apply();
        } else if (meta.reason == reason_t.NONE) {
            if (meta.to_self == 1) {
                REASON(LOCAL);
            } else if (meta.known == 1 && meta.tcp_validity != tcp_validity_t.REOPENS) {
                in_session.apply();
            } else if (meta.expected == 1) {
                as_expected.apply();
            } else {
                if (meta.local == 1 && meta.wired == 0 && meta.known == 0) {
                    for_self.apply();
                } else {
                    by_policy.apply();
                }
                COUNT_AT(rule_hits, meta.rule);
            }
        }
    }
}
