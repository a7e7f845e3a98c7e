"""A seeded capture of browsing: DNS lookups, and downloads of which a few hold most bytes."""

import random
import struct
from collections.abc import Iterator
from pathlib import Path

from fanwall.flows import TCP, UDP
from fanwall.packets.making import ip_packet
from fanwall.packets.parsing import ACK, FIN, SYN
from fanwall_replay.pcap import PcapWriter

_SEGMENT = 1448
_AT_ONCE = 20
_LARGEST_DOWNLOAD = 4 << 20
_CLIENTS, _SERVERS, _RESOLVER = 0x0A010000, 0x64400000, 0x08080808
_MACS = (bytes.fromhex("0200000000c1"), bytes.fromhex("020000000051"))
_CLIENT, _SERVER = 0, 1


class _Conversation:
    def __init__(self, protocol: int, addresses: tuple[int, int], ports: tuple[int, int]) -> None:
        self._protocol, self._addresses, self._ports = protocol, addresses, ports
        self._sequences = [1000, 2000]

    def datagram(self, side: int, data: bytes) -> bytes:
        return self._frame(side, struct.pack("!H2x", 8 + len(data)) + data)

    def segment(self, side: int, flags: int = ACK, data: bytes = b"") -> bytes:
        acknowledged = self._sequences[1 - side] if flags & ACK else 0
        header = struct.pack("!IIBBH4x", self._sequences[side], acknowledged, 0x50, flags, 0xFFFF)
        self._sequences[side] += len(data) + bool(flags & (SYN | FIN))
        return self._frame(side, header + data)

    def _frame(self, side: int, after_ports: bytes) -> bytes:
        ends = self._addresses[side], self._addresses[1 - side]
        body = struct.pack("!HH", self._ports[side], self._ports[1 - side]) + after_ports
        link = _MACS[1 - side] + _MACS[side] + b"\x08\0"
        return link + ip_packet(4, self._protocol, *ends, body)


def _visit(chance: random.Random, number: int) -> Iterator[bytes]:
    client, port = _CLIENTS + chance.randrange(1, 255), 1024 + number % 60_000
    lookup = _Conversation(UDP, (client, _RESOLVER), (port, 53))
    question = b"\0\1\0\0\0\0\0\0\x08%08d\x07example\0\0\1\0\1" % number
    yield lookup.datagram(_CLIENT, b"id\x01\x00" + question)
    yield lookup.datagram(_SERVER, b"id\x81\x80" + question)
    web = _Conversation(TCP, (client, _SERVERS + chance.randrange(1000)), (port, 80))
    size = min(int(8000 * chance.paretovariate(1.1)), _LARGEST_DOWNLOAD)
    path = b"/etc/passwd" if number % 100 == 7 else b"/%d" % number
    yield from (web.segment(_CLIENT, SYN), web.segment(_SERVER, SYN | ACK), web.segment(_CLIENT))
    yield web.segment(_CLIENT, data=b"GET %b HTTP/1.1\r\nHost: example\r\n\r\n" % path)
    answer = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size + chance.randbytes(size)
    for count, start in enumerate(range(0, len(answer), _SEGMENT)):
        yield web.segment(_SERVER, data=answer[start : start + _SEGMENT])
        if count % 2:
            yield web.segment(_CLIENT)
    yield from (web.segment(_SERVER, FIN | ACK), web.segment(_CLIENT, FIN | ACK))
    yield web.segment(_SERVER)


def write_capture(path: Path, packets: int) -> None:
    """One visit in a hundred asks for what the demo's rules forbid."""
    chance = random.Random(packets)
    visits = [_visit(chance, number) for number in range(_AT_ONCE)]
    started, written = len(visits), 0
    with PcapWriter(path) as writer:
        while written < packets:
            place = chance.randrange(_AT_ONCE)
            if frame := next(visits[place], None):
                writer.write(1_700_000_000_000_000 + 100 * written, frame)
                written += 1
            else:
                visits[place] = _visit(chance, started)
                started += 1
