"""A running lab: a firewall among real Linux hosts, on Mininet."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mininet.net import Mininet

from fanwall.errors import FanwallError
from fanwall_lab import cable, capture
from fanwall_lab.caps import Caps
from fanwall_lab.entering import require_root
from fanwall_lab.firewall import Firewall, switch_interface
from fanwall_lab.interrupts import uninterrupted
from fanwall_lab.nodes import Host, spare_host_sysctls
from fanwall_lab.processes import Command, Process, require, stop_all
from fanwall_lab.topology import TRUNK_INTERFACE, LabSettings, LabTopo

Report = Callable[[Iterable[str]], None]


def check_machine() -> None:
    require_root()
    require("mnexec", "ifconfig", "ip", "ethtool", "setpriv")


class Lab:
    """Runs a firewall on a network that Mininet has built from a LabTopo."""

    def __init__(self, net: Mininet, directory: Path, run_directory: Path | None = None) -> None:
        self.net = net
        self.topo: LabTopo = net.topo
        self.settings = self.topo.settings
        self.directory = directory.absolute()
        self.hosts: dict[str, Host] = {host.name: host for host in net.hosts}
        self.caps = None if self.settings.server_cpu is None else Caps()
        self.firewall = Firewall(
            self.settings,
            directory,
            net[self.topo.firewall].namespace,
            {server.name: net[server.name].namespace for server in self.settings.policy.servers},
            run_directory=run_directory,
        )
        self._fixtures: list[Process] = []

    def start(self, report: Report = lambda late: None) -> None:
        """Returns once traffic flows. `report` hears which parts are still starting."""
        self.directory.mkdir(parents=True, exist_ok=True)
        self._prepare_links()
        self._name_hosts()
        self._start_cables()
        if self.settings.pcap:
            self._record_ports(self.settings.pcap)
        if self.caps and self.settings.server_cpu:
            for name in self.firewall.server_namespaces:
                self.caps.set(name, self.settings.server_cpu)
            self.firewall.cgroups = self.caps.groups
        self.firewall.start()
        self.firewall.wait_ready(report)

    def stop(self) -> None:
        if self.caps:
            self.caps.lift()
        self.firewall.stop()
        stop_all(self._fixtures)
        for node in self.net.values():
            node.terminate()
        if self.caps:
            self.caps.close()

    def spawn(self, node: str, name: str, command: Command) -> Process:
        """Starts a command in a node. It ends with the lab at the latest."""
        log = self.directory / "nodes" / f"{len(self._fixtures)}-{node}-{name}.log"
        self._fixtures.append(self.net[node].spawn(f"{name} on {node}", command, log))
        return self._fixtures[-1]

    def _prepare_links(self) -> None:
        for link in self.net.links:
            for end in (link.intf1, link.intf2):
                end.node.namespace.bring_up(end.name, end.params["mtu"])
            if link.intf2.node.name in self.hosts:
                link.intf1.node.keep_order(link.intf1.name)

    def _name_hosts(self) -> None:
        """Hosts know each other by name, and wait for no name server: none is in reach."""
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
            self.spawn(plan.node, "cable", command).wait_for_output(cable.READY)

    def _record_ports(self, directory: Path) -> None:
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FanwallError(f"cannot make {directory}: {error.strerror}") from error
        for port, ends in self.topo.ends.items():
            file = directory / f"{'+'.join(end.node for end in ends)}.pcap"
            at_once = ("--immediate-mode", "--packet-buffered")
            command = capture.tcpdump(switch_interface(port), file, *at_once)
            self.spawn(self.topo.firewall, "tcpdump", command).wait_for_output(capture.LISTENING)


@contextmanager
def running_lab(
    settings: LabSettings,
    directory: Path,
    report: Report = lambda late: None,
    run_directory: Path | None = None,
) -> Iterator[Lab]:
    """A lab in which traffic flows, with its logs in `directory`."""
    topo = LabTopo(settings)
    check_machine()
    spare_host_sysctls()
    net = Mininet(topo=topo, controller=None, build=False)
    lab = None
    try:
        with uninterrupted():
            net.build()
            lab = Lab(net, directory, run_directory)
        lab.start(report)
        yield lab
    finally:
        with uninterrupted():
            if lab:
                lab.stop()
            for node in net.values():
                node.terminate()
