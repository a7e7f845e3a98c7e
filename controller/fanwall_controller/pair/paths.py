"""Carries VRRP between the members by every path at once: each data port, and the link."""

import time
from collections.abc import Callable
from math import inf

from fanwall.headers import Kind
from fanwall.packets.parsing import Drop
from fanwall.policy.model import Interface, Policy
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.pair.adverts import Advert, body_of, frame_of, signed, verified
from fanwall_controller.pair.link import Link

_CHANNEL, _SERIAL_CHANNEL = "vrrp", "vrrp serial"
_SAME_ADVERT_NS = 10**9  # by which one path may lag behind another
_FORGED_SECONDS = 10


def advertising(policy: Policy) -> dict[int, Interface]:
    """The first interface of each port, leaving out DHCP uplinks."""
    return {each.port: each for each in reversed(list(policy.interfaces.values())) if each.peer_mac}


class Paths:
    def __init__(self, link: Link, on_advert: Callable[[bytes], None]) -> None:
        """`on_advert` gets each of the peer's messages once."""
        self._link, self._on_advert = link, on_advert
        self.heard_at = -inf
        self.heard_on: dict[int, float] = {}  # by port
        self._forged_at = -inf
        self._sent = self._heard = 0  # serial numbers
        self._serial_on: dict[int, int] = {}  # the last, by port
        link.listen(_CHANNEL, lambda packed: self._take(Advert.unpack(packed)))
        link.listen(_SERIAL_CHANNEL, self._on_serial)
        link.on_connect.append(self._tell_serial)

    def _next_serial(self) -> int:
        self._sent = max(self._sent + 1, time.time_ns())
        return self._sent

    def _tell_serial(self) -> None:
        """So that the peer refuses older ones, and accepts ours if our clock was set back."""
        self._link.send(_SERIAL_CHANNEL, b"%d" % self._next_serial())

    def _on_serial(self, serial: bytes) -> None:
        self._heard = int(serial)
        self._serial_on.clear()

    @property
    def hears_forgeries(self) -> bool:
        return time.monotonic() < self._forged_at + _FORGED_SECONDS

    def send(self, context: Context, message: bytes) -> None:
        pair, key = context.policy.pair, self._link.key
        if not (pair and key):
            return
        advert = Advert(message, self._next_serial())
        self._link.send(_CHANNEL, advert.pack())
        for interface in advertising(context.policy).values():
            assert interface.peer_mac
            body = signed(advert._replace(port=interface.port), pair.own_index, key.secret)
            frame = frame_of(body, pair.own_index, interface.mac, interface.peer_mac)
            context.send(frame, Kind.EMIT, interface=interface.id)

    def takes(self, frame: bytes) -> bool:
        """Whether a frame for the firewall itself is the peer's. Raises Drop for a forged one."""
        pair, key = self._link.pair, self._link.key
        if not (pair and key) or (body := body_of(frame, 1 - pair.own_index)) is None:
            return False
        try:
            advert = verified(body, 1 - pair.own_index, key.secret)
        except Drop:
            self._forged_at = time.monotonic()
            raise
        if advert.serial < self._heard - _SAME_ADVERT_NS:
            raise Drop("vrrp_forged")
        if advert.serial > self._serial_on.get(advert.port, 0):
            self._serial_on[advert.port] = advert.serial
            self.heard_on[advert.port] = time.monotonic()
        self._take(advert)
        return True

    def _take(self, advert: Advert) -> None:
        if advert.serial > self._heard:
            self._heard, self.heard_at = advert.serial, time.monotonic()
            self._on_advert(advert.message)
