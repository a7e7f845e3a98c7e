"""The process that keeps the stack's namespace and links alive while no controller runs.

It knows nothing of the policy, so that it can outlast an upgrade. It opens files and sockets in the
namespace for its clients, and holds the TAP devices, which would vanish with their last descriptor.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fanwall.paths import short_address
from fanwall.stack import namespaces
from fanwall.stack.client import LONGEST_MESSAGE

_LOOK_SECONDS = 1
_FIRST_CLIENT_SECONDS = 10
_GRACE_SECONDS = 3

Answer = tuple[Any, list[int]]  # a value, and descriptors that are closed once they are sent


class _Keeper:
    def __init__(self, path: Path, owner: int | None) -> None:
        self._path = path
        self._owner = [] if owner is None else [os.pidfd_open(owner)]
        self._clients: list[socket.socket] = []
        self._held: dict[str, tuple[int, Any]] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        os.umask(0o177)
        path.unlink(missing_ok=True)
        with short_address(path) as address:
            self._listener.bind(address)
        self._listener.listen()
        self._bound = path.stat()

    def serve(self) -> None:
        select.select([self._listener], [], [], _FIRST_CLIENT_SECONDS)
        while True:
            watched: list[Any] = [*self._owner, *self._clients, self._listener]
            for ready in select.select(watched, [], [], _LOOK_SECONDS)[0]:
                if ready is self._listener:
                    self._clients.append(self._listener.accept()[0])
                elif ready in self._owner:
                    self._end()
                else:
                    self._answer(ready)
            if not self._clients and not self._is_wanted():
                self._leave()

    def _is_reachable(self) -> bool:
        try:
            return os.path.samestat(self._bound, self._path.stat())
        except OSError:
            return False

    def _is_wanted(self) -> bool:
        return self._is_reachable() and bool(
            self._owner or _has_sockets() or namespaces.inhabitants()
        )

    def _answer(self, client: socket.socket) -> None:
        files: list[int] = []
        try:
            request, given, _, _ = socket.recv_fds(client, LONGEST_MESSAGE, 1)
            words = json.loads(request)  # fails at the end of the connection
            try:
                value, files = self._do(words, given)
                answer = {"value": value}
            except OSError as error:
                answer = {"errno": error.errno}
            socket.send_fds(client, [json.dumps(answer).encode()], files)
        except (OSError, ValueError, TypeError, LookupError):
            self._clients.remove(client)
            client.close()
        for file in files:
            os.close(file)

    def _do(self, words: list[Any], given: list[int]) -> Answer:
        match words:
            case "open", path, flags:
                return None, [os.open(path, flags)]
            case "socket", family, kind, protocol:
                return None, [socket.socket(family, kind, protocol).detach()]
            case "hold", name, note:
                if name in self._held:
                    os.close(self._held.pop(name)[0])
                if given:
                    self._held[name] = given[0], note
                return None, []
            case ("list",):
                return list(self._held), []
            case "lend", name:
                file, note = self._held[name]
                return note, [os.dup(file)]
            case ("end",):
                self._end()
        raise ValueError(words)

    def _end(self) -> None:
        """Ends the programs in the namespace, since any one would keep it alive."""
        deadline, asked = time.monotonic() + _GRACE_SECONDS, set()
        while (pids := namespaces.inhabitants()) and time.monotonic() < deadline + _GRACE_SECONDS:
            for pid in pids:
                with suppress(OSError):
                    if time.monotonic() > deadline:
                        os.kill(pid, signal.SIGKILL)
                    elif pid not in asked:
                        os.kill(pid, signal.SIGTERM)
                asked.add(pid)
            time.sleep(0.02)
        self._leave()

    def _leave(self) -> None:
        if self._is_reachable():
            self._path.unlink()
        os._exit(0)


def _has_sockets() -> bool:
    """Finds root's daemons, which an unprivileged keeper cannot see among the processes."""
    tables = ("tcp", "tcp6", "udp", "udp6", "raw", "raw6")
    for table in filter(Path.exists, (Path("/proc/self/net", name) for name in tables)):
        # A socket that no process holds, as in TIME_WAIT, has no inode.
        if any(line.split()[9] != "0" for line in table.read_text().splitlines()[1:]):
            return True
    return False


def main(path: str, owner: str, *inherited: str) -> None:
    """Returns once the keeper listens. `inherited` are the namespaces of a keeper that died."""
    try:
        if inherited:
            namespaces.join(*map(int, inherited))
        else:
            namespaces.create()
        keeper = _Keeper(Path(path), int(owner) if owner else None)
    except OSError as error:
        sys.exit(error.strerror)
    if os.fork() == 0:  # leave the controller's family, so that what kills it spares us
        os.setsid()
        os.chdir("/")
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        keeper.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
