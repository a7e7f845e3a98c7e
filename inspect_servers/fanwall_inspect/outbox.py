"""Alerts on their way to the controller.

Suricata writes a copy of each to a pipe, which a full disk cannot affect. From there they wait in
a file, and so outlast a restart of either end. What the file cannot take waits in memory.
"""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

from fanwall.batches import MAX_RECORD_BYTES, RECORDS_BYTES
from fanwall_inspect.workspace import PIPE_BYTES

log = logging.getLogger(__name__)

MOST_FILE_BYTES = 1 << 30
MOST_MEMORY_BYTES = 64 << 20
# A batch costs as much as dozens of alerts, so the pipe is left to fill for a while after each.
# Not in a storm of alerts, though, since a full pipe would stop Suricata.
_PAUSE_SECONDS = 0.2
_STORM_BYTES_PER_SECOND = 200_000
_MARK = b'"event_type":"alert"'


class Outbox:
    """One queue of lines: the file from `_start` to `_end`, and then `_overflow`."""

    def __init__(self, directory: Path) -> None:
        self.lost = 0
        self.error: str | None = None  # why the last write to the file failed
        self.has_news = asyncio.Event()
        self._bookmark = directory / "outbox.sent"
        self._file = os.open(directory / "outbox", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o640)
        self._start, self._end = 0, os.fstat(self._file).st_size
        with suppress(OSError, ValueError):
            if 0 <= (sent := int(self._bookmark.read_text())) <= self._end:
                self._start = sent
        is_cut = self._start < self._end and os.pread(self._file, 1, self._end - 1) != b"\n"
        self._overflow = bytearray(b"\n" if is_cut else b"")

    def put(self, lines: list[bytes]) -> None:
        for line in lines:
            if len(line) > MAX_RECORD_BYTES or len(self._overflow) >= MOST_MEMORY_BYTES:
                self.lost += 1
            else:
                self._overflow += line
        self._store()
        self.has_news.set()

    def peek(self) -> bytes:
        """The next batch of whole lines."""
        head = self._read(RECORDS_BYTES)
        if b"\n" not in head:
            head = self._read(MAX_RECORD_BYTES)
        return head[: head.rfind(b"\n") + 1 or None]

    def remove(self, length: int) -> None:
        """Removes the first `length` bytes, which the controller has acknowledged."""
        in_file = min(length, self._end - self._start)
        self._start += in_file
        del self._overflow[: length - in_file]
        if self._start == self._end:
            self._start = self._end = 0
        with suppress(OSError):  # on a full disk, a restart repeats some alerts
            self._bookmark.write_text(str(self._start))
        if not self._end:
            with suppress(OSError):
                os.ftruncate(self._file, 0)

    def retry(self) -> None:
        """Clears `error` once the disk takes writes again, even if no alert comes."""
        if self.error:
            with suppress(OSError):
                self._bookmark.write_text(str(self._start))
                self._store()

    def close(self) -> None:
        self._store()
        if unsaved := self._overflow.count(b"\n"):
            log.error("%d alerts are lost, since they could be neither sent nor saved", unsaved)
        os.close(self._file)

    def _store(self) -> None:
        try:
            while self._overflow and self._end < MOST_FILE_BYTES:
                written = os.pwrite(self._file, self._overflow, self._end)
                self._end += written
                del self._overflow[:written]
            self.error = None
        except OSError as error:
            self.error = error.strerror

    def _read(self, most: int) -> bytes:
        stored = os.pread(self._file, min(most, self._end - self._start), self._start)
        return stored + self._overflow[: most - len(stored)]


class AlertPipe:
    """Moves the alerts that Suricata writes to a pipe into an outbox, until it is closed."""

    def __init__(self, descriptor: int, outbox: Outbox) -> None:
        self._descriptor = descriptor
        self._outbox = outbox
        self._unfinished = b""
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._calm_at = 0.0  # when a flow at the storm's rate would have brought what was read
        self._listen()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._descriptor)
        self._read()

    def _listen(self) -> None:
        self._loop.add_reader(self._descriptor, self._take_batch)

    def _take_batch(self) -> None:
        now = self._loop.time()
        calm_at = max(self._calm_at, now) + self._read() / _STORM_BYTES_PER_SECOND
        self._calm_at = min(calm_at, now + 1)
        if self._calm_at < now + _PAUSE_SECONDS:
            self._loop.remove_reader(self._descriptor)
            self._pause = self._loop.call_later(_PAUSE_SECONDS, self._listen)

    def _read(self) -> int:
        try:
            data = os.read(self._descriptor, PIPE_BYTES)
        except BlockingIOError:
            return 0
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[:MAX_RECORD_BYTES]  # a cut line is still too long for put()
        self._outbox.put([line + b"\n" for line in lines if _MARK in line])
        return len(data)
