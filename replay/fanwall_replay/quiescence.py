"""Finds out whether the firewall still holds any frame.

A dropped frame looks like a slow one from outside, so only the firewall's counters can tell.
"""

import os
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from fanwall import headers
from fanwall.headers import Reason
from fanwall.policy.model import Interface
from fanwall_lab.firewall import Firewall
from fanwall_replay.cables import framed_for

Status = dict[str, Any]

BARRIER_REASON = "forged_shim"


class Answer(NamedTuple):
    status: Status
    is_empty: bool  # every frame sent before the query has left or been dropped


def barrier(interface: Interface) -> bytes:
    """A frame with a shim, which the switch drops and counts if it comes from a data port.

    Once it is counted, the switch has read every frame that was sent to that port before it.
    """
    _, empty = headers.split_shim(headers.message())
    return headers.add_shim(framed_for(interface, empty))


def _barriers_read(status: Status) -> int:
    return sum(zone["packets"].get(BARRIER_REASON, 0) for zone in status["zones"].values())


class Quiescence:
    """Queries from another thread, as the controller may wait for replay to answer its ARP."""

    def __init__(self, firewall: Firewall) -> None:
        self._firewall = firewall
        self._thread = ThreadPoolExecutor(1)
        self.answered = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # readable on an answer
        self.barriers = 0  # sent so far
        self._query: Future[Answer | None] | None = None

    def close(self) -> None:
        self._thread.shutdown()
        os.close(self.answered)

    @property
    def is_asking(self) -> bool:
        return self._query is not None

    @property
    def has_answer(self) -> bool:
        return self._query is not None and self._query.done()

    def ask(self, *, controller_too: bool) -> None:
        self._query = self._thread.submit(self._answer, self.barriers, controller_too)
        self._query.add_done_callback(lambda _: os.eventfd_write(self.answered, 1))

    def take_answer(self) -> Answer | None:
        """None if the switch had not yet read every frame that was sent before ask()."""
        query, self._query = self._query, None
        assert query
        return query.result()

    def _answer(self, barriers: int, controller_too: bool) -> Answer | None:
        """Checks in the order that frames travel: the switch, the controller, the servers."""
        status = self._firewall.status()
        if _barriers_read(status) < barriers:
            return None
        if controller_too:
            status = self._firewall.call("sync")
            # A slow-path packet returns to the controller after a server has released it.
            if _servers_are_done(status):
                status = self._firewall.call("sync")
        return Answer(status, _servers_are_done(status))


def server_total(status: Status, counter: str) -> int:
    return sum(server.get(counter, 0) for server in status["servers"].values())


def counted_drops(status: Status) -> Counter[str]:
    """The drops of the switch and the servers, by reason."""
    packets = status["packets"]
    reasons = (name for name in packets if getattr(Reason, name.upper()) >= Reason.POLICY)
    drops = Counter({name: packets[name] for name in reasons if name != BARRIER_REASON})
    drops["policy"] += packets.get("report", 0)
    drops["inspection"] = server_total(status, "dropped")
    return drops


def _servers_are_done(status: Status) -> bool:
    sent = sum(status["packets"].get(reason, 0) for reason in ("dispatched", "monitored"))
    received, held = server_total(status, "received"), server_total(status, "held")
    return not status["servers"] or (received >= sent and not held)
