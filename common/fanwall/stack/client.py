"""Talks to the keeper of a stack's namespace."""

import json
import os
import select
import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from fanwall.paths import short_address, stack_socket

# A lab or `fanwall up` puts its process id in this variable. The stack then ends when it does.
OWNER = "FANWALL_STACK_OWNER"
LONGEST_MESSAGE = 1 << 17
_ANSWER_SECONDS = 10


class Keeper:
    """A connection, which keeps the namespace alive. Every failure is an OSError."""

    def __init__(self, path: Path) -> None:
        self._turn = threading.Lock()
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.settimeout(_ANSWER_SECONDS)
        try:
            with short_address(path) as address:
                self._connection.connect(address)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    @property
    def has_ended(self) -> bool:
        poll = select.poll()
        poll.register(self._connection, select.POLLHUP)
        return bool(poll.poll(0))

    def _call(self, *request: object, files: Sequence[int] = ()) -> tuple[Any, list[int]]:
        with self._turn:
            socket.send_fds(self._connection, [json.dumps(request).encode()], files)
            try:
                message, received, _, _ = socket.recv_fds(self._connection, LONGEST_MESSAGE, 1)
            except TimeoutError:  # or its late answer would be taken for the next one
                self._connection.shutdown(socket.SHUT_RDWR)
                raise
        for file in received:
            os.set_inheritable(file, False)
        if not message:
            raise ConnectionResetError(0, "the stack's keeper has ended")
        answer = json.loads(message)
        if "errno" in answer:
            raise OSError(answer["errno"], os.strerror(answer["errno"]))
        return answer["value"], received

    def open(self, path: str, flags: int = os.O_RDONLY) -> int:
        """Opens a file whose meaning depends on the namespace, as those in /proc/sys/net do."""
        return self._call("open", path, flags)[1][0]

    def namespaces(self) -> tuple[int, int]:
        """Descriptors of the network namespace and of the user namespace that owns it."""
        return self.open("/proc/self/ns/net"), self.open("/proc/self/ns/user")

    def open_socket(self, family: int, kind: int, protocol: int) -> socket.socket:
        file = self._call("socket", family, kind, protocol)[1][0]
        return socket.socket(family, kind, protocol, file)

    def hold(self, name: str, file: int, note: object) -> None:
        """Has the keeper hold a descriptor and a note about it, for the next controller."""
        self._call("hold", name, note, files=[file])

    def release(self, name: str) -> None:
        self._call("hold", name, None)

    def held(self) -> dict[str, tuple[int, Any]]:
        lent = {name: self._call("lend", name) for name in self._call("list")[0]}
        return {name: (files[0], note) for name, (note, files) in lent.items()}

    def end(self) -> None:
        with suppress(ConnectionResetError):  # its exit is its answer
            self._call("end")


def end_stack(run_directory: Path) -> None:
    """Ends the stack of a firewall whose controller has stopped, and every program in it."""
    with suppress(OSError), closing(Keeper(run_directory / stack_socket().name)) as keeper:
        keeper.end()
