"""A running firewall whose every neighbour is played by the test, packet by packet."""

import queue
import select
import socket
import struct
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6ND_NA, ICMPv6ND_NS, ICMPv6NDOptDstLLAddr, IPv6
from scapy.layers.l2 import ARP, Dot1Q, Ether

from fanwall.api import call
from fanwall.policy import parse_policy
from fanwall_lab.waiting import wait_until
from ptf_tests.harness.packets import Flow, ethernet, ip, mac_text

C, D, N, S, R = "10.0.0.2", "10.0.0.3", "192.0.2.1", "198.51.100.10", "192.0.2.254"
C6, S6 = "2001:db8:1::2", "2001:db8:2::10"
_HOST = 0x0200000000AA
HOST_MAC = mac_text(_HOST)
CLOSING_SECONDS = 1
SHORT_PORT, SHORT_SECONDS = 7000, 2

NETWORK = f"""
mtu: 9000
interfaces:
  lan: {{port: 1, zone: inside, addresses: [10.0.0.1/24, "2001:db8:1::1/64"]}}
  wan: {{port: 2, zone: outside, addresses: [192.0.2.1/24, "2001:db8:2::1/64"]}}
  narrow: {{port: 3, zone: outside, addresses: [203.0.113.1/24, "2001:db8:3::1/64"], mtu: 1280}}
  ten: {{port: 4, vlan: 10, zone: inside, addresses: [10.0.10.1/24]}}
  twenty: {{port: 4, vlan: 20, zone: lab, addresses: [10.0.20.1/24]}}
  thirty: {{port: 4, vlan: 30, zone: guests, addresses: [10.0.30.1/24]}}
  left: {{port: 5, zone: left, wire_to: right}}
  right: {{port: 6, zone: right}}
routes:
  - {{to: 0.0.0.0/0, via: {R}}}
timeouts:
  tcp_closing: {CLOSING_SECONDS}
  services: {{tcp/{SHORT_PORT}: {SHORT_SECONDS}, udp/{SHORT_PORT}: {SHORT_SECONDS}}}
inspection:
  servers:
    ids1: {{port: 11}}
"""
MASQUERADE = "{from: inside, to: outside, masquerade: true}"
_ports = count(20000)
_SOL_PACKET, _PACKET_AUXDATA, _VLAN_VALID = 263, 8, 0x10
_SO_RCVBUFFORCE = 33
_WAIT_SECONDS = 10


def policy(*rules, nat=(MASQUERADE,), action="allow", more=""):
    """Outbound is permitted, but for telnet, unless `rules` say otherwise."""
    rules += (
        "{name: no-telnet, service: [tcp/23, udp/23], action: deny}",
        f"{{name: outbound, from: [inside, left], action: {action}}}",
    )
    return f"{NETWORK}rules: [{', '.join(rules)}]\nnat: [{', '.join(nat)}]\n{more}"


def is_link_control(frame):
    """Whether a frame may be ARP, ND, MLD or IGMP. Scapy is too slow to look at every frame."""
    typed = frame[16:] if frame[12:14] == b"\x81\x00" else frame[12:]
    is_nd = typed[:2] == b"\x86\xdd" and typed[8:10] == b"\x3a\xff"
    return bool(frame[0] & 1) or typed[:2] == b"\x08\x06" or is_nd


def is_announcement(frame):
    """Whether Linux may send the frame unasked, about its own addresses and groups."""
    if ARP in frame:
        return frame.psrc == frame.pdst
    if IPv6 not in frame:
        return False
    is_probe = ICMPv6ND_NS in frame and frame[IPv6].src == "::"
    is_advertisement = ICMPv6ND_NA in frame and frame[IPv6].dst == "ff02::1"
    return is_probe or is_advertisement or frame[IPv6].dst == "ff02::16"


class Harness:
    def __init__(self, rig):
        self.firewall = rig.firewall
        self.policy = rig.firewall.settings.policy
        self.text = rig.firewall.settings.policy_file.read_text()
        self.answers_neighbours = True
        self.announcements = []  # kept apart from the frames that a test receives
        self._ports = {each.port: rig.ports[each.port] for each in self.policy.interfaces.values()}
        self._frames = queue.SimpleQueue()
        self._stop = threading.Event()
        for cable in self._ports.values():
            cable.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
            cable.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 24)
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def close(self):
        self._stop.set()
        self._listener.join()

    def call(self, operation, **arguments):
        return call(operation, socket=self.firewall.control_socket, **arguments)

    def commit(self, text, **arguments):
        path = self.firewall.settings.policy_file
        report = self.call("commit", path=str(path), text=text, **arguments)
        if not arguments.get("dry_run"):
            self.text, self.policy = text, parse_policy(text, ids=self.policy.ids)
        return report

    def sessions(self):
        self.call("sync")
        return self.call("sessions")

    def states(self):
        return [session["state"] for session in self.sessions()]

    def counts(self):
        """What the switch and the controller did with packets, by reason."""
        status = self.call("sync")
        return Counter(status["packets"]) + Counter(status["controller"])

    def _listen(self):
        ports = {cable: port for port, cable in self._ports.items()}
        while not self._stop.is_set():
            for cable in select.select(list(ports), [], [], 0.2)[0]:
                frame, extra, _, address = cable.recvmsg(65536, 64)
                if address[2] == socket.PACKET_OUTGOING:
                    continue
                flags, tag, kind = struct.unpack_from("I12xHH", extra[0][2])
                if flags & _VLAN_VALID:  # the kernel has stripped the VLAN tag, so put it back
                    frame = frame[:12] + struct.pack("!HH", kind, tag) + frame[12:]
                if not self._answer_neighbour(ports[cable], frame):
                    self._frames.put((ports[cable], frame))

    def _answer_neighbour(self, port, frame):
        on_wire = any(
            each.port == port and each.wire_to for each in self.policy.interfaces.values()
        )
        if on_wire or not is_link_control(frame):
            return False
        asked = Ether(frame)
        if is_announcement(asked):
            self.announcements.append(asked)
            return True
        is_question = asked.op == 1 if ARP in asked else ICMPv6ND_NS in asked
        # Only Linux asks by unicast, at times of its own, to see that a neighbour is still there.
        if not is_question or (frame[0] & 1 and not self.answers_neighbours):
            return False
        if ARP in asked:
            answer = ARP(op=2, hwsrc=HOST_MAC, psrc=asked.pdst, hwdst=asked.src, pdst=asked.psrc)
        else:
            answer = ip(asked.tgt, asked[IPv6].src) / ICMPv6ND_NA(tgt=asked.tgt, R=0, S=1)
            answer /= ICMPv6NDOptDstLLAddr(lladdr=HOST_MAC)
        vlan = asked.vlan if Dot1Q in asked else None
        self._ports[port].send(ethernet(int.from_bytes(frame[6:12]), _HOST, vlan, answer))
        return True

    def frame(self, name, packet):
        interface = self.policy.interfaces[name]
        return ethernet(interface.mac, _HOST, interface.vlan, packet)

    def send(self, name, *packets):
        """Each of `packets` is an IP packet, or the bytes of a whole frame."""
        frames = [each if isinstance(each, bytes) else self.frame(name, each) for each in packets]
        for frame in frames:
            self._ports[self.policy.interfaces[name].port].send(frame)

    def receive_frame(self, name):
        try:
            port, frame = self._frames.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            raise AssertionError(f"nothing came out of {name}: {self.counts()}") from None
        assert port == self.policy.interfaces[name].port, Ether(frame).summary()
        return frame

    def receive(self, name):
        """The next IP packet out of the firewall, which must leave by that interface."""
        frame, interface = Ether(self.receive_frame(name)), self.policy.interfaces[name]
        if not interface.wire_to:
            assert (frame.src, frame.dst) == (mac_text(interface.mac), HOST_MAC)
            assert (frame.vlan if Dot1Q in frame else None) == interface.vlan
        return frame[IP] if IP in frame else frame[IPv6]

    def expect(self, name, *packets):
        for packet in packets:
            found = self.receive(name)
            assert bytes(found).hex() == bytes(packet).hex(), f"{found!r} is not {packet!r}"

    def strays(self):
        self.call("sync")
        return [f"{name}: {Ether(frame).summary()}" for name, frame in self.drain()]

    def drain(self):
        """Every frame that has left the firewall, with the name of an interface on its port."""
        names = {each.port: name for name, each in self.policy.interfaces.items()}
        waiting = [self._frames.get() for _ in range(self._frames.qsize())]
        return [(names[port], frame) for port, frame in waiting]

    def collect(self, count):
        """As drain, once that many frames have come out."""
        wait_until(lambda: self._frames.qsize() >= count, _WAIT_SECONDS, f"{count} frames")
        return self.drain()

    def fill(self, talk, count):
        """Opens that many UDP sessions, from the client's ports 1 and up."""
        frame = self.frame(talk.near, talk.from_client(UDP() / b"fill"))
        at = len(frame) - 12
        for start in range(1, count + 1, 32):
            ports = range(start, min(start + 32, count + 1))
            self.send(talk.near, *(frame[:at] + n.to_bytes(2) + frame[at + 2 :] for n in ports))
            for _ in ports:
                self.receive_frame(talk.far)

    @contextmanager
    def counting(self, reason, times=1):
        before = self.counts()
        yield
        wait_until(
            lambda: self.counts()[reason] >= before[reason] + times,
            _WAIT_SECONDS,
            f"{reason} to be counted",
        )
        assert (self.counts() - before)[reason] == times

    def drops(self, reason, name, *packets, times=None):
        with self.counting(reason, times or len(packets)):
            self.send(name, *packets)
        assert self.strays() == []


@dataclass
class Talk:
    """A client and a server. What one says must reach the other exactly, but for NAT."""

    wall: Harness
    client: str = C
    server: str = S
    port: int = 443
    client_port: int = field(default_factory=lambda: next(_ports))
    near: str = "lan"
    far: str = "wan"
    seen_as: str | None = N  # None: no source NAT
    seen_port: int | None = None  # learnt from the first packet
    dialled: tuple[str, int] | None = None  # what destination NAT turns into the server

    @property
    def _arriving(self):
        """The client's flow before NAT. Its protocol is 0, since a Talk may use any."""
        return Flow(0, self.client, self.client_port, *(self.dialled or (self.server, self.port)))

    @property
    def _leaving(self):
        """The client's flow after NAT."""
        source, port = self.seen_as or self.client, self.seen_port or self.client_port
        return Flow(0, source, port, self.server, self.port)

    def from_client(self, transport, **fields):
        return self._arriving.carrying(transport, **fields)

    def from_server(self, transport, **fields):
        return self._leaving.reverse.carrying(transport, **fields)

    def at_server(self, packet):
        return packet if self.near == "left" else self._leaving.translate(packet)

    def at_client(self, packet):
        return packet if self.near == "left" else self._arriving.reverse.translate(packet)

    def client_says(self, transport, **fields):
        packet = self.from_client(transport, **fields)
        self.wall.send(self.near, packet)
        found = self.wall.receive(self.far)
        if self.seen_as and self.seen_port is None:
            self.seen_port = found.sport
        assert bytes(found).hex() == bytes(self.at_server(packet)).hex(), repr(found)
        return found

    def server_says(self, transport, **fields):
        packet = self.from_server(transport, **fields)
        self.wall.send(self.far, packet)
        self.wall.expect(self.near, self.at_client(packet))
        return self.at_client(packet)

    def open(self, client_seq=1000, options=(), server_options=()):
        """Afterwards the next sequence numbers are client_seq + 1 and 5001."""
        self.client_says(tcp("S", client_seq, options=list(options)))
        self.server_says(tcp("SA", 5000, client_seq + 1, options=list(server_options)))
        self.client_says(tcp("A", client_seq + 1, 5001))
        return self

    def exchange_data(self, client_seq=1001, server_seq=5001):
        self.client_says(tcp("PA", client_seq, server_seq) / b"ping")
        self.server_says(tcp("PA", server_seq, client_seq + 4) / b"pong")

    def close(self, client_seq=1001, server_seq=5001):
        self.client_says(tcp("FA", client_seq, server_seq))
        self.server_says(tcp("FA", server_seq, client_seq + 1))
        self.client_says(tcp("A", client_seq + 1, server_seq + 1))

    def exchange_datagrams(self):
        self.client_says(UDP() / b"ping")
        self.server_says(UDP() / b"pong")
        return self


def tcp(flags, seq=0, ack=0, window=65535, **fields):
    return TCP(flags=flags, seq=seq % 2**32, ack=ack % 2**32, window=window, **fields)
