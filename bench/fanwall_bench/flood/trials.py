"""What a flood does to the real clients of its target, and to another zone."""

import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from fanwall.errors import FanwallError
from fanwall.flows import TCP
from fanwall_bench.control.site import PORT
from fanwall_bench.figures import Figure
from fanwall_bench.flood.forging import Flood, flooding, forged_arrivals
from fanwall_bench.flood.sites import WAN, WEB_SERVER, Site
from fanwall_bench.footprint import resident_megabytes
from fanwall_bench.rounds import Progress, measure_rounds
from fanwall_lab.firewall import Firewall

PATIENCE = 1.5  # seconds
CLIENTS_A_SECOND = 100
STEADY_PACE = 3000  # the other zone's new sessions a second: a new firewall's default limit
CONTROLLER_CAP = 0.2  # of a core, so that the controller is the limit, as on a machine of its own
MEMORY_SECONDS = 5  # for which a flood goes on after its real clients, whose sessions take memory

_POLL_SECONDS = 0.05
_SETTLING_SECONDS = 0.5
_SPARE_SECONDS = 60  # a flood ends with its trial, and by itself this much later
_CALLING_SECONDS, _MOST_CALLS = 1.0, 20_000

_Weather = Callable[[], AbstractContextManager[object]]  # what goes on around a trial


@dataclass(frozen=True)
class Attack:
    """One flood, with real clients from its first moment on."""

    rate: float  # SYNs a second that were sent
    clients: int
    served: int  # within PATIENCE
    median_ms: float | None  # None if most were not served
    onset_seconds: float | None  # until `status` showed the protection; None if it never did
    forged_before: int  # SYNs that the server received until then
    forged_after: int
    grown_megabytes: float | None  # over MEMORY_SECONDS; None for the kernel's


@dataclass(frozen=True)
class Bystander:
    """The other zone's new sessions a second."""

    calm: Figure
    flooded: Figure

    @property
    def kept(self) -> float:
        return self.flooded.over(self.calm).median


def _flood(site: Site, rate: float, seconds: float) -> AbstractContextManager[Flood]:
    return flooding(site.network.hosts[WAN], WEB_SERVER, rate, seconds)


def _megabytes(firewall: Firewall) -> float:
    return sum(resident_megabytes(part.pid) for part in firewall.parts)


def _is_protected(firewall: Firewall) -> bool:
    return any(flood["state"] == "challenging" for flood in firewall.status()["floods"])


def _onset(site: Site, began: float, end: float) -> tuple[float | None, int]:
    """Returns the seconds until the protection is on, and the forged SYNs let through by then."""
    if not site.firewall:
        return 0, 0
    while not _is_protected(site.firewall):
        if time.monotonic() > end:
            return None, 0
        time.sleep(_POLL_SECONDS)
    return time.monotonic() - began, forged_arrivals(site.web_cable)


def _growth(firewall: Firewall) -> float:
    before = _megabytes(firewall)
    time.sleep(MEMORY_SECONDS)
    return _megabytes(firewall) - before


def attack(site: Site, rate: float, seconds: int) -> Attack:
    if math.isinf(site.visitors.visit(WEB_SERVER, 1, 0, 30)[0]):
        raise FanwallError("the web server cannot be reached, even with no flood")
    forged_arrivals(site.web_cable)
    with ThreadPoolExecutor(1) as pool, _flood(site, rate, seconds + _SPARE_SECONDS) as flood:
        watching = pool.submit(_onset, site, flood.began, flood.began + seconds)
        visits = site.visitors.visit(WEB_SERVER, CLIENTS_A_SECOND * seconds, seconds, PATIENCE)
        onset, before = watching.result()
        grown = _growth(site.firewall) if site.firewall else None
    median = statistics.median(visits)
    return Attack(
        flood.rate,
        len(visits),
        sum(taken <= PATIENCE for taken in visits),
        None if math.isinf(median) else 1000 * median,
        onset,
        before,
        forged_arrivals(site.web_cable),
        grown,
    )


def bystanders(site: Site, rate: float, repeats: int, progress: Progress) -> dict[str, Bystander]:
    """At a "steady" pace, at the "most" that it can open, and that with the controller "capped"."""

    def call(pace: float, around: _Weather) -> float:
        calls = int(min(pace * _CALLING_SECONDS, _MOST_CALLS))
        syns = site.callers.first_packets(calls, TCP, PORT)
        with around():
            time.sleep(_SETTLING_SECONDS)
            return site.callers.rate(syns, pace, _CALLING_SECONDS)

    site.callers.delay_ms(TCP, PORT)  # for ARP
    weathers: dict[str, _Weather] = {
        "calm": nullcontext,
        "flooded": partial(_flood, site, rate, _SPARE_SECONDS),
    }

    def compare(pace: float) -> Bystander:
        trials = {weather: partial(call, pace, around) for weather, around in weathers.items()}
        return Bystander(**measure_rounds(trials, repeats, progress))

    results = {"steady": compare(STEADY_PACE), "most": compare(math.inf)}
    if site.firewall and site.firewall.controller:
        site.caps.set_process("controller", site.firewall.controller.pid, CONTROLLER_CAP)
        results["capped"] = compare(math.inf)
        site.caps.lift()
    return results
