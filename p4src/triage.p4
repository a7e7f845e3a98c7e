// Settles every packet from a data port that can belong to no session, before it touches any state.
#ifndef TRIAGE_P4
#define TRIAGE_P4

#include "metadata.p4"

const bit<16> NEIGHBOUR_SOLICITATION = 0x8700;
const bit<16> NEIGHBOUR_ADVERTISEMENT = 0x8800;

#define MULTICAST 0x010000000000 &&& 0x010000000000
// Cisco's ISL wraps a whole frame, and for one VLAN its header reads as PAgP.
#define ISL 0x01000c000000 &&& 0xfdffffffff00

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
            meta.shape : ternary @name("shape");
            meta.dst_port : ternary @name("icmp_type_code");
        }
        actions = { settle; settle_by_flaw; NoAction; }
        const entries = {
            (0, _, _, _, _, _, _, _) : settle(reason_t.NO_INTERFACE);
            (_, 1, _, _, _, _, _, _) : settle(reason_t.BAD_CHECKSUM);
            (_, _, _, 1, _, _, _, _) : settle(reason_t.LAND);
            // As with ARP, a listed router must still be found.
            (_, _, reason_t.NONE, _, _, _, shape_t.NEIGHBOUR, NEIGHBOUR_SOLICITATION) : NoAction;
            (_, _, reason_t.NONE, _, _, _, shape_t.NEIGHBOUR, NEIGHBOUR_ADVERTISEMENT) : NoAction;
            (_, _, _, _, listing_t.BLOCKED, _, _, _) : settle(reason_t.BLOCK_LIST);
            (_, _, _, _, _, listing_t.BLOCKED, _, _) : settle(reason_t.BLOCK_LIST);
            // A listed link-local source reaches an ordinary address only with ND.
            (_, _, reason_t.NONE, _, _, _, shape_t.NEIGHBOUR, _) : NoAction;
            (_, _, _, _, listing_t.LINK_ONLY, listing_t.NONE, _, _) : settle(reason_t.BLOCK_LIST);
            (_, _, reason_t.NONE, _, _, _, _, _) : NoAction;
        }
        const default_action = settle_by_flaw;
    }

    table shapes {
        key = {
            meta.shape : ternary @name("shape");
            meta.wired : ternary @name("wired");
            hdr.ethernet.dst : ternary @name("mac");
            hdr.ipv6.isValid() : ternary @name("ipv6");
            meta.ttl : ternary @name("ttl");
            meta.service_tagged : ternary @name("service_tagged");
            hdr.inner_vlan.isValid() : ternary @name("two_tags");
        }
        actions = { settle; NoAction; }
        const entries = {
            // A routed interface has one plain tag at most. A second would hop to another VLAN.
            (_, 0, _, _, _, 1, _) : settle(reason_t.NO_INTERFACE);
            (_, 0, _, _, _, _, true) : settle(reason_t.NO_INTERFACE);
            (shape_t.FLOW, 0, MULTICAST, _, _, _, _) : settle(reason_t.NO_ROUTE);
            (shape_t.SLOW, 0, MULTICAST, _, _, _, _) : settle(reason_t.NO_ROUTE);
            (shape_t.FLOW, _, _, _, _, _, _) : NoAction;
            (shape_t.SLOW, _, _, _, _, _, _) : settle(reason_t.SLOW);
            // ND with any other hop limit has crossed a router, and is forged.
            (shape_t.NEIGHBOUR, 0, _, false, _, _, _) : settle(reason_t.NEIGHBOUR);
            (shape_t.NEIGHBOUR, 0, _, true, 255, _, _) : settle(reason_t.NEIGHBOUR);
            (shape_t.NEIGHBOUR, 1, _, false, _, _, _) : settle(reason_t.LINK_CONTROL);
            (shape_t.NEIGHBOUR, 1, _, true, 255, _, _) : settle(reason_t.LINK_CONTROL);
            (shape_t.LINK_CONTROL, _, ISL, _, _, _, _) : settle(reason_t.ENCAPSULATED);
            (shape_t.LINK_CONTROL, 1, _, _, _, _, _) : settle(reason_t.LINK_CONTROL);
            (shape_t.LINK_CONTROL, 0, _, _, _, _, _) : settle(reason_t.NOT_IP);
            (shape_t.OTHER, _, _, _, _, _, _) : settle(reason_t.NOT_IP);
            (shape_t.ENCAPSULATED, _, _, _, _, _, _) : settle(reason_t.ENCAPSULATED);
        }
        const default_action = settle(reason_t.MALFORMED);
    }

    apply {
        if (meta.kind == kind_t.DATA) {
            switch (triage.apply().action_run) {
                NoAction: { shapes.apply(); }
            }
        }
    }
}

#endif
