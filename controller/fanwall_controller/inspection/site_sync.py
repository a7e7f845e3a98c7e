"""Sends each server the site (home networks, timeouts and capacity), and keeps its last report."""

import asyncio
import math
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fanwall.batches import batch_numbers, deliver, split_batch
from fanwall.flows import ICMP, ICMP6, TCP, UDP
from fanwall.headers import Kind
from fanwall.policy.home_networks import home_networks
from fanwall.policy.model import Policy, Timeouts
from fanwall.site import Report, Site
from fanwall_controller.p4runtime.context import Context

_REPORT = TypeAdapter(Report)
_LATEST_END = 1.25  # a session ends up to a quarter of its timeout late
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


class SiteSync:
    """Resends the site until a server acknowledges it, by naming its number in a report."""

    def __init__(self, context: Context, capacity: int) -> None:
        self._context = context
        self._capacity = capacity
        self._numbers = batch_numbers()
        self._policy: Policy | None = None
        self._site: Site | None = None
        self._number = -1
        self._parts: list[bytes] = []
        self._reports: dict[int, Report | None] = {}  # by server; None until it has reported
        self._behind: set[int] = set()
        self._changed = asyncio.Event()

    def follow_policy(self, unchanged: Collection[int]) -> None:
        """`unchanged` are the ids that still stand for the same servers."""
        if self._policy is not self._context.policy:
            self._policy = self._context.policy
            site = describe_site(self._policy, self._capacity)
            if site != self._site:
                self._site, self._number = site, next(self._numbers)
                self._parts = split_batch(self._number, site.encode())
                self._changed.set()
        self._reports = {id_: kept for id_, kept in self._reports.items() if id_ in unchanged}
        self._review()

    def forget_report(self, server_id: int) -> None:
        """Forgets the report of a server that may have restarted, so the site is sent again."""
        self._reports[server_id] = None
        self._review()

    def on_report(self, server_id: int, record: dict[str, Any]) -> None:
        try:
            self._reports[server_id] = _REPORT.validate_python(record)
        except ValidationError:
            self._context.events["alerts_unreadable"] += 1
        self._review()

    def is_in_force(self, server_id: int) -> bool:
        report = self._reports.get(server_id)
        return bool(report and report.site == self._number and report.site_in_force)

    def status(self, server_id: int) -> dict[str, Any] | None:
        if not (report := self._reports.get(server_id)):
            return None
        shown = asdict(report) | {"site_in_force": self.is_in_force(server_id)}
        del shown["site"]
        return shown

    async def keep_sending(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            if self._behind:
                await deliver(self._parts, self._send, self._changed)

    def _review(self) -> None:
        before = self._behind
        self._behind = {
            server_id
            for server_id, report in self._reports.items()
            if not report or report.site != self._number
        }
        if self._behind - before or not self._behind:
            self._changed.set()

    def _send(self, part: bytes) -> None:
        for server_id in self._behind:
            self._context.signal(Kind.SITE, part, home=server_id)
