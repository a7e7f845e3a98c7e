"""The two ends of a session, whose packets go to a `Bed`."""

import socket
import struct

from scapy.utils import checksum

from tests.agent.bed import DEPTH

CLIENT, SERVER = 0, 1
FIN, SYN, RST, ACK, URG = 0x01, 0x02, 0x04, 0x10, 0x20
FILLER = b"." * 1000
DEPTH_PROBE_GAP = 128  # data packets, as probing.c has it for a home that keeps up
ONE_ADOPTION = 1 << 10  # what a change of home adds to a session's flags
_MACS = (bytes.fromhex("020000000001"), bytes.fromhex("020000000002"))
_ADDRESSES = {
    4: [socket.inet_pton(socket.AF_INET, each) for each in ("10.0.0.2", "198.51.100.2")],
    6: [socket.inet_pton(socket.AF_INET6, each) for each in ("2001:db8::2", "2001:db8:1::2")],
}


class Talk:
    protocol: int
    checksum_at: int

    def __init__(self, bed, *, port=9999, version=4, vlan=0, outer_tags=(), slot=None):
        self.bed = bed
        self.slot = slot or bed.new_slot()
        self.ports = (10000 + bed.new_slot().number, port)
        self.version = version
        self.vlan = vlan
        self.outer_tags = outer_tags  # (type, id)
        self.addresses = list(_ADDRESSES[version])

    @property
    def alerts(self):
        return self.bed.alerts(self.ports[CLIENT])

    def frame(self, side, after_ports):
        transport = struct.pack("!HH", self.ports[side], self.ports[not side]) + after_ports
        addresses = self.addresses[side] + self.addresses[not side]
        pseudo = addresses + struct.pack("!HH", self.protocol, len(transport))
        transport = _summed(transport, self.checksum_at, pseudo)
        if self.version == 4:
            ip = struct.pack("!BxH4xBBxx", 0x45, 20 + len(transport), 64, self.protocol)
            ip = b"\x08\x00" + _summed(ip + addresses, 10)
        else:
            ip = b"\x86\xdd" + struct.pack("!B3xHBB", 0x60, len(transport), self.protocol, 64)
            ip += addresses
        tag = struct.pack("!HH", 0x8100, self.vlan) if self.vlan else b""
        tag = b"".join(struct.pack("!HH", *each) for each in self.outer_tags) + tag
        return _MACS[not side] + _MACS[side] + tag + ip + transport

    def dispatch(self, side, frame, **fields):
        return self.bed.dispatch(self.slot, frame, reply=side, **fields)

    def reach_tail(self, side=CLIENT):
        """Sends until the home asks for helpers, or plainly never will."""
        for _ in range(DEPTH // len(FILLER) + 30):
            self.exchange(side)
            self.bed.catch_up(self.slot)
            if self.slot.spreads:
                self.exchange(side)  # so that no barrier is due at the test's first packet
                self.bed.catch_up(self.slot)
                break
        return self

    def reach_unspread_tail(self, side=CLIENT):
        """Under `--spread auto`, sends until a depth probe and the encryption test are over."""
        for _ in range(DEPTH_PROBE_GAP + 8):
            self.exchange(side)
            self.bed.catch_up(self.slot)
        return self

    def exchange(self, side=CLIENT, payload=FILLER, **fields):
        return self.send(side, payload, **fields)


class Udp(Talk):
    protocol, checksum_at = socket.IPPROTO_UDP, 6

    def send(self, side, payload, **fields):
        datagram = struct.pack("!Hxx", 8 + len(payload)) + payload
        return self.dispatch(side, self.frame(side, datagram), **fields)


class Tcp(Talk):
    protocol, checksum_at = socket.IPPROTO_TCP, 16

    def __init__(self, bed, *, scales=(7, 9), timestamps=True, window=60000, **options):
        super().__init__(bed, **options)
        self.scales = scales
        self.timestamps = timestamps
        self.window = window
        self.next = [2**32 - 9000, 2**31 - 9000]
        self.clock = 1000

    def open(self):
        for side, flags in ((CLIENT, SYN), (SERVER, SYN | ACK), (CLIENT, ACK), (SERVER, ACK)):
            self.send(side, flags=flags)
        return self

    def segment(
        self, side, payload=b"", *, flags=ACK, seq=0, ack=0, clock=0, window=None, options=b""
    ):
        """`seq`, `ack` and `clock` are distances from the proper values."""
        if flags & SYN and self.scales:
            options = bytes([1, 3, 3, self.scales[side]]) + options
        if self.timestamps:
            stamp = (self.clock + clock) % 2**32
            options = struct.pack("!4BII", 1, 1, 8, 10, stamp, self.clock - 1) + options
        header = struct.pack(
            "!IIBBH4x",
            (self.next[side] + seq) % 2**32,
            (self.next[not side] + ack) % 2**32 if flags & ACK else 0,
            (20 + len(options)) << 2,
            flags,
            self.window if window is None else window,
        )
        return self.frame(side, header + options + payload)

    def send(self, side, payload=b"", *, flags=ACK, **fields):
        self.clock += 1
        frame = self.segment(side, payload, flags=flags)
        self.next[side] += len(payload) + bool(flags & (SYN | FIN))
        return self.dispatch(side, frame, **fields)

    def stray(self, side, payload=b"", **oddities):
        """A segment that neither end takes notice of. Returns its frame."""
        frame = self.segment(side, payload, **oddities)
        self.dispatch(side, frame)
        return frame

    def exchange(self, side=CLIENT, payload=FILLER, **fields):
        """Data, and its ACK."""
        tag = self.send(side, payload, **fields)
        self.send(not side, **fields)
        return tag


def _summed(data, at, pseudo=b""):
    return data[:at] + (checksum(pseudo + data) or 0xFFFF).to_bytes(2) + data[at + 2 :]
