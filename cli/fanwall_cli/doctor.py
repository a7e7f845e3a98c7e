"""What this machine lacks for each use of fanwall, and how to get it."""

import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from fanwall import api, native
from fanwall.errors import FanwallError
from fanwall.isolation import isolate
from fanwall.system import Account, find_program
from fanwall.text import counted
from fanwall_box.layout import DEFAULT_SIGNATURES
from fanwall_box.links import list_nics, read_links
from fanwall_box.sizing import default_servers
from fanwall_inspect.agent import matcher
from fanwall_inspect.prefilter import hyperscan
from fanwall_inspect.suricata.program import series, suricata
from fanwall_lab.caps import Caps
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.processes import require
from fanwall_lab.switches import BMV2_PROGRAM

_FROM_SOURCE = "build it from https://github.com/p4lang/"


class CheckResult(NamedTuple):
    name: str
    needed_by: str
    required: bool
    ok: bool
    detail: str

    @property
    def state(self) -> str:
        return "ok" if self.ok else "MISSING" if self.required else "optional"


def _root() -> str:
    if os.geteuid() != 0:
        raise FanwallError("this account is not root; use sudo")
    return "yes"


def _compiler() -> str:
    """Builds the ring library, which needs the same system headers as the rest of the C."""
    native.build("doctor", native.RING, shared=True)
    return f"builds into {native.cache_dir()}"


def _prefilter() -> str:
    try:
        matcher.library()
    except FanwallError as error:
        raise FanwallError(
            "does not build; install libhyperscan-dev (on Arm, libvectorscan-dev) and libpcre2-dev"
        ) from error
    return f"Hyperscan {hyperscan.version()} and PCRE2"


def _suricata() -> str:
    path, version = suricata()
    if series() == 7:
        return (
            f"{version} at {path}; Suricata 7 reached its end of life in July 2026, "
            "and Debian 13 has 8 in trixie-backports"
        )
    return f"{version} at {path}"


def _account() -> str:
    return f"user id {Account.unprivileged().uid}"


def _programs(*names: str) -> Callable[[], str]:
    def check() -> str:
        require(*names)
        return ", ".join(names)

    return check


def _optional(name: str, how: str) -> Callable[[], str]:
    def check() -> str:
        if path := shutil.which(name):
            return path
        raise FanwallError(f"{name} is not on PATH; {how}")

    return check


def _namespaces() -> str:
    _root()
    with Namespace.create() as namespace:
        add_veth(namespace, "one", namespace, "other", 1500)
        with namespace.entered():
            socket.socket(socket.AF_PACKET, socket.SOCK_RAW).close()
    return "namespaces, veth and packet sockets work"


def _isolation() -> str:
    _root()
    with Namespace.create() as namespace:
        add_veth(namespace, "one", namespace, "other")
        with namespace.entered():
            isolate(["one"])
    return "tc can keep the machine's own traffic off a port"


def _tap() -> str:
    _root()
    with Namespace.create() as namespace:
        try:
            namespace.run("ip", "tuntap", "add", "mode", "tap")
        except FanwallError as error:
            raise FanwallError(f"{error}; load the module tun") from None
    return "the firewall can have a stack of its own"


def _signatures() -> str:
    if not DEFAULT_SIGNATURES.exists():
        raise FanwallError(f"no {DEFAULT_SIGNATURES}; run suricata-update, or give --signatures")
    return str(DEFAULT_SIGNATURES)


def _box() -> str:
    return f"{list_nics(read_links())}, and room for {counted(default_servers(), 'local server')}"


def _caps() -> str:
    _root()
    with Caps() as caps:
        caps.set("doctor", 0.5)
    return "cgroup quotas work"


def _firewall() -> str:
    status = api.call("status")
    if not status["ready"]:
        raise FanwallError(status["state"])
    if down := [name for name, server in status["servers"].items() if not server["live"]]:
        raise FanwallError(
            f"no heartbeat from {', '.join(down)}; check `fanwall serve`, its cable and its port"
        )
    if status["log"] and status["log"]["error"]:
        raise FanwallError(f"cannot write {status['log']['path']}: {status['log']['error']}")
    return f"running revision {status['revision']}"


_ALL = "up, serve, lab, replay"
_CHECKS: tuple[tuple[str, str, bool, Callable[[], str]], ...] = (
    ("root", _ALL, True, _root),
    ("C compiler", _ALL, True, _compiler),
    ("prefilter", _ALL, True, _prefilter),
    ("Suricata", _ALL, True, _suricata),
    ("account", _ALL, True, _account),
    ("network tools", _ALL, True, _programs("ip", "ss", "ethtool", "nsenter", "setpriv")),
    ("kernel", _ALL, True, _namespaces),
    ("isolation", _ALL, True, _isolation),
    ("TAP", "exec, DHCP, to: self", False, _tap),
    ("NICs", "up", False, _box),
    ("signatures", "up", False, _signatures),
    (
        "DHCP server",
        "dhcp, advertisements",
        False,
        partial(find_program, "dnsmasq", "dnsmasq-base"),
    ),
    ("DHCP client", "addresses: dhcp", False, partial(find_program, "busybox", "busybox")),
    ("VRRP", "pair", False, partial(find_program, "keepalived", "keepalived")),
    ("Mininet", "lab", True, _programs("mnexec", "ifconfig")),
    ("CPU caps", "--server-cpu, bench", False, _caps),
    ("traffic tools", "demo, bench, --pcap", False, _programs("curl", "iperf3", "ping", "tcpdump")),
    ("BMv2", "--switch bmv2", False, _optional(BMV2_PROGRAM, f"{_FROM_SOURCE}behavioral-model")),
    ("p4c", "make p4", False, _optional("p4c-bm2-ss", f"{_FROM_SOURCE}p4c")),
    ("tshark", "dissector", False, _programs("tshark")),
    ("firewall", "status, sessions...", False, _firewall),
)


def examine() -> Iterator[CheckResult]:
    for name, needed_by, required, check in _CHECKS:
        try:
            yield CheckResult(name, needed_by, required, True, check())
        except (FanwallError, OSError, subprocess.SubprocessError) as error:
            yield CheckResult(name, needed_by, required, False, " ".join(str(error).split()))
