"""Read-only operations: the status and the alerts."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from pydantic import NonNegativeInt

from fanwall.clock import steady
from fanwall.parts import part_problems
from fanwall_controller.api.server import Operations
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
            "signatures": daemon.current.signatures.root or None,
            "log": log.status() if log else None,
            "metrics": self.metrics_url,
            "controller": dict(daemon.events),
            "alerts": alerts,
            **from_switch,
        }

    async def sync(self) -> dict[str, Any]:
        """The status, once every packet punted so far has been dealt with."""
        await self._daemon.controller.settle()
        return await self.status()

    async def alerts(
        self, last: NonNegativeInt | None = None, follow: bool = False
    ) -> AsyncIterator[bytes]:
        """A follower who falls too far behind gets {"missed": count} in place of some."""
        journal = self._journal
        kept, end = len(journal.alerts), journal.alert_total
        seen = end - (kept if last is None else min(last, kept))
        while follow or seen < end:
            if seen == journal.alert_total:
                # An empty page now and then shows whether the reader is still there.
                with suppress(TimeoutError):
                    await asyncio.wait_for(journal.alert_arrived.wait(), 5)
            reached, lines = journal.alerts_after(seen, _ALERTS_IN_A_PAGE)
            missed, seen = reached - seen - len(lines), reached
            if missed:
                yield b'[{"missed":%d}]' % missed
            yield b"[%b]" % b",".join(line.rstrip() for line in lines)
