"""Mininet's nodes as a lab needs them. Each has its own network namespace."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mininet.net import Mininet
from mininet.node import Node, Switch

from fanwall.system import run
from fanwall_lab.entering import inside
from fanwall_lab.layout import HostPlan
from fanwall_lab.namespaces import Namespace
from fanwall_lab.processes import Command, Process, stop_all

HOST_INTERFACE = "eth0"

_UNMERGED_BYTES = 1500
# Classic BPF that returns TC_ACT_STOLEN. A sender's TCP hears of TC_ACT_SHOT, and gives up in 8 s.
_DROP_ALL = "1,6 0 0 4"
_WITH_OWN_SYSFS = 'mount --make-rprivate /sys && mount -nt sysfs sysfs /sys; exec "$@"'


def spare_host_sysctls() -> None:
    """Skips Mininet's initialisation, which permanently raises machine-wide sysctl limits."""
    Mininet.inited = True


def set_silent(
    pid: int,
    silent: bool,
    interface: str = HOST_INTERFACE,
    sides: Iterable[str] = ("ingress", "egress"),
) -> None:
    """Drops every frame at a node's interface, as a fault further up the line would, or stops."""
    device = f"dev {interface}"
    drop = f'pref 1 handle 1 bpf direct-action bytecode "{_DROP_ALL}"'
    lines = [f"qdisc replace {device} clsact"]
    if silent:
        lines += [f"filter replace {device} {side} {drop}" for side in sides]
    else:
        lines.append(f"qdisc del {device} clsact")
    run(*inside(pid, ["tc", "-batch", "-"]), stdin="\n".join(lines) + "\n")


def _in_bare_chroot() -> bool:
    """Whether / is not a mount point. If so, a node's mounts cannot all be made private."""
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    return not any(mount.split()[4] == "/" for mount in mounts)


class LabNode(Node):  # type: ignore[misc]
    logs: Path  # set by the network that it joins

    def __init__(self, name: str, **params: Any) -> None:
        super().__init__(name, **params | {"inNamespace": True})
        self.namespace = Namespace.of(self.pid)
        self._spawned: list[Process] = []

    def _popen(self, cmd: list[str], **params: Any) -> Any:
        if cmd[:2] == ["mnexec", "-cdn"] and _in_bare_chroot():
            # `mnexec -n` would fail, and Mininet would wait for its shell for ever.
            unshare = ["unshare", "--net", "--mount", "--propagation=unchanged"]
            cmd = [*unshare, "sh", "-c", _WITH_OWN_SYSFS, "sh", "mnexec", "-cd", *cmd[2:]]
        return super()._popen(cmd, **params)

    def run(self, *command: str | float | Path, stdin: str = "", timeout: float = 120) -> str:
        """Returns a command's output in this node. Unlike cmd(), it raises on failure."""
        return run(*inside(self.pid, command), stdin=stdin, timeout=timeout)

    def spawn(self, name: str, command: Command) -> Process:
        """Starts a command in this node. It ends with the node at the latest."""
        log = self.logs / f"{len(self._spawned)}-{name}.log"
        self._spawned.append(Process(f"{name} on {self.name}", inside(self.pid, command), log))
        return self._spawned[-1]

    def keep_order(self, interface: str) -> None:
        self.namespace.keep_order(interface)

    def receive_in_thread(self, interface: str) -> None:
        """Moves the interface's receive processing into a kernel thread.

        A veth normally receives on the sender's CPU time, which would count against a capped
        sender. A thread needs GRO on, and the GRO size limit keeps full frames from merging.
        """
        with suppress(FileNotFoundError):  # the thread keeps the order itself
            self._steering(interface).write_text("0")
        self.namespace.run("ip", "link", "set", "dev", interface, "gro_max_size", _UNMERGED_BYTES)
        self.namespace.run("ethtool", "-K", interface, "gro", "on")
        (self._sysfs(interface) / "threaded").write_text("1")

    def _steering(self, interface: str) -> Path:
        return self._sysfs(interface) / "queues/rx-0/rps_cpus"

    def _sysfs(self, interface: str) -> Path:
        return Path(f"/proc/{self.pid}/root/sys/class/net/{interface}")

    def terminate(self) -> None:
        if self.shell:
            stop_all(self._spawned)
            self.namespace.kill_all()
            self.namespace.close()
        super().terminate()


class Box(LabNode, Switch):  # type: ignore[misc]
    """The firewall, a server or a cable: it has no addresses, and sends nothing by itself."""

    controlIntf = None

    def __init__(self, name: str, **params: Any) -> None:
        super().__init__(name, **params | {"dpid": "1"})
        self.namespace.silence()

    def start(self, controllers: object) -> None:
        """Does nothing: Network and Firewall start the processes of a box."""


class Host(LabNode):
    dhcp_server: Process | None = None
    dhcp_client: Process | None = None

    def __init__(self, name: str, plan: HostPlan, **params: Any) -> None:
        super().__init__(name, **params | {"ip": None})
        self.plan = plan
        listens = plan.interface.router_advertisements
        if any(address.version == 6 for address in plan.addresses):
            self.namespace.sysctl("ipv6/conf/default/accept_dad", 0)
            self.namespace.sysctl("ipv6/conf/default/accept_ra", int(listens))
        else:
            self.namespace.silence()

    def address(self, version: int = 4) -> str:
        return str(self.plan.address(version))

    def config(
        self, congestion_control: str | None = None, dhcp: bool = False, **params: Any
    ) -> None:
        """With `dhcp`, it has no default route of the IP versions that the firewall configures."""
        plan = self.plan
        offered = {4: bool(plan.interface.dhcp), 6: plan.interface.router_advertisements}
        # Set congestion control by route: a namespace's sysctl allows only some algorithms.
        way = f"dev {HOST_INTERFACE}" + (
            f" congctl {congestion_control}" if congestion_control else ""
        )
        lines = ["link set lo up", *(f"address add {address} dev lo" for address in plan.beyond)]
        for address in plan.addresses:
            line = f"address add {address} dev {HOST_INTERFACE} noprefixroute"
            if address.version == 6 and offered[6]:
                line += " nodad preferred_lft 0" if dhcp else " nodad"
            lines += [line, f"route replace {address.network} {way}"]
        for router in plan.routers:
            default = "0.0.0.0/0" if router.version == 4 else "::/0"
            line = f"route add {default} via {router} {way} onlink"
            if router.version == 6 and offered[6]:  # go before the advertised route
                line += f" metric 1 src {plan.address(6)}"
            if not (dhcp and offered[router.version]):
                lines.append(line)
        self.namespace.run("ip", "-batch", "-", stdin="\n".join(lines) + "\n")
        ipv4 = (str(address.ip) for address in plan.addresses if address.version == 4)
        self.defaultIntf().ip = next(ipv4, None)

    def go_silent(self) -> None:
        """Stops all frames to and from this host, while its link stays up."""
        set_silent(self.pid, True)

    def come_back(self) -> None:
        set_silent(self.pid, False)

    def replace_files(self, files: Mapping[str, Path]) -> None:
        """Bind-mounts each file over its target path, for this host alone."""
        if _in_bare_chroot():
            return
        for target, source in files.items():
            if Path(target).exists():
                self.run("mount", "--no-mtab", "--bind", source, target)
