"""Long sessions made from a seed, with markers planted in heads, tails and across the boundary."""

import random
from ipaddress import ip_address
from itertools import zip_longest

from tests.equivalence import impairments, protocols
from tests.support.traffic import ACK, CLIENT, RST, SERVER, Connection, Datagrams

DEPTH = 16 * 1024
SETTINGS = (f"stream.reassembly.depth={DEPTH}",)

_MARKERS = {
    b"<plain>": 20,
    b"<nocase>": 5,
    b"<pcre-123>": 5,
    b"<pcre-x>": 2,
    b"<first>": 6,
    b"<second>": 6,
    b"<first>..<second>": 4,
    b"<skip2ab>": 4,
    b"<b64:aGlkZGVu>": 4,
    b"<arm>": 10,
    b"<disarm>": 6,
    b"<fire>": 16,
    b"<count>": 16,
    b"<tag>": 3,
}
_HARSH_MARKERS = {b"<drop>": 8, b"<strike>": 8, b"<pass>": 3, b"<reject>": 2}
_DIALOGUES = {
    protocols.download: 5001,
    protocols.upload: 5002,
    protocols.alternating: 5003,
    protocols.http: 80,
    protocols.tls: 443,
    protocols.ssh: 22,
    protocols.smb: 445,
}
_PORTS_WITH_CONTENTLESS_RULES = (7001, 7002, 7003, 7004, 7006)


class Story:
    """One pair of hosts, which shares no state with any other. `number` is its seed."""

    def __init__(self, number, *, hostile=False, jumbo=False):
        self.rng = rng = random.Random(number)
        self.number = number
        networks = ("2001:db8:1::", "2001:db8:2::") if number % 3 == 0 else ("10.0.0.0", "64.0.0.0")
        self.hosts = [str(ip_address(network) + number) for network in networks]
        self.mss = 8940 if jumbo and rng.random() < 0.3 else rng.choice([536, 1220, 1440])
        self.markers = _MARKERS | (_HARSH_MARKERS if rng.random() < 0.4 else {})
        odd = rng.sample(impairments.HOSTILE, 3) if hostile else []
        self.impairments = odd * 3 + rng.sample(impairments.NATURAL, rng.choice([0, 3, 8]))
        self.tail_segments = 0  # with data, and with no rule for their port that keeps them home
        self.tail_packets = 0  # the same, with the ACKs and retransmissions among them
        self.log = []  # for finding out why a story went differently

    def marker(self):
        return self.rng.choices(list(self.markers), list(self.markers.values()))[0]

    def bulk(self, share=1.0):
        """Random bytes with markers, some across segments and some about where a head ends."""
        rng = self.rng
        size = int(share * (DEPTH + rng.randint(60, 200) * self.mss))
        data = bytearray(rng.randbytes(size))
        places = [rng.randrange(size) for _ in range(size // (12 * self.mss) + 1)]
        places += [DEPTH + rng.randint(-8, 2), rng.randrange(1, 60) * self.mss - rng.randint(0, 15)]
        for place in places:
            marker = self.marker()
            # In a head these decide for the whole session, and most stories should have a tail.
            too_early = marker in _HARSH_MARKERS and place < DEPTH and rng.random() < 0.8
            if place + len(marker) < size and not too_early:
                data[place : place + len(marker)] = marker
        return bytes(data)

    def frames(self):
        kind = self.number % 10
        if kind == 9:
            return self._datagrams()
        if kind == 8:
            ports = _PORTS_WITH_CONTENTLESS_RULES
            return self._connection(ports[self.number // 10 % len(ports)], protocols.alternating)
        if kind == 7:
            return self._connection(5004, None)
        dialogue, port = list(_DIALOGUES.items())[kind]
        return self._connection(port, dialogue)

    def _connection(self, port, dialogue):
        rng = self.rng
        scales = rng.choice([(None, None), (7, None), (0, 0), (2, 9), (7, 7), (7, 7), (14, 14)])
        shifts = (0, 0) if None in scales else scales
        tcp = Connection(
            (self.hosts[CLIENT], 40000),
            (self.hosts[SERVER], port),
            first_sequences=[rng.choice([2**32 - 60_000, rng.getrandbits(32)]) for _ in "cs"],
            scales=scales,
            windows=[min(rng.choice([49152, 1 << 20]) >> shift, 0xFFFF) for shift in shifts],
            mss=self.mss,
            timestamps=rng.random() < 0.5,
            sack=rng.random() < 0.5,
        ).open()
        self.log.append(f"port {port}, scales {scales}, timestamps {tcp.timestamps}")
        if dialogue:
            steps = [step for side, data in dialogue(self) for step in self._steps(tcp, side, data)]
        else:
            both = [self._steps(tcp, side, self.bulk()) for side in (CLIENT, SERVER)]
            steps = [step for pair in zip_longest(*both) for step in pair if step]
        if port not in _PORTS_WITH_CONTENTLESS_RULES:
            sizes = (sum(len(data) for by, data in steps if by == s) for s in (CLIENT, SERVER))
            self.tail_segments = sum(max(size - DEPTH, 0) // tcp.segment_size for size in sizes)
        half_closes = dialogue is protocols.download and rng.random() < 0.3
        sent = [0, 0]
        for number, (side, data) in enumerate(steps):
            earlier = len(tcp.frames)
            self._deliver(tcp, side, data)
            sent[side] += len(data)
            if self.tail_segments:
                in_tail = min(max(sent[side] - DEPTH, 0) / len(data), 1)
                self.tail_packets += round(in_tail * (len(tcp.frames) - earlier))
            if half_closes and number == len(steps) * 2 // 3:
                tcp.finish(CLIENT)
        if half_closes:
            tcp.finish(SERVER)
        elif (ending := rng.randrange(4)) < 2:
            tcp.close(ending)
        elif ending == 2:
            tcp.segment(rng.choice([CLIENT, SERVER]), flags=RST | ACK)
        return tcp.frames

    def _steps(self, tcp, side, data):
        steps, start = [], 0
        while start < len(data):
            end = start + tcp.segment_size * self.rng.choice([1, 1, 2, 5, 30])
            steps.append((side, data[start:end]))
            start = end
        return steps

    def _deliver(self, tcp, side, data):
        rng = self.rng
        if self.impairments and len(data) == tcp.segment_size and rng.random() < 0.6:
            impairment = rng.choice(self.impairments)
            self.log.append(f"frame {len(tcp.frames)}: {impairment.__name__}")
            marker = self.marker() if rng.random() < 0.5 else b""
            impairment(tcp, side, data, (rng.randbytes(20) + marker).ljust(len(data), b"."))
            tcp.acknowledge(1 - side)
        else:
            tcp.send(side, data, ack_every=rng.choice([1, 2, 8, 30]))

    def _datagrams(self):
        rng = self.rng
        port = (5005, 7005, 5005, 53)[self.number // 10 % 4]
        udp = Datagrams((self.hosts[CLIENT], 40000), (self.hosts[SERVER], port))
        answered = rng.choice([0, 0.1, 0.5])
        self.log.append(f"UDP port {port}")
        for number in range(300):
            side = SERVER if number and rng.random() < answered else CLIENT
            if port == 53 and side == CLIENT:
                data = protocols.dns_query(number, rng.choice([b"marked", b"other", b"<plain>"]))
            else:
                data = rng.randbytes(rng.choice([0, 20, *[self.mss - 20] * 30]))
                data += self.marker() if rng.random() < 0.08 else b""
            udp.send(side, data)
        return udp.send(CLIENT, b"<reject>").frames
