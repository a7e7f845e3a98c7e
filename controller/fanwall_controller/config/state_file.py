"""The SQLite file under the store: its format, its checks for damage, and its backup."""

import os
import shlex
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Lock

from fanwall.errors import FanwallError

# The statements that upgrade each format version to the next. Never change a released step.
_UPGRADES = (
    (
        """CREATE TABLE revisions (
            number INTEGER PRIMARY KEY, time REAL NOT NULL, cause TEXT NOT NULL,
            path BLOB NOT NULL, text TEXT NOT NULL, ids TEXT NOT NULL, confirm_by REAL
        )""",
        "CREATE TABLE blocks (network TEXT PRIMARY KEY)",
        "CREATE TABLE drained (server TEXT PRIMARY KEY, emptied INTEGER NOT NULL)",
    ),
    (
        "ALTER TABLE revisions ADD boot TEXT",
        "ALTER TABLE revisions ADD deadline REAL",
        "ALTER TABLE revisions ADD file_stamp INTEGER",
        "ALTER TABLE revisions ADD checksum INTEGER",
        "ALTER TABLE drained ADD checksum INTEGER",
        """CREATE TABLE feeds (
            path BLOB PRIMARY KEY, checksum INTEGER, size INTEGER NOT NULL, text TEXT NOT NULL
        )""",
    ),
    (
        "ALTER TABLE revisions ADD user TEXT",
        "ALTER TABLE revisions ADD comment TEXT",
        "UPDATE revisions SET checksum = NULL",
        """CREATE TABLE timed_blocks (
            network TEXT PRIMARY KEY, written REAL NOT NULL, due REAL NOT NULL,
            boot TEXT NOT NULL, deadline REAL NOT NULL, checksum INTEGER
        )""",
    ),
    (
        "ALTER TABLE revisions ADD parcels TEXT NOT NULL DEFAULT '{}'",
        "UPDATE revisions SET checksum = NULL",
        "CREATE TABLE parcels (root TEXT PRIMARY KEY, checksum INTEGER, names TEXT NOT NULL)",
        "CREATE TABLE files (name TEXT PRIMARY KEY, checksum INTEGER, packed BLOB NOT NULL)",
    ),
    (
        "ALTER TABLE feeds ADD replaces TEXT",
        "UPDATE feeds SET checksum = NULL",
        "CREATE TABLE notes (name TEXT PRIMARY KEY, checksum INTEGER, value TEXT NOT NULL)",
    ),
)
FORMAT_VERSION = len(_UPGRADES)

_COLUMNS = """
    SELECT t.name, c.* FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.name NOT LIKE 'sqlite%' ORDER BY t.name, c.cid
"""
_LONGEST_PATH = 4096
_NOT_DAMAGE = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN),
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PERM, sqlite3.SQLITE_BUSY),
)


class Unwritable(FanwallError):
    """The disk is full, read-only or failing. The file is as it was."""


def _crc(*values: object) -> int:
    # Spelling out a whole file would stall the controller. Every other BLOB is a path.
    short = (
        zlib.crc32(value) if isinstance(value, bytes) and len(value) > _LONGEST_PATH else value
        for value in values
    )
    return zlib.crc32(ascii(tuple(short)).encode())


def _connect(target: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(target, check_same_thread=False, isolation_level=None)
    database.create_function("crc", -1, _crc)
    return database


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _checksums(database: sqlite3.Connection) -> dict[str, str]:
    """For each table that has a checksum, the expression for it: a CRC of its other columns.

    SQLite has no row checksums. `blocks` needs none: the integrity check compares it to its index.
    """
    tables: dict[str, list[str]] = {}
    for table, _, column, *_ in database.execute(_COLUMNS):
        tables.setdefault(table, []).append(column)
    return {
        table: f"crc({', '.join(column for column in columns if column != 'checksum')})"
        for table, columns in tables.items()
        if "checksum" in columns
    }


def _seal(database: sqlite3.Connection) -> None:
    """Gives a checksum to each row that was written without one."""
    for table, checksum in _checksums(database).items():
        database.execute(f"UPDATE {table} SET checksum = {checksum} WHERE checksum IS NULL")


def _upgrade(database: sqlite3.Connection, to: int = FORMAT_VERSION) -> None:
    if _version(database) == to:
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        for step in _UPGRADES[_version(database) : to]:
            for statement in step:
                database.execute(statement)
        if to == FORMAT_VERSION:
            _seal(database)
        database.execute(f"PRAGMA user_version = {to}")


def _verify(database: sqlite3.Connection) -> None:
    """Raises DatabaseError if the database is damaged or is not fanwall's. Writes nothing."""
    (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
    version = _version(database)
    with closing(_connect(":memory:")) as model:
        _upgrade(model, min(max(version, 1), FORMAT_VERSION))
        if version < 1 or list(model.execute(_COLUMNS)) != list(database.execute(_COLUMNS)):
            raise sqlite3.DatabaseError("its tables are not fanwall's")
    faults = [(table, f"checksum IS NOT {crc}") for table, crc in _checksums(database).items()]
    for table, fault in faults or [("revisions", "NOT json_valid(ids)")]:  # format 1 has none
        if database.execute(f"SELECT 1 FROM {table} WHERE {fault}").fetchone():
            raise sqlite3.DatabaseError(f"a row of its {table} is corrupt")


class StateFile:
    """A damaged file is reported and never written to, so that it can still be recovered."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "state.sqlite3"
        self.backup = directory / "backup.sqlite3"
        self.needs_backup = True
        self._lock = Lock()  # long lists are read and written in another thread
        try:
            directory.mkdir(mode=0o750, parents=True, exist_ok=True)
            if not self.path.exists():
                self._create()
            if not self.path.stat().st_size:  # SQLite would take it for a new database
                raise self._damaged("is empty")
        except OSError as error:
            raise FanwallError(
                f"cannot open {self.path}: {error.strerror}; run as root, or set FANWALL_STATE_DIR"
            ) from None
        with self._explaining():
            self._database = _connect(self.path)
            if (version := _version(self._database)) > FORMAT_VERSION:
                raise self._damaged(
                    f"has format {version}, so it is from a later release of fanwall, to which you"
                    " should upgrade, or else is damaged"
                )
            _verify(self._database)
        self._in_memory: sqlite3.Connection | None = None
        try:
            with self._explaining():
                _upgrade(self._database)
        except Unwritable:  # the stored policy must still run, so upgrade a copy in memory
            self._in_memory = _connect(":memory:")
            self._database.backup(self._in_memory)
            _upgrade(self._in_memory)

    def _create(self) -> None:
        """Creates the file atomically, so that an empty file always means that data was lost."""
        if self.backup.exists():
            raise self._damaged("is missing")
        with NamedTemporaryFile(dir=self.path.parent) as new:
            with self._explaining(), closing(_connect(new.name)) as database:
                _upgrade(database)
            with suppress(FileExistsError):  # a standby controller created it first
                os.link(new.name, self.path)

    def _damaged(self, how: str) -> FanwallError:
        path, backup = shlex.quote(str(self.path)), shlex.quote(str(self.backup))
        restore, files = "Put back a copy of your own", "it"
        if self.backup.exists():
            restore, files = f"To go back to its backup, run `cp -p {backup} {path}`", "both"
        return FanwallError(
            f"{self.path} {how}, and fanwall has not changed it. {restore}, and start the"
            f" controller again. Or move {files} away to start from the policy file alone, without"
            " the history, the drains and the addresses of `fanwall block add`."
        )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
                raise Unwritable(
                    f"cannot use {self.path}: {error}; see that its disk has room and is writable"
                ) from None
            raise self._damaged(f"is damaged ({ascii(str(error))[1:-1]})") from None

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explaining():
            yield self._in_memory or self._database

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One transaction. Set a changed row's checksum to NULL, so that it is computed again."""
        with self._lock, self._explaining():
            _upgrade(self._database)
            self._in_memory = None
            with self._database as database:
                database.execute("BEGIN IMMEDIATE")
                yield database
                _seal(database)
            self.needs_backup = True

    def back_up(self) -> None:
        """Replaces the backup, but never by a damaged copy."""
        new, self.needs_backup = self.backup.with_suffix(".new"), False
        try:
            new.unlink(missing_ok=True)
            with self._explaining(), closing(_connect(new)) as copy:
                with self._lock:
                    self._database.backup(copy)
                _verify(copy)
            new.replace(self.backup)
        except (OSError, FanwallError) as error:
            self.needs_backup = True
            with suppress(OSError):
                new.unlink()
            raise FanwallError(f"cannot renew {self.backup}: {error}") from None
