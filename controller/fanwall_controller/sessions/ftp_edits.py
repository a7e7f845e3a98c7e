"""Keeps the edits to FTP control connections beside the ledger.

An edit shifts all later sequence numbers, so after a restart the connection still needs it.
"""

from contextlib import suppress
from pathlib import Path

from fanwall.packets.edited_stream import EditedStream, SavedEdit
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.session_files import SessionFiles

Streams = tuple[EditedStream, EditedStream]  # the client's, and the server's
Edits = tuple[list[SavedEdit], list[SavedEdit]]


class FtpEdits:
    def __init__(self, ledger: Path | None) -> None:
        self._files = SessionFiles(ledger, "ftp")

    def load(self, session: Session) -> Streams:
        with suppress(ValueError, TypeError):
            client, server = self._files.load(session)
            return EditedStream(client), EditedStream(server)
        return EditedStream(), EditedStream()

    def save(self, session: Session, streams: Streams) -> None:
        """Call it before the edited segment leaves."""
        self._files.save(session, *(each.saved() for each in streams))

    def forget(self, session: Session) -> None:
        self._files.forget(session)
