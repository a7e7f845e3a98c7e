"""A policy as a Mininet topology: the firewall, a host on each interface, and the servers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mininet.topo import Topo

from fanwall.errors import FanwallError
from fanwall_lab.caps import check_share
from fanwall_lab.firewall import LAB_RULES, SERVER_INTERFACE, Settings, switch_interface
from fanwall_lab.layout import plan_hosts
from fanwall_lab.nodes import HOST_INTERFACE, Box, Host
from fanwall_lab.switches import SwitchKind

TRUNK_INTERFACE = "trunk"

_LONGEST_DELAY = 10  # seconds


@dataclass(frozen=True, kw_only=True)
class LabSettings(Settings):
    signatures: Path = LAB_RULES
    server_cpu: float | None = None  # cores, for everything on each server
    pcap: Path | None = None  # a directory for a capture of each switch port
    congestion_control: str | None = None  # of the hosts' TCP; None: this machine's default
    dhcp: bool = False  # whether hosts send from the addresses that DHCP and SLAAC give them
    # Whether hosts and the switch's server ports receive in kernel threads, outside any cap.
    threaded_receiving: bool = False
    # By the name of an interface or a server, for each direction of its cable:
    delays: Mapping[str, float] = field(default_factory=dict)  # seconds
    losses: Mapping[str, float] = field(default_factory=dict)  # share of the frames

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
        if self.server_cpu is not None:
            check_share(self.server_cpu)


class End(NamedTuple):
    """A host's or server's end of a switch port."""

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


class LabTopo(Topo):  # type: ignore[misc]
    def build(self, settings: LabSettings) -> None:
        settings.check()
        self.settings = settings
        self.cables: list[Cable] = []
        self.ends: dict[int, list[End]] = {port: [] for port in settings.policy.port_mtus}
        for plan in plan_hosts(settings.policy):
            self.addHost(
                plan.name,
                cls=Host,
                plan=plan,
                congestion_control=settings.congestion_control,
                dhcp=settings.dhcp,
            )
            own = plan.interface
            self.ends[own.port].append(End(own.name, HOST_INTERFACE, own.mtu, own.vlan))
        for server in settings.policy.servers:
            self.addSwitch(server.name, cls=Box)
            mtu = settings.policy.port_mtus[server.port]
            self.ends[server.port].append(End(server.name, SERVER_INTERFACE, mtu))
        self.firewall = self._add_box("firewall")
        for port, ends in self.ends.items():
            self._connect(port, ends)

    def _add_box(self, name: str) -> str:
        while name in self.nodes():
            name += "_"
        self.addSwitch(name, cls=Box)
        return name

    def _connect(self, port: int, ends: list[End]) -> None:
        settings = self.settings
        delay = max(settings.delays.get(end.node, 0) for end in ends)
        loss = max(settings.losses.get(end.node, 0) for end in ends)
        if not (delay or loss or any(end.vlan for end in ends)):
            self._link(self.firewall, switch_interface(port), ends[0], port)
            return
        cable = self._add_box(f"cable{port}")
        trunk = End(cable, TRUNK_INTERFACE, settings.policy.port_mtus[port])
        self._link(self.firewall, switch_interface(port), trunk, port)
        places = {f"vlan{end.vlan}" if end.vlan else "untagged": end for end in ends}
        for interface, end in places.items():
            self._link(cable, interface, end)
        vlans = {interface: end.vlan for interface, end in places.items()}
        self.cables.append(Cable(cable, vlans, delay, loss))

    def _link(self, node: str, interface: str, end: End, port: int | None = None) -> None:
        self.addLink(
            node, end.node, port1=port, intfName1=interface, intfName2=end.interface, mtu=end.mtu
        )
