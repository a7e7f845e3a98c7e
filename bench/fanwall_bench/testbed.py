"""The lab that benchmarks run in: a client, a server, and every session between them inspected."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.lab import Lab, running_firewall
from fanwall_lab.network import Network, running_network
from fanwall_lab.switches import SwitchKind
from fanwall_lab.topology import LabSettings

CLIENT, SERVER = "client", "server"

Progress = Callable[[str], None]

_WITH_NAT = """
interfaces:
  client: {port: 1, zone: inside, addresses: [10.0.1.1/24]}
  server: {port: 2, zone: outside, addresses: [198.51.100.1/24]}
nat:
  - {from: inside, to: outside, masquerade: true}
"""
_WIRE = """
interfaces:
  client: {port: 1, zone: inside, wire_to: server}
  server: {port: 2, zone: outside}
"""
_INSPECTED = """
rules:
  - {name: everything, from: inside, action: inspect}
inspection:
  servers:
    ids1: {port: 11}
"""


@dataclass(frozen=True, kw_only=True)
class Testbed:
    switch: SwitchKind
    signatures: Path = LAB_RULES
    server_cpu: float | None = None
    mtu: int = 1500
    round_trip: float = 0  # seconds to add
    congestion_control: str = "cubic"  # Linux's own default, whatever this machine's is
    wire: bool = False  # in place of routing with NAT
    progress: Progress = lambda text: None

    @contextmanager
    def network(self, servers: int = 0, spread: str = "auto") -> Iterator[Network]:
        """Hosts and cables, for fanwall or for a peer to go between."""
        with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
            policy = Path(directory, "testbed.yaml")
            policy.write_text(f"mtu: {self.mtu}{_WIRE if self.wire else _WITH_NAT}{_INSPECTED}")
            settings = LabSettings(
                policy_file=policy,
                switch=self.switch,
                servers=servers,
                signatures=self.signatures,
                spread=spread,
                server_cpu=self.server_cpu,
                congestion_control=self.congestion_control,
                delays={SERVER: self.round_trip / 2},
            )
            with running_network(settings, Path(directory)) as network:
                yield network

    @contextmanager
    def lab(self, servers: int, spread: str = "auto") -> Iterator[Lab]:
        def report(late: list[str]) -> None:
            self.progress(f"waiting for {', '.join(late)}")

        with self.network(servers, spread) as network, running_firewall(network, report) as lab:
            yield lab
