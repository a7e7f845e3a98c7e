"""TIME_WAIT hold-down: keeps a NAT port from other senders just after its TCP connection ends.

A server that closed first holds the connection in TIME_WAIT, and refuses the sequence numbers and
timestamps of another sender from that port.
"""

from fanwall_controller.sessions.keys import Key

HOLD_DOWN_SECONDS = 60  # Linux's TIME_WAIT
MOST_IN_A_PERIOD = 1 << 18


class HoldDown:
    """Holds a port down for one to two periods. A period ends early if it has too many ports.

    A sender is its address and port, in one number.
    """

    def __init__(self) -> None:
        self._newer: dict[Key, int] = {}  # senders, by the key of the server's packets
        self._older: dict[Key, int] = {}
        self._period_ends = 0.0

    def add(self, server_key: Key, sender: int, now: float) -> None:
        self._age(now)
        self._newer[server_key] = sender

    def is_held_down(self, server_key: Key, sender: int, now: float) -> bool:
        """Whether the port is held down. Its last sender may reuse it, as it could without NAT."""
        if server_key not in self._newer and server_key not in self._older:
            return False
        self._age(now)
        last = self._newer.get(server_key) or self._older.get(server_key)
        return last is not None and last != sender

    def _age(self, now: float) -> None:
        if now >= self._period_ends or len(self._newer) >= MOST_IN_A_PERIOD:
            self._older = self._newer if now < self._period_ends + HOLD_DOWN_SECONDS else {}
            self._newer, self._period_ends = {}, now + HOLD_DOWN_SECONDS
