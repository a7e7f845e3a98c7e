"""A file with a record of each session in the switch, from which a restarted controller starts.

Reading a million sessions back from the switch takes most of a minute. The ledger is mapped into
memory, so it costs no system call and outlasts a killed process. It is only a cache: without a
valid one, the switch is read.
"""

import logging
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from struct import Struct
from typing import NamedTuple

from fanwall.system import boot_id
from fanwall_controller.sessions.session import Record

log = logging.getLogger(__name__)

# A slot's state. It is WRITING or REMOVING from before its entries change until they have.
FREE, WHOLE, WRITING, REMOVING = range(4)

# The file has a header, and then a state, a head and a tail for each slot. A head has the starts of
# both keys, the epoch, the limit, the gateways, the mode, the home bucket and flags. Only IPv6
# keys reach into the tail, so the rest of the tails are holes.
KEY_HEAD, KEY_TAIL = 17, 24
HEAD, TAIL = Struct(f"<{KEY_HEAD}s{KEY_HEAD}sHHHBBB"), Struct(f"{KEY_TAIL}s{KEY_TAIL}s")
KEY_LENGTH, INSPECTED, BLOCKED = 0x3F, 0x40, 0x80  # the flags
_FORMAT = b"fanwall ledger 2"
_HEADER = Struct("<16s36sIQ")  # the format, the boot id, the slots, and the switch's mark


class Contents(NamedTuple):
    states: bytes
    heads: bytes
    tails: bytes  # ends with the last slot that has one

    def record(self, slot: int) -> Record:
        head = HEAD.unpack_from(self.heads, slot * HEAD.size)
        client, server, epoch, limit, gateways, mode, home, flags = head
        length = flags & KEY_LENGTH
        if length > KEY_HEAD:
            client_tail, server_tail = TAIL.unpack_from(self.tails, slot * TAIL.size)
            client, server = client + client_tail, server + server_tail
        home_bucket = home if flags & INSPECTED else None
        keys = client[:length], server[:length]
        return Record(*keys, slot, epoch, home_bucket, mode, limit, gateways)


class Ledger:
    """A ledger that cannot be written gives up its file, and then ignores all changes."""

    def __init__(self, path: Path | None, capacity: int) -> None:
        self._path, self._capacity = path, capacity
        self._heads_at = _HEADER.size + capacity
        self._tails_at = self._heads_at + capacity * HEAD.size
        self.blocked: dict[int, int] = {}  # epochs by slot; see SessionTable
        self._file = -1
        self._map: mmap.mmap | None = None

    def reopen(self) -> int:
        """Opens an earlier controller's ledger, and returns its mark, or 0 if it has none."""
        with suppress(OSError, ValueError):
            if self._path:
                self._file = os.open(self._path, os.O_RDWR)
                self._map = mmap.mmap(self._file, self._tails_at)
                mark: int = _HEADER.unpack_from(self._map)[-1]
                if self._map[: _HEADER.size] == self._header(mark):
                    return mark
        return 0

    def _header(self, mark: int) -> bytes:
        # After a reboot, a file on a disk may lack the last changes.
        return _HEADER.pack(_FORMAT, boot_id().encode(), self._capacity, mark)

    def read(self) -> Contents:
        assert self._map
        states = self._map[_HEADER.size : self._heads_at]
        used = len(states.rstrip(bytes([FREE])))
        heads = self._map[self._heads_at : self._heads_at + used * HEAD.size]
        return Contents(
            states[:used], heads, os.pread(self._file, used * TAIL.size, self._tails_at)
        )

    def start_empty(self) -> None:
        """Replaces the file. The new one is not valid until it is sealed."""
        self.discard()
        if self._path:
            try:
                self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                os.posix_fallocate(self._file, 0, self._tails_at)  # or a full disk means SIGBUS
                self._map = mmap.mmap(self._file, self._tails_at)
            except OSError as error:
                self._give_up(error)

    def seal(self, mark: int) -> None:
        if self._map:
            self._map[: _HEADER.size] = self._header(mark)

    def close(self) -> None:
        if self._map:
            self._map.close()
        if self._file >= 0:
            os.close(self._file)
        self._map, self._file = None, -1

    def discard(self) -> None:
        self.seal(0)
        self.close()
        if self._path:
            with suppress(OSError):
                self._path.unlink()

    def _give_up(self, error: OSError) -> None:
        log.warning("cannot write %s: %s; a restart will be slow", self._path, error.strerror)
        self.discard()

    def write(self, records: Iterable[Record], state: int) -> None:
        """Writes each record, and only then its state."""
        if not (mapped := self._map):
            return
        heads_at, pack, size, states_at = self._heads_at, HEAD.pack, HEAD.size, _HEADER.size
        for record in records:
            slot, client, server = record.slot, record.client_key, record.server_key
            flags, home = len(client), record.home_bucket
            if flags > KEY_HEAD:
                try:
                    self._write_tail(slot, TAIL.pack(client[KEY_HEAD:], server[KEY_HEAD:]))
                except OSError as error:
                    self._give_up(error)
                    return
            if home is not None:
                flags |= INSPECTED | BLOCKED if slot in self.blocked else INSPECTED
            at = heads_at + slot * size
            mapped[at : at + size] = pack(
                client,
                server,
                record.epoch,
                record.limit,
                record.gateways,
                record.mode,
                home or 0,
                flags,
            )
            mapped[states_at + slot] = state

    def _write_tail(self, slot: int, tail: bytes) -> None:
        at = self._tails_at + slot * TAIL.size
        while tail:
            written = os.pwrite(self._file, tail, at)
            tail, at = tail[written:], at + written

    def set_blocked(self, record: Record, is_blocked: bool) -> None:
        if is_blocked:
            self.blocked[record.slot] = record.epoch
        else:
            self.blocked.pop(record.slot, None)
        if mapped := self._map:
            at = self._heads_at + (record.slot + 1) * HEAD.size - 1
            mapped[at] = mapped[at] | BLOCKED if is_blocked else mapped[at] & ~BLOCKED

    def set_state(self, records: Iterable[Record], state: int) -> None:
        if mapped := self._map:
            states_at = _HEADER.size
            for record in records:
                mapped[states_at + record.slot] = state
