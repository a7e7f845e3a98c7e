"""Turns a capture of any link type into the Ethernet frames that crossed the network."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fanwall.errors import FanwallError
from fanwall.flows import maker
from fanwall.headers import MACS
from fanwall.packets.parsing import TYPE_IPV4, TYPE_IPV6, Packet, type_position
from fanwall_replay.offload import Checksums
from fanwall_replay.parsing import parse
from fanwall_replay.pcap import ETHERNET, CaptureFile, describe_link_type

HOST_MAC = bytes.fromhex("02fa00000001")  # used for every host whose real MAC is unknown

_MADE_UP_MACS = bytes.fromhex("02fa00000002") + HOST_MAC
_LONGEST_TRAILER = 30


class Captured(NamedTuple):
    time: int  # in microseconds
    frame: bytes
    packet: Packet | None


_make_captured = maker(Captured)


def _from_ip(data: bytes) -> bytes:
    is_ipv6 = bool(data) and data[0] >> 4 == 6
    return _MADE_UP_MACS + (TYPE_IPV6 if is_ipv6 else TYPE_IPV4) + data


# By libpcap's number for the link type.
_TO_ETHERNET: dict[int, Callable[[bytes], bytes]] = {
    0: lambda data: _from_ip(data[4:]),  # BSD loopback
    ETHERNET: lambda data: data,
    12: _from_ip,  # raw IP
    14: _from_ip,  # raw IP, as OpenBSD saves it
    108: lambda data: _from_ip(data[4:]),  # OpenBSD loopback
    113: lambda data: _MADE_UP_MACS + data[14:],  # Linux cooked
    228: _from_ip,  # raw IPv4
    229: _from_ip,  # raw IPv6
    276: lambda data: _MADE_UP_MACS + data[:2] + data[20:],  # Linux cooked, version 2
}


def ethernet_frames(file: CaptureFile) -> Iterator[tuple[int, Captured]]:
    """Yields the number of bytes that the snapshot length cut off each frame, and the frame."""
    for time, link_type, data, length in file:
        to_ethernet = _TO_ETHERNET.get(link_type)
        if not to_ethernet:
            raise FanwallError(
                f"{file.name}: its link type is {describe_link_type(link_type)}; "
                "use Ethernet, Linux cooked, loopback or raw IP"
            )
        frame = to_ethernet(data).ljust(MACS + 2, b"\0")
        missing = length - len(data) if length > len(data) else 0
        yield missing, _make_captured((time, frame, parse(frame)))


def _lacks_only_trailer(missing: int, frame: bytes, packet: Packet | None) -> bool:
    """Some tools count the padding or frame check sequence in the length, but do not save it."""
    position = type_position(frame)
    is_ip = frame[position : position + 2] in (TYPE_IPV4, TYPE_IPV6)
    return missing <= _LONGEST_TRAILER and (packet is not None or not is_ip)


class Capture:
    """The constructor reads the whole file, so a bad one is refused before a firewall starts."""

    def __init__(
        self, file: CaptureFile, survey: Callable[[int, Packet], None] | None = None
    ) -> None:
        """`survey` gets each IP packet of that reading, with its number from 0."""
        self._file = file
        self._checksums = Checksums()
        self.packets = 0
        self.completed = 0  # packets so far whose checksums were filled in
        for missing, (_, frame, packet) in ethernet_frames(file):
            self.packets += 1
            if missing and not _lacks_only_trailer(missing, frame, packet):
                raise FanwallError(
                    f"{file.name}: truncated: the snapshot length cut {missing} bytes off packet "
                    f"{self.packets}; capture whole packets, as `tcpdump -s 0` does"
                )
            if packet:
                self._checksums.survey(packet)
                if survey:
                    survey(self.packets - 1, packet)

    def complete(self, packet: Packet) -> Packet:
        """A surveyed packet, as iterating yields it."""
        return self._checksums.complete(packet)

    def __iter__(self) -> Iterator[Captured]:
        for _, captured in ethernet_frames(self._file):
            time, _frame, packet = captured
            if packet and (complete := self._checksums.complete(packet)) is not packet:
                self.completed += 1
                yield Captured(time, complete.frame, complete)
            else:
                yield captured
