// Decides on packets from data ports that need no session lookup: invalid, blocked, non-IP and
// slow-path ones. Once a packet has a reason, later controls change no state for it.
#pragma once

#include "metadata.p4"

const bit<16> NEIGHBOUR_SOLICITATION = 0x8700;
const bit<16> NEIGHBOUR_ADVERTISEMENT = 0x8800;

#define MULTICAST 0x010000000000 &&& 0x010000000000
// Cisco's ISL wraps a whole frame. For one VLAN id its header parses as PAgP, so it is recognised
// by its destination address.
#define ISL 0x01000c000000 &&& 0xfdffffffff00

control Triage(in headers_t hdr, inout meta_t meta) {
    action set_reason(reason_t reason) {
        meta.reason = reason;
    }

    action use_screen_error() {
        meta.reason = meta.screen_error;
    }

    table triage {
        key = {
            meta.interface : ternary @name("interface");
            meta.bad_checksum : ternary @name("bad_checksum");
            meta.screen_error : ternary @name("screen_error");
            meta.land : ternary @name("land");
            meta.blocked_source : ternary @name("blocked_source");
            meta.blocked_destination : ternary @name("blocked_destination");
            meta.packet_type : ternary @name("packet_type");
            meta.dst_port : ternary @name("icmp_type_code");
        }
        actions = { set_reason; use_screen_error; NoAction; }
        const entries = {
            (0, _, _, _, _, _, _, _) : set_reason(reason_t.NO_INTERFACE);
            (_, 1, _, _, _, _, _, _) : set_reason(reason_t.BAD_CHECKSUM);
            (_, _, _, 1, _, _, _, _) : set_reason(reason_t.LAND);
            // ND passes the block list, as ARP does, so that a listed router can still be resolved.
            (_, _, reason_t.NONE, _, _, _, packet_type_t.NEIGHBOUR, NEIGHBOUR_SOLICITATION) :
                NoAction;
            (_, _, reason_t.NONE, _, _, _, packet_type_t.NEIGHBOUR, NEIGHBOUR_ADVERTISEMENT) :
                NoAction;
            (_, _, _, _, block_status_t.BLOCKED, _, _, _) : set_reason(reason_t.BLOCK_LIST);
            (_, _, _, _, _, block_status_t.BLOCKED, _, _) : set_reason(reason_t.BLOCK_LIST);
            // A listed link-scope source may send only ND to an address beyond link scope.
            (_, _, reason_t.NONE, _, _, _, packet_type_t.NEIGHBOUR, _) : NoAction;
            (_, _, _, _, block_status_t.LINK_ONLY, block_status_t.NONE, _, _) :
                set_reason(reason_t.BLOCK_LIST);
            (_, _, reason_t.NONE, _, _, _, _, _) : NoAction;
        }
        const default_action = use_screen_error;
    }

// On a routed interface, a group's frame can only be for the firewall's own stack, as DHCP, OSPF
// and VRRP are. IGMP and MLD carry options, and so miss the policy here.
#define TO_LINK_SCOPE(ipv6, address4, prefix6) \
    (packet_type_t.FLOW, 0, MULTICAST, ipv6, _, _, _, address4, prefix6) : NoAction; \
    (packet_type_t.SLOW, 0, MULTICAST, ipv6, _, _, _, address4, prefix6) : \
        set_reason(reason_t.NEW_LOCAL);

    table packet_types {
        key = {
            meta.packet_type : ternary @name("packet_type");
            meta.wired : ternary @name("wired");
            hdr.ethernet.dst : ternary @name("mac");
            hdr.ipv6.isValid() : ternary @name("ipv6");
            meta.ttl : ternary @name("ttl");
            meta.service_tagged : ternary @name("service_tagged");
            hdr.inner_vlan.isValid() : ternary @name("two_tags");
            meta.original_dst : ternary @name("address4");
            hdr.ipv6.dst[127:112] : ternary @name("prefix6");
        }
        actions = { set_reason; NoAction; }
        const entries = {
            // A routed interface takes one 802.1Q tag at most. A second would allow VLAN hopping.
            (_, 0, _, _, _, 1, _, _, _) : set_reason(reason_t.NO_INTERFACE);
            (_, 0, _, _, _, _, true, _, _) : set_reason(reason_t.NO_INTERFACE);
            TO_LINK_SCOPE(false, 0xe0000000 &&& 0xffffff00, _)
            TO_LINK_SCOPE(false, 0xffffffff, _)
            TO_LINK_SCOPE(true, _, 0xff02)
            (packet_type_t.FLOW, 0, MULTICAST, _, _, _, _, _, _) : set_reason(reason_t.NO_ROUTE);
            (packet_type_t.SLOW, 0, MULTICAST, _, _, _, _, _, _) : set_reason(reason_t.NO_ROUTE);
            (packet_type_t.FLOW, _, _, _, _, _, _, _, _) : NoAction;
            (packet_type_t.SLOW, _, _, _, _, _, _, _, _) : set_reason(reason_t.SLOW);
            // ND with any other hop limit has crossed a router, and is forged.
            (packet_type_t.NEIGHBOUR, 0, _, false, _, _, _, _, _) : set_reason(reason_t.NEIGHBOUR);
            (packet_type_t.NEIGHBOUR, 0, _, true, 255, _, _, _, _) : set_reason(reason_t.NEIGHBOUR);
            (packet_type_t.NEIGHBOUR, 1, _, false, _, _, _, _, _) :
                set_reason(reason_t.LINK_CONTROL);
            (packet_type_t.NEIGHBOUR, 1, _, true, 255, _, _, _, _) :
                set_reason(reason_t.LINK_CONTROL);
            (packet_type_t.LINK_CONTROL, _, ISL, _, _, _, _, _, _) :
                set_reason(reason_t.ENCAPSULATED);
            (packet_type_t.LINK_CONTROL, 1, _, _, _, _, _, _, _) :
                set_reason(reason_t.LINK_CONTROL);
            (packet_type_t.LINK_CONTROL, 0, _, _, _, _, _, _, _) : set_reason(reason_t.NOT_IP);
            (packet_type_t.OTHER, _, _, _, _, _, _, _, _) : set_reason(reason_t.NOT_IP);
            (packet_type_t.ENCAPSULATED, _, _, _, _, _, _, _, _) :
                set_reason(reason_t.ENCAPSULATED);
        }
        const default_action = set_reason(reason_t.MALFORMED);
    }

    apply {
        if (meta.kind == kind_t.DATA) {
            switch (triage.apply().action_run) {
                NoAction: { packet_types.apply(); }
            }
        }
    }
}
