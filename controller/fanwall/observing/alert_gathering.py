"""The controller's side of gathering alerts: it puts each server's batches together."""

import asyncio
import json
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fanwall.observing.alert_sender import MAX_BATCH_BYTES, PART_BYTES
from fanwall.wire import HEADERS

_ALERTS, _RECEIPT = HEADERS["alerts_h"], HEADERS["receipt_h"]
_MOST_PARTS = MAX_BATCH_BYTES // PART_BYTES + 8  # zlib can make data a little longer
# Receipts are paced, so a storm of alerts waits in the servers' files and spares new sessions.
_PAUSE_SECONDS = 0.02


@dataclass
class _Batch:
    number: int
    size: int
    parts: dict[int, bytes] = field(default_factory=dict)
    taken: bool = False


class AlertGathering:
    def __init__(
        self,
        on_alert: Callable[[int, dict[str, Any]], None],
        send_receipt: Callable[[int, bytes], None],
        events: Counter[str],
    ) -> None:
        """The callbacks are given a server's id."""
        self._on_alert = on_alert
        self._send_receipt = send_receipt
        self._events = events
        self._batches: dict[int, _Batch] = {}
        self._whole: dict[int, _Batch] = {}  # in the order that they became so
        self._has_whole = asyncio.Event()

    def on_part(self, server: int, body: bytes) -> None:
        header = _ALERTS.unpack(body.ljust(_ALERTS.size, b"\0"))
        number, part, size = header["batch"], header["part"], header["parts"]
        data = body[_ALERTS.size :][: header["length"]]
        if not part < size <= _MOST_PARTS or not len(data) == header["length"] <= PART_BYTES:
            self._events["bad_alerts"] += 1
            return
        batch = self._batches.get(server)
        if batch is None or (batch.number, batch.size) != (number, size):
            if batch and 0 < batch.number - number < 1 << 32:
                return  # a straggler
            batch = self._batches[server] = _Batch(number, size)
        if batch.taken:
            if part == 0:  # the receipt was lost
                self._send_receipt(server, _RECEIPT.pack(batch=number))
            return
        batch.parts[part] = data
        if len(batch.parts) == size:
            self._whole[server] = batch
            self._has_whole.set()

    async def keep_gathering(self) -> None:
        while await self._has_whole.wait():
            self._has_whole.clear()
            while self._whole:
                server = next(iter(self._whole))
                self._take(server, self._whole.pop(server))
                await asyncio.sleep(_PAUSE_SECONDS)

    def _take(self, server: int, batch: _Batch) -> None:
        packed = b"".join(batch.parts.pop(part) for part in range(batch.size))
        lines = _inflate(packed)
        if lines is None:  # it will come again
            self._events["bad_alerts"] += 1
            return
        batch.taken = True
        self._send_receipt(server, _RECEIPT.pack(batch=batch.number))
        for line in lines.splitlines():
            if alert := _read_alert(line):
                self._on_alert(server, alert)
            else:
                self._events["alerts_unreadable"] += 1


def _inflate(packed: bytes) -> bytes | None:
    inflater = zlib.decompressobj()
    try:
        lines = inflater.decompress(packed, MAX_BATCH_BYTES + 1)
    except zlib.error:
        return None
    return lines if inflater.eof else None


def _read_alert(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("alert"), dict) else None
