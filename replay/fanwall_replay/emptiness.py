"""Asks whether the firewall still holds any frame. A drop is silent: only counters can say."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fanwall import headers
from fanwall.api import call
from fanwall.policy.model import Interface
from fanwall_replay.cables import framed_for

Status = dict[str, Any]

FENCE_REASON = "forged_shim"


def fence(interface: Interface) -> bytes:
    """The switch drops and counts a shim from a data port, once it has read all before it."""
    _, empty = headers.split_shim(headers.message())
    return headers.add_shim(framed_for(interface, empty))


def _fences_read(status: Status) -> int:
    return sum(zone["packets"].get(FENCE_REASON, 0) for zone in status["zones"].values())


class Emptiness:
    """Asks in another thread, since the controller may be waiting for ARP that we must answer."""

    def __init__(self, control_socket: Path) -> None:
        self._socket = control_socket
        self._thread = ThreadPoolExecutor(1)
        self.answered = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # for poll
        self.fences = 0  # sent so far
        self._question: Future[Status | None] | None = None

    def close(self) -> None:
        self._thread.shutdown()
        os.close(self.answered)

    @property
    def is_asking(self) -> bool:
        return self._question is not None

    @property
    def has_answer(self) -> bool:
        return self._question is not None and self._question.done()

    def ask(self, *, controller_too: bool) -> None:
        self._question = self._thread.submit(self._status_if_empty, self.fences, controller_too)
        self._question.add_done_callback(lambda _: os.eventfd_write(self.answered, 1))

    def take_answer(self) -> Status | None:
        """The status, if all that was sent before the question has left or been dropped."""
        question, self._question = self._question, None
        assert question
        return question.result()

    def _status_if_empty(self, fences: int, controller_too: bool) -> Status | None:
        """Follows the frames through the switch, then the controller, then the servers."""
        status = self._call("status")
        if _fences_read(status) < fences:
            return None
        if controller_too:
            status = self._call("sync")
            # A slow packet that a server has released passes the controller once more.
            if _servers_are_done(status):
                status = self._call("sync")
        return status if _servers_are_done(status) else None

    def _call(self, operation: str) -> Status:
        status: Status = call(operation, socket=self._socket)
        return status


def _servers_are_done(status: Status) -> bool:
    servers = status["servers"].values()
    sent = sum(status["packets"].get(reason, 0) for reason in ("dispatched", "monitored"))
    received = sum(server.get("received", 0) for server in servers)
    return not servers or (received >= sent and not any(server.get("held") for server in servers))
