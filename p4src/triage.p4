// Settles every packet from a data port that can belong to no session, before it touches any state.
#ifndef TRIAGE_P4
#define TRIAGE_P4

#include "metadata.p4"

control Triage(in headers_t hdr, inout meta_t meta) {
    action settle(reason_t reason) {
        meta.reason = reason;
    }

    action settle_by_flaw() {
        meta.reason = meta.flaw;
    }

    table triage {
        key = {
            meta.interface : ternary @name("interface");
            meta.bad_checksum : ternary @name("bad_checksum");
            meta.flaw : ternary @name("flaw");
            meta.land : ternary @name("land");
            meta.blocked_source : ternary @name("blocked_source");
            meta.blocked_destination : ternary @name("blocked_destination");
        }
        actions = { settle; settle_by_flaw; NoAction; }
        const entries = {
            (0, _, _, _, _, _) : settle(reason_t.NO_INTERFACE);
            (_, 1, _, _, _, _) : settle(reason_t.BAD_CHECKSUM);
            (_, _, _, 1, _, _) : settle(reason_t.LAND);
            (_, _, _, _, 1, _) : settle(reason_t.BLOCK_LIST);
            (_, _, _, _, _, 1) : settle(reason_t.BLOCK_LIST);
            (_, _, reason_t.NONE, _, _, _) : NoAction;
        }
        const default_action = settle_by_flaw;
    }

    table shapes {
        key = {
            meta.shape : ternary @name("shape");
            meta.wired : ternary @name("wired");
            hdr.ethernet.dst[40:40] : ternary @name("multicast");
            hdr.ipv6.isValid() : ternary @name("ipv6");
            meta.ttl : ternary @name("ttl");
        }
        actions = { settle; NoAction; }
        const entries = {
            (shape_t.FLOW, 0, 1, _, _) : settle(reason_t.NO_ROUTE);
            (shape_t.SLOW, 0, 1, _, _) : settle(reason_t.NO_ROUTE);
            (shape_t.FLOW, _, _, _, _) : NoAction;
            (shape_t.SLOW, _, _, _, _) : settle(reason_t.SLOW);
            // ND with any other hop limit has crossed a router, and is forged.
            (shape_t.NEIGHBOUR, 0, _, false, _) : settle(reason_t.NEIGHBOUR);
            (shape_t.NEIGHBOUR, 0, _, true, 255) : settle(reason_t.NEIGHBOUR);
            (shape_t.NEIGHBOUR, 1, _, false, _) : settle(reason_t.LINK_CONTROL);
            (shape_t.NEIGHBOUR, 1, _, true, 255) : settle(reason_t.LINK_CONTROL);
            (shape_t.LINK_CONTROL, 1, _, _, _) : settle(reason_t.LINK_CONTROL);
            (shape_t.LINK_CONTROL, 0, _, _, _) : settle(reason_t.NOT_IP);
            (shape_t.OTHER, _, _, _, _) : settle(reason_t.NOT_IP);
        }
        const default_action = settle(reason_t.MALFORMED);
    }

    apply {
        if (meta.kind == kind_t.WIRE) {
            switch (triage.apply().action_run) {
                NoAction: { shapes.apply(); }
            }
        }
    }
}

#endif
