"""Private network namespaces and the veth pairs between them.

A namespace has no name. It lasts while its owner holds it or a process runs in it, and its
interfaces go with it, so nothing is left behind and names inside it cannot clash with others.
"""

import ctypes
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from fanwall.errors import FanwallError
from fanwall.system import run
from fanwall_lab.processes import Command, Process, require, send_signal
from fanwall_lab.waiting import wait_until

_CLONE_NEWNET = 0x40000000
_THIS_THREAD = "/proc/thread-self/ns/net"
_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432  # system calls, which glibc wraps only since 2.36
_FSOPEN_CLOEXEC, _FSCONFIG_CMD_CREATE, _FSMOUNT_CLOEXEC = 1, 6, 1
_ETH_P_ALL = 3
SO_RCVBUFFORCE = 33
_SOCKET_BUFFER = 64 << 20
# A frame on a veth must look as it would on a cable: whole checksums, and at most one MTU.
_OFFLOADS = ("rx", "tx", "tso", "gso", "gro", "rxvlan", "txvlan")

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        cause = os.strerror(ctypes.get_errno())
        raise FanwallError(f"cannot use network namespaces: {cause}; run this as root")


@contextmanager
def _returning() -> Iterator[None]:
    """Brings this thread back to the namespace that it is in now."""
    with Path(_THIS_THREAD).open("rb") as origin:
        try:
            yield
        finally:
            _check(_libc.setns(origin.fileno(), _CLONE_NEWNET))


class Namespace:
    def __init__(self, path: str) -> None:
        """Holds the namespace at `path`. See also create(), current() and of()."""
        self._file = Path(path).open("rb")  # noqa: SIM115

    @classmethod
    def create(cls) -> Self:
        """A new namespace with loopback up, in which the kernel sends no packets by itself."""
        require("ip", "ethtool", "setpriv")
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            namespace = cls.current()
        namespace.silence()
        return namespace

    @classmethod
    def current(cls) -> Self:
        return cls(_THIS_THREAD)

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(f"/proc/{pid}/ns/net")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    @property
    def path(self) -> str:
        """A path to the namespace for other processes, such as `ip` and `nsenter`."""
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread into the namespace. Sockets and processes made there stay there."""
        with _returning():
            _check(_libc.setns(self._file.fileno(), _CLONE_NEWNET))
            yield

    def run(self, *command: str | float | Path, stdin: str = "", timeout: float = 120) -> str:
        with self.entered():
            return run(*command, stdin=stdin, timeout=timeout)

    def start(
        self, name: str, command: Command, log: Path, env: Mapping[str, str] | None = None
    ) -> Process:
        with self.entered():
            return Process(name, command, log, env)

    def kill_all(self) -> None:
        """Kills all other processes in the namespace, since any one would keep it alive."""

        def emptied() -> bool:
            pids = self.processes()
            send_signal(pids, signal.SIGKILL)
            return not pids

        wait_until(emptied, what="the processes of a namespace to end")

    def processes(self) -> list[int]:
        """The ids of all other processes in the namespace."""
        this = os.fstat(self._file.fileno())
        pids = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # the process has exited
                if os.path.samestat(this, (process / "ns/net").stat()):
                    pids.append(int(process.name))
        return [pid for pid in pids if pid != os.getpid()]

    def sysctl(self, name: str, value: str | int) -> None:
        """Sets `net/NAME` for this namespace alone, as in sysctl("ipv4/ip_forward", 1)."""
        with self.entered():
            Path("/proc/sys/net", name).write_text(str(value))

    def silence(self) -> None:
        """Brings loopback up, and disables IPv6 on new interfaces so that they send nothing."""
        if Path("/proc/sys/net/ipv6").exists():
            self.sysctl("ipv6/conf/default/disable_ipv6", 1)
        self.run("ip", "link", "set", "lo", "up")

    def bring_up(self, interface: str, mtu: int) -> None:
        """Sets a veth up with its offloads off, so that its frames are as on a real link."""
        self.run(
            "ethtool", "-K", interface, *(word for name in _OFFLOADS for word in (name, "off"))
        )
        self.run("ip", "link", "set", "dev", interface, "mtu", mtu, "up")

    def keep_order(self, interface: str) -> None:
        """Turns on receive packet steering, so that one CPU receives all of a flow's frames.

        A veth queues a frame on the sending CPU, so frames can overtake each other whenever the
        sender moves to another CPU.
        """
        cpus = sum(1 << cpu for cpu in os.sched_getaffinity(0))
        words = [cpus >> shift & 0xFFFFFFFF for shift in range(0, cpus.bit_length(), 32)]
        with self._sysfs() as root, suppress(FileNotFoundError):  # as on a single-CPU kernel
            steering = root / "class/net" / interface / "queues/rx-0/rps_cpus"
            steering.write_text(",".join(f"{word:x}" for word in reversed(words)))

    @contextmanager
    def _sysfs(self) -> Iterator[Path]:
        """A sysfs that is mounted nowhere. /sys has the interfaces of whoever mounted it."""
        with self.entered():
            context = _libc.syscall(_FSOPEN, b"sysfs", _FSOPEN_CLOEXEC)
        _check(context < 0)
        with os.fdopen(context):
            _check(_libc.syscall(_FSCONFIG, context, _FSCONFIG_CMD_CREATE, None, None, 0))
            root = _libc.syscall(_FSMOUNT, context, _FSMOUNT_CLOEXEC, 0)
            _check(root < 0)
        try:
            yield Path(f"/proc/self/fd/{root}")
        finally:
            os.close(root)

    def packet_socket(self, interface: str) -> socket.socket:
        """Sends raw frames, and receives those that arrive (less the outer VLAN tag, if any)."""
        with self.entered():
            raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        raw.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, _SOCKET_BUFFER)
        raw.bind((interface, _ETH_P_ALL))
        return raw


def add_veth(near: Namespace, name: str, far: Namespace, peer: str, mtu: int = 1500) -> None:
    """Joins interface `name` in `near` to `peer` in `far`. Both may be the same namespace."""
    near.run(
        "ip", "link", "add", "name", name, "type", "veth", "peer", "name", peer, "netns", far.path
    )
    near.bring_up(name, mtu)
    far.bring_up(peer, mtu)
