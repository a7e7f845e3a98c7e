"""Entries of the switch's `signals` table: the kinds of shim that each port may send.

The switch refuses a role that a server has lost, so that a server that wakes after a pause cannot
release packets whose successors have already left.
"""

from collections.abc import Iterator

from fanwall.headers import Kind, Reason
from fanwall.program.entries import Entry, entry

_FROM_CONTROLLER = (
    *(Kind.RELEASE, Kind.ROSTER, Kind.STEER, Kind.SEND, Kind.EMIT, Kind.QUERY, Kind.RECEIPT),
    *(Kind.SITE, Kind.END_HOLD, Kind.SET_FLAGS),
    Kind.HEARTBEAT,  # the barrier
)
_FROM_HOME = (
    Kind.RELEASE,
    Kind.SET_FLAGS,
    Kind.ORDER,
    Kind.RECALL,
    Kind.ASK,
    Kind.COOKIE,
    Kind.PROVEN,
)
_FROM_HELPER = (Kind.HELPER_RELEASE, Kind.RECORDS, Kind.FORWARD, Kind.DONE, Kind.ANSWER, Kind.GO)


def controller_signals(cpu_port: int) -> Iterator[Entry]:
    yield entry("signals", {"port": cpu_port, "kind": Kind.INJECT}, "inject")
    yield from (_signal(cpu_port, kind, 0, True) for kind in _FROM_CONTROLLER)


def home_signals(port: int, server_id: int, *, accepted: bool) -> Iterator[Entry]:
    yield from (_signal(port, kind, server_id, True) for kind in (Kind.HEARTBEAT, Kind.ALERTS))
    yield from (_signal(port, kind, server_id, accepted) for kind in _FROM_HOME)


def helper_signals(port: int, server_id: int, *, accepted: bool) -> Iterator[Entry]:
    yield from (_signal(port, kind, server_id, accepted) for kind in _FROM_HELPER)


def _signal(port: int, kind: Kind, server_id: int, accepted: bool) -> Entry:
    match = {"port": port, "kind": kind}
    if not accepted:
        return entry("signals", dict(match), "refuse", reason=Reason.DEAD_SERVER)
    if kind == Kind.HELPER_RELEASE:
        return entry("signals", dict(match), "treat_as", kind=Kind.RELEASE)
    if kind == Kind.COOKIE:
        return entry("signals", dict(match), "treat_as", kind=Kind.EMIT)
    if kind == Kind.PROVEN:
        return entry("signals", dict(match), "vouch")
    if kind >= Kind.RECORDS:
        return entry("signals", dict(match), "treat_as", kind=Kind.RELAYED)
    stores_flags = kind == Kind.SET_FLAGS or (server_id != 0 and kind == Kind.RELEASE)
    return entry("signals", dict(match), "signal", server=server_id, stores_flags=int(stores_flags))
