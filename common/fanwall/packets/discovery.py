"""Parses and builds ARP and IPv6 neighbour discovery messages, behind one interface."""

import struct
from typing import NamedTuple

from fanwall.headers import CONSTANTS, MACS
from fanwall.packets.making import icmp
from fanwall.packets.parsing import ETHER_TYPES, Drop, parse_frame
from fanwall.packets.rewriting import transport_is_intact

_ARP_TYPE = CONSTANTS["TYPE_ARP"].to_bytes(2)
_ARP = struct.Struct("!6sH6sI6sI")
_ARP_FOR_IPV4 = bytes.fromhex("0001 0800 06 04")
_ARP_REQUEST, _ARP_REPLY = 1, 2
_SOLICITATION, _ADVERTISEMENT = 135, 136
_SOURCE_MAC_OPTION, _TARGET_MAC_OPTION = 1, 2
_ROUTER, _SOLICITED, _OVERRIDE = 0x80, 0x40, 0x20
_ALL_NODES = 0xFF02 << 112 | 1
_SOLICITED_NODES = 0xFF02 << 112 | 0x1FF << 24
_BROADCAST = (1 << 48) - 1
_HOP_LIMIT = 255


class Discovery(NamedTuple):
    version: int
    sender: int  # IP address; 0 in a duplicate address probe
    mac: int  # of the sender
    sought: int | None  # the IP address that a request asks about; None in a reply
    overrides: bool = True  # whether it may replace a known MAC address; a proxy's reply may not


def link_local(mac: int) -> int:
    return 0xFE80 << 112 | (mac >> 24 ^ 0x020000) << 40 | 0xFFFE << 24 | mac & 0xFFFFFF


def is_about_routers(frame: bytes) -> bool:
    """Whether an ARP or ND frame is a router solicitation, an advertisement or a redirect."""
    if frame[MACS : MACS + 2] == _ARP_TYPE:
        return False
    return parse_frame(frame).flow.destination_port >> 8 not in (_SOLICITATION, _ADVERTISEMENT)


def parse_discovery(frame: bytes) -> Discovery:
    is_arp = frame[MACS : MACS + 2] == _ARP_TYPE
    found = _parse_arp(frame[MACS + 2 :]) if is_arp else _parse_nd(frame)
    if not found.mac or found.mac >> 40 & 1:
        raise Drop("malformed")
    return found


def _parse_arp(body: bytes) -> Discovery:
    if len(body) < _ARP.size:
        raise Drop("bad_length")
    kind, operation, mac, sender, _, target = _ARP.unpack_from(body)
    if kind != _ARP_FOR_IPV4 or operation not in (_ARP_REQUEST, _ARP_REPLY):
        raise Drop("malformed")
    return Discovery(4, sender, int.from_bytes(mac), target if operation == _ARP_REQUEST else None)


def _parse_nd(frame: bytes) -> Discovery:
    packet = parse_frame(frame)
    body = packet.ip[packet.transport :]
    if packet.flow.destination_port not in (_SOLICITATION << 8, _ADVERTISEMENT << 8):
        raise Drop("router_discovery")
    if len(body) < 24 or not transport_is_intact(packet):
        raise Drop("malformed")
    target, mac, options = int.from_bytes(body[8:24]), frame[MACS // 2 : MACS], body[24:]
    while options:
        if len(options) < 8 or not options[1]:
            raise Drop("malformed")
        if options[0] in (_SOURCE_MAC_OPTION, _TARGET_MAC_OPTION):
            mac = options[2:8]
        options = options[options[1] * 8 :]
    if body[0] == _SOLICITATION:
        return Discovery(6, packet.flow.source, int.from_bytes(mac), target)
    return Discovery(6, target, int.from_bytes(mac), None, bool(body[4] & _OVERRIDE))


def question(
    version: int, own_mac: int, own_address: int, sought: int, mac: int | None = None
) -> bytes:
    """With `mac`, only the host that had the address is asked."""
    if version == 4:
        return _arp(_ARP_REQUEST, own_mac, own_address, mac or _BROADCAST, sought)
    if mac:
        return _nd(_SOLICITATION, 0, own_mac, own_address, mac, sought, sought)
    group = _SOLICITED_NODES | sought & 0xFFFFFF
    return _nd(_SOLICITATION, 0, own_mac, own_address, _group_mac(group), group, sought)


def answer(asked: Discovery, own_mac: int) -> bytes:
    sought = asked.sought
    assert sought is not None
    if asked.version == 4:
        return _arp(_ARP_REPLY, own_mac, sought, asked.mac, asked.sender)
    flags, mac, address = _ROUTER | _OVERRIDE, _group_mac(_ALL_NODES), _ALL_NODES
    if asked.sender:
        flags, mac, address = flags | _SOLICITED, asked.mac, asked.sender
    return _nd(_ADVERTISEMENT, flags, own_mac, sought, mac, address, sought)


def announcement(own_mac: int, address: int) -> bytes:
    """Tells all of a link's hosts that the IPv6 address is ours."""
    return answer(Discovery(6, 0, 0, address), own_mac)


def gratuitous_arp(own_mac: int, address: int) -> bytes:
    return _arp(_ARP_REQUEST, own_mac, address, (1 << 48) - 1, address)


def _group_mac(group: int) -> int:
    return 0x3333 << 32 | group & 0xFFFFFFFF


def _arp(operation: int, own_mac: int, own_address: int, mac: int, address: int) -> bytes:
    target_mac = (0 if operation == _ARP_REQUEST else mac).to_bytes(6)
    body = _ARP.pack(
        _ARP_FOR_IPV4, operation, own_mac.to_bytes(6), own_address, target_mac, address
    )
    return mac.to_bytes(6) + own_mac.to_bytes(6) + _ARP_TYPE + body


def _nd(
    kind: int, flags: int, own_mac: int, own_address: int, mac: int, address: int, target: int
) -> bytes:
    option = _SOURCE_MAC_OPTION if kind == _SOLICITATION else _TARGET_MAC_OPTION
    rest = struct.pack("!B3x16sBB6s", flags, target.to_bytes(16), option, 1, own_mac.to_bytes(6))
    link = mac.to_bytes(6) + own_mac.to_bytes(6) + ETHER_TYPES[6].to_bytes(2)
    return link + icmp(6, own_address, address, (kind, 0), rest, _HOP_LIMIT)
