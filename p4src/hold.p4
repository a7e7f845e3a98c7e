// Keeps a new session's packets in order. Its first packets are still at the controller when its
// entries are installed, and later ones would overtake them. So the session starts in a hold,
// during which the switch sends its packets to the controller too.
//
// Each held packet lowers the session's credit, and carries the new value to the controller. The
// controller's END_HOLD quotes the last value that it saw, and ends the hold only if no packet has
// been held since. A flow that never pauses for that round trip runs out of credit, which also ends
// the hold.
#pragma once

#include "metadata.p4"

control Hold(in headers_t hdr, inout meta_t meta) {
    STAMPED_REGISTER(credits);
    STAMPED_OP(spend_credit, credits,
        if (value.epoch != meta.epoch) {
            value.epoch = meta.epoch;
            value.bits = HOLD_CREDIT;
        } else if (value.bits != 0) {
            value.bits = value.bits - 1;
        }
        result = value.bits;)
    STAMPED_OP(end_hold, credits,
        if (value.epoch != meta.epoch || value.bits == hdr.shim.session_flags) {
            value.epoch = meta.epoch;
            value.bits = 0;
        })

    apply {
        if (meta.epoch & EPOCH_HELD == EPOCH_HELD && !hdr.shim.isValid() &&
            meta.reason == reason_t.NONE) {
            RUN(spend_credit, meta.credit);
        } else if (meta.kind == kind_t.END_HOLD) {
            DO(end_hold, bit<16>);
        }
    }
}
