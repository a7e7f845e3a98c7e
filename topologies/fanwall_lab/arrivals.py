"""What arrives at a lab host's own interface, before its TCP can put it right."""

import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanwall_lab import capture
from fanwall_lab.nodes import HOST_INTERFACE, Host

_FLUSH_SECONDS = 1.2  # tcpdump hears of a packet up to a second late
_PCAP_HEADER = 24
_HEADERS = 54  # Ethernet, IPv4 and TCP. No TCP frame is shorter, so all records are alike.
_RECORD = struct.Struct("!16x 18x H 14x I 16x")  # the IP id, and both ports
_HALF_THE_IDS = 1 << 15


@dataclass
class Order:
    """Linux numbers a connection's IPv4 packets one by one, retransmissions included."""

    packets: int = 0
    out_of_order: int = 0  # repeated, or behind one that was sent later
    missing: int = 0

    def read(self, pcap: bytes) -> None:
        latest: dict[int, int] = {}
        for number, ports in _RECORD.iter_unpack(memoryview(pcap)[_PCAP_HEADER:]):
            if number == 0 and latest.get(ports) != 0xFFFF:
                continue  # a closed socket's answer, which has no number
            self.packets += 1
            step = (number - latest.get(ports, number - 1)) & 0xFFFF
            if 0 < step < _HALF_THE_IDS:
                latest[ports] = number
                self.missing += step - 1
            else:
                self.out_of_order += 1


@contextmanager
def recording(
    host: Host, file: Path, *options: str | int, to_the_end: bool = True
) -> Iterator[None]:
    """Writes what arrives at the host during the block to `file`.

    Without `to_the_end` it ends at once, and may miss the last second.
    """
    command = capture.tcpdump(HOST_INTERFACE, file, "--direction=in", *options)
    with host.spawn("tcpdump", command) as tcpdump:
        tcpdump.wait_for_output(capture.LISTENING)
        yield
        time.sleep(_FLUSH_SECONDS if to_the_end else 0)
        tcpdump.check()


@contextmanager
def checking_order(host: Host, *, to_the_end: bool = True) -> Iterator[Order]:
    """The order of the IPv4 TCP segments that arrive during the block, filled in at its end."""
    order = Order()
    # A listener's SYN-ACK and a reset are outside the connection's numbering.
    numbered = "ip and tcp and tcp[tcpflags] & (tcp-syn|tcp-rst) == 0"
    with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
        file = Path(directory, "arrivals.pcap")
        with recording(host, file, "--snapshot-length", _HEADERS, numbered, to_the_end=to_the_end):
            yield order
        order.read(file.read_bytes())
