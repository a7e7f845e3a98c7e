"""Receives the servers' batches of alerts and reports, and acknowledges each with a receipt."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from fanwall.batches import MAX_RECORD_BYTES, Assembler, Damaged
from fanwall.headers import HEADERS
from fanwall.site import REPORT_EVENT
from fanwall.transfer import is_piece

_RECEIPT = HEADERS["receipt_h"]
# Receipts are paced, so that a storm of alerts queues on the servers and delays no new session.
_PAUSE_SECONDS = 0.02

_Listener = Callable[[int, dict[str, Any]], None]


class AlertGathering:
    def __init__(
        self,
        on_alert: _Listener,
        on_report: _Listener,
        send_receipt: Callable[[int, bytes], None],
        events: Counter[str],
    ) -> None:
        """The callbacks are given a server's id."""
        self._on_alert = on_alert
        self._on_report = on_report
        self._send_receipt = send_receipt
        self._events = events
        self._assemblers: dict[int, Assembler] = defaultdict(lambda: Assembler(MAX_RECORD_BYTES))
        self._whole: dict[int, tuple[int, bytes]] = {}  # complete batches by server, oldest first
        self._has_whole = asyncio.Event()

    def on_part(self, server: int, body: bytes) -> None:
        if is_piece(body):  # SiteSync answers it
            return
        try:
            batch = self._assemblers[server].add(body)
        except Damaged:
            self._events["bad_alerts"] += 1
            return
        if batch and batch.data is not None:
            self._whole[server] = batch.number, batch.data
            self._has_whole.set()
        elif batch and server not in self._whole:
            self._send_receipt(server, _RECEIPT.pack(batch=batch.number))

    async def keep_gathering(self) -> None:
        while await self._has_whole.wait():
            self._has_whole.clear()
            while self._whole:
                server = next(iter(self._whole))
                self._take(server, *self._whole.pop(server))
                await asyncio.sleep(_PAUSE_SECONDS)

    def _take(self, server: int, number: int, lines: bytes) -> None:
        self._send_receipt(server, _RECEIPT.pack(batch=number))
        for record in map(_read_record, lines.splitlines()):
            if record.get("event_type") == REPORT_EVENT:
                self._on_report(server, record)
            elif isinstance(record.get("alert"), dict):
                self._on_alert(server, record)
            else:
                self._events["alerts_unreadable"] += 1


def _read_record(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
