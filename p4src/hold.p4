// Keeps a new session's packets in order. Its first ones are still with the controller when its
// entries go in, so later ones must follow them there until the controller has sent them all back.
//
// Each packet that is held lowers the session's credit, and takes the new value to the controller.
// END_HOLD returns the last value seen, and ends the hold only if no packet has been held since.
// A flow that never pauses for that round trip runs out of credit, which also ends the hold.
#ifndef HOLD_P4
#define HOLD_P4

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

#endif
