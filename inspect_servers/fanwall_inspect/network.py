"""A server's network: its interface to the switch, and the private links to its Suricata."""

import ctypes
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.headers import SHIM_TYPE
from fanwall.isolation import isolate
from fanwall.system import find_program, run
from fanwall_inspect.suricata.roles import LINK_OVERHEAD, Links

_CLONE_NEWNET = 0x4000_0000
_OFFLOADS = ("rx", "tx", "sg", "tso", "gso", "gro", "rxvlan", "txvlan")


def prepare_interface(name: str, mtu: int) -> None:
    ip = find_program("ip", "iproute2")
    links = {link["ifname"]: link for link in json.loads(run(ip, "-json", "link", "show"))}
    if name not in links:
        raise FanwallError(f'there is no interface "{name}"; this machine has {", ".join(links)}')
    needed = mtu + LINK_OVERHEAD
    if links[name]["mtu"] < needed:
        raise FanwallError(
            f"{name} has an MTU of {links[name]['mtu']}, and packets of {mtu} bytes need {needed} "
            f"with the switch's header; run: ip link set dev {name} mtu {needed}"
        )
    isolate([name], ether_type=SHIM_TYPE)
    run(ip, "link", "set", "dev", name, "up")


class Namespace:
    """An unnamed network namespace, which the kernel removes with its links once it is unused."""

    def __init__(self, mtu: int, workers: int) -> None:
        # Only the calling thread enters the namespace, so use one that then ends.
        with ThreadPoolExecutor(1) as thread:
            self._descriptor = thread.submit(_create, mtu + LINK_OVERHEAD, workers).result()

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def prefix(self) -> list[str]:
        return [find_program("nsenter", "util-linux"), f"--net={self.path}", "--"]

    def close(self) -> None:
        os.close(self._descriptor)


def _create(mtu: int, workers: int) -> int:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
        cause = os.strerror(ctypes.get_errno())
        raise FanwallError(f"cannot make a network namespace: {cause}; run this as root")

    pairs = [
        pair
        for links in map(Links.of, range(workers))
        for pair in ((links.feed, links.capture), (links.copy, links.back))
    ]
    ends = [end for pair in pairs for end in pair]
    commands = [f"link add {a} mtu {mtu} type veth peer name {b} mtu {mtu}" for a, b in pairs]
    if Path("/proc/net/if_inet6").exists():
        # Without a link-local address, the kernel sends no packets of its own on the links.
        commands += [f"link set {end} addrgenmode none" for end in ends]
    commands += [f"link set {end} arp off up" for end in ends]
    run(find_program("ip", "iproute2"), "-batch", "-", stdin="\n".join(commands) + "\n")

    offloads = [word for offload in _OFFLOADS for word in (offload, "off")]
    for end in ends:
        run(find_program("ethtool", "ethtool"), "-K", end, *offloads)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)
