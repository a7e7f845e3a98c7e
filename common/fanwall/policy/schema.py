"""The shape of a policy, as JSON Schema. The loader takes each section's keys from here."""

from typing import Any

Schema = dict[str, Any]


def _text(description: str, *also: str) -> Schema:
    return {"description": description, "type": ["string", *also]}


def _number(description: str) -> Schema:
    return _text(description, "number")


def _switch(description: str) -> Schema:
    return _text(description, "boolean")


def _name(description: str) -> Schema:
    # An editor's YAML parser may type a name such as `no` or `100`.
    return _text(description, "number", "boolean")


def _choice(description: str, *words: str) -> Schema:
    any_case = ("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in words)
    pattern = {"type": "string", "pattern": f"^({'|'.join(any_case)})$"}
    return {"description": description, "anyOf": [{"enum": list(words)}, pattern]}


def _several(description: str) -> Schema:
    return _text(description, "number", "boolean", "array")


def _fields(properties: dict[str, Schema], *required: str) -> Schema:
    return {
        "type": "object" if required else ["object", "null"],
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def _named(description: str, each: Schema) -> Schema:
    return {"description": description, "type": ["object", "null"], "additionalProperties": each}


def _list(description: str, each: Schema) -> Schema:
    return {"description": description, "type": ["array", "null"], "items": each}


PORT = _fields(
    {
        "device_port": _number("The chip's number for it, which depends on the board."),
        "speed": _text("Such as 25G or 100G."),
        "fec": _choice("Forward error correction.", "none", "fc", "rs"),
        "autoneg": _switch("Whether to negotiate the link."),
    },
    "device_port",
    "speed",
)

DHCP = _fields(
    {
        "range": _several("The addresses to lease, such as 10.0.1.100-10.0.1.199."),
        "fixed": _named("By MAC address, what a client always gets.", _text("An IPv4 address.")),
        "dns": _several("The clients' resolvers. By default, those in an uplink's lease."),
        "domain": _name("The clients' domain, such as example.org."),
        "ntp": _several("The clients' time servers."),
        "lease": _number("How long a lease lasts, such as 12h."),
        "relay": _several("DHCP servers to pass requests to, in place of all other keys."),
    }
)

ADVERTISEMENTS = _fields({"dns": _several("The hosts' IPv6 resolvers.")})

INTERFACE = _fields(
    {
        "port": _number("The switch's port number, or a name from ports."),
        "device": _name("The NIC that is this port under `fanwall up`, such as eth1."),
        "zone": _name("The zone that it belongs to."),
        "addresses": _several("The firewall's addresses here, such as 10.0.1.1/24, or dhcp."),
        "dhcp": DHCP,
        "router_advertisements": {
            "anyOf": [_switch("Whether IPv6 hosts configure themselves."), ADVERTISEMENTS]
        },
        "vlan": _number("Its VLAN tag. Several interfaces on one port make a trunk."),
        "mac": _text("Its MAC address.", "number"),
        "mtu": _number("The largest IP packet that it sends."),
        "wire_to": _name("The interface at the other end of a bump in the wire."),
    },
    "port",
    "zone",
)

ZONE = _fields(
    {
        "new_sessions": _number("Most new sessions a second from this zone."),
        "sessions": _number("Most open sessions from this zone."),
        "new_sessions_per_source": _number("Most new sessions a second from one address."),
        "sessions_per_source": _number("Most open sessions from one address."),
        "check_source": _switch("Drop sources that do not route back by this zone."),
    }
)

ROUTE = _fields(
    {
        "to": _text("A network, such as 0.0.0.0/0."),
        "via": _text("The next router's address, or dhcp for the one that a lease names."),
        "interface": _name("The way out, where via does not show it."),
        "onlink": _switch("The router is on the interface's link, but outside its networks."),
        "metric": _number("The live route with the lowest wins. Equal ones share the sessions."),
        "probe": _text("An address that must answer pings sent this way."),
        "blackhole": _switch("Drop what takes this route."),
        "disabled": _switch("Check this route, but do not use it."),
    },
    "to",
)

SCHEDULE = _fields(
    {
        "days": _several("Such as mon-fri or [sat, sun]."),
        "hours": _several("Such as 08:00-18:00."),
        "timezone": _text("Such as Europe/Berlin. The default is the controller's."),
        "start": _text("The first moment, such as 2030-01-31 08:00."),
        "end": _text("The moment it ends. A date alone includes that day."),
    }
)

DOMAIN_FILE = _fields({"file": _text("A list or a hosts file, relative to the policy.")}, "file")

ADDRESS_SOURCE = _fields(
    {
        "file": _several("Files of addresses, relative to the policy."),
        "host": _several("Host names, whose addresses are looked up."),
        "resolver": _several("DNS servers to ask in place of the machine's."),
        "keep": _number("How long an address stays after it has left the answers."),
    }
)

DROP = _fields(
    {"drop_severity": _number("Signatures this severe, or more, drop: high, medium or low.")},
    "drop_severity",
)

EXCEPTION = _fields(
    {
        "description": _name("Free text."),
        "sid": _several("The signatures. The default is all."),
        "address": _several("Addresses or groups, at either end of a session. The default is any."),
    }
)

PROFILE = _fields(
    {
        "description": _name("Free text."),
        "applications": _several("The only protocols to permit, such as tls, dns or unknown."),
        "block_domains": _text("Domains to refuse, or {file: NAME}.", "array", "object"),
        "allow_domains": _text("The only domains to permit, or {file: NAME}.", "array", "object"),
        "signatures": {"anyOf": [_text("alert, or as_written."), DROP]},
        "exceptions": _list("Signatures that neither drop nor alert.", EXCEPTION),
    }
)

SELECTOR = {
    "from": _several("Zones that the first packet comes from."),
    "to": _several("Zones that it is routed to. In a rule, self is the firewall's own stack."),
    "source": _several("Addresses, networks, ranges or groups."),
    "destination": _several("Addresses, networks, ranges or groups."),
    "service": _several("Such as ssh, tcp/443, udp/5000-5100, ping, gre, or groups."),
    "source_port": _several("TCP or UDP source ports or ranges."),
}

RULE = _fields(
    {
        "name": _name("Shown in counters and logs."),
        "description": _name("Free text."),
        **SELECTOR,
        "action": _choice("What to do.", "allow", "inspect", "monitor", "deny", "reject"),
        "profile": _name("How its sessions are inspected."),
        "stateless": _switch("Allow each packet on its own, with no session."),
        "log": _switch("Log what this rule decides."),
        "rate_limit": _text("For all of its sessions together, such as 10Mbit/s."),
        "schedule": _name("The schedule during which the rule applies."),
        "express_after": _number("Stop inspecting a session after this much, such as 10MB."),
        "via": _several("The interfaces that its sessions leave by, in order of preference."),
        "disabled": _switch("Check this rule, but do not apply it."),
    },
    "action",
)

ONE_TO_ONE = _fields(
    {
        "inside": _name("An address, network or range."),
        "outside": _name("As many addresses, by which they are known outside."),
    },
    "inside",
    "outside",
)

NAT = _fields(
    {
        "description": _name("Free text."),
        **SELECTOR,
        "masquerade": _switch("Use the outgoing interface's IPv4 address; false exempts from NAT."),
        "pool": _several("Use these source addresses."),
        "ports": _number("The source ports to use, such as 20000-29999."),
        "one_to_one": ONE_TO_ONE,
        "interface": _name("For forward_to: the interface whose address is the destination."),
        "forward_to": _text("The inside ADDRESS or ADDRESS:PORT."),
        "disabled": _switch("Check this rule, but do not apply it."),
    }
)

TIMEOUTS = _fields(
    {
        "tcp_opening": _number("Until the handshake completes."),
        "tcp_established": _number("Idle time of an open or half-closed connection."),
        "tcp_closing": _number("After both FINs, or a reset."),
        "udp": _number("Idle time of a UDP session."),
        "udp_answered": _number("Idle time of an answered query, such as DNS or NTP."),
        "icmp": _number("Idle time of a ping."),
        "other": _number("Idle time of any other protocol."),
        "services": _named("Idle times by service.", _number("Such as 90s, 5m or 2h.")),
    }
)

SERVER = _fields(
    {
        "port": _number("The switch port that it is cabled to."),
        "device": _name("The NIC that is this port under `fanwall up`, for another machine."),
    },
    "port",
)

INSPECTION = _fields(
    {
        "servers": _named("The Suricata servers.", SERVER),
        "signatures": _several("Suricata's rule files or directories, relative to the policy."),
        "on_failure": _choice("For inspected traffic while no server is live.", "drop", "pass"),
    }
)

PAIR = _fields(
    {
        "members": _named("The two firewalls.", _text("Its machine's ADDRESS or ADDRESS:PORT.")),
        "key": _text("The file that both share as their secret, relative to the policy."),
    },
    "members",
    "key",
)

POLICY: Schema = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "fanwall policy",
    **_fields(
        {
            "interfaces": _named("Where the firewall meets each network.", INTERFACE),
            "ports": _named("A hardware switch's front panel, by names such as 1/0.", PORT),
            "mtu": _number("The default for every interface."),
            "zones": _named("Limits and screens by zone.", ZONE),
            "routes": _list("Static routes.", ROUTE),
            "addresses": _named(
                "Address groups.",
                {"anyOf": [_several("Addresses, other groups, files or hosts."), ADDRESS_SOURCE]},
            ),
            "home_networks": _several("The site's own addresses, networks or groups."),
            "services": _named("Service groups.", _several("Services or other groups.")),
            "schedules": _named("Times at which rules apply.", SCHEDULE),
            "profiles": _named("Applications, domains and signatures, for rules.", PROFILE),
            "rules": _list("The first that matches decides. The rest is denied.", RULE),
            "nat": _list("Address translation.", NAT),
            "timeouts": TIMEOUTS,
            "pickup": _number("For how long after start running connections are adopted."),
            "block_lists": _several("Files of addresses to drop, relative to the policy."),
            "inspection": INSPECTION,
            "pair": PAIR,
        },
        "interfaces",
    ),
}
