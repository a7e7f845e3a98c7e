"""How long a server must be silent before it counts as dead.

A moved session loses its Suricata state, so a short pause must not be taken for death. Silence is
counted in the controller's polling rounds, not by the clock: a stall of the controller or the
switch, during which no heartbeat could be heard, then counts as one round however long it lasts.
"""

from fanwall.headers import CONSTANTS

ROUND_SECONDS = CONSTANTS["HEARTBEAT_INTERVAL_MS"] / 1000
LEAST_ROUNDS, MOST_ROUNDS = 10, 30
_LEAST_STALL, _MOST_STALL = 4, 7  # rounds; short, since a silent helper holds up whole sessions
_SAFETY = 4  # a server may be silent for this many times its longest recent pause
_FADING = 0.5 ** (ROUND_SECONDS / 60)  # per round, so a remembered pause halves in a minute


class Liveness:
    def __init__(self, grace: float = 0) -> None:
        """`grace` is extra seconds for the first heartbeat."""
        self._silence = -round(grace / ROUND_SECONDS)
        self._longest = 0.0

    def on_heartbeat(self, *, restarted: bool) -> None:
        self._longest = 0 if restarted else max(self._longest, min(self._silence, MOST_ROUNDS))
        self._silence = 0

    def on_round(self) -> None:
        self._silence += 1
        self._longest *= _FADING

    @property
    def is_late(self) -> bool:
        return self._silence > 1

    @property
    def is_stalled(self) -> bool:
        """Whether to fence it as a helper, which costs only the packets that it holds."""
        return self._silence > min(max(2 * self._longest, _LEAST_STALL), _MOST_STALL)

    @property
    def is_dead(self) -> bool:
        return self._silence > min(max(_SAFETY * self._longest, LEAST_ROUNDS), MOST_ROUNDS)
