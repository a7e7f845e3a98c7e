"""Sends each server the site and the files that it names, and keeps its last report."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fanwall.batches import batch_numbers, deliver, split_batch
from fanwall.flows import ICMP, ICMP6, TCP, UDP
from fanwall.headers import Kind
from fanwall.policy.home_networks import home_networks
from fanwall.policy.model import Policy, Timeouts
from fanwall.site import REPORT_SECONDS, Progress, Report, Site, Verdict
from fanwall.transfer import Parcel, answer, is_piece
from fanwall_controller.inspection.health import Health
from fanwall_controller.p4runtime.context import Context

_REPORT = TypeAdapter(Report)
_LATEST_END = 1.25  # a session ends up to a quarter of its timeout late
# A server that is not ready repeats its report, since it may have no heartbeat yet.
_ABSENT_SECONDS = 5 * REPORT_SECONDS
_TOO_OLD = "it runs an earlier release of fanwall; upgrade it"
_LOOK_SECONDS = 0.05
_TIMEOUT_NAMES = {TCP: "tcp_established", UDP: "udp", ICMP: "icmp", ICMP6: "icmp"}


def describe_site(policy: Policy, capacity: int) -> Site:
    return Site(tuple(map(str, home_networks(policy))), _longest(policy.timeouts), capacity)


def _longest(timeouts: Timeouts) -> dict[str, int]:
    """The longest timeout of each protocol, since Suricata has none for single services."""
    names = ("tcp_opening", "tcp_established", "tcp_closing", "udp", "icmp", "other")
    longest: dict[str, float] = {name: getattr(timeouts, name) for name in names}
    for services, seconds in timeouts.services:
        for first, last in services:
            for protocol in range(first >> 16, (last >> 16) + 1):
                name = _TIMEOUT_NAMES.get(protocol, "other")
                longest[name] = max(longest[name], seconds)
    return {name: math.ceil(seconds * _LATEST_END) for name, seconds in longest.items()}


@dataclass
class _Peer:
    """What one server has been told, and what it has said."""

    report: Report | None = None
    reported_at: float = -math.inf
    told: Site | None = None
    number: int = -1
    turn_for: str | None = None  # the signatures that it has been told to load
    has_heard: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def answer(self) -> Report | None:
        """Its report, if that is about the latest site."""
        return self.report if self.report and self.report.site == self.number else None


class SiteSync:
    """Resends the site until a server acknowledges it, by naming its number in a report.

    A server that reloads helps no other, so live servers get turns to change their signatures.
    """

    def __init__(self, context: Context, capacity: int, health: Mapping[int, Health]) -> None:
        self._context = context
        self._capacity = capacity
        self._health = health
        self._numbers = batch_numbers()
        self._policy: Policy | None = None
        self._site = Site()
        self._peers: dict[int, _Peer] = {}
        self._trial, self._tester = Parcel(), 0
        self._trying = asyncio.Lock()
        self._holds_turns = False
        self._unsent: dict[int, _Peer] = {}
        self._changed = asyncio.Event()

    def follow_policy(self, unchanged: Collection[int]) -> None:
        """`unchanged` are the ids that still stand for the same servers."""
        if self._policy is not self._context.policy:
            self._policy = self._context.policy
            self._site = describe_site(self._policy, self._capacity)
        for server_id in self._peers.keys() - unchanged:
            self._peers.pop(server_id).has_heard.set()
            self._unsent.pop(server_id, None)
        self.review()

    def forget_report(self, server_id: int) -> None:
        """Forgets the report of a server that may have restarted, so the site is sent again."""
        peer = self._peers.setdefault(server_id, _Peer())
        peer.report, peer.told = None, None
        self.review()

    def on_report(self, server_id: int, record: dict[str, Any]) -> None:
        peer = self._peers.setdefault(server_id, _Peer())
        try:
            peer.report, peer.reported_at = _REPORT.validate_python(record), time.monotonic()
        except ValidationError:
            self._context.events["alerts_unreadable"] += 1
        if (report := peer.answer) and not report.progress and self._context.signatures.root:
            peer.report = replace(
                report, site_in_force=False, progress="failed", signatures_error=_TOO_OLD
            )
        if peer.answer:
            peer.has_heard.set()
        elif peer.has_heard.is_set():  # it has restarted
            peer.told, peer.turn_for = None, None
        self.review()

    def on_request(self, server_id: int, body: bytes) -> None:
        """Takes the body of any ALERTS, and answers it if it asks for pieces of a file."""
        if is_piece(body):
            context = self._context
            parcels = context.signatures, context.profiles, self._trial
            for piece in answer(body, parcels, context.policy.mtu):
                context.signal(Kind.SITE, piece, home=server_id)

    def is_in_force(self, server_id: int) -> bool:
        report = self._answer(server_id)
        return bool(report and report.site_in_force)

    def progress(self, server_id: int) -> Progress | None:
        """How far it has come with the policy's signatures. None if that is not known."""
        report = self._answer(server_id)
        return (report.progress or "in_force") if report and self.is_there(server_id) else None

    def is_there(self, server_id: int) -> bool:
        """Whether it is live, or at least on its way."""
        peer = self._peers.get(server_id)
        has_reported = bool(peer and time.monotonic() < peer.reported_at + _ABSENT_SECONDS)
        return has_reported or self._is_live(server_id)

    def status(self, server_id: int) -> dict[str, Any] | None:
        peer = self._peers.get(server_id)
        if not peer or not peer.report:
            return None
        shown = asdict(peer.report)
        shown |= {
            "site_in_force": self.is_in_force(server_id),
            "progress": self.progress(server_id),
        }
        del shown["site"], shown["verdict"]
        return shown

    @contextmanager
    def changing_to(self, signatures: Parcel) -> Iterator[None]:
        """For the time of a commit. No server loads the signatures unless it succeeds."""
        before, self._context.signatures = self._context.signatures, signatures
        self._holds_turns = True
        try:
            yield
        except BaseException:
            self._context.signatures = before
            raise
        finally:
            self._holds_turns = False
            self.review()

    @asynccontextmanager
    async def trying(self, signatures: Parcel) -> AsyncIterator[None]:
        """Until this ends, the server that gives a `verdict` keeps its work for the reload."""
        async with self._trying:
            self._trial = signatures
            try:
                yield
            finally:
                self._trial, self._tester = Parcel(), 0
                self.review()

    async def verdict(self) -> AsyncGenerator[tuple[str, Verdict | None], None]:
        """Names the server that is testing, again and again, with its verdict once it has one.

        A live server is asked if there is one. It ends if no server is left to ask.
        """
        patience = time.monotonic() + 2 * REPORT_SECONDS
        while True:
            if not self._can_test(self._tester):
                able = filter(self._can_test, self._health)
                self._tester = max(able, key=self._is_live, default=0)
                self.review()
            if self._tester:
                report = self._answer(self._tester)
                yield self._health[self._tester].server.name, report.verdict if report else None
            elif time.monotonic() > patience:
                return
            await asyncio.sleep(_LOOK_SECONDS)

    def _can_test(self, server_id: int) -> bool:
        if server_id not in self._health or not self.is_there(server_id):
            return False
        report = self._peers.get(server_id, _Peer()).report
        if not report or report.site is None:
            return True
        is_too_old = not report.progress or report.signatures_error == _TOO_OLD
        return not is_too_old and not report.files_error

    async def keep_sending(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while await self._changed.wait():
                self._changed.clear()
                while self._unsent:
                    server_id, peer = self._unsent.popitem()
                    parts = split_batch(peer.number, (peer.told or self._site).encode())
                    tasks.create_task(self._deliver(server_id, parts, peer.has_heard))

    def review(self) -> None:
        """To be called when the context's files change, or a server's liveness or digest."""
        for server_id in self._peers:
            self._tell(server_id)
        for server_id, peer in self._peers.items():
            if self._holds_turns or self.progress(server_id) != "waiting":
                continue
            others = (each for each in self._health if each != server_id)
            if not self._is_live(server_id) or not any(map(self._may_be_reloading, others)):
                peer.turn_for = self._context.signatures.root
                self._tell(server_id)

    def _tell(self, server_id: int) -> None:
        peer, context = self._peers[server_id], self._context
        if peer.turn_for != context.signatures.root:
            peer.turn_for = None
        told = replace(
            self._site,
            signatures=context.signatures.root,
            has_turn=peer.turn_for is not None,
            trial=self._trial.root if server_id == self._tester else "",
            profiles=context.profiles.root,
            profile_files=tuple(sorted(context.profiles.files)),
        )
        if peer.told is None or vars(told) != vars(peer.told):
            peer.has_heard.set()  # ends the repeats of the site before
            peer.told, peer.number, peer.has_heard = told, next(self._numbers), asyncio.Event()
            self._unsent[server_id] = peer
            self._changed.set()

    def _may_be_reloading(self, server_id: int) -> bool:
        if not self._is_live(server_id):
            return False
        report = self._answer(server_id)
        if not report or report.progress == "loading":
            return True
        if report.progress == "waiting" and self._peers[server_id].turn_for is not None:
            return True
        # It gets stripes again only once its heartbeat has a digest, if it is ever to have one.
        return self._health[server_id].heartbeat.get("digest") == 0 and not report.no_spreading

    def _is_live(self, server_id: int) -> bool:
        return server_id in self._health and self._health[server_id].live

    def _answer(self, server_id: int) -> Report | None:
        return self._peers[server_id].answer if server_id in self._peers else None

    async def _deliver(self, server_id: int, parts: list[bytes], done: asyncio.Event) -> None:
        def send(part: bytes) -> None:
            self._context.signal(Kind.SITE, part, home=server_id)

        await deliver(parts, send, done)
