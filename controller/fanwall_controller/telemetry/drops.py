"""Why packets are dropped, in an operator's words."""

from collections import Counter
from typing import Any

# Keyed by the switch's reasons and the controller's events, which share a name where they agree.
MEANINGS = {
    "policy": "denied by a rule, or matched by none; see `fanwall why`",
    "denied": "rejected by a rule, or denied and logged",
    "block_list": "to or from a blocked address",
    "no_interface": "from a port, VLAN or to a MAC address that is not in the policy",
    "forged_shim": "carried fanwall's header, from a port that may not send it",
    "not_ip": "neither IP nor ARP",
    "encapsulated": "may hide IP that fanwall cannot parse, as in PPPoE, MPLS or a third VLAN tag",
    "no_session": "the middle of a connection that has no session",
    "tcp_state": "did not fit the state of its TCP handshake",
    "no_route": "no route leads to its destination, or it is multicast",
    "blackhole": "the route to its destination is a blackhole; see `fanwall routes`",
    "no_server": "had to be inspected, and no server was live",
    "no_exit": "its session ended while it was on its way",
    "punt_rate": "over its zone's or its flood's rate for new sessions, or for other slow work",
    "rule_rate": "over its rule's bandwidth limit",
    "malformed": "a header that makes no sense",
    "bad_checksum": "a wrong checksum",
    "bad_length": "its lengths disagree",
    "bad_flags": "an impossible set of TCP flags",
    "land": "its source is its destination",
    "spoofed": "its source does not route back by its zone",
    "dead_server": "from a server that had been given up",
    "source_limit": "its source opens sessions too fast",
    "source_rate": "its source opens sessions too fast",
    "source_sessions": "its source has as many sessions as its zone's limits allow",
    "zone_rate": "its zone opened more sessions a second than new_sessions allows",
    "zone_sessions": "its zone has as many sessions as its limits allow",
    "flood_sessions": "its flood must leave a quarter of the zone's sessions to others",
    "unproven": "a SYN in fragments or with IP options, which cannot answer a flood's challenge",
    "table_full": "the switch has no room for another session",
    "nat_exhausted": "no NAT port is free, or another host has the same tunnel open to that server",
    "source_ports": "its source, or its zone, has its share of the NAT ports to that server",
    "nat_protocol": "NAT cannot translate its protocol",
    "nat_uplink": "no NAT rule has an address for the uplink that it must take",
    "ftp_out_of_order": "an FTP control segment came before an earlier one; its sender repeats it",
    "ftp_refused": "FTP announced a third host or a port below 1024, or split the announcement",
    "too_many_expected": "its client, or the firewall, awaits too many data connections already",
    "overload": "its zone gave the controller more work than the zone's share of what it can do",
    "session_clash": "its replies could not be told from another session's",
    "shed_held": "too many packets were waiting for their sessions",
    "shed_unresolved": "too many packets were waiting for ARP or ND",
    "shed_unsent": "the switch took the controller's packets too slowly",
    "cut_punt": "too long for the switch to pass to the controller whole",
    "shed_too_long": "too long for the controller to pass to the switch",
    "neighbour_silent": "the next hop does not answer ARP or ND",
    "neighbour_table_full": "the switch has no room for another neighbour",
    "ended_while_held": "its session ended before it could leave",
    "fragment_overlap": "overlapping fragments",
    "fragments_unfinished": "fragments whose datagram never became whole",
    "too_many_fragments": "a datagram in too many pieces",
    "icmp_unrelated": "an ICMP error about no session",
    "too_big": "longer than the MTU of its way out, and not to be fragmented",
    "time_exceeded": "its TTL or hop limit ran out",
    "source_route": "an IP source route",
    "router_discovery": "a router solicitation or advertisement, and the firewall has no stack",
    "stack_crowded": "too many hosts on its zone's links addressed the firewall itself at once",
    "stack_down": "for the firewall's own stack, whose link for that interface is down or missing",
    "standby": "reached the standby of a pair, which opens no session and answers nothing",
    "vrrp_forged": "VRRP in the peer's name, without the signature of the pair's key, or replayed",
    "fault": "a fault in fanwall; see the controller's log",
    "inspection": "by Suricata, or as unfit to inspect; `fanwall status` has each cause",
    "server_full": "a server could not hold it, or failed; `fanwall status` has each cause",
}

# Keyed by cause_t in messages.p4. These make up `inspection` and `server_full` above.
SERVER_MEANINGS = {
    "signature": "a drop or reject rule matched, even if its alert is suppressed",
    "blocked_earlier": "Suricata had dropped its session before",
    "parser_error": "Suricata could not parse its application protocol",
    "flow_memcap": "Suricata reached its flow.memcap",
    "stream_memcap": "Suricata reached its stream.memcap",
    "reassembly_memcap": "Suricata reached its stream.reassembly.memcap",
    "defrag_memcap": "Suricata reached its defrag.memcap",
    "stream_error": "a TCP segment that Suricata rejects, often a harmless late retransmission",
    "forgotten": "Suricata had forgotten its session",
    "suricata_other": "Suricata dropped it, for a reason that fanwall does not know",
    "suricata_lost": "it did not come back from Suricata, which logged no drop",
    "bad_checksum": "a wrong checksum",
    "malformed": "a header that makes no sense",
    "oversize": "longer than the --mtu of `fanwall serve`",
    "probe_mark": "it bore the secret of the server's probes",
    "application": "its profile does not permit the application",
    "domain": "its profile refuses the domain",
    "no_name": "its profile goes by names, and Suricata saw none",
    "no_profile": "the server did not have its profile yet",
    "monitored": "only a copy, of a packet that was allowed",
    "server_full": "the server had no buffer free",
    "server_behind": "the server was too far behind with its session",
    "server_restart": "the server's Suricata was not running",
    "stale": "the server held it while the controller gave that server up",
    "helper_lost": "the helper that held it died or stalled",
}

# Frames that a server lost on its link or as a helper. They add to no total, because they may be
# messages, or packets that their home has counted too.
LINK_MEANINGS = {
    "overruns": "the server's receive ring was full",
    "abandoned": "the server held it as a helper, and its home never ordered it out",
    "unsent": "the server's link would not take it",
}


def server_losses(server: dict[str, Any]) -> dict[str, int]:
    """A server's lost packets by cause, from its part of the status."""
    return {**server["drops"], **{cause: server[cause] for cause in LINK_MEANINGS}}


def drop_counts(status: dict[str, Any]) -> Counter[str]:
    """What the switch, the controller and the servers have dropped, by reason."""
    counts = Counter(status.get("packets", {})) + Counter(status["controller"])
    for server in status.get("servers", {}).values():
        dropped = server["dropped"] - server["drops"]["monitored"]
        counts.update(inspection=dropped, server_full=server["shed"])
    return +Counter({reason: counts[reason] for reason in MEANINGS})


def zone_drops(zone: dict[str, Any]) -> Counter[str]:
    """A zone's drops by reason, from its part of the status. Only some are counted by zone."""
    counts = Counter(zone["packets"], overload=zone["overload"])
    return Counter({reason: counts[reason] for reason in MEANINGS})
