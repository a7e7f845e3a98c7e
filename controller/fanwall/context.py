"""What the parts of a controller share."""

from collections import Counter
from dataclasses import dataclass, field

from fanwall.policy.model import Policy
from fanwall.switch import Switch
from fanwall.wire import Kind, Spread, add_shim, message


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
        if not self.switch.send(add_shim(frame, kind=kind, **shim)):
            self.events["shed_unsent"] += 1

    def signal(self, kind: Kind, body: bytes = b"", **shim: int) -> None:
        if not self.switch.send(message(body, kind=kind, **shim)):
            self.events["shed_unsent"] += 1
