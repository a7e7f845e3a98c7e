"""Tells a peer that has gone from one that is only busy, and both from a stall of our own."""

import time
from math import inf

from fanwall_controller.pair.link import Link

STALL_SECONDS = 0.4

_CHANNEL = "knock"
_ANSWER_SECONDS = 0.3  # Linux delays an ACK by up to 0.2 s
_JIFFY_SECONDS = 0.02  # the kernel's clock is coarser than ours


class Presence:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.awake_at = 0.0  # when this controller's last stall ended
        self._ticked_at = self._knocked_at = -inf
        link.listen(_CHANNEL, lambda _: None)

    def tick(self) -> float:
        """Returns for how long this controller has just stalled, or 0."""
        now = time.monotonic()
        gap, self._ticked_at = now - self._ticked_at, now
        if gap <= STALL_SECONDS:
            return 0
        self.awake_at = now
        return gap

    def knock(self) -> None:
        """Gives the peer's kernel something to acknowledge. Our heartbeats may be late."""
        if self._is_answered():
            self._knocked_at = time.monotonic()
            self._link.send(_CHANNEL, b"")

    def _is_answered(self) -> bool:
        return self._link.peer_acknowledges(time.monotonic() - self._knocked_at + _JIFFY_SECONDS)

    @property
    def peer_is_there(self) -> bool:
        """False once the link is down, or a knock has gone unanswered."""
        is_early = time.monotonic() < self._knocked_at + _ANSWER_SECONDS
        return self._link.connected and (is_early or self._is_answered())
