"""Lets an operation learn that its caller has pressed Ctrl-C.

A caller that merely vanishes withdraws nothing: a commit may cut the very terminal that made it.
"""

import asyncio
from contextvars import ContextVar

from fanwall.api import Interrupted

withdrawn: ContextVar[asyncio.Event] = ContextVar("withdrawn")  # set by the control socket


def is_withdrawn() -> bool:
    event = withdrawn.get(None)
    return event is not None and event.is_set()


def stop_if_withdrawn(outcome: str) -> None:
    """To be called just before the first step that cannot be taken back."""
    if is_withdrawn():
        raise Interrupted(f"Interrupted. {outcome}")
