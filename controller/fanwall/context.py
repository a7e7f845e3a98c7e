"""What the parts of a controller share."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache

from fanwall.policy.model import Policy
from fanwall.switch import Switch
from fanwall.wire import Kind, Spread, add_shim, message, pack_shim, with_shim


@dataclass(frozen=True, kw_only=True)
class Options:
    cpu_port: int
    session_rate: int  # new sessions a second, shared out among the zones
    servers: int | None = None  # overrides the policy's list
    spread: int = Spread.AUTO
    replay: bool = False  # a capture has no pace, so nothing may depend on time


@dataclass
class Context:
    switch: Switch
    policy: Policy  # replaced by a commit
    options: Options
    events: Counter[str] = field(default_factory=Counter)
    started: float = 0  # Unix time

    def picks_up(self, policy: Policy, now: float) -> bool:
        """Whether connections that were already running may still get a session."""
        return now < self.started + policy.pickup

    def send(self, frame: bytes, kind: Kind, **shim: int) -> None:
        self._transmit(add_shim(frame, kind=kind, **shim))

    def inject(self, frame: bytes, interface_id: int) -> None:
        """Sends a frame in again, as if it had just arrived."""
        self._transmit(with_shim(frame, _injecting_shim(interface_id)))

    def signal(self, kind: Kind, body: bytes = b"", **shim: int) -> None:
        self._transmit(message(body, kind=kind, **shim))

    def _transmit(self, frame: bytes) -> None:
        if not self.switch.send(frame):
            self.events["shed_unsent"] += 1


@cache
def _injecting_shim(interface_id: int) -> bytes:
    return pack_shim(kind=Kind.INJECT, interface=interface_id)
