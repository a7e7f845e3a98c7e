"""Records the packets that reach a lab host, to see the reordering that its TCP would hide."""

import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanwall_lab import capture
from fanwall_lab.nodes import HOST_INTERFACE, Host

_FLUSH_SECONDS = 1.2  # the kernel buffers packets for up to a second before tcpdump sees them
_PCAP_HEADER = 24
_HEADERS = 54  # Ethernet, IPv4 and TCP. No TCP frame is shorter, so all records have one size.
_RECORD = struct.Struct("!16x 18x H 14x I 16x")  # the IP id, and both ports
_HALF_THE_IDS = 1 << 15


@dataclass
class Order:
    """Checks order by IPv4 id, which Linux raises by one for each packet of a connection."""

    packets: int = 0
    out_of_order: int = 0  # duplicated, or arrived after a packet that was sent later
    missing: int = 0

    def read(self, pcap: bytes) -> None:
        latest: dict[int, int] = {}
        for number, ports in _RECORD.iter_unpack(memoryview(pcap)[_PCAP_HEADER:]):
            if number == 0 and latest.get(ports) != 0xFFFF:
                continue  # Linux answers for a closed socket with IP id 0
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

    Unless `to_the_end`, it does not wait for tcpdump's buffer, and may miss the last second.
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
    # The IP ids of a SYN-ACK and of a reset do not come from the connection's counter.
    numbered = "ip and tcp and tcp[tcpflags] & (tcp-syn|tcp-rst) == 0"
    with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
        file = Path(directory, "arrivals.pcap")
        with recording(host, file, "--snapshot-length", _HEADERS, numbered, to_the_end=to_the_end):
            yield order
        order.read(file.read_bytes())
