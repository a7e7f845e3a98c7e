"""A policy as a Mininet topology: a host on each interface, and a firewall with its servers.

A pair has two of those, and a bridge for each data port, which joins both to the port's hosts.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from mininet.topo import Topo

from fanwall.errors import FanwallError
from fanwall.policy import load_policy
from fanwall_lab.caps import check_share
from fanwall_lab.firewall import LAB_RULES, SERVER_INTERFACE, Settings, switch_interface
from fanwall_lab.layout import Address, plan_hosts
from fanwall_lab.nodes import HOST_INTERFACE, Box, Host
from fanwall_lab.switches import SwitchKind

TRUNK_INTERFACE = "trunk"
PAIR_KEY = "pair.pem"
PAIR_INTERFACE = "pair"  # on each member's machine: the cable to the other
SEGMENT_HOSTS, SEGMENT_MEMBERS = "hosts", ("member0", "member1")  # the ports of a segment's bridge

_MEMBERS = {"a": "169.254.9.1", "b": "169.254.9.2"}  # link-local, so that no policy has them
_PAIR_LINK_MTU = 1500
_LONGEST_DELAY = 10  # seconds


@dataclass(frozen=True, kw_only=True)
class LabSettings(Settings):
    signatures: Path = LAB_RULES
    pair: bool = False  # whether to run two firewalls even if the policy has no `pair`
    server_cpu: float | None = None  # cores, for everything on each server
    pcap: Path | None = None  # a directory for a capture of each switch port
    congestion_control: str | None = None  # of the hosts' TCP; None: this machine's default
    dhcp: bool = False  # whether hosts send from the addresses that DHCP and SLAAC give them
    # Whether hosts and the switch's server ports receive in kernel threads, outside any cap.
    threaded_receiving: bool = False
    # By the name of an interface or a server, for each direction of its cable:
    delays: Mapping[str, float] = field(default_factory=dict)  # seconds
    losses: Mapping[str, float] = field(default_factory=dict)  # share of the frames

    @cached_property
    def members(self) -> dict[str, Address]:
        """The address of each member's machine. Empty unless the lab runs a pair."""
        pair = self.policy.pair
        if self.pair and not pair:
            pair = load_policy(self.policy_file, lab_pair=self.pair_overlay(Path(PAIR_KEY))).pair
        return {member.name: ip_address(member.host) for member in pair.members} if pair else {}

    def pair_overlay(self, key: Path) -> str:
        """What the controllers lay over the policy: the lab's key, and members if it has none."""
        members = {} if self.policy.pair else {"members": _MEMBERS}
        return json.dumps({"key": str(key), **members}, ensure_ascii=False)

    def switch_arguments(self) -> list[str]:
        """Adds --xdp, unless ports are recorded: tcpdump misses frames sent through AF_XDP."""
        use_xdp = self.switch is SwitchKind.EMBEDDED and not self.pcap
        return [*super().switch_arguments(), *(["--xdp"] if use_xdp else [])]

    def check(self) -> None:
        """Refuses bad settings before any part of the lab is started."""
        names = [*self.policy.interfaces, *(server.name for server in self.policy.servers)]
        for name in (*self.delays, *self.losses):
            if name not in names:
                raise FanwallError(f'no interface or server "{name}"; use {", ".join(names)}')
        if not all(0 <= delay <= _LONGEST_DELAY for delay in self.delays.values()):
            raise FanwallError(f"a delay must be from 0 to {_LONGEST_DELAY * 1000} ms")
        if not all(0 <= loss <= 1 for loss in self.losses.values()):
            raise FanwallError("a loss must be from 0 to 100%")
        if len(set(self.members.values())) == 1 or any(
            address.is_loopback for address in self.members.values()
        ):
            raise FanwallError("in a lab each member is a machine; give each an address of its own")
        if self.server_cpu is not None:
            check_share(self.server_cpu)


class End(NamedTuple):
    """The end of a link that is away from the switch."""

    name: str  # of the policy's interface or server there, if any
    node: str
    interface: str
    mtu: int
    vlan: int | None = None


@dataclass(frozen=True)
class Cable:
    node: str
    ends: Mapping[str, int | None]  # each of its interfaces but the trunk, with its VLAN
    delay: float
    loss: float


@dataclass(frozen=True)
class Machine:
    """The nodes of one firewall."""

    node: str
    servers: Mapping[str, str]  # each server's node, by its name in the policy


class LabTopo(Topo):  # type: ignore[misc]
    def build(self, settings: LabSettings) -> None:
        settings.check()
        self.settings = settings
        self.cables: list[Cable] = []
        self.segments: dict[int, str] = {}  # a pair's: the node that bridges each data port
        self.machines: dict[str, Machine] = {}
        policy = settings.policy
        hosts: dict[int, list[End]] = {}
        for plan in plan_hosts(policy):
            self.addHost(
                plan.name,
                cls=Host,
                plan=plan,
                congestion_control=settings.congestion_control,
                dhcp=settings.dhcp,
            )
            own = plan.interface
            end = End(own.name, own.name, HOST_INTERFACE, own.mtu, own.vlan)
            hosts.setdefault(own.port, []).append(end)
        for name in settings.members or ["firewall"]:
            self._add_machine(name)
        self.firewall = next(iter(self.machines.values())).node
        for port, ends in hosts.items():
            if settings.members:
                self._connect(self._add_segment(port), SEGMENT_HOSTS, port, ends)
            else:
                self._connect(self.firewall, switch_interface(port), port, ends)
        if settings.members:
            first, second = (machine.node for machine in self.machines.values())
            self._link(first, PAIR_INTERFACE, End("", second, PAIR_INTERFACE, _PAIR_LINK_MTU))

    def _add_box(self, name: str) -> str:
        while name in self.nodes():
            name += "_"
        self.addSwitch(name, cls=Box)
        return name

    def _add_machine(self, name: str) -> None:
        policy, prefix = self.settings.policy, f"{name}-" if self.settings.members else ""
        servers = {server.name: self._add_box(prefix + server.name) for server in policy.servers}
        machine = self.machines[name] = Machine(self._add_box(name), servers)
        for server in policy.servers:
            mtu = policy.port_mtus[server.port]
            end = End(server.name, servers[server.name], SERVER_INTERFACE, mtu)
            self._connect(machine.node, switch_interface(server.port), server.port, [end])

    def _add_segment(self, port: int) -> str:
        segment = self.segments[port] = self._add_box(f"segment{port}")
        mtu = self.settings.policy.port_mtus[port]
        for machine, interface in zip(self.machines.values(), SEGMENT_MEMBERS, strict=True):
            self._link(machine.node, switch_interface(port), End("", segment, interface, mtu))
        return segment

    def _connect(self, node: str, interface: str, port: int, ends: list[End]) -> None:
        settings = self.settings
        delay = max(settings.delays.get(end.name, 0) for end in ends)
        loss = max(settings.losses.get(end.name, 0) for end in ends)
        if not (delay or loss or any(end.vlan for end in ends)):
            self._link(node, interface, ends[0])
            return
        cable = self._add_box(f"cable{port}")
        self._link(
            node, interface, End("", cable, TRUNK_INTERFACE, settings.policy.port_mtus[port])
        )
        places = {f"vlan{end.vlan}" if end.vlan else "untagged": end for end in ends}
        for place, end in places.items():
            self._link(cable, place, end)
        vlans = {place: end.vlan for place, end in places.items()}
        self.cables.append(Cable(cable, vlans, delay, loss))

    def _link(self, node: str, interface: str, end: End) -> None:
        self.addLink(node, end.node, intfName1=interface, intfName2=end.interface, mtu=end.mtu)
