// Gives an inspected packet its tag (a sequence number), and picks its home and its helper. If
// Decide then drops the packet, the tags have a gap, which the home skips.
#pragma once

#include "metadata.p4"

control Dispatch(in headers_t hdr, inout meta_t meta) {
    REGISTER(tags, bit<32>);
    REGISTER_OP(next_tag, tags, bit<32>, value = value + 1; result = value;)

    STAMPED_REGISTER(flags_by_slot);
    STAMPED_OP(read_flags, flags_by_slot, if (value.epoch == meta.epoch) { result = value.bits; })
    STAMPED_OP(store_flags, flags_by_slot,
        value.epoch = meta.epoch; value.bits = hdr.shim.session_flags;)

    action home(bit<8> server) {
        meta.server_state = server_state_t.HOME;
        meta.home = server;
        meta.group[15:8] = server;
    }

    action bypass() {
        meta.server_state = server_state_t.BYPASS;
    }

    // Sessions name a bucket and not a server, so moving a dead server's sessions takes only one
    // write for each of its buckets.
    table home_buckets {
        key = { meta.home_bucket : exact @name("home_bucket"); }
        actions = { home; bypass; NoAction; }
        const default_action = NoAction;
        size = 256;
    }

    action helper(bit<8> server) {
        meta.helper = server;
        meta.group[15:8] = server;
    }

    // A spread packet's helper is picked here, and gets the only copy. Successive stripes use
    // successive buckets, so the helpers take turns in the order that the controller has written.
    table helper_buckets {
        key = { meta.tag[STRIPE_BITS + 7:STRIPE_BITS] : exact @name("bucket"); }
        actions = { helper; NoAction; }
        const default_action = NoAction;
        size = 256;
    }

#define SPREAD (meta.session_flags & SESSION_SPREAD == SESSION_SPREAD)

    apply {
        if (meta.inspect == 1 || meta.kind == kind_t.QUERY) {
            RUN(read_flags, meta.session_flags);
        } else if (meta.stores_flags == 1) {
            DO(store_flags, bit<16>);
        }
        // A held packet gets its tag later, when the controller injects it.
        if (meta.inspect == 1 && meta.credit == 0) {
            RUN(next_tag, meta.tag);
        }
        if (meta.inspect == 1) {
            home_buckets.apply();
        } else if (meta.kind != kind_t.DATA) {
            meta.group[15:8] = meta.home_bucket;
        }
        if (SPREAD) {
            helper_buckets.apply();
        }
    }
}
