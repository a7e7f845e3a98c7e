"""A lab host's flood of SYNs from forged addresses, and the count of those that arrive."""

import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from ctypes import c_bool
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from fanwall.flows import TCP, Flow
from fanwall.packets.parsing import SYN
from fanwall_bench.forwarding import workload
from fanwall_bench.forwarding.blaster import Blaster
from fanwall_lab.nodes import HOST_INTERFACE, Host

FORGED = IPv4Network("198.18.0.0/16")  # set aside for benchmarks

_IPV4 = b"\x08\0"


@dataclass
class Flood:
    began: float
    rate: float = 0  # SYNs a second that were sent; known once it has ended


@contextmanager
def flooding(
    host: Host, address: str, port: int, rate: float, seconds: float, forged: IPv4Network = FORGED
) -> Iterator[Flood]:
    """Floods from the /16 `forged` until the block ends, or for `seconds` at the most.

    A rate of 0 is as fast as one core can send.
    """
    flow = Flow(4, TCP, int(forged[0]), int(IPv4Address(address)), 0, port)
    syn = workload.frame(host.plan.interface, flow, tcp_flags=SYN)
    syn = syn[:6] + bytes.fromhex(host.MAC().replace(":", "")) + syn[12:]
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


def forged_arrivals(cable: socket.socket) -> int:
    """The packets from forged addresses that a packet socket has received since the last call."""
    count, network = 0, FORGED[0].packed[:2]
    with suppress(BlockingIOError):
        while True:
            frame = cable.recv(64, socket.MSG_DONTWAIT)
            count += frame[12:14] == _IPV4 and frame[26:28] == network
    return count
