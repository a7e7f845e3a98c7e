"""A rotating log file. A thread writes it, so a bad disk loses records but never blocks."""

import logging
import os
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from fanwall.errors import FanwallError

log = logging.getLogger(__name__)

KEPT_FILES = 4  # rotated files, besides the one being written
_MOST_WAITING_BYTES = 32 << 20
_CLOSING_SECONDS = 2


class LogQueue(ABC):
    """Lines that wait for a thread to write them. A subclass starts `_writer` when it is ready."""

    def __init__(self) -> None:
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._lost = 0
        self._error: str | None = None
        self._closing = False
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)

    def add(self, *lines: bytes) -> None:
        size = sum(map(len, lines))
        with self._changed:
            if self._waiting_bytes + size > _MOST_WAITING_BYTES:
                self._lost += len(lines)
                return
            self._waiting += lines
            self._waiting_bytes += size
            self._changed.notify()

    def status(self) -> dict[str, Any]:
        return {"lost": self._lost, "error": self._error}

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._writer.join(_CLOSING_SECONDS)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                lines, self._waiting, self._waiting_bytes = self._waiting, [], 0
            if not lines:
                return
            self._write(lines)

    def _lose(self, records: int) -> None:
        with self._changed:
            self._lost += records

    @abstractmethod
    def _write(self, lines: list[bytes]) -> None: ...


class LogFile(LogQueue):
    def __init__(self, path: Path, rotate_at: int) -> None:
        super().__init__()
        self.path = path.absolute()
        self._rotate_at = rotate_at
        try:
            self.path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            os.close(self._open())
        except (PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            raise FanwallError(
                f"cannot write {self.path}: {error.strerror}; choose another --log-dir"
            ) from None
        except OSError as error:  # a full disk must not keep the firewall from starting
            self._fail(error, 0)
        self._writer.start()

    def status(self) -> dict[str, Any]:
        return {"path": str(self.path), **super().status()}

    def _write(self, lines: list[bytes]) -> None:
        try:
            self._append(b"".join(lines))
        except OSError as error:
            self._fail(error, len(lines))
        else:
            if self._error:
                log.info("writing %s again", self.path)
            self._error = None

    def _fail(self, error: OSError, records: int) -> None:
        self._lose(records)
        if not self._error:
            log.error("cannot write %s: %s; traffic goes on", self.path, error.strerror)
        self._error = error.strerror

    def _open(self) -> int:
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)

    def _append(self, data: bytes) -> None:
        """Opens the file each time, so that it can be moved or removed at any moment."""
        self.path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        with os.fdopen(self._open(), "ab", buffering=0) as file:
            start, rest = file.tell(), memoryview(data)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(start)  # half a line would spoil the next one too
                raise
        if start + len(data) >= self._rotate_at:
            rotate(self.path)
            os.close(self._open())


def rotate(path: Path) -> None:
    older = [path.with_name(f"{path.name}.{n}") for n in range(KEPT_FILES, 0, -1)]
    for new, old in zip(older, [*older[1:], path], strict=True):
        if old.exists():
            old.replace(new)
