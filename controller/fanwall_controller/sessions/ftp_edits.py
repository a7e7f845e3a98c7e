"""Keeps the edits to FTP control connections beside the ledger, a file for each connection.

An edit shifts all later sequence numbers, so after a restart the connection still needs it.
"""

import json
import logging
from contextlib import suppress
from pathlib import Path

from fanwall.packets.edited_stream import EditedStream, SavedEdit
from fanwall_controller.sessions.session import Session

log = logging.getLogger(__name__)

Streams = tuple[EditedStream, EditedStream]  # the client's, and the server's
Edits = tuple[list[SavedEdit], list[SavedEdit]]


def _identity(session: Session) -> str:
    return f"{session.epoch} {session.client_key.hex()} {session.server_key.hex()}"


class FtpEdits:
    def __init__(self, ledger: Path | None) -> None:
        self._directory = ledger and ledger.with_name(f"{ledger.name}.ftp")
        self._has_failed = False

    def load(self, session: Session) -> Streams:
        if self._directory:
            with suppress(OSError, ValueError, TypeError):
                text = (self._directory / str(session.slot)).read_text()
                identity, client, server = json.loads(text)
                if identity == _identity(session):
                    return EditedStream(client), EditedStream(server)
        return EditedStream(), EditedStream()

    def save(self, session: Session, streams: Streams) -> None:
        """Call it before the edited segment leaves."""
        if not self._directory:
            return
        new = self._directory / "new"
        try:
            self._directory.mkdir(0o700, exist_ok=True)
            new.write_text(json.dumps([_identity(session), *(each.saved() for each in streams)]))
            new.replace(self._directory / str(session.slot))
        except OSError as error:
            if not self._has_failed:
                log.warning("cannot write %s: %s", new, error.strerror)
            self._has_failed = True

    def forget(self, session: Session) -> None:
        if self._directory:
            with suppress(OSError):
                (self._directory / str(session.slot)).unlink()
