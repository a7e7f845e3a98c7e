"""A traffic generator that plays many clients behind NAT and their servers, frame by frame."""

import random
import select
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address
from itertools import count, islice

from fanwall.errors import FanwallError
from fanwall.flows import TCP, UDP, Flow
from fanwall.packets.parsing import ACK, RST, SYN
from fanwall.policy.model import Policy
from fanwall.policy.own_stack import VRRP
from fanwall_bench.forwarding import workload
from fanwall_bench.forwarding.workload import CLIENT, SERVER
from fanwall_replay.cables import answer_neighbour_request, framed_for

CLIENTS, INSIDE_ROUTER = "10.1.0.0/20", "10.0.1.2"
NETWORK = f"""
interfaces:
  {CLIENT}: {{port: 1, zone: inside, addresses: [{workload.CLIENT_NETWORK}]}}
  {SERVER}: {{port: 2, zone: outside, addresses: [{workload.OUTSIDE_ADDRESS}/24]}}
routes:
  - {{to: 0.0.0.0/0, via: {workload.GATEWAY}}}
  - {{to: {CLIENTS}, via: {INSIDE_ROUTER}}}
nat:
  - {{from: inside, to: outside, masquerade: true}}
zones:
  inside: {{sessions: 1048576, new_sessions: 999999}}
"""

_FIRST_CLIENT, _CLIENT_COUNT = int(IPv4Address("10.1.0.0")), 4096
_FIRST_SERVER, _SERVER_COUNT = int(IPv4Address("100.64.0.0")), 20_000
_EPHEMERAL_PORTS = range(32768, 61000)  # Linux's default range
_WAIT_SECONDS = 60
_KNOCKED_PORT, _KNOCK_INTERVAL, _KNOCKING_SECONDS = 443, 0.01, 300
_SILENT_SECONDS, _PACING_SECONDS = 0.2, 0.001
_IPV4 = b"\x08\0"
_PROTOCOL_AT, _FLAGS_AT = 23, 47


def _segment(sequence: int, acknowledged: int, flags: int) -> bytes:
    """A TCP header from after its ports. No device under test verifies the checksum."""
    return sequence.to_bytes(4) + acknowledged.to_bytes(4) + bytes((0x50, flags, 255, 255, 0, 0))


_SYN_ACK, _ACK, _RST = _segment(1, 2, SYN | ACK), _segment(2, 2, ACK), _segment(2, 0, RST)


def _ends() -> Iterator[tuple[int, int, int]]:
    """Yields a client, a server and an unused source port. Some servers get most calls."""
    chance = random.Random(0)
    ports = [count(chance.randrange(len(_EPHEMERAL_PORTS))) for _ in range(_CLIENT_COUNT)]
    while True:
        client = chance.randrange(_CLIENT_COUNT)
        server = _FIRST_SERVER + 199 * int(_SERVER_COUNT * chance.random() ** 2)
        port = _EPHEMERAL_PORTS[next(ports[client]) % len(_EPHEMERAL_PORTS)]
        yield _FIRST_CLIENT + client, server, port


class Callers:
    """Makes `window` calls at a time. A call is a datagram and its reply, or a TCP handshake."""

    def __init__(self, policy: Policy, ports: Mapping[int, socket.socket], window: int) -> None:
        self._inside, outside = policy.interfaces[CLIENT], policy.interfaces[SERVER]
        self._near, self._far = ports[self._inside.port], ports[outside.port]
        self._interfaces = {self._near: self._inside, self._far: outside}
        self._handlers = {self._near: self._as_client, self._far: self._as_server}
        self._window = window
        self._ends = _ends()
        self._completed = 0
        self._resets = False
        self.first_arrival = 0.0  # when a server last received a call's first packet

    def first_packets(self, calls: int, protocol: int, port: int) -> list[bytes]:
        flows = (Flow(4, protocol, *ends, port) for ends in islice(self._ends, calls))
        return [workload.frame(self._inside, flow, tcp_flags=SYN) for flow in flows]

    def call(self, first_packets: Sequence[bytes], *, reset: bool = False) -> float:
        """Makes the calls and returns the seconds taken. With `reset`, each ends with a RST."""
        self._completed, self._resets = 0, reset
        sent, began = 0, time.perf_counter()
        deadline = began + _WAIT_SECONDS
        while self._completed < len(first_packets):
            if more := first_packets[sent : self._completed + self._window]:
                for frame in more:
                    self._near.send(frame)
                sent, deadline = sent + len(more), time.perf_counter() + _WAIT_SECONDS
            self._serve(1)
            if time.perf_counter() > deadline:
                raise FanwallError(f"only {self._completed:,} of {sent:,} calls got through")
        return time.perf_counter() - began

    def rate(self, first_packets: Sequence[bytes], pace: float, seconds: float) -> float:
        """Starts at most `pace` calls a second, for at most `seconds`, and repeats none that is
        lost. Returns the calls completed a second."""
        self.finish_calls()
        self._completed, self._resets = 0, False
        sent = lost = 0
        began = heard = time.perf_counter()
        while (now := time.perf_counter()) < began + seconds:
            if now > heard + _SILENT_SECONDS:
                lost = sent - self._completed
            if self._completed + lost >= len(first_packets):
                break
            due = int(min(self._completed + lost + self._window, (now - began) * pace + 1))
            for frame in first_packets[sent:due]:
                self._near.send(frame)
                sent, heard = sent + 1, now
            if self._serve(_PACING_SECONDS):
                heard = now
        return self._completed / (now - began)

    def delay_ms(self, protocol: int, port: int) -> float:
        """Makes one call, and returns the time that its first packet took to reach the server."""
        first = self.first_packets(1, protocol, port)
        began = time.perf_counter()
        self.call(first)
        return 1000 * (self.first_arrival - began)

    def knock(self) -> None:
        """Starts a new call every few milliseconds, until one of them gets through."""
        self._completed, deadline = 0, time.perf_counter() + _KNOCKING_SECONDS
        while not self._completed:
            if time.perf_counter() > deadline:
                raise FanwallError("no call got through")
            self._near.send(self.first_packets(1, UDP, _KNOCKED_PORT)[0])
            self._serve(_KNOCK_INTERVAL)

    def finish_calls(self) -> None:
        """Answers calls until the cables fall silent."""
        while self._serve(_SILENT_SECONDS):
            pass

    def _serve(self, timeout: float) -> bool:
        """Handles the frames that have come, and returns whether any came within the timeout."""
        ready, _, _ = select.select(self._handlers, (), (), timeout)
        for cable in ready:
            self._drain(cable, self._handlers[cable])
        return bool(ready)

    def send_acks(self, syns: Sequence[bytes]) -> None:
        """Sends a bare ACK on each connection, which passes only if its session still exists."""
        self.call([syn[:38] + _ACK + syn[38 + len(_ACK) :] for syn in syns])

    def _drain(self, cable: socket.socket, handle: Callable[[bytes], None]) -> None:
        with suppress(BlockingIOError):
            while True:
                frame = cable.recv(64, socket.MSG_DONTWAIT)
                if frame[12:14] == _IPV4:
                    if frame[_PROTOCOL_AT] != VRRP:
                        handle(frame)
                elif answer := answer_neighbour_request(frame):
                    cable.send(framed_for(self._interfaces[cable], answer))

    def _as_server(self, frame: bytes) -> None:
        is_tcp = frame[_PROTOCOL_AT] == TCP
        if not is_tcp or frame[_FLAGS_AT] == SYN:
            self.first_arrival = time.perf_counter()
            self._far.send(workload.reply(frame, _SYN_ACK if is_tcp else b""))
        elif frame[_FLAGS_AT] == (RST if self._resets else ACK):
            self._completed += 1

    def _as_client(self, frame: bytes) -> None:
        if frame[_PROTOCOL_AT] != TCP:
            self._completed += 1
            return
        self._near.send(workload.reply(frame, _ACK))
        if self._resets:
            self._near.send(workload.reply(frame, _RST))
