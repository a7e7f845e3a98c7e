"""The client of a running controller's control socket.

A request is one line of JSON. The answer is one line too, or one line for each page of a list.
A client that then sends the line `withdraw` cancels its change, if that has not yet begun.
One that asks for `notes` gets a line for each step of a slow change, before the answer.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from socket import AF_UNIX
from socket import socket as Socket
from typing import Any

from fanwall.errors import FanwallError
from fanwall.paths import control_socket, short_address

PAGE_START, PAGE_END = b'{"page":', b"}\n"
WITHDRAW = b"withdraw\n"


class Interrupted(FanwallError):
    """Ctrl-C stopped a change. The message says what is in force."""


class Request:
    """A request to the controller, which a Ctrl-C handler may withdraw at any moment."""

    def __init__(self) -> None:
        self.has_begun = self.is_withdrawn = False
        self._sent_on: Socket | None = None

    def send(self, connection: Socket, line: bytes) -> None:
        self.has_begun = True
        connection.sendall(line)
        self._sent_on = connection
        if self.is_withdrawn:
            self.withdraw()

    def withdraw(self) -> None:
        self.is_withdrawn = True
        if self._sent_on:
            with suppress(OSError):  # the controller has answered and closed the connection
                self._sent_on.sendall(WITHDRAW)


next_request: ContextVar[Request] = ContextVar("next_request")
on_note: ContextVar[Callable[[str], None]] = ContextVar("on_note")


def call(operation: str, /, socket: Path | None = None, **arguments: object) -> Any:
    """Runs an operation and returns its result. A result in pages is joined into one list."""
    joined = []
    for line in _lines(operation, socket or control_socket(), arguments):
        answer = json.loads(line)
        if "result" in answer:
            return answer["result"]
        joined += answer["page"]
    return joined


def stream(operation: str, /, socket: Path | None = None, **arguments: object) -> Iterator[bytes]:
    """The pages of an answer as they come, each a JSON array."""
    for line in _lines(operation, socket or control_socket(), arguments):
        yield line[len(PAGE_START) : -len(PAGE_END)]


def _lines(operation: str, path: Path, arguments: Mapping[str, object]) -> Iterator[bytes]:
    show = on_note.get(None)
    caller = {"sudo_user": os.environ.get("SUDO_USER"), "notes": show is not None}
    request = json.dumps({"operation": operation, "arguments": arguments, **caller}).encode()
    try:
        with Socket(AF_UNIX) as connection:
            with short_address(path) as address:
                connection.connect(address)
            next_request.get(Request()).send(connection, request + b"\n")
            with connection.makefile("rb", 1 << 18) as lines:
                while (line := lines.readline()).endswith(b"\n"):
                    if line.startswith(b'{"error"'):
                        answer = json.loads(line)
                        kind = Interrupted if answer.get("interrupted") else FanwallError
                        raise kind(answer["error"])
                    if line.startswith(b'{"end"'):
                        return
                    if show and line.startswith(b'{"note"'):
                        show(json.loads(line)["note"])
                    else:
                        yield line
    except (FileNotFoundError, ConnectionRefusedError):
        raise FanwallError(
            f"no firewall is running at {path};"
            " start one with `fanwall run` or `fanwall lab up`, or on one box with `fanwall up`"
        ) from None
    except PermissionError:
        raise FanwallError(f"you may not use {path}; run as root, or join its group") from None
    except OSError as error:
        raise FanwallError(f"cannot talk to the controller at {path}: {error}") from None
    raise FanwallError("the controller stopped before it had answered; see its log")
