"""What the controller knows of one server, and the roles that the server has been given."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fanwall.policy.model import Server
from fanwall_controller.inspection.liveness import Liveness
from fanwall_controller.inspection.server_reports import drop_causes

TERMS = 256  # a term is one byte, and wraps


@dataclass(eq=False)
class Health:
    server: Server
    liveness: Liveness = field(default_factory=Liveness)
    live: bool = False
    serving: bool = False  # live, and the switch's tables say so
    heartbeat: dict[str, int] = field(default_factory=dict)
    drops: dict[str, int] = field(default_factory=lambda: drop_causes(b""))
    term: int | None = None  # goes up each time that its sessions are moved; None until first heard
    trusted: bool = False  # the switch accepts what it sends as a helper
    helper_term: int = 0  # goes up each time that it is fenced, and so loses that trust
    fences: int = 0  # since the controller started

    @property
    def is_current(self) -> bool:
        """Whether the server has discarded the packets that it held when its sessions moved."""
        return self.heartbeat.get("term") == self.term

    @property
    def deserves_trust(self) -> bool:
        """Whether its agent runs, and has discarded the packets that it held when fenced."""
        beat = self.heartbeat
        if not beat or self.liveness.is_stalled:
            return self.trusted and not self.liveness.is_stalled
        is_current = (beat["server"], beat["helper_term"]) == (self.server.id, self.helper_term)
        return is_current and not beat["stalled"]


def ids(servers: Iterable[Health]) -> frozenset[int]:
    return frozenset(health.server.id for health in servers)
