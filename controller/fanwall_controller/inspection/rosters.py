"""Tells each server its id, its terms, and the helpers whose packets the switch accepts."""

import secrets
from collections.abc import Mapping

from fanwall.headers import HEADERS, Kind
from fanwall_controller.inspection.health import Health
from fanwall_controller.inspection.homes_and_helpers import NOBODY, Dispatch
from fanwall_controller.inspection.site_sync import SiteSync
from fanwall_controller.p4runtime.context import Context

_ROSTER = HEADERS["roster_h"]
_REPEATS = 2  # heartbeats that are answered with a roster after the helpers have changed


class Rosters:
    def __init__(
        self,
        context: Context,
        health: Mapping[int, Health],
        dispatch: Dispatch,
        site_sync: SiteSync,
    ) -> None:
        self._context = context
        self._health = health
        self._dispatch = dispatch
        self._site_sync = site_sync
        self.trusted: frozenset[int] = frozenset()  # the helpers that the switch accepts
        self._repeats: dict[int, int] = {}  # still to send, by server
        self._takeover = 0  # a number for the latest, or 0 if this controller has made none

    def announce(self, trusted: frozenset[int]) -> None:
        """A home that missed this would wait for a fenced helper, or drop a new one's packets."""
        if trusted != self.trusted:
            self.trusted = trusted
            self._send_repeatedly()

    def announce_takeover(self) -> None:
        self._takeover = secrets.randbits(32) | 1  # servers may remember an earlier controller's
        self._send_repeatedly()

    def _send_repeatedly(self) -> None:
        self._repeats = dict.fromkeys(self._health, _REPEATS)
        self.send_all()

    def answer_heartbeat(self, server_id: int) -> None:
        health, repeats = self._health[server_id], self._repeats.pop(server_id, 0)
        if repeats:
            self._repeats[server_id] = repeats - 1
        if repeats or not (health.deserves_trust and health.is_current):
            self.send(server_id)

    def send(self, server_id: int) -> None:
        """An agent starts work at its first roster, so that waits until it has the site's data."""
        health = self._health[server_id]
        if health.term is None or not (health.live or self._site_sync.is_in_force(server_id)):
            return
        body = _ROSTER.pack(
            helpers=len({*self._dispatch.helpers, server_id} - {NOBODY}),
            spread=self._context.options.spread,
            term=health.term,
            helper_term=health.helper_term,
            trusted=sum(1 << each - 1 for each in self.trusted),
        )
        self._context.signal(Kind.ROSTER, body, home=server_id, tag=self._takeover)

    def send_all(self) -> None:
        for server_id in self._health:
            self.send(server_id)
