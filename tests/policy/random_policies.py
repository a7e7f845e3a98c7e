"""Seeded random policies, as plain dictionaries, and flows that probe their edges.

Nothing here imports fanwall, so that the oracle built on it shares no code with the product.
"""

import random
import re
import struct
from ipaddress import ip_address, ip_interface, ip_network
from typing import NamedTuple

ZONES = ("red", "green", "blue", "grey")
WIRE_ZONES = ("near", "far")
PORTS = (22, 53, 80, 443, 1023, 1024, 5000, 5001, 5007, 8080, 40000, 65535)
SCHEDULES = {
    "past": {"end": "2001-01-01", "timezone": "UTC"},
    "present": {"start": "2001-01-01", "end": "2199-01-01", "timezone": "UTC"},
}
NUMBERS = {"icmp": 1, "tcp": 6, "udp": 17, "gre": 47, "esp": 50, "icmp6": 58, "proto/253": 253}
BUILT_IN = {"ssh": ["tcp/22"], "dns": ["tcp/53", "udp/53"], "https": ["tcp/443", "udp/443"]}


class Probe(NamedTuple):
    number: int  # carried in its source MAC address and its payload
    interface: str
    protocol: int
    source: object
    destination: object
    source_port: int  # or the ICMP id
    destination_port: int  # or the ICMP type


def enabled(items):
    return [item for item in items if not item.get("disabled")]


def listed(value):
    return value if isinstance(value, list) else [value]


class RandomPolicy:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._networks = [ip_network("203.0.113.0/24"), ip_network("2001:db8:ffff::/64")]
        self._public = []
        self._edges = set(PORTS)
        self._landmarks = []
        self.policy = {"interfaces": {}, "routes": [], "addresses": {}, "services": {}}
        self._add_interfaces()
        self._add_routes()
        for number in range(self._random.randint(2, 8)):
            self.policy["addresses"][f"net{number}"] = self._members("addresses", self._address)
            self.policy["services"][f"svc{number}"] = self._members("services", self._service)
        self.policy["nat"] = [
            self._nat(n) | self._maybe_disabled() for n in range(self._random.randint(0, 6))
        ]
        self.policy["rules"] = [self._rule(n) for n in range(self._random.randint(5, 40))]
        self.policy["schedules"] = SCHEDULES
        self.policy["inspection"] = {"on_failure": "pass"}

    def _chance(self, probability):
        return self._random.random() < probability

    def _maybe_disabled(self):
        return {"disabled": True} if self._chance(0.08) else {}

    def _add_interfaces(self):
        interfaces = self.policy["interfaces"]
        for port in range(1, self._random.randint(2, 5) + 1):
            addresses = [f"10.{port}.0.1/{self._random.choice((16, 24, 26))}"]
            if port == 1 or self._chance(0.6):
                addresses.append(f"2001:db8:{port}::1/64")
            zone = self._random.choice(ZONES)
            interfaces[f"if{port}"] = {"port": port, "zone": zone, "addresses": addresses}
            self._networks += [ip_interface(address).network for address in addresses]
            self._landmarks += [ip_interface(address).ip for address in addresses]
        self._routed = list(interfaces)
        if self._chance(0.3):
            interfaces["if6"] = {"port": 6, "zone": WIRE_ZONES[0], "wire_to": "if7"}
            interfaces["if7"] = {"port": 7, "zone": self._random.choice(WIRE_ZONES)}
        self._zones = sorted({interface["zone"] for interface in interfaces.values()})
        self.policy["zones"] = {zone: {"check_source": self._chance(0.7)} for zone in self._zones}

    def _add_routes(self):
        targets = ["172.16.0.0/12", "172.16.4.0/22", "10.0.0.0/8", "10.1.0.48/29", "2001:db8::/32"]
        chosen = [target for target in targets if self._chance(0.4)]
        chosen += [target for target in ("0.0.0.0/0", "::/0") if self._chance(0.8)]
        for target in map(ip_network, chosen):
            routers = [own + 1 for own in self._landmarks if own.version == target.version]
            ways = [{"via": str(router)} for router in routers]
            ways += [{"blackhole": True}] * bool(target.prefixlen)
            self._random.shuffle(ways)
            metrics = self._random.sample(range(1, 9), self._random.choice((1, 1, 2, 3)))
            self.policy["routes"] += [
                {"to": str(target), **way, "metric": metric, **self._maybe_disabled()}
                for way, metric in zip(ways, metrics, strict=False)
            ]
            if target.prefixlen:
                self._networks.append(target)
        self._own = set(self._landmarks)

    def _host(self, networks=None):
        """Near the start of a network, so that groups often overlap."""
        network = self._random.choice(networks or self._networks)
        return network[self._random.randrange(3, min(network.num_addresses - 1, 62))]

    def _address(self):
        host = self._host()
        kind = self._random.random()
        if kind < 0.3:
            first = last = text = host
        elif kind < 0.55:
            first, last = host, host + self._random.randint(1, 40)
            text = f"{first}-{last}"
        else:
            spare_bits = self._random.choice((1, 2, 3, 4, 5, 8, 16, 24))
            text = ip_network((host, host.max_prefixlen - spare_bits), strict=False)
            first, last = text[0], text[-1]
        self._landmarks += [first - 1, first, last, last + 1]
        return str(text)

    def _ports(self):
        first, last = sorted(self._random.sample(PORTS, 2))
        self._edges |= {first - 1, min(last + 1, 65535)}
        return f"{first}-{last}" if self._chance(0.4) else str(first)

    def _port_service(self):
        return f"{self._random.choice(('tcp', 'udp'))}/{self._ports()}"

    def _service(self):
        if self._chance(0.7):
            return self._port_service()
        return self._random.choice(
            (*NUMBERS, *BUILT_IN, "ping", "icmp/13", "icmp6/128", "icmp/8/0")
        )

    def _members(self, section, literal):
        groups = list(self.policy.get(section, ()))[:4]
        members = [
            self._random.choice(groups) if groups and self._chance(0.3) else literal()
            for _ in range(self._random.randint(1, 4))
        ]
        if self._chance(0.15):
            return [f"not {member}" for member in members[:2]]
        if self._chance(0.15):
            members.append(f"not {literal()}")
        return members

    def _some_zones(self):
        zones = self._random.sample(self._zones, self._random.randint(1, min(len(self._zones), 2)))
        return [f"not {zones[0]}"] if len(self._zones) > 1 and self._chance(0.1) else zones

    def _selector(self, likelihood):
        makers = {
            "from": self._some_zones,
            "to": self._some_zones,
            "source": lambda: self._members("addresses", self._address),
            "destination": lambda: self._members("addresses", self._address),
            "service": lambda: self._members("services", self._service),
        }
        selector = {key: make() for key, make in makers.items() if self._chance(likelihood)}
        if self._chance(0.15):
            selector["source_port"] = self._members("", self._ports)
        return selector

    def _rule(self, number):
        action = self._random.choice(("allow", "allow", "inspect", "deny", "reject"))
        rule = {"name": f"r{number}", **self._selector(0.65), "action": action}
        rule |= self._maybe_disabled()
        if self._chance(0.1):
            rule["schedule"] = self._random.choice(list(SCHEDULES))
        if action != "inspect" and self._chance(0.25):
            rule["to"] = self._random.choice(
                (["self"], ["self", *rule.get("to", ())], ["any", "self"])
            )
            if self._chance(0.7):
                rule.pop("destination", None)
        elif action == "allow" and self._chance(0.1):
            rule["stateless"] = True
        elif action in ("allow", "inspect") and self._chance(0.4):
            rule["via"] = self._random.sample(self._routed, 2)
        elif self._chance(0.1):
            rule["log"] = True
        return rule

    def _nat(self, number):
        connected = [
            ip_interface(self.policy["interfaces"][name]["addresses"][0]).network
            for name in self._routed
        ]
        inside = self._host(connected)
        kind = self._random.random()
        if kind < 0.2:
            return {**self._selector(0.3), "masquerade": self._chance(0.8)}
        if kind < 0.35:
            return {**self._selector(0.3), "pool": f"192.0.2.{number * 8}/30"}
        if kind < 0.55:
            inside = ip_network(
                (self._random.choice(connected)[self._random.randrange(4, 56, 4)], 30)
            )
            outside = ip_network(f"198.18.0.{number * 4}/30")
            self._public += list(outside)
            self._landmarks += list(inside) * 10
            halves = {"inside": str(inside), "outside": str(outside)}
            return {"one_to_one": halves, "to": self._some_zones()}
        outside = self._random.choice(
            (ip_address("10.1.0.1"), ip_address("198.18.0.1"), self._host(connected))
        )
        self._public.append(outside)
        forward = {"destination": str(outside), "forward_to": str(inside)}
        if self._chance(0.6):
            forward["forward_to"] += f":{self._random.choice(PORTS)}"
            forward["service"] = [self._port_service() for _ in range(self._random.randint(1, 3))]
        elif self._chance(0.6):
            forward["service"] = self._members("services", self._service)
        if self._chance(0.4):
            forward["from"] = self._some_zones()
        return forward

    def probes(self, count):
        probes = []
        while len(probes) < count:
            probe = self._probe(len(probes) + 1)
            ends = (probe.source, probe.destination)
            if (
                ends[0] != ends[1]
                and ends[0] not in self._own
                and not any(map(self._special, ends))
            ):
                probes.append(probe)
        return probes

    def _special(self, address):
        """Linux takes a network's broadcast and subnet-router addresses as its own."""
        return any(
            address in (network[0], network[-1])
            for name in self._routed
            for own in self.policy["interfaces"][name]["addresses"]
            for network in [ip_interface(own).network]
        )

    def _pick(self, version):
        landmarks = [address for address in self._landmarks if address.version == version]
        if self._chance(0.5):
            return self._random.choice(landmarks)
        return self._host([network for network in self._networks if network.version == version])

    def _probe(self, number):
        version = 6 if self._chance(0.3) else 4
        source, destination = self._pick(version), self._pick(version)
        if version == 4 and self._public and self._chance(0.3):
            destination = self._random.choice(self._public)
        elif self._chance(0.1):
            destination = self._random.choice(sorted(a for a in self._own if a.version == version))
        interface = self._home_of(source) if self._chance(0.75) else None
        interface = interface or self._random.choice(list(self.policy["interfaces"]))
        protocol = self._random.choice((6, 6, 6, 17, 17, 17, 1, 1, 47, 50, 253))
        ports = [self._random.choice(sorted(self._edges)) for _ in range(2)]
        if protocol == 1 and version == 6:
            protocol, ports[1] = 58, 128
        elif protocol == 1:
            ports[1] = self._random.choice((8, 8, 13))
        elif protocol not in (6, 17):
            ports = [0, 0]
        return Probe(number, interface, protocol, source, destination, *ports)

    def _home_of(self, address):
        """An interface where the address is likely to pass the check against spoofing."""
        for name in self._routed:
            for own in self.policy["interfaces"][name]["addresses"]:
                if address in ip_interface(own).network:
                    return name
        return next(self.ways_to(address), None)

    def ways_to(self, address):
        """The interface of each static route to the address, from the best to a blackhole."""
        routes = [r for r in enabled(self.policy["routes"]) if address in ip_network(r["to"])]
        for route in sorted(routes, key=lambda r: (-ip_network(r["to"]).prefixlen, r["metric"])):
            if "blackhole" in route:
                return
            yield self._home_of(ip_address(route["via"]))


_MARK = b"probe#"


def _checksum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    return struct.pack("!H", 0xFFFF - total % 0xFFFF)


def sender_mac(probe):
    return b"\x02\xaa\x00\x00" + probe.number.to_bytes(2)


def frame(probe, destination_mac):
    """Built by hand, since Scapy would take minutes over 100,000 of them."""
    payload = (_MARK + probe.number.to_bytes(2)).ljust(32, b"\0")
    ports = struct.pack("!HH", probe.source_port, probe.destination_port)
    addresses = probe.source.packed + probe.destination.packed
    if probe.protocol == 6:
        before, after = ports + struct.pack("!IIBBH", 1, 0, 0x50, 0x02, 65535), bytes(2) + payload
    elif probe.protocol == 17:
        before, after = ports + struct.pack("!H", 8 + len(payload)), payload
    elif probe.protocol in (1, 58):
        before, after = bytes((probe.destination_port, 0)), ports[:2] + bytes(2) + payload
    else:
        before, after = bytes(4), payload
    length = len(before) + 2 + len(after)
    pseudo = b"" if probe.protocol == 1 else addresses + struct.pack("!HH", probe.protocol, length)
    body = before + _checksum(pseudo + before + after) + after
    if probe.source.version == 6:
        header = b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, length, probe.protocol, 64) + addresses
    else:
        start = struct.pack("!BBHHHBB", 0x45, 0, 20 + length, probe.number, 0, 64, probe.protocol)
        header = b"\x08\x00" + start + _checksum(start + addresses) + addresses
    return destination_mac + sender_mac(probe) + header + body


class Seen(NamedTuple):
    interface: str
    source: object
    destination: object
    destination_port: int | None


def read_forwarded(interface, data):
    """The number of the probe that a frame is, and how it looks now. None for other frames."""
    if data[12:14] == b"\x08\x00":
        protocol, source, destination, body = data[23], data[26:30], data[30:34], data[34:]
    elif data[12:14] == b"\x86\xdd":
        protocol, source, destination, body = data[20], data[22:38], data[38:54], data[54:]
    else:
        return None
    mark = re.search(_MARK + b"(..)", body[:28], re.DOTALL)
    if mark is None:  # an ICMP error quotes it further in
        return None
    if (protocol, body[0]) in ((1, 0), (58, 129)):  # the firewall's own answer to a ping
        return None
    port = int.from_bytes(body[2:4]) if protocol in (6, 17) else None
    return int.from_bytes(mark[1]), Seen(
        interface, ip_address(source), ip_address(destination), port
    )
