"""Handles Ctrl-C in a command that changes the firewall, so that the user learns the outcome."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fanwall import api


@contextmanager
def interruptible(unchanged: str, where_to_look: str) -> Iterator[None]:
    """The first Ctrl-C withdraws the request and waits for the answer. A second one exits."""
    request = api.Request()

    def on_interrupt(*_: object) -> None:
        if not request.has_begun:
            raise api.Interrupted(f"Interrupted. {unchanged}")
        if request.is_withdrawn:
            raise api.Interrupted(
                f"Left without an answer, so the change may yet be made; see `{where_to_look}`."
            )
        request.withdraw()
        with suppress(OSError, RuntimeError):  # the terminal is gone, or a print was interrupted
            print("Stopping it, unless that is too late. Ctrl-C again leaves.", file=sys.stderr)

    handler, token = signal.signal(signal.SIGINT, on_interrupt), api.next_request.set(request)
    try:
        yield
    finally:
        api.next_request.reset(token)
        signal.signal(signal.SIGINT, handler)
