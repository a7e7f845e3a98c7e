"""What the parts of a controller share."""

from collections import Counter
from dataclasses import dataclass, field

from fanwall.headers import (
    SHIM,
    SHIM_TYPE,
    Kind,
    Spread,
    add_shim,
    message,
    with_shim,
    without_shim,
)
from fanwall.policy.model import Policy
from fanwall_controller.p4runtime.switch import Switch

# The shims that every session needs.
_INJECT, _INJECTING = Kind.INJECT, SHIM.layout("ether_type", "kind", "interface").pack
_QUERY, _END_HOLD = Kind.QUERY, Kind.END_HOLD
_ABOUT_SESSION = SHIM.layout("ether_type", "kind", "slot", "epoch", "session_flags").pack
_EMPTY = without_shim(message())


@dataclass(frozen=True, kw_only=True)
class Options:
    cpu_port: int
    session_rate: int  # new sessions a second, shared out among the zones
    servers: int | None = None  # overrides the policy's list
    spread: int = Spread.AUTO
    embedded: bool = False  # the profile is the embedded switch's, whose queues are long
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
        self._transmit(with_shim(frame, _INJECTING(SHIM_TYPE, _INJECT, interface_id)))

    def query(self, slot: int, epoch: int, session_flags: int) -> None:
        self._transmit(
            with_shim(_EMPTY, _ABOUT_SESSION(SHIM_TYPE, _QUERY, slot, epoch, session_flags))
        )

    def end_hold(self, slot: int, epoch: int, credit: int = 0) -> None:
        """`credit` is that of the last packet that the hold sent here, if there was one."""
        self._transmit(with_shim(_EMPTY, _ABOUT_SESSION(SHIM_TYPE, _END_HOLD, slot, epoch, credit)))

    def signal(self, kind: Kind, body: bytes = b"", **shim: int) -> None:
        self._transmit(message(body, kind=kind, **shim))

    def _transmit(self, frame: bytes) -> None:
        longest = self.switch.longest_frame
        if longest and len(frame) > longest:
            self.events["shed_too_long"] += 1
        elif not self.switch.send(frame):
            self.events["shed_unsent"] += 1
