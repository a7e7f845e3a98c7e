"""Takes NICs away from the machine's own network stack, and gives them back as they were.

A NIC's settings are written to a file before they are changed. A killed `fanwall up` so leaves
the NIC isolated, and the next one still knows what to put back.
"""

import json
import logging
import os
import socket
import struct
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.isolation import isolate
from fanwall.system import boot_id, find_program, run
from fanwall_box.links import FAMILIES, Link, ip, ip_json, leaves_by, read_links, routes
from fanwall_softswitch.interfaces import Interface

log = logging.getLogger(__name__)

_SIDES = ("ingress", "egress")
_SELF_RENEWING = {"kernel", "ra"}  # route protocols whose routes come back with the addresses


@dataclass(frozen=True)
class _Settings:
    is_up: bool
    has_arp: bool
    mtu: int
    disable_ipv6: str | None
    offloads: list[str]  # those that are on
    has_clsact: bool
    is_isolated: bool  # as a switch that was started by hand leaves it
    dumps: list[tuple[str, str]]  # "address" or "route", and the output of its `ip save`, in hex
    neighbours: list[tuple[str, str]]  # the permanent ones, with their MAC addresses


class Takeover:
    def __init__(self, record: Path) -> None:
        self._record = record
        self._claims = ExitStack()
        self._before: dict[str, _Settings] = {}
        try:
            kept = json.loads(record.read_text())
            self._before = {key: _Settings(**fields) for key, fields in kept.items()}
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise FanwallError(
                f"cannot read {record}, which has the NICs' settings from before an earlier"
                f" `fanwall up`: {error}; remove it to keep their present settings"
            ) from None
        for key, link in _by_identity().items():
            if key in self._before:
                _claim(link, self._claims)

    def take(self, mtus: Mapping[str, int]) -> None:
        """Isolates the named NICs, and then sets them up with at least those MTUs."""
        for key, link in _by_identity().items():
            if link["ifname"] in mtus and key not in self._before:
                _claim(link, self._claims)
                self._before[key] = _read_settings(link)
        self._save()
        keep_machine_off(mtus)
        for name, mtu in mtus.items():
            try:
                interface = Interface(name)
                if interface.mtu < mtu:
                    interface.set_mtu(mtu)
                interface.prepare()
            except OSError as error:
                raise FanwallError(f"cannot set {name} up with an MTU of {mtu}: {error}") from None

    def _save(self) -> None:
        draft = self._record.with_suffix(".new")
        try:
            draft.write_text(json.dumps({key: asdict(s) for key, s in self._before.items()}))
            draft.replace(self._record)
        except OSError as error:
            raise FanwallError(f"cannot write {self._record}: {error.strerror}") from None

    def close(self) -> None:
        """Puts back all that it can. A NIC that has since been removed needs nothing."""
        for key, link in _by_identity().items():
            if key in self._before:
                for step in _steps_back(link["ifname"], self._before[key]):
                    try:
                        step()
                    except (OSError, FanwallError) as error:
                        log.error("cannot put all of %s back as it was: %s", link["ifname"], error)
        self._record.unlink(missing_ok=True)
        self._claims.close()


def keep_machine_off(names: Collection[str]) -> None:
    """Isolation alone would leave the machine with routes that lead nowhere."""
    for name in names:
        with suppress(FileNotFoundError):  # the kernel has no IPv6
            _ipv6_switch(name).write_text("1")
        ip("link", "set", "dev", name, "arp", "off")
        ip("address", "flush", "dev", name)
    isolate(list(names))


def _by_identity() -> dict[str, Link]:
    """The interfaces, by a key that survives a new name, and that no other interface has had."""
    place = f"{boot_id()} {Path('/proc/self/ns/net').stat().st_ino}"
    return {
        f"{place} {link['ifindex']} {link.get('permaddr', link.get('address'))}": link
        for link in read_links().values()
    }


def _claim(link: Link, claims: ExitStack) -> None:
    """Keeps out a `fanwall up` that has another run directory, by a socket of this namespace."""
    address = f"\0fanwall-up/{link['ifindex']}"
    claim = claims.enter_context(socket.socket(socket.AF_UNIX))
    try:
        claim.bind(address)
        claim.listen()
    except OSError:
        claim.setblocking(False)
        claim.connect_ex(address)
        pid, uid, _ = struct.unpack(
            "iii", claim.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        if uid == 0:  # any account can bind the name, and must not keep the firewall from starting
            raise FanwallError(
                f"another `fanwall up`, process {pid}, has {link['ifname']}; stop it first"
            ) from None


def _ipv6_switch(name: str) -> Path:
    return Path("/proc/sys/net/ipv6/conf", name, "disable_ipv6")


def _tc(*words: str) -> str:
    return run(find_program("tc", "iproute2"), *words)


def _ethtool(*words: str) -> str:
    return run(find_program("ethtool", "ethtool"), *words)


def _offloads(name: str) -> list[str]:
    features = (line.strip().partition(": ") for line in _ethtool("-k", name).splitlines())
    return [feature for feature, _, state in features if state == "on"]


def _ip_binary(*words: str, stdin: bytes = b"") -> bytes:
    with os.fdopen(os.memfd_create("dump"), "w+b") as file:  # `ip route restore` seeks in it
        file.write(stdin)
        file.seek(0)
        command = [find_program("ip", "iproute2"), *words]
        done = subprocess.run(command, stdin=file, capture_output=True, check=False)
    if done.returncode:
        raise FanwallError(f"ip {' '.join(words)}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _dumps(link: Link) -> Iterator[tuple[str, str]]:
    name = link["ifname"]
    if link["addr_info"]:
        yield "address", _ip_binary("address", "save", "dev", name).hex()
    for family in FAMILIES:
        through = [route for route in routes(family) if leaves_by(route, name)]
        # A gateway must be reachable before its route is added, so routes without one go first.
        through.sort(key=lambda route: "gateway" in route or "nexthops" in route)
        for protocol in dict.fromkeys(route.get("protocol", "boot") for route in through):
            if protocol not in _SELF_RENEWING:
                selector = ("table", "all", "dev", name, "protocol", protocol)
                yield "route", _ip_binary(family, "route", "save", *selector).hex()


def _read_settings(link: Link) -> _Settings:
    name = link["ifname"]
    kinds = {qdisc["kind"] for qdisc in json.loads(_tc("-json", "qdisc", "show", "dev", name))}
    first_filters = [
        line
        for side in _SIDES
        for line in _tc("filter", "show", "dev", name, side, "pref", "1").splitlines()
        if " handle " in line or " fh " in line
    ]
    if "ingress" in kinds or not all("bytecode" in line for line in first_filters):
        raise FanwallError(
            f"{name} has a tc ingress qdisc or filter that isolating it would replace;"
            f" see `tc filter show dev {name} ingress`, and remove it"
        )
    ipv6 = _ipv6_switch(name)
    neighbours = ip_json("neighbour", "show", "dev", name, "nud", "permanent")
    return _Settings(
        is_up="UP" in link["flags"],
        has_arp="NOARP" not in link["flags"],
        mtu=link["mtu"],
        disable_ipv6=ipv6.read_text() if ipv6.exists() else None,
        offloads=_offloads(name),
        has_clsact="clsact" in kinds,
        is_isolated=bool(first_filters),
        dumps=list(_dumps(link)),
        neighbours=[(each["dst"], each["lladdr"]) for each in neighbours if "lladdr" in each],
    )


def _steps_back(name: str, before: _Settings) -> Iterator[Callable[[], object]]:
    """A link that was down goes down before it loses its isolation."""
    set_link = partial(ip, "link", "set", "dev", name)
    yield partial(set_link, "up" if before.is_up else "down")
    yield partial(set_link, "mtu", before.mtu, "arp", "on" if before.has_arp else "off")
    yield partial(_turn_on, name, before.offloads)
    yield partial(_end_isolation, name, before)
    if before.disable_ipv6:
        yield partial(_ipv6_switch(name).write_text, before.disable_ipv6)
    for kind, dump in before.dumps:
        yield partial(_ip_binary, kind, "restore", stdin=bytes.fromhex(dump))
    for address, mac in before.neighbours:
        yield partial(ip, "neighbour", "replace", address, "lladdr", mac, "dev", name)


def _turn_on(name: str, offloads: list[str]) -> None:
    on = _offloads(name)
    if words := [word for offload in offloads if offload not in on for word in (offload, "on")]:
        _ethtool("-K", name, *words)


def _end_isolation(name: str, before: _Settings) -> None:
    if before.is_isolated or "clsact" not in _tc("qdisc", "show", "dev", name):
        return
    if not before.has_clsact:
        _tc("qdisc", "delete", "dev", name, "clsact")
        return
    for side in _SIDES:
        if _tc("filter", "show", "dev", name, side, "pref", "1"):
            _tc("filter", "delete", "dev", name, side, "pref", "1")
