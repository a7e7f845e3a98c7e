"""What a user would run in fanwall's place, between the same hosts and with the same rules."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fanwall_bench.testbed import CLIENT, CROWD, SERVER, Testbed
from fanwall_inspect.reference import reference_command
from fanwall_lab.caps import Caps
from fanwall_lab.firewall import switch_interface
from fanwall_lab.network import Network
from fanwall_lab.processes import Command, Process, require, threads

AF_PACKET, NFQUEUE, NFTABLES = "Suricata on AF_PACKET", "Suricata on NFQUEUE", "nftables"

_LOAD_SECONDS = 600
_WORKER = re.compile(r"W(?:-NFQ)?#(\d+)")
NAT_RULESET = f"""
table ip firewall {{
    chain forward {{
        type filter hook forward priority 0; policy drop;
        ct state established,related accept
        iif {switch_interface(1)} accept
    }}
    chain translate {{
        type nat hook postrouting priority 100;
        oif {switch_interface(2)} masquerade
    }}
}}
"""


@dataclass(frozen=True)
class Peer:
    network: Network
    suricata: Process


@contextmanager
def nftables(testbed: Testbed) -> Iterator[Network]:
    """Linux as a router with conntrack and NAT. It inspects nothing."""
    require("nft")
    with testbed.network() as network:
        middle = network.middle.namespace
        for own in network.settings.policy.interfaces.values():
            middle.run(
                "ip", "address", "add", str(own.addresses[0]), "dev", switch_interface(own.port)
            )
        middle.run("ip", "route", "add", str(CROWD), "via", network.hosts[CLIENT].address())
        middle.run("nft", "-f", "-", stdin=NAT_RULESET)
        middle.sysctl("ipv4/ip_forward", 1)
        yield network


@contextmanager
def queued_suricata(testbed: Testbed, workers: int = 1) -> Iterator[Peer]:
    """Suricata behind nftables, with a queue for each worker. Linux hashes flows to the queues."""
    require("iptables-nft")
    with nftables(testbed) as network:
        # Not every kernel has nftables' own `queue` statement.
        queues = ("--queue-balance", f"0:{workers - 1}") if workers > 1 else ("--queue-num", "0")
        network.middle.run("iptables-nft", "--append", "FORWARD", "--jump", "NFQUEUE", *queues)
        options = [word for queue in range(workers) for word in ("-q", queue)]
        with _suricata(testbed, network, [*options, "--set", "nfq.batchcount=20"]) as peer:
            yield peer


@contextmanager
def inline_suricata(testbed: Testbed, workers: int = 1) -> Iterator[Peer]:
    """Suricata as a bump in the wire, with no firewall. Linux hashes flows to the workers."""
    with testbed.network() as network:
        # With no router between them, each host answers for the other's.
        for host, other in ((CLIENT, SERVER), (SERVER, CLIENT)):
            (router,) = network.hosts[other].plan.routers
            network.hosts[host].run("ip", "address", "add", str(router), "dev", "lo")
        near, far = map(switch_interface, network.settings.policy.port_mtus)
        sides = [
            {"interface": own, "copy-iface": other, "copy-mode": "ips", "cluster-id": number}
            | {"threads": workers, "cluster-type": "cluster_flow", "use-mmap": True}
            | {"defrag": False}
            for number, (own, other) in enumerate([(near, far), (far, near)], 1)
        ]
        capture = network.directory / "capture.yaml"
        capture.write_text(f"%YAML 1.1\n---\n{json.dumps({'af-packet': sides})}\n")
        beyond_the_cores = "--set", f"threading.detect-thread-ratio={workers}"
        options: Command = ["--include", capture, "--af-packet", *beyond_the_cores]
        with _suricata(testbed, network, options) as peer:
            yield peer


@contextmanager
def _suricata(testbed: Testbed, network: Network, options: Command) -> Iterator[Peer]:
    """Each worker gets a server's cap. Unlike a server's, its housekeeping threads run free."""
    testbed.progress("waiting for plain Suricata")
    command = reference_command([testbed.signatures], network.directory)
    with (
        Caps() as caps,
        network.middle.spawn("suricata", [*command, *options, "--runmode", "workers"]) as suricata,
    ):
        suricata.wait_for_output("Engine started", _LOAD_SECONDS)
        try:
            for thread, name in threads(suricata.pid).items():
                if testbed.server_cpu and (worker := _WORKER.match(name)):
                    caps.set(worker[1], testbed.server_cpu)
                    caps.add_thread(worker[1], thread)
            if testbed.server_cpu and not caps.groups:
                raise suricata.failure("has no worker to cap")
            yield Peer(network, suricata)
        finally:
            caps.lift()
