"""Read-only operations: the status and the alerts."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from pydantic import NonNegativeInt

from fanwall.clock import steady
from fanwall.parts import part_problems
from fanwall.policy.placement import describe_groups
from fanwall_controller.api.server import Operations
from fanwall_controller.quantum import yield_to_loop
from fanwall_controller.telemetry.alert_filter import AlertFilter, AlertTest
from fanwall_controller.telemetry.server_report import signature_problems

_ALERTS_IN_A_PAGE = 200


class Watching(Operations):
    metrics_url: str | None = None

    async def status(self) -> dict[str, Any]:
        daemon, log = self._daemon, self._journal.log
        from_switch = await daemon.controller.status() if daemon.ready else {}
        revision = daemon.current.revision
        alerts: dict[str, dict[str, int]] = {}
        for (server, action), count in self._journal.alert_counts.items():
            alerts.setdefault(server, {})[action] = count
        return {
            "ready": bool(from_switch),
            "state": daemon.state,
            "pid": os.getpid(),
            "switch": daemon.endpoint.address,
            "device_id": daemon.endpoint.device_id,
            "term": daemon.controller.context.switch.term if daemon.ready else 0,
            "tls": daemon.endpoint.credentials is not None,
            "uptime": steady() - daemon.started,
            "policy": str(revision.path),
            "revision": revision.number,
            "confirm_by": daemon.current.confirm_by,
            "problems": [
                *daemon.problems(),
                *(part_problems() if daemon.options.cabling else ()),
                *signature_problems(from_switch.get("servers", {})),
            ],
            "pair": daemon.election.status(),
            "signatures": daemon.current.signatures.root or None,
            "groups": describe_groups(daemon.policy),
            "log": log.status() if log else None,
            "metrics": self.metrics_url,
            "controller": dict(daemon.events),
            "alerts": alerts,
            **self._journal.usage.status(daemon.policy),
            **from_switch,
        }

    async def sync(self) -> dict[str, Any]:
        """The status, once every packet punted so far has been dealt with."""
        await self._daemon.controller.settle()
        return await self.status()

    async def alerts(
        self,
        last: NonNegativeInt | None = None,
        follow: bool = False,
        where: AlertFilter | None = None,
    ) -> AsyncIterator[bytes]:
        """Starts with the `last` that match. A slow follower gets {"missed": count} for some."""
        journal = self._journal
        tests = list(where.tests(self._daemon.policy)) if where else []
        seen, kept = journal.alert_total, list(journal.alerts)
        latest: list[bytes] = []
        while kept and (last is None or len(latest) < last):
            latest[:0] = _matching(kept[-_ALERTS_IN_A_PAGE:], tests)
            del kept[-_ALERTS_IN_A_PAGE:]
            await yield_to_loop()
        kept.clear()
        if last is not None:
            del latest[: max(len(latest) - last, 0)]
        while latest:
            yield _page(latest[:_ALERTS_IN_A_PAGE])
            del latest[:_ALERTS_IN_A_PAGE]
        while follow:
            if seen == journal.alert_total:
                # An empty page now and then shows whether the reader is still there.
                with suppress(TimeoutError):
                    await asyncio.wait_for(journal.alert_arrived.wait(), 5)
            reached, lines = journal.alerts_after(seen, _ALERTS_IN_A_PAGE)
            missed, seen = reached - seen - len(lines), reached
            if missed:
                yield b'[{"missed":%d}]' % missed
            yield _page(_matching(lines, tests))


def _matching(lines: list[bytes], tests: list[AlertTest]) -> list[bytes]:
    if not tests:
        return lines
    records = zip(lines, map(json.loads, lines), strict=True)
    return [line for line, record in records if all(test(record) for test in tests)]


def _page(lines: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(line.rstrip() for line in lines)
