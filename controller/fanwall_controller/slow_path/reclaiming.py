"""Ends the sessions that a flood has left behind, so that they do not keep real ones out.

A session is unconfirmed while its client has shown no sign of being real: a TCP handshake is
unfinished, or any other client has sent only one packet, and had few replies.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from fanwall.clock import steady
from fanwall.flows import TCP, Flow
from fanwall.policy.model import Zone
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.quantum import EqualShare
from fanwall_controller.sessions.expiry import Expiry
from fanwall_controller.sessions.keys import flow_in
from fanwall_controller.sessions.session import OPENING, Session
from fanwall_controller.sessions.table import SessionTable
from fanwall_controller.slow_path.flood import SAMPLE, Flood
from fanwall_controller.slow_path.flood_targets import LEAST_SAMPLE, Target, heaviest
from fanwall_controller.slow_path.limits import Limits

GRACE_SECONDS = 2  # for a real client to confirm its session
# Parts of a zone's share of sessions.
_EMPTIED_TO, _EMPTIED_FROM, CAP = 1 / 2, 5 / 8, 3 / 4
_ALERT_SECONDS = 60  # for which a zone is kept from filling again
_PAUSE_SECONDS = 0.5
_BATCH = 256
_MOST_REPLIES = 4


@dataclass
class _Shortage:
    until: float = 0
    refusals: int = 0
    refused: deque[Flow] = field(default_factory=partial(deque, maxlen=SAMPLE))


def _may_be_unconfirmed(session: Session) -> bool:
    if session.client_key[1] == TCP:
        return session.state is OPENING
    return session.traffic.packets <= 1 and session.traffic.reply_packets <= _MOST_REPLIES


class Reclaimer:
    def __init__(
        self, context: Context, table: SessionTable, expiry: Expiry, limits: Limits
    ) -> None:
        self._context, self._table, self._expiry, self._limits = context, table, expiry, limits
        self._shortages: dict[tuple[Zone, int], _Shortage] = {}  # by zone and IP version
        self._has_shortage = asyncio.Event()

    def on_full(self, zone: Zone, version: int, refused: Flow | None = None) -> None:
        if not (shortage := self._shortages.get((zone, version))):
            shortage = self._shortages[zone, version] = _Shortage()
            self._has_shortage.set()
        shortage.until = time.monotonic() + _ALERT_SECONDS
        shortage.refusals += 1
        if refused:
            shortage.refused.append(refused)

    async def unconfirmed(self, sessions: Sequence[Session]) -> list[Session]:
        """Asks the switch, since the controller hears of a session's progress only now and then."""
        doubtful = [each for each in sessions if each.installed and _may_be_unconfirmed(each)]
        await self._table.counters.read(doubtful)
        unknown = set(await self._expiry.ask_states([s for s in doubtful if s.state is OPENING]))
        return [s for s in doubtful if _may_be_unconfirmed(s) and not s.ended and s not in unknown]

    async def _reclaim(self, sessions: Sequence[Session]) -> list[Session]:
        ended: list[Session] = []
        for start in range(0, len(sessions), _BATCH):
            for session in await self.unconfirmed(sessions[start : start + _BATCH]):
                self._table.end(session, "reclaimed")
                ended.append(session)
        return ended

    async def clear_up_after(self, flood: Flood) -> None:
        """Ends the half-open sessions that it has by now, through which its SYNs could go on."""
        oldest = steady() - 2 * self._context.policy.timeouts.tcp_opening
        recent = list(takewhile(lambda each: each.began > oldest, self._table.newest_first()))
        await asyncio.sleep(GRACE_SECONDS)
        if time.monotonic() < flood.forged_until:
            await self._reclaim(
                await _those(recent, lambda s: s.state is OPENING and flood.holds(s))
            )

    async def keep_making_room(self, on_hog: Callable[[Zone, Target, bool], None]) -> None:
        """`on_hog` is told of a target that fills its zone, and whether with forged SYNs."""
        while await self._has_shortage.wait():
            began = time.monotonic()
            for (zone, version), shortage in list(self._shortages.items()):
                if began > shortage.until or self._context.policy.zones.get(zone.name) != zone:
                    del self._shortages[zone, version]
                elif shortage.refusals >= LEAST_SAMPLE:  # a zone that is merely full loses nothing
                    await self._make_room(zone, version, shortage, on_hog)
            if not self._shortages:
                self._has_shortage.clear()
            await asyncio.sleep(max(_PAUSE_SECONDS, time.monotonic() - began))

    async def _make_room(
        self,
        zone: Zone,
        version: int,
        shortage: _Shortage,
        on_hog: Callable[[Zone, Target, bool], None],
    ) -> None:
        held, share = self._limits.room(zone, version)
        if held <= _EMPTIED_FROM * share:
            return
        versions = (4, 6) if zone.limits.sessions else (version,)  # as the limit counts them
        sessions = await _those(
            list(self._table),
            lambda s: s.client_key[0] == zone.id and flow_in(s.client_key).version in versions,
        )
        latest = steady() - GRACE_SECONDS
        old = await _those(sessions, lambda s: s.began < latest and _may_be_unconfirmed(s))
        excess, ended = held - int(_EMPTIED_TO * share), list[Session]()
        while old and len(ended) < excess:
            wanted = excess - len(ended)
            ended += await self._reclaim(old[:wanted])
            del old[:wanted]
        if 2 * len(ended) >= excess:
            for target in _main_targets(ended):
                if target.protocol == TCP:
                    on_hog(zone, target, True)
        else:
            for target in _main_targets(sessions):
                # A whole protocol is no hog: any busy zone is mostly TCP.
                if target.precision and not all(map(target.covers, shortage.refused)):
                    on_hog(zone, target, False)
        shortage.refused.clear()


def _main_targets(sessions: Sequence[Session]) -> list[Target]:
    """The targets of these sessions, if they are the targets of most."""
    sample = [each.client.arrives for each in sessions[:: len(sessions) // SAMPLE + 1]]
    targets = heaviest(sample)
    covered = sum(target.covers(flow) for target in targets for flow in sample)
    return targets if 2 * covered > len(sample) else []


async def _those(sessions: Sequence[Session], test: Callable[[Session], bool]) -> list[Session]:
    found: list[Session] = []
    turns = EqualShare()
    for start in range(0, len(sessions), _BATCH):
        found += filter(test, sessions[start : start + _BATCH])
        await turns.yield_if_due()
    return found
