"""A lab's Mininet network: its nodes and links, before any firewall runs in it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mininet.net import Mininet

from fanwall.errors import FanwallError
from fanwall.policy.model import Interface, Server
from fanwall_lab import cable, capture
from fanwall_lab.entering import require_root
from fanwall_lab.firewall import switch_interface
from fanwall_lab.interrupts import uninterrupted
from fanwall_lab.namespaces import Namespace
from fanwall_lab.nodes import Box, Host, spare_host_sysctls
from fanwall_lab.processes import require
from fanwall_lab.topology import (
    PAIR_INTERFACE,
    SEGMENT_HOSTS,
    SEGMENT_MEMBERS,
    TRUNK_INTERFACE,
    LabSettings,
    LabTopo,
)


def check_machine() -> None:
    require_root()
    require("mnexec", "ifconfig", "ip", "ethtool", "nsenter", "setpriv")
    # Try a namespace first, since Mininet waits for ever for a node that cannot start.
    Namespace.create().close()


class Network:
    """Starts and stops a Mininet built from a LabTopo. Its files go to `directory`."""

    def __init__(self, net: Mininet, directory: Path) -> None:
        self.net = net
        self.topo: LabTopo = net.topo
        self.settings = self.topo.settings
        self.directory = directory.absolute()

    @property
    def hosts(self) -> dict[str, Host]:
        return {host.name: host for host in self.net.hosts}

    @property
    def middle(self) -> Box:
        """The node that the (first) firewall runs in, with switch_interface() for each port."""
        box: Box = self.net[self.topo.firewall]
        return box

    def start(self) -> None:
        if not self.net.built:
            with uninterrupted():
                self.net.build()
        self.directory.mkdir(parents=True, exist_ok=True)
        for node in self.net.values():
            node.logs = self.directory / "nodes" / node.name
        self._prepare_links()
        if self.settings.members:
            self._bridge_segments()
            self._address_machines()
        self._name_hosts()
        self._start_cables()
        if self.settings.pcap:
            self._record_ports(self.settings.pcap)

    def stop(self) -> None:
        with uninterrupted():
            for node in self.net.values():
                node.terminate()

    def _prepare_links(self) -> None:
        for link in self.net.links:
            for end in (link.intf1, link.intf2):
                end.node.namespace.bring_up(end.name, end.params["mtu"])
                end.node.keep_order(end.name)
            if link.intf2.node.name in self.hosts and self.settings.threaded_receiving:
                link.intf2.node.receive_in_thread(link.intf2.name)

    def _bridge_segments(self) -> None:
        lines = ["link add name bridge up type bridge mcast_snooping 0"]
        lines += [f"link set dev {end} master bridge" for end in (SEGMENT_HOSTS, *SEGMENT_MEMBERS)]
        for node in self.topo.segments.values():
            namespace = self.net[node].namespace
            namespace.run("ip", "-batch", "-", stdin="\n".join(lines) + "\n")
            for table in ("ip", "ip6", "arp"):  # or netfilter would drop malformed packets here
                with suppress(FileNotFoundError):
                    namespace.sysctl(f"bridge/bridge-nf-call-{table}tables", 0)

    def _address_machines(self) -> None:
        addresses = list(self.settings.members.values())
        ends = zip(self.topo.machines.values(), addresses, reversed(addresses), strict=True)
        for machine, own, peer in ends:
            namespace = self.net[machine.node].namespace
            if own.version == 6:
                namespace.sysctl(f"ipv6/conf/{PAIR_INTERFACE}/accept_dad", 0)
                namespace.sysctl(f"ipv6/conf/{PAIR_INTERFACE}/disable_ipv6", 0)
            namespace.run("ip", "address", "add", str(own), "dev", PAIR_INTERFACE)
            namespace.run("ip", "route", "add", str(peer), "dev", PAIR_INTERFACE)

    def _name_hosts(self) -> None:
        """Gives hosts an /etc/hosts with each other's names, and a resolver that fails at once."""
        names = ["127.0.0.1 localhost", "::1 localhost"] + [
            f"{host.address(version)} {name}"
            for name, host in self.hosts.items()
            for version in sorted({address.version for address in host.plan.addresses})
        ]
        files = {"/etc/hosts": "\n".join(names), "/etc/resolv.conf": "nameserver 127.0.0.1"}
        copies = {target: self.directory / Path(target).name for target in files}
        for target, text in files.items():
            copies[target].write_text(text + "\n")
        for host in self.hosts.values():
            host.replace_files(copies)

    def _start_cables(self) -> None:
        for plan in self.topo.cables:
            command = cable.command(TRUNK_INTERFACE, plan.ends, plan.delay, plan.loss)
            self.net[plan.node].spawn("cable", command).wait_for_output(cable.READY)

    def _record_ports(self, directory: Path) -> None:
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FanwallError(f"cannot make {directory}: {error.strerror}") from error
        policy, at_once = self.settings.policy, ("--immediate-mode", "--packet-buffered")
        users: list[Interface | Server] = [*policy.interfaces.values(), *policy.servers]
        for member, machine in self.topo.machines.items():
            prefix = f"{member}-" if self.settings.members else ""
            for port in policy.port_mtus:
                names = "+".join(user.name for user in users if user.port == port)
                file = directory / f"{prefix}{names}.pcap"
                command = capture.tcpdump(switch_interface(port), file, *at_once)
                self.net[machine.node].spawn("tcpdump", command).wait_for_output(capture.LISTENING)


@contextmanager
def running_network(settings: LabSettings, directory: Path) -> Iterator[Network]:
    topo = LabTopo(settings)
    check_machine()
    spare_host_sysctls()
    network = Network(Mininet(topo=topo, controller=None, build=False), directory)
    try:
        network.start()
        yield network
    finally:
        network.stop()
