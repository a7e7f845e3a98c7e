"""The files that a server has fetched from the controller. They outlast a restart."""

import asyncio
import hashlib
import logging
import os
import zlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator
from contextlib import aclosing, suppress
from pathlib import Path

from fanwall.transfer import LONGEST_PIECE, MAX_FILE_BYTES, PIECE, WINDOW_PIECES, key_of

log = logging.getLogger(__name__)

_FIRST_WAIT, _LONGEST_WAIT = 0.02, 0.5  # seconds, for an answer
_RETRY_SECONDS = 2


class _Download:
    """One compressed file, as it arrives."""

    def __init__(self, key: int, length: int, ask: Callable[[bytes], None]) -> None:
        self._key, self._length, self._ask = key, length, ask
        self._position = 0  # all before it has been passed on
        self._size: int | None = None
        self._pieces: dict[int, bytes] = {}  # by offset
        self._asked_to = 0
        self._has_last = asyncio.Event()

    def on_piece(self, offset: int, size: int, data: bytes) -> None:
        if data and self._position <= offset < self._asked_to:
            self._pieces[offset], self._size = data, size
            if offset + len(data) >= min(self._asked_to, size):
                self._has_last.set()

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        wait = _FIRST_WAIT
        while self._size is None or self._position < self._size:
            self._has_last.clear()
            for offset, end in self._gaps():
                self._asked_to = end
                self._ask(
                    PIECE.pack(
                        file=self._key, length=self._length, offset=offset, size=end - offset
                    )
                )
            before = len(self._pieces)
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._has_last.wait()
            wait = _FIRST_WAIT if len(self._pieces) > before else min(2 * wait, _LONGEST_WAIT)
            yield b"".join(self._in_order())

    def _gaps(self) -> Iterator[tuple[int, int]]:
        start, end = self._position, self._position + WINDOW_PIECES * self._length
        end = min(end, self._size or end)
        for offset, data in [*sorted(self._pieces.items()), (end, b"")]:
            if start < min(offset, end):
                yield start, min(offset, end)
            start = max(start, offset + len(data))

    def _in_order(self) -> Iterator[bytes]:
        for offset in sorted(self._pieces):
            if offset > self._position:
                return
            data = self._pieces.pop(offset)[self._position - offset :]
            self._position += len(data)
            yield data


class Fetcher:
    def __init__(
        self,
        directory: Path,
        gid: int,
        mtu: int,
        ask: Callable[[bytes], None],
        on_change: Callable[[], None],
    ) -> None:
        self.directory = directory
        self._gid = gid
        self._length = min(mtu, LONGEST_PIECE)
        self._ask = ask
        self._on_change = on_change
        self._whole: set[str] = set()
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._downloads: dict[int, _Download] = {}
        self._errors: dict[str, str] = {}

    @property
    def error(self) -> str | None:
        return next(iter(self._errors.values()), None)

    def on_piece(self, body: bytes) -> None:
        header = PIECE.unpack(body)
        if download := self._downloads.get(header["file"]):
            data = body[PIECE.size :][: header["length"]]
            download.on_piece(header["offset"], header["size"], data)

    async def fetch(self, names: Iterable[str]) -> None:
        """Returns once all are in the directory. It tries for ever, so cancel it to give up."""
        for name in names:
            async with self._locks[name]:
                try:
                    while not await self._has(name):
                        await self._try_download(name)
                finally:
                    if self._errors.pop(name, None):
                        self._on_change()

    def keep_only(self, names: Collection[str]) -> None:
        """Removes the other files, unless they are being fetched."""
        self._locks = defaultdict(
            asyncio.Lock, {name: lock for name, lock in self._locks.items() if lock.locked()}
        )
        with suppress(OSError):
            for path in self.directory.iterdir():
                if path.name not in names and path.stem not in self._locks:
                    self._whole.discard(path.name)
                    path.unlink()

    async def _has(self, name: str) -> bool:
        """A file from before this start may have been cut off by a power failure."""
        path = self.directory / name
        if not path.exists():
            self._whole.discard(name)
        elif name not in self._whole and await asyncio.to_thread(_hash, path) == name:
            self._whole.add(name)
        return name in self._whole

    async def _try_download(self, name: str) -> None:
        draft, key = self.directory / f"{name}.new", key_of(name)
        download = self._downloads[key] = _Download(key, self._length, self._ask)
        try:
            await self._store(download, draft, name)
            draft.replace(self.directory / name)
            self._whole.add(name)
            return
        except OSError as error:
            cause = f"cannot write to {self.directory}: {error.strerror}"
        except zlib.error:
            cause = "a file from the controller arrived damaged"
        finally:
            del self._downloads[key]
            with suppress(OSError):
                draft.unlink()
        if self._errors.get(name) != cause:
            log.error("%s; trying again", cause)
            self._errors[name] = cause
            self._on_change()
        await asyncio.sleep(_RETRY_SECONDS)

    async def _store(self, download: _Download, path: Path, name: str) -> None:
        inflater, digest = zlib.decompressobj(), hashlib.sha256()
        with path.open("wb") as file:
            os.fchown(file.fileno(), -1, self._gid)
            os.fchmod(file.fileno(), 0o640)
            async with aclosing(download.chunks()) as chunks:
                async for chunk in chunks:
                    content = inflater.decompress(chunk)
                    digest.update(content)
                    file.write(content)
                    if file.tell() > MAX_FILE_BYTES:
                        break
        if digest.hexdigest() != name:
            raise zlib.error


def _hash(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None
