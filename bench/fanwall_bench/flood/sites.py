"""The site under attack, behind fanwall or behind nftables with SYNPROXY."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanwall_bench.control.callers import CLIENTS, INSIDE_ROUTER, Callers
from fanwall_bench.control.site import WINDOWS
from fanwall_bench.flood.visitors import Visitors
from fanwall_bench.forwarding import workload
from fanwall_bench.forwarding.workload import CLIENT, SERVER
from fanwall_bench.peers import make_linux_router
from fanwall_bench.testbed import Testbed
from fanwall_lab.caps import Caps
from fanwall_lab.firewall import Firewall, switch_interface
from fanwall_lab.lab import running_firewall
from fanwall_lab.network import Network, running_network
from fanwall_lab.nodes import HOST_INTERFACE
from fanwall_lab.topology import LabSettings
from fanwall_lab.web import start_origin

WAN, DMZ = "wan", "dmz"
WEB_SERVER = "192.0.2.2", 80

# The flooded zone has its default limits. The other has none, so that its rate is the firewall's.
_POLICY = f"""
interfaces:
  {CLIENT}: {{port: 1, zone: inside, addresses: [{workload.CLIENT_NETWORK}]}}
  {SERVER}: {{port: 2, zone: campus, addresses: [{workload.OUTSIDE_ADDRESS}/24]}}
  {WAN}: {{port: 3, zone: outside, addresses: [203.0.113.1/24]}}
  {DMZ}: {{port: 4, zone: dmz, addresses: [192.0.2.1/24]}}
routes:
  - {{to: 0.0.0.0/0, via: 203.0.113.2}}
  - {{to: 100.64.0.0/10, via: {workload.GATEWAY}}}
  - {{to: {CLIENTS}, via: {INSIDE_ROUTER}}}
zones:
  inside: {{new_sessions: 999999}}
rules:
  - {{name: web, from: outside, destination: {WEB_SERVER[0]}, service: tcp/80, action: inspect}}
  - {{name: campus, from: inside, to: campus, action: allow}}
inspection:
  servers:
    ids1: {{port: 11}}
"""
_TO_WEB_SERVER = f"iif {switch_interface(3)} ip daddr {WEB_SERVER[0]} tcp dport 80"
_SYNPROXY = f"""
table ip firewall {{
    chain untrack {{
        type filter hook prerouting priority raw;
        {_TO_WEB_SERVER} tcp flags & (syn | ack) == syn notrack
    }}
    chain forward {{
        type filter hook forward priority 0; policy drop;
        ct state established,related accept
        {_TO_WEB_SERVER} ct state invalid,untracked synproxy mss 1460 wscale 7 timestamp sack-perm
        iif {switch_interface(1)} oif {switch_interface(2)} ct state new accept
    }}
}}
"""
_CONNTRACK = {
    "tcp_loose": 0,  # SYNPROXY needs this
    "tcp_timeout_established": 5,  # or the other zone would fill the table
    "checksum": 0,  # as on the express path
}


@dataclass(frozen=True)
class Site:
    network: Network
    firewall: Firewall | None  # None for nftables
    visitors: Visitors
    callers: Callers  # of the other zone
    web_cable: socket.socket  # receives what the web server does
    caps: Caps


def _start_synproxy(network: Network) -> None:
    middle = network.middle.namespace
    for own in network.settings.policy.interfaces.values():  # where generated frames are sent
        mac = own.mac.to_bytes(6).hex(":")
        middle.run("ip", "link", "set", switch_interface(own.port), "address", mac)
    make_linux_router(network, _SYNPROXY)
    for name, value in _CONNTRACK.items():
        middle.sysctl(f"netfilter/nf_conntrack_{name}", value)


@contextmanager
def site(testbed: Testbed, *, synproxy: bool) -> Iterator[Site]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fanwall-")))
        (file := directory / "policy.yaml").write_text(_POLICY)
        settings = LabSettings(
            policy_file=file,
            switch=testbed.switch,
            signatures=testbed.signatures,
            congestion_control=testbed.congestion_control,
        )
        caps = stack.enter_context(Caps())
        network = stack.enter_context(running_network(settings, directory))
        firewall = None
        if synproxy:
            _start_synproxy(network)
        else:
            firewall = stack.enter_context(running_firewall(network)).firewall
        start_origin(network.hosts[DMZ])
        cables = {
            name: stack.enter_context(network.hosts[name].namespace.packet_socket(HOST_INTERFACE))
            for name in (CLIENT, SERVER, DMZ)
        }
        ports = {settings.policy.interfaces[name].port: cables[name] for name in (CLIENT, SERVER)}
        callers = Callers(settings.policy, ports, WINDOWS[testbed.switch])
        yield Site(network, firewall, Visitors(network.hosts[WAN]), callers, cables[DMZ], caps)
