// Turns the findings of the other controls into one reason. In each table the first match wins.
#ifndef DECIDE_P4
#define DECIDE_P4

#include "metadata.p4"

#define SETTLE(name) settle(reason_t.name)

control Decide(in headers_t hdr, inout meta_t meta) {
    action settle(reason_t reason) {
        meta.reason = reason;
    }

    action settle_and_copy(reason_t reason) {
        settle(reason);
        meta.copies = 1;
    }

    action settle_by_hindrance() {
        meta.reason = meta.hindrance;
    }

    action settle_by_refusal() {
        meta.reason = meta.refusal;
    }

    action hold() {
        meta.reason = reason_t.HELD;
        meta.seen = meta.credit;
    }

    table in_session {
        key = {
            meta.conduct : ternary @name("conduct");
            meta.hindrance : ternary @name("hindrance");
            meta.inspect : ternary @name("inspect");
            meta.monitor : ternary @name("monitor");
            meta.cover : ternary @name("cover");
            meta.session_flags : ternary @name("session_flags");
            meta.credit : ternary @name("credit");
        }
        actions = { settle; settle_and_copy; settle_by_hindrance; hold; }
        const entries = {
            (conduct_t.IMPROPER, _, _, _, _, _, 0) : SETTLE(TCP_STATE);
            (_, reason_t.NONE, 0, _, _, _, 0) : SETTLE(EXPRESS);
            (_, reason_t.NONE, 1, 0, cover_t.HOME, _, 0) : SETTLE(DISPATCHED);
            // The controller releases what it holds for a neighbour, so inspect first.
            (_, reason_t.UNRESOLVED, 1, 0, cover_t.HOME, _, 0) : SETTLE(DISPATCHED);
            (_, _, 1, 0, cover_t.NO_SERVER, _, 0) : SETTLE(NO_SERVER);
            (_, _, 1, 0, cover_t.BYPASS, SESSION_BLOCKED &&& SESSION_BLOCKED, 0) : SETTLE(NO_SERVER);
            (_, reason_t.NONE, 1, 0, cover_t.BYPASS, _, 0) : SETTLE(BYPASSED);
            (_, reason_t.NONE, 1, 1, cover_t.HOME, _, 0) : settle_and_copy(reason_t.MONITORED);
            (_, reason_t.UNRESOLVED, 1, 1, cover_t.HOME, _, 0) :
                settle_and_copy(reason_t.UNRESOLVED);
            (_, reason_t.NONE, 1, 1, _, _, 0) : SETTLE(MONITORED);
            (_, _, _, _, _, _, 0) : settle_by_hindrance;
        }
        const default_action = hold;
    }

    table by_policy {
        key = {
            meta.spoofed : ternary @name("spoofed");
            meta.verdict : ternary @name("verdict");
            meta.hindrance : ternary @name("hindrance");
            meta.midstream : ternary @name("midstream");
            meta.picks_up : ternary @name("picks_up");
            meta.injected : ternary @name("injected");
            meta.source_color : ternary @name("source_color");
            meta.known : ternary @name("known");
        }
        actions = { settle; settle_by_hindrance; }
        const entries = {
            (1, _, _, _, _, _, _, _) : SETTLE(SPOOFED);
            (_, verdict_t.DENY, _, _, _, _, _, _) : SETTLE(POLICY);
            // A stateless packet is never translated, but a closed session's entries would do so.
            (_, verdict_t.STATELESS, reason_t.NONE, _, _, _, _, 0) : SETTLE(STATELESS);
            (_, verdict_t.STATELESS, _, _, _, _, _, 0) : settle_by_hindrance;
            (_, _, _, 1, 0, _, _, _) : SETTLE(NO_SESSION);
            (_, _, _, _, _, 1, _, _) : SETTLE(NO_SESSION);
            (_, verdict_t.REPORT, _, _, _, _, _, _) : SETTLE(REPORT);
            (_, _, _, _, _, _, GREEN, 0) : SETTLE(NEW_SESSION);
            (_, _, _, _, _, _, GREEN, 1) : SETTLE(REOPEN);
        }
        const default_action = SETTLE(SOURCE_LIMIT);
    }

    table by_shim {
        key = {
            meta.kind : ternary @name("kind");
            meta.interface : ternary @name("interface");
            meta.monitor : ternary @name("copy");
            meta.slow : ternary @name("slow");
            meta.shape : ternary @name("shape");
            meta.hindrance : ternary @name("hindrance");
            meta.cover : ternary @name("cover");
            meta.session_flags : ternary @name("session_flags");
        }
        actions = { settle; settle_by_hindrance; settle_by_refusal; }
        const entries = {
            (kind_t.REFUSED, _, _, _, _, _, _, _) : settle_by_refusal;
            (kind_t.VERDICT, _, _, _, _, _, _, _) : SETTLE(SIGNALLING);
            (kind_t.ROSTER, _, _, _, _, _, _, _) : SETTLE(SIGNALLING);
            (kind_t.RECEIPT, _, _, _, _, _, _, _) : SETTLE(SIGNALLING);
            (kind_t.SITE, _, _, _, _, _, _, _) : SETTLE(SIGNALLING);
            (kind_t.END_HOLD, _, _, _, _, _, _, _) : SETTLE(NOTED);
            (kind_t.SET_FLAGS, _, _, _, _, _, _, _) : SETTLE(NOTED);
            (kind_t.HEARTBEAT, _, _, _, _, _, _, _) : SETTLE(HEARTBEAT);
            (kind_t.ALERTS, _, _, _, _, _, _, _) : SETTLE(ALERTS);
            (kind_t.QUERY, _, _, _, _, _, _, _) : SETTLE(STATE);
            (_, 0, _, _, _, _, _, _) : SETTLE(NO_INTERFACE);
            (kind_t.RELEASE, _, 1, _, _, _, _, _) : SETTLE(NOTED);
            (kind_t.RELEASE, _, _, 1, _, _, _, _) : SETTLE(SLOW_RELEASED);
            (kind_t.RELEASE, _, _, _, shape_t.FLOW, reason_t.NONE, _, _) : SETTLE(RELEASED);
            (kind_t.RELEASE, _, _, _, shape_t.FLOW, _, _, _) : settle_by_hindrance;
            (kind_t.STEER, _, _, _, _, _, cover_t.HOME, _) : SETTLE(DISPATCHED);
            (kind_t.STEER, _, 0, _, _, _, cover_t.BYPASS, 0 &&& SESSION_BLOCKED) :
                SETTLE(SLOW_RELEASED);
            (kind_t.STEER, _, _, _, _, _, _, _) : SETTLE(NO_SERVER);
            (kind_t.SEND, _, _, _, _, reason_t.NONE, _, _) : SETTLE(ORIGINATED);
            (kind_t.SEND, _, _, _, _, _, _, _) : settle_by_hindrance;
            (kind_t.EMIT, _, _, _, _, _, _, _) : SETTLE(ORIGINATED);
        }
        const default_action = SETTLE(MALFORMED);
    }

    COUNTER(rule_hits, RULE_COUNTERS, bit<16>);

    apply {
        if (meta.kind != kind_t.DATA) {
            by_shim.apply();
        } else if (meta.reason == reason_t.NONE) {
            if (meta.known == 1 && meta.conduct != conduct_t.REOPENS) {
                in_session.apply();
            } else {
                by_policy.apply();
                COUNT_AT(rule_hits, meta.rule);
            }
        }
    }
}

#endif
