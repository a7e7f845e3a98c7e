"""The network of policy.yaml, and the entries that stay in the switch for all tests."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import Template

import ptf

from fanwall.headers import Kind
from fanwall.policy import make_plan, parse_policy
from fanwall.policy.model import Interface
from fanwall.program.entries import entry
from fanwall.program.pipeline import INSERT
from fanwall_controller.inspection.signals import controller_signals, helper_signals, home_signals
from fanwall_controller.p4runtime.replication import write_groups
from harness.packets import ethernet, number
from harness.target import connect

# The cables, in the order of ptf's --interface options.
CABLES = ("lan", "wan", "trunk", "near", "far", "first", "second")

CLIENT, CLIENT6 = "10.0.1.2", "2001:db8:1::2"
SITE, SITE6 = "198.51.100.10", "2001:db8:a::10"
ENDS = ((CLIENT, SITE), (CLIENT6, SITE6))
PUBLIC, WEB, GUEST = "192.0.2.1", "10.0.2.2", "10.0.3.2"
STATELESS_PORT = 7000
TO_HELPERS = (Kind.ORDER, Kind.RECALL, Kind.ASK)
FROM_HELPERS = (Kind.RECORDS, Kind.FORWARD, Kind.DONE, Kind.ANSWER, Kind.GO)
FROM_SERVERS = (
    *(Kind.RELEASE, Kind.SET_FLAGS, Kind.HEARTBEAT, Kind.ALERTS, Kind.HELPER_RELEASE),
    *(Kind.COOKIE, Kind.PROVEN),
    *TO_HELPERS,
    *FROM_HELPERS,
)

_NEIGHBOURS = (("lan", CLIENT), ("lan", CLIENT6), ("dmz", WEB), ("guest", GUEST))


@dataclass(frozen=True)
class Link:
    """An interface, and the one neighbour on it."""

    interface: Interface

    @property
    def port(self):
        return self.interface.port

    @property
    def neighbour_mac(self):
        return 0x0A0000000000 | self.interface.id

    def frame(self, packet, dst=None, vlan=None):
        """The packet in a frame from the neighbour to the firewall."""
        vlan = self.interface.vlan if vlan is None else vlan
        return ethernet(dst or self.interface.mac, self.neighbour_mac, vlan, packet)

    def delivery(self, packet):
        """The packet in a frame that the firewall routes to the neighbour."""
        return ethernet(self.neighbour_mac, self.interface.mac, self.interface.vlan, packet)


class Network:
    def __init__(self, target):
        ports = [port for _, port, _ in ptf.config["interfaces"]]
        if len(ports) != len(CABLES):
            raise ValueError(f"give one --interface PORT@NAME for each of {', '.join(CABLES)}")
        self.target = target
        self._cabling = dict(zip(CABLES, ports, strict=True))
        self.policy = self.read_policy()
        self.plan = make_plan(self.policy)
        self.links = {name: Link(found) for name, found in self.policy.interfaces.items()}
        target.write(INSERT, [*self.plan.entries, *self._neighbours(), *self._signals()])
        target.run(write_groups(target.switch, self.policy.servers, target.cpu_port))

    def read_policy(self, edit=str):
        path = Path(__file__).with_name("policy.yaml")
        text = Template(path.read_text()).substitute(self._cabling)
        return parse_policy(edit(text), path.name, path.parent)

    def _neighbours(self):
        for name, address in _NEIGHBOURS:
            link = self.links[name]
            key = {"interface": link.interface.id, "address": number(address)}
            table = "neighbours6" if ":" in address else "neighbours4"
            yield entry(table, key, "address_to", mac=link.neighbour_mac)
        for (interface, _, _), gateway in self.plan.gateways.items():
            mac = Link(self.policy.interfaces_by_id[interface]).neighbour_mac
            yield entry("gateways", {"gateway": gateway}, "address_to", mac=mac)

    def _signals(self):
        yield from controller_signals(self.target.cpu_port)
        for server in self.policy.servers:
            yield from home_signals(server.port, server.id, accepted=True)
            yield from helper_signals(server.port, server.id, accepted=True)


@cache
def build_network():
    return Network(connect())
