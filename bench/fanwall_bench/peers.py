"""The peers: what a user would run in fanwall's place, with the same hosts and rules."""

from collections.abc import Iterator
from contextlib import contextmanager

from fanwall.flows import ip
from fanwall_bench.testbed import Testbed
from fanwall_lab.firewall import switch_interface
from fanwall_lab.network import Network
from fanwall_lab.plain import PlainSuricata, bump_in_the_wire, plain_suricata
from fanwall_lab.processes import require

OURS, NFTABLES = "fanwall", "nftables"
AF_PACKET, NFQUEUE = "Suricata on AF_PACKET", "Suricata on NFQUEUE"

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


def make_linux_router(network: Network, ruleset: str) -> None:
    """Puts Linux in the firewall's place, with the policy's IPv4 addresses and routes."""
    require("nft")
    middle, policy = network.middle.namespace, network.settings.policy
    for own in policy.interfaces.values():
        middle.run("ip", "address", "add", str(own.addresses[0]), "dev", switch_interface(own.port))
    for route in policy.routes:
        if route.gateway:
            prefix = f"{ip(4, route.range[0])}/{route.length}"
            middle.run("ip", "route", "add", prefix, "via", str(ip(4, route.gateway)))
    middle.run("nft", "-f", "-", stdin=ruleset)
    middle.sysctl("ipv4/ip_forward", 1)


@contextmanager
def nftables(testbed: Testbed) -> Iterator[Network]:
    """Linux as a router with conntrack and NAT. It inspects nothing."""
    with testbed.network() as network:
        make_linux_router(network, NAT_RULESET)
        yield network


@contextmanager
def queued_suricata(testbed: Testbed, workers: int = 1) -> Iterator[PlainSuricata]:
    """Suricata behind nftables, with a queue for each worker. Linux hashes flows to the queues."""
    require("iptables-nft")
    with nftables(testbed) as network:
        # Not every kernel has nftables' own `queue` statement.
        queues = ("--queue-balance", f"0:{workers - 1}") if workers > 1 else ("--queue-num", "0")
        network.middle.run("iptables-nft", "--append", "FORWARD", "--jump", "NFQUEUE", *queues)
        options = [word for queue in range(workers) for word in ("-q", queue)]
        with plain_suricata(network, [*options, "--set", "nfq.batchcount=20"]) as peer:
            yield peer


@contextmanager
def inline_suricata(testbed: Testbed, workers: int = 1) -> Iterator[PlainSuricata]:
    """Suricata as a bump in the wire, with no firewall. Linux hashes flows to the workers."""
    with testbed.network() as network, bump_in_the_wire(network, workers) as peer:
        yield peer
