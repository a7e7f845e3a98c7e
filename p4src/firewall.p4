// The ingress pipeline, shared by both architectures. Upper-case macros come from the shell.
// Each control only records findings until Decide weighs them, so that they can share stages.
#ifndef FIREWALL_P4
#define FIREWALL_P4

#include "act.p4"
#include "admit.p4"
#include "decide.p4"
#include "dispatch.p4"
#include "leave.p4"
#include "policy.p4"
#include "route.p4"
#include "screens.p4"
#include "sessions.p4"
#include "tcp.p4"
#include "triage.p4"

control Firewall(inout headers_t hdr, inout meta_t meta, INGRESS_PARAMS) {
    Admit() admit;
    Screens() screens;
    BlockLists() block_lists;
    Triage() triage;
    Sessions() sessions;
    Policy() policy;
    TcpState() tcp;
    Dispatch() dispatch;
    Route() route;
    Decide() decide;
    Act() act;

    apply {
        admit.apply(hdr, meta);
        if (WORTH_SCREENING) {
            screens.apply(hdr, meta);
            block_lists.apply(hdr, meta);
        }
        triage.apply(hdr, meta);
        sessions.apply(hdr, meta);
        if (WORTH_JUDGING) {
            policy.apply(hdr, meta);
        }
        tcp.apply(hdr, meta);
        dispatch.apply(hdr, meta);
        route.apply(hdr, meta);
        decide.apply(hdr, meta);
        act.apply(hdr, meta, INGRESS_ARGS);
    }
}

#endif
