"""TCP state for segments that the switch cannot parse, by the same tests as in tcp.p4."""

import struct
from dataclasses import dataclass, field

from fanwall.headers import CONSTANTS
from fanwall.packets.parsing import ACK, FIN, RST, SYN, Packet
from fanwall_controller.sessions.expiry import ANSWERED, HANDSHAKE_DONE, Expiry
from fanwall_controller.sessions.session import Session, State
from fanwall_controller.sessions.table import SessionTable

_FINS = (CONSTANTS["TCP_CLIENT_FIN"], CONSTANTS["TCP_SERVER_FIN"])
_JUST_AFTER, _IN_FLIGHT = 1 << 16, 1 << 24
_SEQUENCE = 1 << 32


@dataclass(slots=True)
class _Numbers:
    """The sequence numbers seen in a session's slow-path segments."""

    handshake: int | None = None  # what a client that saw the server's SYN acknowledges
    acks: list[int | None] = field(default_factory=lambda: [None, None])  # client's, server's


def _is_within(number: int, start: int | None, reach: int) -> bool:
    return start is not None and (number - start) % _SEQUENCE < reach


class SlowTcp:
    def __init__(self, table: SessionTable, expiry: Expiry) -> None:
        self._table, self._expiry = table, expiry
        self._numbers: dict[Session, _Numbers] = {}
        table.on_end.append(self._forget)

    def _forget(self, session: Session, _: str) -> None:
        self._numbers.pop(session, None)

    def follow(self, session: Session, reply: bool, segment: Packet) -> None:
        """Sets in the switch the TCP state bits that this segment would have set there."""
        numbers = self._numbers.setdefault(session, _Numbers())
        flags = segment.tcp_flags
        seq, ack, words = struct.unpack_from("!IIB", segment.ip, segment.transport + 4)
        has_data = len(segment.ip) > segment.transport + (words >> 4) * 4
        # A server sends data only to a client that has completed the handshake.
        is_proof = has_data if reply else _is_within(ack, numbers.handshake, _JUST_AFTER)
        reached = 0
        if flags & SYN:
            if reply:
                numbers.handshake, reached = seq + 1, ANSWERED
        elif session.state is State.OPENING and is_proof and not flags & RST:
            reached = HANDSHAKE_DONE
            self._table.set_state(session, State.ESTABLISHED)
        if session.state is State.ESTABLISHED:
            if flags & RST and seq == numbers.acks[not reply]:
                reached |= CONSTANTS["TCP_RESET"]
            elif flags & FIN and _is_within(seq, numbers.acks[not reply], _IN_FLIGHT):
                reached |= _FINS[reply]
        if flags & ACK:
            numbers.acks[reply] = ack
        if reached:
            self._expiry.ask_state(session, adding=reached)
            self._expiry.ask_state(session)  # ask again: the first answer predates the change
