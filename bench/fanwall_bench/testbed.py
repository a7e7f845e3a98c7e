"""The lab that benchmarks run in: clients behind NAT, a server, and their sessions inspected."""

import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from ipaddress import IPv4Network
from pathlib import Path

from fanwall_bench.rounds import Progress
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.lab import Lab, running_firewall
from fanwall_lab.network import Network, running_network
from fanwall_lab.nodes import HOST_INTERFACE
from fanwall_lab.switches import SwitchKind
from fanwall_lab.topology import LabSettings

CLIENT, SERVER = "client", "server"
CROWD = IPv4Network("10.1.0.0/16")  # the client host can send from any of these addresses
EXPRESS_PORT = 7  # the only TCP port that the policy allows without inspection

_TIMEOUT_SECONDS = 30
_POLICY = f"""
interfaces:
  {CLIENT}: {{port: 1, zone: inside, addresses: [10.0.1.1/24]}}
  {SERVER}: {{port: 2, zone: outside, addresses: [198.51.100.1/24]}}
routes:
  - {{to: {CROWD}, via: 10.0.1.2}}
nat:
  - {{from: inside, to: outside, masquerade: true}}
zones:
  inside: {{sessions: 999999, sessions_per_source: 999999,
           new_sessions: 999999, new_sessions_per_source: 999999}}
rules:
  - {{name: express, from: inside, service: tcp/{EXPRESS_PORT}, action: allow}}
  - {{name: everything, from: inside, action: inspect}}
inspection:
  servers:
    ids1: {{port: 11}}
"""


@dataclass(frozen=True, kw_only=True)
class Testbed:
    switch: SwitchKind
    signatures: Path = LAB_RULES
    server_cpu: float | None = None
    pair: bool = False
    mtu: int = 1500
    round_trip: float = 0  # seconds of added delay
    congestion_control: str = "cubic"  # Linux's own default, whatever this machine's is
    progress: Progress = lambda text: None

    def write_policy(self, directory: Path) -> Path:
        (file := directory / "testbed.yaml").write_text(f"mtu: {self.mtu}{_POLICY}")
        return file

    @contextmanager
    def network(self, servers: int = 0, spread: str = "auto") -> Iterator[Network]:
        """The hosts and links, with nothing yet in the firewall's place."""
        with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
            settings = LabSettings(
                policy_file=self.write_policy(Path(directory)),
                switch=self.switch,
                servers=servers,
                pair=self.pair,
                signatures=self.signatures,
                spread=spread,
                server_cpu=self.server_cpu,
                congestion_control=self.congestion_control,
                threaded_receiving=True,
                delays={SERVER: self.round_trip / 2},
            )
            with running_network(settings, Path(directory)) as network:
                network.hosts[CLIENT].run("ip", "route", "add", "local", str(CROWD), "dev", "lo")
                yield network

    @contextmanager
    def lab(self, servers: int, spread: str = "auto") -> Iterator[Lab]:
        def report(late: list[str]) -> None:
            self.progress(f"waiting for {', '.join(late)}")

        with self.network(servers, spread) as network, running_firewall(network, report) as lab:
            yield lab


@contextmanager
def connection(network: Network, port: int) -> Iterator[tuple[socket.socket, socket.socket, float]]:
    """Yields a new TCP connection's client end, its server end, and the handshake's seconds."""
    with network.hosts[SERVER].namespace.entered():
        listener = socket.create_server(("", port))
    with network.hosts[CLIENT].namespace.entered():
        client = socket.socket()
    with listener, client:
        for each in (listener, client):
            each.settimeout(_TIMEOUT_SECONDS)
        address = network.hosts[SERVER].address(), port
        start = time.perf_counter()
        client.connect(address)
        handshake = time.perf_counter() - start
        with listener.accept()[0] as server:
            server.settimeout(_TIMEOUT_SECONDS)
            yield client, server, handshake


def received_packets(network: Network) -> int:
    """The packets that the server host has received so far."""
    counter = f"/sys/class/net/{HOST_INTERFACE}/statistics/rx_packets"
    return int(network.hosts[SERVER].run("cat", counter))


def set_spread(lab: Lab, spread: str) -> None:
    firewall = lab.firewall
    if firewall.settings.spread != spread:
        firewall.settings = replace(firewall.settings, spread=spread)
        firewall.start_controller()
        firewall.wait_ready()
