"""The devices under test, each between two veths: fanwall, or Linux with nftables."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from scapy.layers.l2 import ARP, Ether

from fanwall.errors import FanwallError
from fanwall.flows import Flow
from fanwall.policy import Policy, parse_policy
from fanwall_bench.forwarding import workload
from fanwall_bench.forwarding.workload import CLIENT, SERVER
from fanwall_lab.firewall import Firewall, Settings, switch_interface
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.processes import require
from fanwall_lab.rig import bare_end, rig
from fanwall_lab.switches import SwitchKind
from fanwall_replay.cables import Cables

_WAIT_SECONDS = 30
_GATEWAY_MAC = "02:00:00:00:00:01"
MODERATION_MICROSECONDS = 50
# This script mounts /sys anew, since /sys shows the network namespace of whoever mounted it.
_TUNE_RECEIVING = f"""
mount -t sysfs sysfs /sys
cd "/sys/class/net/$1"
echo "$2" > queues/rx-0/rps_cpus
echo {1000 * MODERATION_MICROSECONDS} > gro_flush_timeout
echo 2 > napi_defer_hard_irqs
"""


@dataclass(frozen=True)
class Device:
    namespace: Namespace
    policy: Policy
    ports: Mapping[int, socket.socket]

    def frame(self, flow: Flow, size: int = workload.SHORTEST) -> bytes:
        return workload.frame(self.policy.interfaces[CLIENT], flow, size)

    def send_gateway_arp(self) -> None:
        """Sends an ARP request from the gateway, since the firewall forgets silent neighbours."""
        asking = ARP(hwsrc=_GATEWAY_MAC, psrc=workload.GATEWAY, pdst=workload.OUTSIDE_ADDRESS)
        with self.namespace.packet_socket(bare_end(self.policy.interfaces[SERVER].port)) as cable:
            cable.send(bytes(Ether(src=_GATEWAY_MAC, dst="ff:ff:ff:ff:ff:ff") / asking))

    def receive_on(self, core: int | None) -> None:
        """Has the kernel take the client's frames on `core`, or with None on the sender's.

        The frames come in batches, as from a NIC that moderates its interrupts. Otherwise each
        would interrupt the other core, at a cost that no NIC has and that varies from run to run.
        """
        words, bit = divmod(core or 0, 32)
        mask = "0" if core is None else f"{1 << bit:x}" + ",00000000" * words
        interface = switch_interface(self.policy.interfaces[CLIENT].port)
        self.namespace.run("ethtool", "-K", interface, "gro", "on")  # batching needs GRO
        script = ("sh", "-e", "-c", _TUNE_RECEIVING, "sh", interface, mask)
        self.namespace.run("unshare", "--mount", *script)

    def open(self, flows: Sequence[Flow], window: int) -> None:
        """Sends a packet of each flow and a reply, which conntrack needs to establish it."""
        with ExitStack() as stack:
            never_woken = os.eventfd(0)
            stack.callback(os.close, never_woken)
            cables = Cables(self.policy, self.ports, never_woken)
            # Few packets can wait for ARP, so each host's first flow is opened on its own.
            self._exchange(cables, flows[: workload.HOSTS], 1)
            self._exchange(cables, flows[workload.HOSTS :], window)

    def _exchange(self, cables: Cables, flows: Sequence[Flow], window: int) -> None:
        client, server = (self.policy.interfaces[name].port for name in (CLIENT, SERVER))
        sent = answered = 0
        deadline = time.monotonic() + _WAIT_SECONDS
        while answered < len(flows):
            for flow in flows[sent : answered + window]:
                cables.send(client, self.frame(flow))
                sent += 1
            for interface, frame, _ in cables.receive(1):
                if interface.name == SERVER:
                    cables.send(server, workload.reply(frame))
                else:
                    answered += 1
                    deadline = time.monotonic() + _WAIT_SECONDS
            if time.monotonic() > deadline:
                raise FanwallError(f"only {answered:,} of {len(flows):,} sessions opened")


@contextmanager
def fanwall(
    switch: SwitchKind, policy: str, switch_options: tuple[str, ...] = ()
) -> Iterator[tuple[Device, Firewall]]:
    with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
        (file := Path(directory, "policy.yaml")).write_text(policy)
        settings = Settings(policy_file=file, switch=switch, switch_options=switch_options)
        with rig(settings, Path(directory)) as running:
            firewall = running.firewall
            yield Device(firewall.namespace, settings.policy, running.ports), firewall


def _ruleset(*, many_rules: bool) -> str:
    """A tuned ruleset: established sessions skip the rules, and a verdict map indexes them."""
    objects, rules = workload.other_rules(many_rules=many_rules)
    chains, jumps = [], set()
    for rule in rules:
        chain, verdict = f"{rule.protocol}_{rule.port}", "accept" if rule.allows else "drop"
        tests = "".join(f"ip daddr {objects[each]} {verdict}; " for each in rule.objects)
        chains.append(f"chain {chain} {{ {tests}}}; ")
        jumps.add(f"{rule.protocol} . {rule.port} : jump {chain}")
    others = f"meta l4proto . th dport vmap {{ {', '.join(sorted(jumps))} }}" if rules else ""
    inside = f"iif {switch_interface(1)} ip saddr {workload.CLIENTS}"
    return f"""
table ip firewall {{
    {"".join(chains)}
    chain forward {{
        type filter hook forward priority 0; policy drop;
        ct state established accept
        {others}
        {inside} meta l4proto {{ tcp, udp }} th dport {workload.ALLOWED_PORT} accept
    }}
    chain translate {{
        type nat hook postrouting priority 100;
        oif {switch_interface(2)} masquerade
    }}
}}
"""


@contextmanager
def nftables(*, many_rules: bool = False) -> Iterator[Device]:
    require("nft")
    policy = parse_policy(workload.policy(many_rules=False))
    with ExitStack() as stack:
        namespace = stack.enter_context(Namespace.create())
        ports = {}
        for interface in policy.interfaces.values():
            name, far = switch_interface(interface.port), bare_end(interface.port)
            add_veth(namespace, name, namespace, far)
            namespace.run("ip", "link", "set", name, "address", interface.mac.to_bytes(6).hex(":"))
            namespace.run("ip", "address", "add", str(interface.addresses[0]), "dev", name)
            namespace.run("ip", "link", "set", far, "arp", "off")
            ports[interface.port] = stack.enter_context(namespace.packet_socket(far))
        namespace.run("ip", "route", "add", "default", "via", workload.GATEWAY)
        neighbour = (workload.GATEWAY, "lladdr", _GATEWAY_MAC, "dev", switch_interface(2))
        namespace.run("ip", "neighbour", "add", *neighbour)
        namespace.run("nft", "-f", "-", stdin=_ruleset(many_rules=many_rules))
        namespace.sysctl("ipv4/ip_forward", 1)
        namespace.sysctl("netfilter/nf_conntrack_checksum", 0)  # as on the express path
        namespace.sysctl("netfilter/nf_conntrack_udp_timeout", 86400)
        namespace.sysctl("netfilter/nf_conntrack_udp_timeout_stream", 86400)
        yield Device(namespace, policy, ports)
