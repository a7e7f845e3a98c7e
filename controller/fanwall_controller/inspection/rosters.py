"""Tells each server its id, its terms, and the helpers whose packets the switch accepts."""

from collections.abc import Mapping

from fanwall.headers import HEADERS, Kind
from fanwall_controller.inspection.health import Health
from fanwall_controller.inspection.homes_and_helpers import NOBODY, Dispatch
from fanwall_controller.inspection.site_sync import SiteSync
from fanwall_controller.p4runtime.context import Context

_ROSTER = HEADERS["roster_h"]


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
        self._context.signal(Kind.ROSTER, body, home=server_id)

    def send_all(self) -> None:
        for server_id in self._health:
            self.send(server_id)
