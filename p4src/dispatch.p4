// Tags an inspected packet and picks its home and its helper. A packet that is dropped after all
// leaves a gap in the tags, which home skips.
#ifndef DISPATCH_P4
#define DISPATCH_P4

#include "metadata.p4"

control Dispatch(in headers_t hdr, inout meta_t meta) {
    REGISTER(tags, bit<32>);
    REGISTER_OP(next_tag, tags, bit<32>, value = value + 1; result = value;)

    STAMPED_REGISTER(notes);
    STAMPED_OP(read_note, notes, if (value.epoch == meta.epoch) { result = value.bits; })
    STAMPED_OP(store_note, notes, value.epoch = meta.epoch; value.bits = hdr.shim.note;)

    action home(bit<8> server) {
        meta.cover = cover_t.HOME;
        meta.group[15:8] = server;
    }

    action bypass() {
        meta.cover = cover_t.BYPASS;
    }

    // Moving a dead server's sessions takes a write for each of its lanes, however many they are.
    table lanes {
        key = { meta.lane : exact @name("lane"); }
        actions = { home; bypass; NoAction; }
        const default_action = NoAction;
        size = 256;
    }

    HASHER(bucket_hash);

    action pick_bucket() {
        HASH8(bucket_hash, meta.bucket, meta.slot, meta.tag);
    }

    action helper(bit<8> server) {
        meta.group[7:0] = server;
    }

    table buckets {
        key = { meta.bucket : exact @name("bucket"); }
        actions = { helper; NoAction; }
        const default_action = NoAction;
        size = 256;
    }

#define SPREAD (meta.note & NOTE_SPREAD == NOTE_SPREAD)

    apply {
        if (meta.inspect == 1 || meta.kind == kind_t.QUERY) {
            RUN(read_note, meta.note);
        } else if (meta.stores_note == 1) {
            DO(store_note, bit<16>);
        }
        // A held packet gets its tag when it comes back.
        if (meta.inspect == 1 && meta.credit == 0) {
            RUN(next_tag, meta.tag);
        }
        if (meta.inspect == 1) {
            lanes.apply();
        } else if (meta.kind != kind_t.WIRE) {
            meta.group[15:8] = meta.lane;
        }
        if (WORTH(SPREAD)) {
            pick_bucket();
        }
        if (SPREAD) {
            buckets.apply();
        }
    }
}

#endif
