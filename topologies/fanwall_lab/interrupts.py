"""Ctrl-C, SIGTERM and a closed terminal all unwind the stack, so that clean-up runs."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def unwind_on_signals() -> None:
    """The first signal raises SystemExit. Later ones are ignored, so that clean-up finishes."""
    ending = False

    def end(number: int, _: object) -> None:
        nonlocal ending
        if not ending:
            ending = True
            sys.exit(128 + number)

    for number in _ENDING:
        signal.signal(number, end)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers SIGINT, SIGTERM and SIGHUP until the block ends. For the main thread only."""
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _ENDING
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
