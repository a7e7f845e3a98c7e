"""A policy's dictionary written for Linux nftables, and what the real kernel does under it.

It shares no code with fanwall's policy package and does no arithmetic on sets. Each list becomes
a chain that leaves 1 or 0 in the packet's mark, with a rule for each member.
"""

import json
import select
import socket
from contextlib import ExitStack
from ipaddress import ip_interface, ip_network
from typing import NamedTuple

from fanwall_lab.namespaces import Namespace
from tests.policy.random_policies import (
    BUILT_IN,
    NUMBERS,
    enabled,
    frame,
    listed,
    read_forwarded,
    sender_mac,
)

SPOOFED, DEFAULT = 1000, 1001  # marks; a rule's is its place in the policy
MAC = "02:00:00:00:00:01"


class Outcome(NamedTuple):
    rule: str | None  # or "spoofed", "default"; None if the kernel found no route
    forwarded: object  # a Seen, or None


def family(address):
    return "ip6" if ":" in address else "ip"


def service_matches(text):
    name, _, detail = text.partition("/")
    if text == "ping":
        return ["icmp type 8", "icmpv6 type 128"]
    if text in BUILT_IN:
        return [match for member in BUILT_IN[text] for match in service_matches(member)]
    if text in NUMBERS:
        return [f"meta l4proto {NUMBERS[text]}"]
    if name in ("tcp", "udp"):
        return [f"{name} dport {detail}"]
    header = "icmpv6" if name == "icmp6" else "icmp"
    kind, _, code = detail.partition("/")
    return [f"{header} type {kind}" + (f" {header} code {code}" if code else "")]


class Table:
    def __init__(self, policy, kind):
        self.policy = policy
        self.kind = kind
        self.chains = {}

    def chain(self, rules, name=None):
        name = name or f"c{len(self.chains)}"
        self.chains[name] = rules
        return name

    def text(self):
        chains = "".join(
            f"chain {name} {{\n" + "".join(f"{rule}\n" for rule in rules) + "}\n"
            for name, rules in self.chains.items()
        )
        hits = "set hits { typeof ether saddr . meta mark; flags dynamic; size 65535; }"
        return f"table {self.kind} t {{\n{hits}\n{chains}}}\n"

    def matches(self, key, literal):
        if key == "service":
            return service_matches(literal)
        if key == "source_port":
            return [f"tcp sport {literal}", f"udp sport {literal}"]
        return [f"{family(literal)} {'saddr' if key == 'source' else 'daddr'} {literal}"]

    def test(self, key, members):
        """The name of a chain that leaves 1 in the mark if the packet is in the list."""
        groups = self.policy["services" if key == "service" else "addresses"]
        wanted = [member for member in members if not member.startswith("not ")]
        unwanted = [member[4:] for member in members if member.startswith("not ")]
        rules = []
        for answer, some in ((0, unwanted), (1, wanted)):
            for member in some:
                if member in groups:
                    name = f"{key}_{member}"
                    if name not in self.chains:
                        self.chain([f"goto {self.test(key, groups[member])}"], name)
                    rules += [f"jump {name}", f"meta mark 1 meta mark set {answer} return"]
                else:
                    found = self.matches(key, member)
                    rules += [f"{match} meta mark set {answer} return" for match in found]
        return self.chain([*rules, f"meta mark set {0 if wanted else 1}"])

    def interfaces_in(self, zones):
        wanted = [zone for zone in zones if not zone.startswith("not ")]
        return [
            name
            for name, interface in self.policy["interfaces"].items()
            if f"not {interface['zone']}" not in zones
            and (not wanted or interface["zone"] in wanted or "any" in wanted)
        ] + ["self"] * ("self" in zones)

    def guarded(self, selector, statements, ends=None):
        """A jump that reaches the statements only for packets that the selector matches.

        `ends` names the interfaces in and out, where the hook cannot tell them.
        """
        rules = []
        for place, (key, meta) in enumerate((("from", "iifname"), ("to", "oifname"))):
            if key in selector:
                names = self.interfaces_in(selector[key])
                if ends is None or ends[place] is None:
                    rules.append(f"{meta} != {{ {', '.join(names)} }} return")
                elif ends[place] not in names:
                    rules.append("return")
        for key in ("source", "destination", "service", "source_port"):
            if key in selector:
                rules += [f"jump {self.test(key, listed(selector[key]))}", "meta mark 0 return"]
        if "source_port" in selector:
            rules.append("meta l4proto != { tcp, udp } return")
        if "schedule" in selector:
            schedule = self.policy["schedules"][selector["schedule"]]
            rules.append(f'meta time > "{schedule["end"]}" return')
        return f"jump {self.chain(rules + statements)}"

    def filter(self, ends=None, accept="accept"):
        rules = []
        for place, rule in enumerate(self.policy["rules"]):
            permits = rule["action"] in ("allow", "inspect")
            statements = [record(place, accept if permits else "drop")]
            if permits and ends == (None, "self") and "to" not in rule:
                statements = [f"{ping} {statements[0]}" for ping in service_matches("ping")]
            if not rule.get("disabled"):
                rules.append(self.guarded(rule, statements, ends))
        return [*rules, record(DEFAULT, "drop")]


def record(mark, verdict):
    return f"meta mark set {mark} add @hits {{ ether saddr . meta mark }} {verdict}"


def mapped_pairs(nat):
    return zip(
        *(ip_network(nat["one_to_one"][half]) for half in ("inside", "outside")), strict=True
    )


def destination_nat(table):
    rules = []
    for nat in enabled(table.policy["nat"]):
        if "one_to_one" in nat:
            rules += [f"ip daddr {out} dnat ip to {inside}" for inside, out in mapped_pairs(nat)]
        elif "forward_to" in nat:
            ports = "meta l4proto { tcp, udp } " if ":" in nat["forward_to"] else ""
            rules.append(table.guarded(nat, [f"{ports}dnat ip to {nat['forward_to']}"]))
    return rules


def source_nat(table, routed):
    # Linux lets any protocol share an address. fanwall refuses those that it does not know.
    unknown = "meta l4proto 253 drop"
    rules = ["meta nfproto ipv6 accept"]
    rules += [
        f"ct status dnat iifname {name} oifname {name} {statement}"
        for name in routed
        for statement in (unknown, "snat ip to ct original ip daddr")
    ]
    for nat in enabled(table.policy["nat"]):
        if "one_to_one" in nat:
            pairs = [f"ip saddr {inside} snat ip to {out}" for inside, out in mapped_pairs(nat)]
            rules.append(table.guarded(nat, pairs))
    for nat in enabled(table.policy["nat"]):
        if "pool" in nat:
            rules.append(table.guarded(nat, [unknown, f"snat ip to {nat['pool']}"]))
        elif "masquerade" in nat:
            statements = [unknown, "masquerade"] if nat["masquerade"] else ["accept"]
            rules.append(table.guarded(nat, statements))
    return rules


def screens(table, routed, probes):
    # Each probe gets a conntrack zone to itself, so that none is taken for another's answer.
    zones = ", ".join(f"{sender_mac(probe).hex(':')} : {probe.number}" for probe in probes)
    rules = [f"ct zone set ether saddr map {{ {zones} }}"]
    for name in routed:
        zone = table.policy["interfaces"][name]["zone"]
        if table.policy["zones"][zone]["check_source"]:
            peers = ", ".join(table.interfaces_in([zone]))
            rules.append(f"iifname {name} fib saddr oifname {{ {peers} }} accept")
            rules.append(f"iifname {name} {record(SPOOFED, 'drop')}")
    return rules


def ruleset(policy, probes):
    interfaces = policy["interfaces"]
    routed = [name for name, interface in interfaces.items() if "addresses" in interface]
    table = Table(policy, "inet")
    hooks = {
        "raw": ("filter hook prerouting priority raw", screens(table, routed, probes)),
        "inbound": ("nat hook prerouting priority dstnat", destination_nat(table)),
        "through": ("filter hook forward priority filter", table.filter()),
        "own": ("filter hook input priority filter", table.filter((None, "self"), "drop")),
        "outbound": ("nat hook postrouting priority srcnat", source_nat(table, routed)),
        "quiet": ("filter hook output priority filter", ["drop"]),
    }
    for name, (hook, rules) in hooks.items():
        table.chain([f"type {hook};", *rules], name)

    wires = Table(policy, "netdev")
    for near, interface in interfaces.items():
        if far := interface.get("wire_to"):
            for ends in ((near, far), (far, near)):
                hook = f"type filter hook ingress device {ends[0]} priority 0;"
                wires.chain([hook, *wires.filter(ends, f"fwd to {ends[1]}")], ends[0])
    return table.text() + wires.text()


def cabling(policy):
    commands = []
    for name, interface in policy["interfaces"].items():
        commands += [
            f"link add {name} address {MAC} type veth peer name {name}-end",
            f"link set {name} arp off addrgenmode none",
            f"link set {name}-end arp off up",
            f"link set {name} up",
        ]
        for address in interface.get("addresses", ()):
            flag = " nodad" if ip_interface(address).version == 6 else ""
            commands.append(f"address add {address} dev {name}{flag}")
    for route in enabled(policy["routes"]):
        way = f"{route['to']} via {route['via']}" if "via" in route else f"blackhole {route['to']}"
        commands.append(f"route add {way} metric {route['metric']}")
    return "\n".join(commands)


def read_hits(namespace):
    hits = {}
    for kind in ("inet", "netdev"):
        listing = json.loads(namespace.run("nft", "-j", "list", "set", kind, "t", "hits"))
        for element in listing["nftables"][1]["set"].get("elem", ()):
            mac, mark = element["concat"]
            hits[int(mac[-5:].replace(":", ""), 16)] = mark
    return hits


def collect(sockets, seen, answer=None):
    """Adds to `seen` what has been forwarded by now, by the number of the probe."""
    for name, raw in sockets.items():
        while select.select([raw], [], [], 0)[0]:
            data, address = raw.recvfrom(2048)
            if address[2] == socket.PACKET_OUTGOING:
                continue
            if found := read_forwarded(name, data):
                seen[found[0]] = found[1]
            elif answer:
                answer(raw, data)
    return seen


def outcomes(policy, probes):
    with Namespace.create() as namespace, ExitStack() as stack:
        namespace.sysctl("ipv6/conf/default/disable_ipv6", 0)
        namespace.sysctl("ipv6/conf/all/forwarding", 1)
        namespace.sysctl("ipv4/ip_forward", 1)
        for scope in ("all", "default"):
            namespace.sysctl(f"ipv4/conf/{scope}/rp_filter", 0)
        namespace.run("ip", "-batch", "-", stdin=cabling(policy))
        namespace.run("nft", "-f", "-", stdin=ruleset(policy, probes))
        sockets = {
            name: stack.enter_context(namespace.packet_socket(f"{name}-end"))
            for name in policy["interfaces"]
        }
        for probe in probes:
            sockets[probe.interface].send(frame(probe, bytes.fromhex(MAC.replace(":", ""))))
        hits = read_hits(namespace)
        seen = collect(sockets, {})
    names = dict(enumerate(rule["name"] for rule in policy["rules"]))
    names |= {SPOOFED: "spoofed", DEFAULT: "default"}
    return [Outcome(names.get(hits.get(p.number)), seen.get(p.number)) for p in probes]
