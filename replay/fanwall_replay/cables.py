"""Sends and receives on the firewall's data ports, and answers ARP and ND for every host."""

import errno
import os
import select
import socket
import struct
from collections.abc import Iterator, Mapping

from fanwall.flows import ICMP6
from fanwall.headers import MACS
from fanwall.packets import discovery
from fanwall.packets.parsing import TYPE_VLAN, Drop, Packet, type_position
from fanwall.policy.model import Interface, Policy
from fanwall_replay.capture import HOST_MAC
from fanwall_replay.parsing import parse

_SOL_PACKET, _PACKET_AUXDATA = 263, 8
_AUXDATA = struct.Struct("=I12xHH")
_AUXDATA_SPACE = socket.CMSG_SPACE(_AUXDATA.size)
_VLAN_VALID = 0x10
_LONGEST_FRAME = 0xFFFF
_ETHERNET_HEADER = MACS + 2
_BURST = 64
_DISCOVERY = range(133, 138)  # the ICMPv6 types of neighbour discovery


def framed_for(interface: Interface, frame: bytes) -> bytes:
    """The frame with the MAC addresses and VLAN tag that it would have on this interface."""
    if interface.wire_to and interface.vlan is None:
        return frame
    macs = frame[:MACS] if interface.wire_to else interface.mac.to_bytes(6) + HOST_MAC
    tag = b"" if interface.vlan is None else TYPE_VLAN + interface.vlan.to_bytes(2)
    return macs + tag + frame[type_position(frame) :]


class Cables:
    def __init__(self, policy: Policy, ports: Mapping[int, socket.socket], wake: int) -> None:
        """A write to the eventfd `wake` makes receive() return early."""
        self._wake = wake
        self._interfaces = {(each.port, each.vlan): each for each in policy.interfaces.values()}
        self._sockets = {port: ports[port] for port, _ in self._interfaces}
        self._ports = {cable.fileno(): port for port, cable in self._sockets.items()}
        self._queued: list[tuple[socket.socket, bytes]] = []
        self._mtus = policy.port_mtus
        self._poll = select.poll()
        self._poll.register(wake, select.POLLIN)
        for cable in self._sockets.values():
            cable.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
            self._poll.register(cable, select.POLLIN)

    def send(self, port: int, frame: bytes) -> bool:
        """Returns False if the frame exceeds the port's MTU."""
        self.flush()
        try:
            self._sockets[port].send(frame)
        except OSError as error:
            if error.errno != errno.EMSGSIZE:
                raise
            return False
        return True

    def queue(self, port: int, frame: bytes) -> bool:
        """Like send(), but in bursts, so that the firewall's parts wake once for many frames."""
        if len(frame) > self._mtus[port] + _ETHERNET_HEADER:
            return self.send(port, frame)
        self._queued.append((self._sockets[port], frame))
        if len(self._queued) >= _BURST:
            self.flush()
        return True

    def flush(self) -> None:
        for cable, frame in self._queued:
            cable.send(frame)
        self._queued.clear()

    def receive(self, timeout: float) -> Iterator[tuple[Interface, bytes, Packet | None]]:
        """Yields the frames that have left the firewall, except its own ARP and ND."""
        self.flush()
        for descriptor, _ in self._poll.poll(timeout * 1000):
            if descriptor == self._wake:
                os.eventfd_read(descriptor)
                continue
            port = self._ports[descriptor]
            for vlan, frame in _drain(self._sockets[port]):
                interface = self._interfaces.get((port, vlan)) or self._interfaces[port, None]
                packet = parse(frame)
                if interface.wire_to or (packet and not _is_discovery(packet)):
                    yield interface, frame, packet
                elif answer := answer_neighbour_request(frame):
                    self.send(port, framed_for(interface, answer))


def _drain(cable: socket.socket) -> Iterator[tuple[int | None, bytes]]:
    """Yields each waiting frame with its VLAN id, restoring the tag that the kernel strips."""
    while True:
        try:
            frame, ancillary, _, _ = cable.recvmsg(
                _LONGEST_FRAME, _AUXDATA_SPACE, socket.MSG_DONTWAIT
            )
        except BlockingIOError:
            return
        status, tag, tag_type = _AUXDATA.unpack(ancillary[0][2])
        if status & _VLAN_VALID:
            yield tag & 0xFFF, frame[:MACS] + struct.pack("!HH", tag_type, tag) + frame[MACS:]
        else:
            yield None, frame


def _is_discovery(packet: Packet) -> bool:
    return packet.flow.protocol == ICMP6 and packet.icmp_type in _DISCOVERY


def answer_neighbour_request(frame: bytes) -> bytes | None:
    """Answers an ARP request or a neighbour solicitation for any address with HOST_MAC."""
    try:
        request = discovery.parse_discovery(frame[:MACS] + frame[type_position(frame) :])
    except Drop:
        return None
    if request.sought in (None, request.sender):  # a reply, or a gratuitous announcement
        return None
    return discovery.answer(request, int.from_bytes(HOST_MAC))
