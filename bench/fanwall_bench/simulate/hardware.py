"""What the traffic runs through. Speeds are in bits a second, and sizes in bytes."""

import math
from dataclasses import dataclass

GIGA = 1e9
_AGENT_OVER_SURICATA = 3  # with the kernel's I/O, as `fanwall bench elephant` finds it
_AGENT_OVER_CARD = 10  # without it, as on a card


@dataclass(frozen=True, kw_only=True)
class Hardware:
    server_speed: float = 1 * GIGA  # of plain Suricata, on a tail
    efficiency: float = 0.4  # the share of that left to a server that runs fanwall's agent too
    helper_speed: float | None = None  # of a fanwall server with only filter rules; None: as a home
    head_speed: float | None = None  # of plain Suricata, on a head; None: as on a tail
    agent_speed: float | None = None  # the most that one home can put in order
    link_speed: float = math.inf  # of each server's link, each way
    flow_limit: float = math.inf  # the most that a sender puts into one flow
    backplane: float = math.inf  # all the links together, each way
    switch_speed: float = math.inf
    delay: float = 1e-3  # seconds from the switch to a verdict
    head: float = 1 << 20
    suspect: float = 0.007  # the share of a tail that the filter sends home
    state: float = 8192  # of a session, in the designs that move it

    @property
    def ceiling(self) -> float:
        return self.agent_speed or _AGENT_OVER_SURICATA * self.server_speed


def _paper(server_speed: float, flow_limit: float) -> Hardware:
    return Hardware(
        server_speed=server_speed,
        efficiency=1,
        agent_speed=_AGENT_OVER_CARD * server_speed,
        flow_limit=flow_limit,
        backplane=19_200 * GIGA,
        switch_speed=4800 * GIGA,
        delay=3e-6,
    )


PRESETS = {"mid-end": _paper(10 * GIGA, 10 * GIGA), "high-end": _paper(50 * GIGA, 100 * GIGA)}
PRESET_SERVERS = {"mid-end": (1, 2, 4, 6, 8, 10), "high-end": (10, 20, 30, 40, 50)}
