"""Seeded table entries and traffic that reach all parts of the firewall's program."""

import random
from ipaddress import ip_address

from finsy.proto import p4r
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import ICMPv6EchoRequest, ICMPv6ND_NS, IPv6
from scapy.layers.l2 import ARP, Dot1AD, Dot1Q, Ether

from fanwall.flows import ADDRESS_BITS
from fanwall.headers import Kind, add_shim, message
from fanwall.policy import make_plan, parse_policy
from fanwall.program.entries import Entry, entry
from fanwall.program.pipeline import DELETE, INSERT, MODIFY
from fanwall_controller.inspection.signals import helper_signals, home_signals
from fanwall_controller.p4runtime.replication import wanted_groups
from fanwall_controller.sessions.table import EPOCH_HELD
from fanwall_lab.switches import CPU_PORT
from tests.softswitch.features import replicas, update

POLICY = """
interfaces:
  lan: {port: 1, zone: inside, addresses: [10.0.1.1/24, "2001:db8:1::1/64"]}
  dmz: {port: 2, vlan: 20, zone: dmz, addresses: [10.0.2.1/24, "2001:db8:2::1/64"]}
  wan: {port: 3, zone: outside, addresses: [198.51.100.1/24, "2001:db8:f::1/64"], mtu: 1400}
  left: {port: 4, zone: left, wire_to: right}
  right: {port: 5, zone: right}
routes:
  - {to: 0.0.0.0/1, via: 198.51.100.2}
rules:
  - {name: telnet, from: inside, service: tcp/23, action: reject}
  - {name: out, from: [inside, left], service: [tcp/80, tcp/5000-5201, udp/53], action: inspect}
  - {name: ping, from: [inside, dmz], service: ping, action: allow}
nat:
  - {destination: 198.51.100.1, service: tcp/80, forward_to: "10.0.2.2:5001"}
inspection:
  servers: {ids1: {port: 11}, ids2: {port: 12}}
"""
PORTS = (1, 2, 3, 4, 5, 11, 12)
NETWORKS = {
    4: {
        "lan": "10.0.1.",
        "dmz": "10.0.2.",
        "wan": "198.51.100.",
        "left": "9.9.9.",
        "right": "8.8.8.",
    },
    6: {"lan": "2001:db8:1::", "dmz": "2001:db8:2::", "wan": "2001:db8:f::"}
    | {"left": "2001:db8:a::", "right": "2001:db8:b::"},
}
FLOW_COUNT = 160
FROM_CONTROLLER = (Kind.RELEASE, Kind.STEER, Kind.SEND, Kind.EMIT, Kind.QUERY, Kind.END_HOLD)
TCP_FLAGS = ("S", "SA", "A", "A", "A", "PA", "PA", "FA", "R", "SF", "")
_MSS, _NOP, _STAMPS = ("MSS", 1460), ("NOP", None), ("Timestamp", (1, 2))
TCP_OPTIONS = (
    *([], [], [_MSS], [("MSS", 536)], [_NOP, _NOP, _STAMPS], [_NOP, _NOP, _STAMPS, _MSS]),
    *([_NOP, ("WScale", 7), _MSS], [_NOP, _NOP, (19, bytes(16)), _MSS]),
)
GROUPS = {4: ("224.0.0.5", "255.255.255.255", "239.0.0.1"), 6: ("ff02::5", "ff05::5")}
# BMv2 keeps an earlier packet's fields in a header that is invalid, so entries that match on such
# a field without its validity are not comparable. The tables below have none.
CHANGING = (
    "sessions",
    "egress_sessions",
    "destination_nat",
    "session_routes",
    "gateway_links",
    "rules",
    "routes",
    "blocked",
    "home_buckets",
    "helper_buckets",
)


def _kind(entry):
    """An IPv6 session must not be given an exit that translates."""
    return entry.table, entry.action.startswith("from_")


class FirewallLoad:
    def __init__(self, program, seed):
        self.program = program
        self.random = random.Random(seed)
        self.policy = parse_policy(POLICY, "load.yaml")
        self.frames = {port: [] for port in (*PORTS, CPU_PORT)}
        entries = [*self._static_entries()]
        for slot in range(FLOW_COUNT):
            entries += self._flow(slot)
        # Which of two entries of one priority wins is not defined.
        self.entries = list(
            {
                each[:2] + each[4:]: each._replace(
                    priority=each.priority and each.priority * 9999 + n
                )
                for n, each in enumerate(entries)
            }.values()
        )
        self._changing = [each for each in self.entries if each.table.startswith(CHANGING)]
        self._absent = set()

    def updates(self):
        groups = wanted_groups(self.policy.servers, CPU_PORT)
        return [
            *(update(table_entry=self.program.encode(each)) for each in self.entries),
            *(
                update(**replicas(kind.removesuffix("_entry"), number, *pairs))
                for (kind, number), pairs in groups.items()
            ),
        ]

    def changes(self):
        updates = []
        for each in self.random.sample(self._changing, 6) + sorted(self._absent)[:2]:
            if each in self._absent:
                kind, changed = INSERT, each
                self._absent.remove(each)
            elif self.random.random() < 0.3:
                kind, changed = DELETE, each
                self._absent.add(each)
            else:
                alike = [other for other in self._changing if _kind(other) == _kind(each)]
                source = self.random.choice([each, self.random.choice(alike)])
                kind, changed = MODIFY, each._replace(action=source.action, params=source.params)
            updates.append(update(kind, table_entry=self.program.encode(changed)))
        return updates

    def frame(self, port):
        """Three in ten are damaged."""
        frame = bytearray(self.random.choice(self.frames[port]))
        if self.random.random() < 0.25:
            for _ in range(self.random.randint(1, 3)):
                frame[self.random.randrange(min(len(frame), 96))] ^= 1 << self.random.randrange(8)
        if self.random.random() < 0.07:
            del frame[
                self.random.randint(min(42 if port == CPU_PORT else 22, len(frame)), len(frame)) :
            ]
        return bytes(frame)

    def counters(self):
        exits = self.program.encode(Entry("egress_sessions", (), ""))
        return [
            p4r.Entity(counter_entry={}),
            p4r.Entity(direct_counter_entry={"table_entry": exits}),
        ]

    def complete(self, table, match, action, **params):
        """Keys and parameters that are not given are 0."""
        info = self.program.tables[table]
        called = next(
            each
            for each in self.program.p4info.actions
            if each.preamble.name.rpartition(".")[2] == action
            and each.preamble.id in {reference.id for reference in info.action_refs}
        )
        keys = {field.name: match.get(field.name, 0) for field in info.match_fields}
        return entry(table, keys, action, **{p.name: params.get(p.name, 0) for p in called.params})

    def _static_entries(self):
        plan = make_plan(self.policy)
        yield from (*plan.policy_entries, *plan.network_entries, *plan.interface_entries)
        yield self.complete("gateways", {"gateway": 1}, "address_to", mac=0x020000000099)
        for gateway, name in enumerate(("wan", "dmz"), 1):
            way = self.policy.interfaces[name]
            params = {"interface": way.id, "port": way.port, "gateway": gateway}
            yield self.complete("gateway_links", {"gateway": gateway}, "via", **params)
        for version, width in ADDRESS_BITS.items():
            hole, own = (int(ip_address(f"{NETWORKS[version]['dmz']}{host}")) for host in (7, 6))
            yield self.complete(f"routes{version}", {"address": (hole, width)}, "blackhole")
            match = {"address": (own, width)}
            yield self.complete(f"destinations{version}", match, "destination", local=1)
        yield self.complete("blocked_sources4", {"address": (0x0A000108, 31)}, "block_source")
        yield self.complete("signals", {"port": CPU_PORT, "kind": Kind.INJECT}, "inject")
        for kind in (Kind.ROSTER, *FROM_CONTROLLER):
            yield self.complete("signals", {"port": CPU_PORT, "kind": kind}, "signal")
        for server in self.policy.servers:
            yield from home_signals(server.port, server.id, accepted=True)
            yield from helper_signals(server.port, server.id, accepted=True)
        for bucket in range(256):
            yield self.complete(
                "helper_buckets", {"bucket": bucket}, "helper", server=1 + bucket % 2
            )
        for home_bucket in (0, 1):
            yield self.complete(
                "home_buckets", {"home_bucket": home_bucket}, "home", server=home_bucket + 1
            )
        yield self.complete("home_buckets", {"home_bucket": 2}, "bypass")
        for version, networks in NETWORKS.items():
            for name, prefix in networks.items():
                for host in range(2, 9):
                    address = int(ip_address(f"{prefix}{host}"))
                    match = {"interface": self.policy.interfaces[name].id, "address": address}
                    yield self.complete(f"neighbours{version}", match, "address_to", mac=host)

    def _flow(self, slot):
        pick = self.random.choice
        version = pick([4, 4, 6])
        names = pick([("left", "right"), *(self.random.sample(["lan", "dmz", "wan"], 2),) * 3])
        addresses = [f"{NETWORKS[version][name]}{self.random.randint(1, 9)}" for name in names]
        protocol = pick([6, 6, 6, 17, 1 if version == 4 else 58])
        ports = [self.random.randint(1024, 65535), pick([23, 53, 80, 5201, 9])]
        session = {
            "slot": slot,
            "epoch": 199 * slot | (EPOCH_HELD if slot % 7 == 0 else 0),
            "inspect": slot % 2,
            "profile": slot,
            "home_bucket": pick([0, 0, 1, 1, 2, 3]),
        }
        for reply, order in enumerate((1, -1)):
            interface = self.policy.interfaces[names[reply]]
            ends = addresses[::order], ports[::order]
            self._add_frames(interface, version, protocol, ends, session | {"reply": reply})
            if slot % 5:
                yield from self._session(interface, version, protocol, ends, session, reply)
            elif slot % 4 == 0:
                match = self._match(interface, version, protocol, ends)
                yield self.complete(f"expected{version}", match, "expect")

    def _match(self, interface, version, protocol, ends):
        (source, destination), (source_port, destination_port) = ends
        if protocol in (1, 58):
            destination_port = (8 if version == 4 else 128) << 8
        return {
            "zone": interface.zone.id,
            "protocol": protocol,
            "src": int(ip_address(source)),
            "dst": int(ip_address(destination)),
            "src_port": source_port,
            "dst_port": destination_port,
        }

    def _session(self, interface, version, protocol, ends, session, reply):
        match = self._match(interface, version, protocol, ends)
        place = session | {"reply": reply}
        yield self.complete(f"sessions{version}", match, "session", **place)
        if session["slot"] % 11 == 0:
            yield self.complete("session_routes", place, "to_self", gateway=reply)
        elif session["slot"] % 4 == reply:
            gateway = self.random.choice([1, 1, 2, 3])  # 2 is unresolved, and 3 has no link
            yield self.complete("session_routes", place, "use_gateway", gateway=gateway)
        translated = version == 4 and session["slot"] % 3 == 0
        suffix = "echo" if protocol == 1 else "port"
        to = {"address": 0x0A000203, "port": 5001, "id": 7}
        yield self.complete(
            "egress_sessions", place, f"from_{suffix}" if translated else "as_is", **to
        )
        if translated and reply:
            yield self.complete("destination_nat", place, f"to_{suffix}", **to)

    def _add_frames(self, interface, version, protocol, ends, session):
        pick = self.random.choice
        (source, destination), (source_port, destination_port) = ends
        link = Ether(src="02:00:00:00:00:01", dst=interface.mac.to_bytes(6).hex(":"))
        if session["slot"] % 15 == 0:
            link.dst, destination = "01:00:5e:00:00:05", pick([destination, *GROUPS[version]])
        if interface.vlan:
            link /= Dot1Q(vlan=interface.vlan)
        if session["slot"] % 23 == 0:
            link = link / Dot1AD(vlan=100) / Dot1Q(vlan=5)
        for _ in range(6 if protocol == 6 else 2):
            ttl = pick([64] * 12 + [1])
            if version == 6:
                network = IPv6(src=source, dst=destination, hlim=ttl)
            else:
                oddity = pick([{}] * 20 + [{"flags": "MF"}, {"options": [IPOption_NOP()] * 4}])
                network = IP(src=source, dst=destination, ttl=ttl, **oddity)
            numbers = {"seq": pick([100, 101]), "ack": pick([100, 101]), "flags": pick(TCP_FLAGS)}
            numbers["options"] = pick(TCP_OPTIONS)
            transport = {
                6: lambda n=numbers: TCP(sport=source_port, dport=destination_port, **n),
                17: lambda: UDP(sport=source_port, dport=destination_port, chksum=pick([None, 0])),
                1: lambda: ICMP(id=source_port, type=pick([8, 8, 8, 3])),
                58: lambda: pick([ICMPv6EchoRequest(id=source_port)] * 3 + [ICMPv6ND_NS()]),
            }[protocol]()
            payload = self.random.randbytes(pick([0, 0, 6, 33, 200, 1400, 1600]))
            frame = bytes(link / network / transport / payload)
            self.frames[interface.port].append(frame)
            self._add_signals(frame, interface, session)
        if session["slot"] % 8 == 0:
            self.frames[interface.port].append(bytes(link / ARP(hwsrc=link.src, psrc="10.0.1.2")))

    def _add_signals(self, frame, interface, session):
        pick = self.random.choice
        shim = {name: session[name] for name in ("slot", "epoch", "reply")}
        shim |= {
            "interface": interface.id,
            "home": pick([1, 2]),
            "session_flags": pick([0, 1, 1, 2, 3]),
        }
        from_server = self.frames[pick([11, 12])]
        release = pick([Kind.RELEASE, Kind.HELPER_RELEASE])
        from_server.append(add_shim(frame, kind=release, slow=pick([0] * 9 + [1]), **shim))
        relayed = pick([kind for kind in Kind if kind >= Kind.RECORDS])
        from_server.append(message(kind=pick([Kind.SET_FLAGS, relayed, Kind.HEARTBEAT]), **shim))
        kind = pick([Kind.INJECT, *FROM_CONTROLLER])
        self.frames[CPU_PORT].append(add_shim(frame, kind=kind, **shim))
