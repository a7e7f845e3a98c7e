// The ingress pipeline. v1model.p4 and tna.p4 both include it, and define its upper-case macros.
//
// The controls before Decide mostly just record results in `meta`, so that Tofino can run several
// in one stage. Tofino 1 cannot start later tables until an `if` has ended, so each branch holds
// only one stage's work, even where that means repeating a condition.
#pragma once

#include "act.p4"
#include "admit.p4"
#include "decide.p4"
#include "dispatch.p4"
#include "floods.p4"
#include "hold.p4"
#include "policy.p4"
#include "route.p4"
#include "screens.p4"
#include "sessions.p4"
#include "tcp.p4"
#include "throttle.p4"
#include "triage.p4"

// The policy judges a packet that has no session, and any SYN, which may reopen a closed session.
#define MAY_OPEN (meta.kind == kind_t.DATA && (meta.known == 0 || meta.syn == 1))

control Firewall(inout headers_t hdr, inout meta_t meta, INGRESS_PARAMS) {
    Admit() admit;
    Screens() screens;
    BlockLists() block_lists;
    Triage() triage;
    Sessions() sessions;
    Policy() policy;
    Throttle() throttle;
    Hold() hold;
    TcpState() tcp;
    Dispatch() dispatch;
    Floods() floods;
    Route() route;
    Decide() decide;
    Act() act;

    apply {
        admit.apply(hdr, meta);
        if (WORTH(meta.kind == kind_t.DATA)) {
            screens.apply(hdr, meta);
            block_lists.apply(hdr, meta);
        }
        triage.apply(hdr, meta);
        sessions.apply(hdr, meta);
        if (WORTH(MAY_OPEN)) {
            policy.apply(hdr, meta);
        }
        if (MAY_OPEN) {
            throttle.apply(hdr, meta);
        }
        hold.apply(hdr, meta);
        tcp.apply(hdr, meta);
        dispatch.apply(hdr, meta);
        if (WORTH(meta.known == 0)) {
            floods.apply(hdr, meta);
        }
        route.apply(hdr, meta);
        decide.apply(hdr, meta);
        act.apply(hdr, meta, INGRESS_ARGS);
    }
}
