"""Lets a slow operation tell its caller what is going on."""

import asyncio
import json
from contextvars import ContextVar

# Set by the control socket, for a caller that asks for notes.
note_writer: ContextVar[asyncio.StreamWriter | None] = ContextVar("note_writer", default=None)


def note(text: str) -> None:
    writer = note_writer.get()
    if writer and not writer.is_closing():
        writer.write(json.dumps({"note": text}).encode() + b"\n")
