"""What the controller keeps across restarts: revisions and their files, blocks, feeds, drains."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from socket import AF_INET, AF_INET6, inet_ntoa, inet_pton
from typing import Any, NamedTuple

from fanwall.errors import FanwallError
from fanwall.flows import ip
from fanwall.policy.networks import Network
from fanwall.transfer import Parcel
from fanwall_controller.config.deadlines import StoredDeadline
from fanwall_controller.config.manual_blocks import ManualBlocks
from fanwall_controller.config.state_file import StateFile

KEPT_REVISIONS = 200
KEPT_FILE_BYTES = 64 << 20  # compressed. The oldest revisions lose their files beyond this
# A commit is stored before it may fail, and the revision before must then still be whole.
_ALWAYS_WHOLE = 3
_KEPT_UNUSED_FEEDS = 16  # feeds of earlier policies, kept in case of a rollback


@dataclass(frozen=True)
class Revision:
    number: int
    time: float
    cause: str  # start, commit, rollback or unconfirmed
    path: Path
    text: str
    ids: Mapping[str, Mapping[str, int]]  # the switch's ids for zones, interfaces and servers
    confirm_by: float | None = None  # Unix time
    boot: str | None = None  # the kernel's boot id, within which `deadline` means something
    deadline: float | None = None  # confirm_by, by the monotonic clock
    file_stamp: int | None = None  # the mtime of the file that the controller was started with
    user: str | None = None  # who asked for it; None if the controller made it by itself
    comment: str | None = None
    parcels: Mapping[str, str] = field(default_factory=dict)  # the roots of its files, by purpose

    def summary(self) -> dict[str, object]:
        """What the history and the log say of it."""
        return {
            "revision": self.number,
            "cause": self.cause,
            "path": str(self.path),
            "user": self.user,
            "comment": self.comment,
        }


REVISION_COLUMNS = ", ".join(each.name for each in fields(Revision))


class Feed(NamedTuple):
    """The contents of a list file that were found good."""

    size: int  # in networks
    text: str
    # For a copy from a pair's other member: the stamp that this machine's file had as it came.
    replaces: tuple[int, ...] | None = None


def network_text(network: Network) -> str:
    version, address, length = network
    return f"{inet_ntoa(address.to_bytes(4)) if version == 4 else ip(6, address)}/{length}"


def _network(text: str) -> Network:
    address, _, length = text.partition("/")
    version, family = (6, AF_INET6) if ":" in address else (4, AF_INET)
    return version, int.from_bytes(inet_pton(family, address)), int(length)


def _insert(database: sqlite3.Connection, revision: Revision, number: int | None) -> int:
    row = (
        *(revision.time, revision.cause, os.fsencode(revision.path), revision.text),
        *(json.dumps(revision.ids), revision.confirm_by, revision.boot, revision.deadline),
        *(revision.file_stamp, revision.user, revision.comment, json.dumps(revision.parcels)),
    )
    query = f"INSERT INTO revisions ({REVISION_COLUMNS}) VALUES (?{', ?' * len(row)})"
    return database.execute(query, (number, *row)).lastrowid or 0


def _keep_parcels(database: sqlite3.Connection, parcels: Iterable[Parcel]) -> None:
    held = {name for (name,) in database.execute("SELECT name FROM files")}
    for parcel in parcels:
        names = json.dumps(sorted(parcel.files))
        database.execute("INSERT OR IGNORE INTO parcels VALUES (?, NULL, ?)", [parcel.root, names])
        new = [(name, parcel.files[name]) for name in parcel.files.keys() - held]
        database.executemany("INSERT OR IGNORE INTO files VALUES (?, NULL, ?)", new)


def _prune_parcels(database: sqlite3.Connection) -> None:
    sizes = dict(database.execute("SELECT name, length(packed) FROM files"))
    names = dict(database.execute("SELECT root, names FROM parcels"))
    latest_first = database.execute("SELECT parcels FROM revisions ORDER BY number DESC")
    kept_roots: set[str] = set()
    kept_files: set[str] = set()
    for age, (parcels,) in enumerate(latest_first.fetchall()):
        roots = (set(json.loads(parcels).values()) & names.keys()) - kept_roots
        files = kept_files.union(*(json.loads(names[root]) for root in roots))
        if roots and age >= _ALWAYS_WHOLE and sum(sizes[n] for n in files) > KEPT_FILE_BYTES:
            break
        kept_roots, kept_files = kept_roots | roots, files
    database.executemany("DELETE FROM parcels WHERE root = ?", zip(names.keys() - kept_roots))
    database.executemany("DELETE FROM files WHERE name = ?", zip(sizes.keys() - kept_files))


class Store:
    def __init__(self, directory: Path) -> None:
        self.file = StateFile(directory)

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self.file.reading() as database:
            return database.execute(query, values).fetchall()

    def _write(self, query: str, *values: object) -> None:
        with self.file.writing() as database:
            database.execute(query, values)

    def revisions(self, most: int = KEPT_REVISIONS) -> list[Revision]:
        return self._revisions("ORDER BY number DESC LIMIT ?", most)

    def revision(self, number: int) -> Revision:
        for found in self._revisions("WHERE number = ?", number):
            return found
        raise FanwallError(f"there is no revision {number}; `fanwall history` lists those kept")

    def _revisions(self, clause: str, value: int) -> list[Revision]:
        return [
            replace(
                Revision(
                    number, made, cause, Path(os.fsdecode(path)), text, json.loads(ids), *rest
                ),
                parcels=json.loads(parcels),
            )
            for number, made, cause, path, text, ids, *rest, parcels in self._rows(
                f"SELECT {REVISION_COLUMNS} FROM revisions {clause}", value
            )
        ]

    def add_revision(self, revision: Revision, parcels: Iterable[Parcel] = ()) -> Revision:
        """Stores the revision under the next number, and returns it with that number."""
        with self.file.writing() as database:
            number = _insert(database, revision, None)
            database.execute("DELETE FROM revisions WHERE number <= ?", [number - KEPT_REVISIONS])
            _keep_parcels(database, parcels)
            _prune_parcels(database)
        return replace(revision, number=number)

    def replace_history(self, revisions: Iterable[Revision], parcels: Iterable[Parcel]) -> None:
        """Stores exactly these revisions, under their own numbers."""
        held, wanted = self.revisions(), {each.number: each for each in revisions}
        kept = {each.number for each in held if wanted.get(each.number) == each}
        with self.file.writing() as database:
            gone = [[each.number] for each in held if each.number not in kept]
            database.executemany("DELETE FROM revisions WHERE number = ?", gone)
            for number in wanted.keys() - kept:
                _insert(database, wanted[number], number)
            _keep_parcels(database, parcels)
            _prune_parcels(database)

    def parcel_roots(self) -> set[str]:
        return {root for (root,) in self._rows("SELECT root FROM parcels")}

    def parcel(self, root: str) -> Parcel:
        """It has no files if it is not kept."""
        query = """SELECT name, packed FROM parcels, json_each(names) JOIN files ON name = value
            WHERE parcels.root = ?"""
        return Parcel(root, dict(self._rows(query, root)))

    def parcels(self, revision: Revision) -> dict[str, Parcel]:
        """The files that were stored with a revision, by purpose."""
        found = {purpose: self.parcel(root) for purpose, root in revision.parcels.items()}
        for purpose, parcel in found.items():
            if not parcel.files:
                raise FanwallError(
                    f"the {purpose} of revision {revision.number} are no longer kept; to run its"
                    f" policy with today's, commit what `fanwall history {revision.number}` prints"
                )
        return found

    def remove_revision(self, number: int) -> None:
        self._write("DELETE FROM revisions WHERE number = ?", number)

    def confirm(self, number: int) -> None:
        self._write(
            "UPDATE revisions SET confirm_by = NULL, checksum = NULL WHERE number = ?", number
        )

    def blocks(self) -> set[Network]:
        """The networks that are blocked by hand now."""
        return self.manual_blocks().at(time.monotonic()).networks

    def has_timed_blocks(self) -> bool:
        return bool(self._rows("SELECT 1 FROM timed_blocks LIMIT 1"))

    def manual_blocks(self) -> ManualBlocks:
        """Includes the blocks that have expired but are still stored, as on a full disk."""
        timed = self._rows("SELECT network, written, due, boot, deadline FROM timed_blocks")
        return ManualBlocks(
            {_network(text) for (text,) in self._rows("SELECT network FROM blocks")},
            {_network(text): StoredDeadline(*end).monotonic() for text, *end in timed},
        )

    def change_blocks(
        self, before: ManualBlocks, after: ManualBlocks, *, restamp: bool = False
    ) -> None:
        """`restamp` writes every end again, by this boot and the wall clock as it is now set."""
        timed = [
            (network_text(network), *StoredDeadline.of(end))
            for network, end in after.timed.items()
            if restamp or before.timed.get(network) != end
        ]
        with self.file.writing() as database:
            for query, networks in (
                ("DELETE FROM blocks WHERE network = ?", before.permanent - after.permanent),
                ("INSERT OR IGNORE INTO blocks VALUES (?)", after.permanent - before.permanent),
                ("DELETE FROM timed_blocks WHERE network = ?", before.timed.keys() - after.timed),
            ):
                database.executemany(query, zip(sorted(map(network_text, networks))))
            database.executemany("REPLACE INTO timed_blocks VALUES (?, ?, ?, ?, ?, NULL)", timed)

    def feed(self, path: Path) -> Feed | None:
        query = "SELECT size, text, replaces FROM feeds WHERE path = ?"
        for size, text, replaces in self._rows(query, os.fsencode(path)):
            return Feed(size, text, replaces and tuple(json.loads(replaces)))
        return None

    def feed_checksums(self) -> dict[Path, int]:
        rows = self._rows("SELECT path, checksum FROM feeds")
        return {Path(os.fsdecode(path)): checksum for path, checksum in rows}

    def keep_feeds(self, feeds: Mapping[Path, Feed]) -> None:
        """Stores the feeds in force that have changed, and prunes the oldest unused ones."""
        changed = [
            (os.fsencode(path), size, text, None if replaces is None else json.dumps(replaces))
            for path, (size, text, replaces) in feeds.items()
            if (size, text, replaces) != self.feed(path)
        ]
        if not changed:
            return
        in_force = set(map(os.fsencode, feeds))
        with self.file.writing() as database:
            query = "REPLACE INTO feeds (path, size, text, replaces) VALUES (?, ?, ?, ?)"
            database.executemany(query, changed)
            latest_first = database.execute("SELECT path FROM feeds ORDER BY rowid DESC")
            unused = [row for row in latest_first if row[0] not in in_force]
            database.executemany("DELETE FROM feeds WHERE path = ?", unused[_KEPT_UNUSED_FEEDS:])

    def note(self, name: str) -> Any:
        """What a pair's member has noted under that name, or None."""
        for (value,) in self._rows("SELECT value FROM notes WHERE name = ?", name):
            return json.loads(value)
        return None

    def set_note(self, name: str, value: object) -> None:
        self._write("REPLACE INTO notes (name, value) VALUES (?, ?)", name, json.dumps(value))

    def drained(self) -> dict[str, bool]:
        rows = self._rows("SELECT server, emptied FROM drained")
        return {name: bool(emptied) for name, emptied in rows}

    def set_drained(self, server: str, emptied: bool | None) -> None:
        """`emptied` is whether the server's sessions must move. None ends the drain."""
        if emptied is None:
            self._write("DELETE FROM drained WHERE server = ?", server)
        else:
            self._write("REPLACE INTO drained (server, emptied) VALUES (?, ?)", server, emptied)
