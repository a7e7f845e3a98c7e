"""Made-up conversations, as lists of frames. Many times faster than Scapy."""

import struct
from ipaddress import ip_address

from fanwall.packets.rewriting import checksum
from fanwall_replay.pcap import CaptureFile, PcapWriter

FIN, SYN, RST, PSH, ACK, URG, ECE, CWR = (1 << bit for bit in range(8))
CLIENT, SERVER = 0, 1

_MACS = (bytes.fromhex("0200000000c1"), bytes.fromhex("020000000051"))
_START = 1_700_000_000_000_000


def write_capture(path, frames):
    with PcapWriter(path) as writer:
        for number, frame in enumerate(frames):
            writer.write(_START + 10 * number, frame)
    return path


def read_frames(path):
    return [record.data for record in CaptureFile(path.name, path)]


def interleave(rng, conversations, at_once=4):
    """Keeps the order within each conversation, and starts them in the order given."""
    waiting = [iter(frames) for frames in reversed(conversations)]
    running, mixed = [], []
    while waiting or running:
        while waiting and len(running) < at_once:
            running.append(waiting.pop())
        chosen = rng.choice(running)
        for _ in range(rng.randint(1, 30)):
            if (frame := next(chosen, None)) is None:
                running.remove(chosen)
                break
            mixed.append(frame)
    return mixed


class Conversation:
    protocol = 0

    def __init__(self, client, server):
        """Each end is (address, port)."""
        self.addresses = ip_address(client[0]).packed, ip_address(server[0]).packed
        self.ports = client[1], server[1]
        self.frames = []

    def _emit(self, side, rest, checksum_at, ttl=64, ip_options=b"", bad_checksum=False):
        addresses = self.addresses[side] + self.addresses[1 - side]
        body = struct.pack("!HH", self.ports[side], self.ports[1 - side]) + rest
        total = checksum(addresses + struct.pack("!HH", self.protocol, len(body)) + body)
        if bad_checksum:
            total = bytes([total[0] ^ 0x55, total[1]])
        elif total == bytes(2) and self.protocol == 17:
            total = b"\xff\xff"
        body = body[:checksum_at] + total + body[checksum_at + 2 :]
        if len(addresses) == 32:
            extension = bytes([self.protocol, 0, 1, 4, 0, 0, 0, 0]) if ip_options else b""
            following = 60 if extension else self.protocol
            fields = 6 << 28, len(extension + body), following, ttl
            header = b"\x86\xdd" + struct.pack("!IHBB", *fields) + addresses + extension
        else:
            size, ident = 20 + len(ip_options), len(self.frames) % 2**16
            fields = 0x40 + size // 4, size + len(body), ident, 0x4000, ttl, self.protocol
            start = struct.pack("!BxHHHBB", *fields)
            rest = addresses + ip_options
            header = b"\x08\x00" + start + checksum(start + rest) + rest
        self.frames.append(_MACS[1 - side] + _MACS[side] + header + body)


class Datagrams(Conversation):
    protocol = 17

    def send(self, side, data, **ip):
        self._emit(side, struct.pack("!HH", 8 + len(data), 0) + data, 6, **ip)
        return self


class Connection(Conversation):
    """A TCP connection, seen from between its ends.

    `segment` puts anything on the wire. The other methods behave as a sound TCP does.
    """

    protocol = 6

    def __init__(
        self,
        client,
        server,
        *,
        first_sequences=(1000, 500_000),
        scales=(7, 7),
        windows=(2000, 2000),
        mss=1460,
        timestamps=False,
        sack=False,
    ):
        super().__init__(client, server)
        self.scales, self.mss, self.timestamps, self.sack = scales, mss, timestamps, sack
        self.windows = list(windows)
        self.starts = [first + 1 for first in first_sequences]
        self.sent = [first + 1 for first in first_sequences]  # each side's next sequence number
        self.received = list(self.sent)  # of each side's stream, as far as it has no gap
        self.islands = [], []  # ranges of each side's stream that came after a gap
        self.clocks = [2**32 - 200, 77_000]
        self._unacknowledged = [0, 0]

    @property
    def segment_size(self):
        """Leaves room for timestamps."""
        return self.mss - 12 * self.timestamps

    def window(self, side):
        """In bytes, as `side` advertises it."""
        return self.windows[side] << (0 if None in self.scales else self.scales[side])

    def segment(
        self,
        side,
        data=b"",
        flags=ACK,
        *,
        seq=None,
        ack=None,
        window=None,
        options=b"",
        clock=None,
        urgent=0,
        **ip,
    ):
        """Puts one segment on the wire, and changes nothing at either end."""
        if self.timestamps and clock is not False:
            self.clocks[side] += len(self.frames) % 3 == 0
            own = self.clocks[side] if clock is None else clock
            echo = self.clocks[1 - side] if flags & ACK else 0
            options = struct.pack("!4BII", 1, 1, 8, 10, own % 2**32, echo % 2**32) + options
        seq = self.sent[side] if seq is None else seq
        if ack is None:
            ack = self.received[1 - side] if flags & ACK else 0
        window = self.windows[side] if window is None else window
        words = 5 + len(options) // 4
        fields = seq % 2**32, ack % 2**32, words << 4, flags, window, 0, urgent
        self._emit(side, struct.pack("!IIBBHHH", *fields) + options + data, 16, **ip)
        return self

    def open(self):
        for side, flags in ((CLIENT, SYN), (SERVER, SYN | ACK)):
            options = struct.pack("!BBH", 2, 4, self.mss)
            if self.scales[side] is not None and self.scales[CLIENT] is not None:
                options += bytes([1, 3, 3, self.scales[side]])
            if self.sack:
                options += bytes([1, 1, 4, 2])
            window = min(self.window(side), 0xFFFF)
            self.segment(side, b"", flags, seq=self.sent[side] - 1, window=window, options=options)
        return self.acknowledge(CLIENT)

    @staticmethod
    def sack_option(blocks):
        edges = b"".join(struct.pack("!II", low % 2**32, high % 2**32) for low, high in blocks)
        return edges and bytes([1, 1, 5, 2 + len(edges)]) + edges

    def acknowledge(self, side):
        self._unacknowledged[1 - side] = 0
        blocks = self.islands[1 - side][-3:] if self.sack else []
        return self.segment(side, options=self.sack_option(blocks))

    def arrive(self, side, seq, length):
        """The other end receives these bytes of `side`."""
        merged = []
        for low, high in sorted([*self.islands[side], (seq, seq + length)]):
            if low <= self.received[side]:
                self.received[side] = max(self.received[side], high)
            elif merged and low <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(merged[-1][1], high)
            else:
                merged.append((low, high))
        self.islands[side][:] = merged

    def push(self, side, data, flags=ACK | PSH, **fields):
        """One segment of new data, which arrives."""
        self.segment(side, data, flags, **fields)
        self.arrive(side, self.sent[side], len(data))
        self.sent[side] += len(data)
        self._unacknowledged[side] += len(data)
        return self

    def send(self, side, data, ack_every=2):
        size = self.segment_size
        patience = min(ack_every * size, self.window(1 - side) - size)
        for start in range(0, len(data), size):
            self.push(side, data[start : start + size], ACK | PSH * (start + size >= len(data)))
            if self._unacknowledged[side] >= patience:
                self.acknowledge(1 - side)
        return self.acknowledge(1 - side) if self._unacknowledged[side] else self

    def finish(self, side):
        self.segment(side, flags=FIN | ACK)
        self.arrive(side, self.sent[side], 1)
        self.sent[side] += 1
        return self.acknowledge(1 - side)

    def close(self, first=CLIENT):
        return self.finish(first).finish(1 - first)
