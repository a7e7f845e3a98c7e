"""Reads the leases that dnsmasq has given out. Clients choose their names, so trust none."""

import re
import time
from collections.abc import Iterator
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from fanwall.errors import FanwallError
from fanwall.policy.load_dhcp import ipv4_networks
from fanwall.policy.model import DhcpServer, Policy

_SETTLING_SECONDS = 0.01
_LATEST = 1 << 36  # Unix time; any later is no date
_LEASE = re.compile(r"([0-9]{1,11})((?: [!-~]+){4})")


def read_settled(path: Path) -> str:
    """dnsmasq rewrites its file in place, so read until two readings agree."""
    try:
        text = path.read_bytes()
        for _ in range(20):
            time.sleep(_SETTLING_SECONDS)
            if text == (text := path.read_bytes()):
                break
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise FanwallError(f"cannot read {path}: {error.strerror}") from None
    return text.decode(errors="replace")


def shifted(text: str, seconds: int) -> str:
    """The file's whole leases, for a machine whose clock is that much ahead. 0 means no end."""
    leases = filter(None, map(_LEASE.fullmatch, text.split("\n")[:-1]))
    return "".join(
        f"{int(each[1]) and max(int(each[1]) + seconds, 1)}{each[2]}\n" for each in leases
    )


def parse_leases(text: str, policy: Policy, now: float) -> Iterator[dict[str, Any]]:
    """The unexpired leases on the policy's networks, by address. Other lines are skipped."""
    found = []
    for line in text.split("\n")[:-1]:
        try:
            expires, mac, address, name, _ = line.split(" ")
            found.append((IPv4Address(address), int(expires), mac, name))
        except ValueError:
            continue
    served = [
        (network, interface.name, {address for _, address in interface.dhcp.fixed})
        for interface in policy.interfaces.values()
        if isinstance(interface.dhcp, DhcpServer)
        for network in ipv4_networks(interface)
    ]
    for leased, until, mac, name in sorted(found):
        for network, interface_name, fixed in served:
            if leased in network and now < until < _LATEST:
                yield {
                    "interface": interface_name,
                    "address": str(leased),
                    "mac": mac,
                    "hostname": None if name == "*" else name,
                    "expires": until,
                    "fixed": int(leased) in fixed,
                }
                break
