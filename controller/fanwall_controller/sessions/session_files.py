"""Keeps what a session's record has no room for beside the ledger, a file for each session."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import SessionTable

log = logging.getLogger(__name__)


def _identity(session: Session) -> str:
    return f"{session.epoch} {session.client_key.hex()} {session.server_key.hex()}"


class SessionFiles:
    def __init__(self, ledger: Path | None, suffix: str) -> None:
        self._directory = ledger and ledger.with_name(f"{ledger.name}.{suffix}")
        self._has_failed = False

    def load(self, session: Session) -> list[Any]:
        """The values that were saved, or none."""
        if self._directory:
            with suppress(OSError, ValueError, TypeError):
                identity, *values = json.loads((self._directory / str(session.slot)).read_text())
                if identity == _identity(session):
                    return list(values)
        return []

    def load_all(self, table: SessionTable) -> Iterator[tuple[Session, list[Any]]]:
        for file in list(self._directory.glob("[0-9]*")) if self._directory else ():
            with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
                session = table.at(int(file.name), int(json.loads(file.read_text())[0].split()[0]))
                if session and (values := self.load(session)):
                    yield session, values
                else:
                    file.unlink()

    def save(self, session: Session, *values: object) -> None:
        if not self._directory:
            return
        new = self._directory / "new"
        try:
            self._directory.mkdir(0o700, exist_ok=True)
            new.write_text(json.dumps([_identity(session), *values]))
            new.replace(self._directory / str(session.slot))
        except OSError as error:
            if not self._has_failed:
                log.warning("cannot write %s: %s", new, error.strerror)
            self._has_failed = True

    def forget(self, session: Session) -> None:
        if self._directory:
            with suppress(OSError):
                (self._directory / str(session.slot)).unlink()
