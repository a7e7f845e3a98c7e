"""VRRP advertisements on the members' data links, signed because VRRPv3 itself trusts anyone.

Each goes to the peer's MAC address, so that the site's own VRRP routers never hear it. The VRRP
message is followed by a serial number, the port, and an HMAC of all that with the addresses.
"""

import hmac
import struct
from typing import NamedTuple

from fanwall.headers import MACS
from fanwall.packets.parsing import IPV6_HEADER, TYPE_IPV6, Drop
from fanwall.policy.own_stack import VRRP, VRRP_ADDRESSES

_IP = MACS + len(TYPE_IPV6)
_ADDRESSES, _BODY = _IP + 8, _IP + IPV6_HEADER
_NETWORK_CONTROL = 0x6C00_0000  # the IP version, and DSCP CS6
_HOP_LIMIT = 255
_TRAILER = struct.Struct("!QH")
_TAG = 16  # bytes


class Advert(NamedTuple):
    message: bytes  # as keepalived made it
    serial: int  # rises with each, so that a recording is of no use
    port: int = 0  # that it was sent from, unless it goes by the link

    def pack(self) -> bytes:
        return self.message + _TRAILER.pack(self.serial, self.port)

    @classmethod
    def unpack(cls, packed: bytes) -> "Advert":
        return cls(packed[: -_TRAILER.size], *_TRAILER.unpack(packed[-_TRAILER.size :]))


def _addresses(sender: int) -> bytes:
    return b"".join(VRRP_ADDRESSES[index].to_bytes(16) for index in (sender, 1 - sender))


def frame_of(body: bytes, sender: int, source_mac: int, mac: int) -> bytes:
    """`sender` is a member's index, here and below."""
    header = struct.pack("!IHBB", _NETWORK_CONTROL, len(body), VRRP, _HOP_LIMIT)
    return mac.to_bytes(6) + source_mac.to_bytes(6) + TYPE_IPV6 + header + _addresses(sender) + body


def body_of(frame: bytes, sender: int) -> bytes | None:
    """None unless the frame is VRRP from that member to the other."""
    is_vrrp = frame[MACS:_IP] == TYPE_IPV6 and frame[_IP + 6 : _IP + 7] == bytes((VRRP,))
    if not is_vrrp or frame[_ADDRESSES:_BODY] != _addresses(sender):
        return None
    return frame[_BODY : _BODY + int.from_bytes(frame[_IP + 4 : _IP + 6])]


def _tag(packed: bytes, sender: int, secret: bytes) -> bytes:
    return hmac.digest(secret, _addresses(sender) + packed, "sha256")[:_TAG]


def signed(advert: Advert, sender: int, secret: bytes) -> bytes:
    return advert.pack() + _tag(advert.pack(), sender, secret)


def verified(body: bytes, sender: int, secret: bytes) -> Advert:
    packed, tag = body[:-_TAG], body[-_TAG:]
    if not hmac.compare_digest(tag, _tag(packed, sender, secret)):
        raise Drop("vrrp_forged")
    return Advert.unpack(packed)
