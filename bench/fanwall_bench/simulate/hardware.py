"""The simulated servers and links. Speeds are in bits a second, and sizes in bytes."""

import math
from dataclasses import dataclass

from fanwall.headers import CONSTANTS

GIGA = 1e9
STRIPE_PACKETS = 1 << CONSTANTS["STRIPE_BITS"]
LONGEST_CHAIN = 32  # runs that a home orders at once, as in the agent's depart.c
SUSPECT_COST = 5  # packets that Suricata sees for each suspect, with the probes around it
_AGENT_OVER_SURICATA = 30  # a record takes about 0.3 µs, where plain Suricata takes 10 for a packet


@dataclass(frozen=True, kw_only=True)
class Hardware:
    server_speed: float = 1 * GIGA  # of plain Suricata, on a tail
    efficiency: float = 2  # one fanwall server's speed on a clean tail, over server_speed
    head_efficiency: float = 0.5  # its speed on a head, over plain Suricata's
    helper_speed: float | None = None  # on other homes' stripes; None: as fast as on its own
    stall: float = 0  # a helper's wait for each other helper, over its own working time
    head_speed: float | None = None  # of plain Suricata, on a head; None: server_speed
    agent_speed: float | None = None  # of the traffic whose records would fill a home
    link_speed: float = math.inf  # of each server's link, each way
    flow_limit: float = math.inf  # the most that a sender puts into one flow
    backplane: float = math.inf  # all the links together, each way
    switch_speed: float = math.inf
    delay: float = 1e-3  # seconds from the switch to a verdict
    hop: float = 20e-6  # seconds for a message from one server to the next
    window: float = 4 << 20  # the most that a sender keeps in flight; Linux's default
    head: float = 1 << 20  # the reassembly depth
    suspect: float = 0  # the share of a tail that the prefilter sends to the home's Suricata
    state: float = 8192  # the size of a session's state, in the designs that move it

    @property
    def record_speed(self) -> float:
        return self.agent_speed or _AGENT_OVER_SURICATA * self.server_speed


def _paper(server_speed: float, flow_limit: float) -> Hardware:
    return Hardware(
        server_speed=server_speed,
        efficiency=1,
        head_efficiency=1,
        flow_limit=flow_limit,
        backplane=19_200 * GIGA,
        switch_speed=4800 * GIGA,
        delay=3e-6,
        hop=3e-6,
    )


PRESETS = {"mid-end": _paper(10 * GIGA, 10 * GIGA), "high-end": _paper(50 * GIGA, 100 * GIGA)}
PRESET_SERVERS = {"mid-end": (1, 2, 4, 6, 8, 10), "high-end": (10, 20, 30, 40, 50)}
