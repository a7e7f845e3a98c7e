"""What the controller keeps across restarts. SQLite makes each change whole or absent."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from socket import AF_INET, AF_INET6, inet_ntoa, inet_pton
from threading import Lock
from typing import Any

from fanwall.blocks import Network
from fanwall.errors import FanwallError
from fanwall.policy.model import ip

FORMAT_VERSION = 1
KEPT_REVISIONS = 200

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS revisions (
    number INTEGER PRIMARY KEY, time REAL NOT NULL, cause TEXT NOT NULL,
    path BLOB NOT NULL, text TEXT NOT NULL, ids TEXT NOT NULL, confirm_by REAL
);
CREATE TABLE IF NOT EXISTS blocks (network TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS drained (server TEXT PRIMARY KEY, emptied INTEGER NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Revision:
    number: int
    time: float
    cause: str  # start, commit, rollback or unconfirmed
    path: Path
    text: str
    ids: Mapping[str, Mapping[str, int]]  # of zones, interfaces and servers, as the switch has them
    confirm_by: float | None = None


def network_text(network: Network) -> str:
    version, address, length = network
    return f"{inet_ntoa(address.to_bytes(4)) if version == 4 else ip(6, address)}/{length}"


def _network(text: str) -> Network:
    address, _, length = text.partition("/")
    version, family = (6, AF_INET6) if ":" in address else (4, AF_INET)
    return version, int.from_bytes(inet_pton(family, address)), int(length)


class Store:
    def __init__(self, directory: Path) -> None:
        self._path = directory / "state.sqlite3"
        self._turn = Lock()  # long lists are read and written in another thread
        try:
            directory.mkdir(mode=0o750, parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise FanwallError(
                f"cannot open {self._path}: {error}; run as root, or set FANWALL_STATE_DIR"
            ) from None
        with self._transaction() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise FanwallError(f"{self._path} is from a later release of fanwall; upgrade")
            if version == 0:
                database.executescript(_SCHEMA)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._turn, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise FanwallError(f"cannot use {self._path}: {error}") from None

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._transaction() as database:
            return database.execute(query, values).fetchall()

    def revisions(self, most: int = KEPT_REVISIONS) -> list[Revision]:
        """The latest first."""
        return self._revisions("ORDER BY number DESC LIMIT ?", most)

    def revision(self, number: int) -> Revision:
        for found in self._revisions("WHERE number = ?", number):
            return found
        raise FanwallError(f"there is no revision {number}; `fanwall history` lists those kept")

    def _revisions(self, clause: str, value: int) -> list[Revision]:
        return [
            Revision(
                number, time, cause, Path(os.fsdecode(path)), text, json.loads(ids), confirm_by
            )
            for number, time, cause, path, text, ids, confirm_by in self._rows(
                f"SELECT * FROM revisions {clause}", value
            )
        ]

    def add_revision(self, revision: Revision) -> Revision:
        """Gives it the next number."""
        row = (
            *(revision.time, revision.cause, os.fsencode(revision.path), revision.text),
            *(json.dumps(revision.ids), revision.confirm_by),
        )
        with self._transaction() as database:
            added = database.execute("INSERT INTO revisions VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
            number = added.lastrowid or 0
            database.execute("DELETE FROM revisions WHERE number <= ?", [number - KEPT_REVISIONS])
        return replace(revision, number=number)

    def remove_revision(self, number: int) -> None:
        self._rows("DELETE FROM revisions WHERE number = ?", number)

    def confirm(self, number: int) -> None:
        self._rows("UPDATE revisions SET confirm_by = NULL WHERE number = ?", number)

    def blocks(self) -> set[Network]:
        return {_network(text) for (text,) in self._rows("SELECT network FROM blocks")}

    def change_blocks(self, added: Iterable[Network], removed: Iterable[Network]) -> None:
        with self._transaction() as database:
            for query, networks in (
                ("DELETE FROM blocks WHERE network = ?", removed),
                ("INSERT OR IGNORE INTO blocks VALUES (?)", added),
            ):
                database.executemany(query, zip(sorted(map(network_text, networks))))

    def drained(self) -> dict[str, bool]:
        return {name: bool(emptied) for name, emptied in self._rows("SELECT * FROM drained")}

    def set_drained(self, server: str, emptied: bool | None) -> None:
        """None puts it back to work."""
        if emptied is None:
            self._rows("DELETE FROM drained WHERE server = ?", server)
        else:
            self._rows("INSERT OR REPLACE INTO drained VALUES (?, ?)", server, emptied)
