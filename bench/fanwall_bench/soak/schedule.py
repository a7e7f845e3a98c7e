"""The seeded order of faults and changes."""

import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from fanwall.errors import FanwallError
from fanwall_bench.soak.changes import Operator
from fanwall_bench.soak.exchanges import HUNG_SECONDS, PART_FAILED, Exchange, Results
from fanwall_bench.soak.faults import Faults
from fanwall_bench.soak.members import Fault

_LONGEST_PAUSE = 2  # seconds between two steps, and within a fault
_STALLED_SECONDS = 10
_OVERLAP_CHANCE = 0.4


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """A command to a controller that hangs would otherwise wait for ever."""

    def give_up(*_: object) -> None:
        raise FanwallError(f"a step has not ended after {seconds:g} s")

    handler = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


class Schedule:
    def __init__(self, faults: Faults, operator: Operator, results: Results) -> None:
        self._faults, self._operator, self._results = faults, operator, results
        self.done: Counter[str] = Counter()
        self._restarted: set[str] = set()

    def run(
        self, seed: str, seconds: float, spared: Collection[str], on_step: Callable[[], None]
    ) -> None:
        """No process of the `spared` parts is ended, so that their memory can be judged."""
        faults = [fault for fault in self._faults.all() if fault.restarts.isdisjoint(spared)]
        end, seeds = time.monotonic() + seconds, random.Random(seed)
        while time.monotonic() < end:
            on_step()
            dice = random.Random(seeds.random())
            time.sleep(dice.uniform(0, _LONGEST_PAUSE))
            with _time_limit(4 * HUNG_SECONDS), self._watching_for_restarts():
                self._step(faults, dice)
                self._faults.await_recovery()
                self._operator.check()
            self._await_stalled()

    def _step(self, faults: list[Fault], dice: random.Random) -> None:
        actions = self._operator.actions
        weights = [*(fault.weight for fault in faults), *actions.values()]
        steps: list[Fault | Callable[[random.Random], None]] = [*faults, *actions]
        [step] = dice.choices(steps, weights)
        if not isinstance(step, Fault):
            self._begin(step.__name__.replace("_", " ").replace("dhcp", "DHCP"))
            step(dice)
            return
        self._begin(step.kind, step.victim)
        self._restarted |= step.restarts
        with step.happen(dice):
            # A switch and its controller never restart together, which would lose the sessions.
            if not step.stops_commands and dice.random() < _OVERLAP_CHANCE:
                others = [
                    other
                    for other in (faults if step.admits_faults else ())
                    if other.stops_commands and step.member in (None, other.member)
                ]
                self._step(others, dice)
                if step.member and step.admits_faults:
                    step.member.status()
            time.sleep(dice.uniform(0, _LONGEST_PAUSE))
        self._results.note(f"  end of {step.kind}")

    def _begin(self, kind: str, victim: str = "") -> None:
        self.done[kind] += 1
        self._results.note(kind if victim in ("", kind.split()[0]) else f"{kind}: {victim}")

    @contextmanager
    def _watching_for_restarts(self) -> Iterator[None]:
        """A server restarts a program that crashes, which would otherwise go unnoticed."""
        before = self._faults.programs()
        self._restarted.clear()
        yield
        for name, programs in self._faults.programs().items():
            if programs != before[name] and name not in self._restarted:
                self._results.fail(PART_FAILED, f"{name} restarted Suricata or its agent unasked")

    def _await_stalled(self) -> None:
        """Leaves the firewall alone while an exchange is stalled, until that goes on or is hung.

        Further faults could meet each of its retransmissions, or free it and so hide a hang.
        """
        noted: set[Exchange] = set()
        while stalled := self._results.stalled(_STALLED_SECONDS):
            for exchange in stalled - noted:
                self._results.note(f"stalled: {exchange}: {self._results.why(exchange)}")
            noted |= stalled
            time.sleep(0.2)
