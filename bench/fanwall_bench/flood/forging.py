"""A lab host's flood of SYNs from forged addresses, and the count of those that arrive."""

import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from ctypes import c_bool
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from scapy.layers.inet import IP, TCP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from fanwall.packets.parsing import claimed_source
from fanwall_bench.forwarding.blaster import Blaster
from fanwall_lab.nodes import HOST_INTERFACE, Host

# By IP version. Both are set aside for benchmarks.
FORGED = {4: ip_network("198.18.0.0/16"), 6: ip_network("2001:2::/112")}

_PREFIXES = {(version, int(network[0]) >> 16) for version, network in FORGED.items()}


@dataclass
class Flood:
    began: float
    rate: float = 0  # SYNs a second that were sent; known once it has ended


def syn_from(host: Host, source: str, target: tuple[str, int]) -> bytes:
    """A frame that the host can send to the firewall."""
    link = Ether(dst=host.plan.interface.mac.to_bytes(6), src=host.MAC())
    ip = (IP if ip_address(source).version == 4 else IPv6)(src=source, dst=target[0])
    return bytes(link / ip / TCP(sport=0, dport=target[1], options=[("MSS", 1460)]))


@contextmanager
def flooding(host: Host, target: tuple[str, int], rate: float, seconds: float) -> Iterator[Flood]:
    """Floods until the block ends, or for `seconds` at the most.

    A rate of 0 is as fast as one core can send.
    """
    syn = syn_from(host, str(FORGED[ip_address(target[0]).version][0]), target)
    stop = c_bool(False)

    def send(blaster: Blaster) -> None:
        sent = blaster.forge(syn, rate, seconds, stop)
        flood.rate = sent / (time.monotonic() - flood.began)

    with closing(Blaster(host.namespace, HOST_INTERFACE)) as blaster, ThreadPoolExecutor(1) as pool:
        flood = Flood(time.monotonic())
        sending = pool.submit(send, blaster)
        try:
            yield flood
        finally:
            stop.value = True
        sending.result()


def arrivals(cable: socket.socket) -> Iterator[bytes]:
    """The frames that a packet socket has received since the last call."""
    with suppress(BlockingIOError):
        while True:
            frame, (_, _, direction, *_) = cable.recvfrom(2048, socket.MSG_DONTWAIT)
            if direction != socket.PACKET_OUTGOING:
                yield frame


def forged_arrivals(cable: socket.socket) -> int:
    sources = map(claimed_source, arrivals(cable))
    return sum((version, address >> 16) in _PREFIXES for version, address in sources)
