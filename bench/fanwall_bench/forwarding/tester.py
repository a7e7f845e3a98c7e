"""RFC 2544's tester: it sends frames into a device, and counts those that come out."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_bench.forwarding.blaster import Blaster
from fanwall_bench.forwarding.devices import Device
from fanwall_lab.rig import bare_end

MOST_LOSS = 0.00001

_LONGEST_CALL_SECONDS = 1.0  # Python handles no signal during a call into C
_SILENCE_SECONDS = 0.05
_FIRST_STEP = 1.05  # the factor between a search's first two rates
_RESOLUTION = 1.03
_LEAST_RATE = 100


@dataclass(frozen=True)
class Traffic:
    frames: bytes  # each frame follows its two-byte length
    period: int  # the policy allows one frame in this many, and denies the others

    @classmethod
    def of(cls, frames: Sequence[bytes], period: int = 1) -> "Traffic":
        return cls(b"".join(len(frame).to_bytes(2) + frame for frame in frames), period)


@dataclass(frozen=True)
class Trial:
    """Rates are in frames a second, and count the denied frames too."""

    offered: float
    handled: float  # counted only while the sender ran, so that queued frames earn nothing
    lossless: bool


def throughput(trial: Callable[[float], Trial], guess: float, flood: float) -> Trial:
    """The best lossless trial. Steps away from `guess` until the outcome changes, then bisects.

    `flood` is about the most that the sender can offer.
    """
    passed: list[Trial] = []
    low, high, rate, step = 0.0, math.inf, max(guess, _LEAST_RATE), _FIRST_STEP
    while high > low * _RESOLUTION and low < flood * _FIRST_STEP:
        if rate < _LEAST_RATE:
            raise FanwallError(f"frames are lost even at {high:,.0f} a second")
        result = trial(rate)
        if result.lossless:
            passed.append(result)
        if result.lossless and result.handled * _RESOLUTION > result.offered:
            low = rate
        else:
            high = rate
        if low == 0:
            rate = high / step
        elif high == math.inf:
            rate = low * step
        else:
            rate = math.sqrt(low * high)
        step = min(step * step, 2)
    return max(passed, key=lambda each: each.handled)


class Tester:
    def __init__(self, device: Device, core: int) -> None:
        self._device = device
        self._core = core
        self._blaster = Blaster(device.namespace, bare_end(1))

    def close(self) -> None:
        self._blaster.close()

    def refresh_gateway(self) -> None:
        self._device.send_gateway_arp()
        time.sleep(_SILENCE_SECONDS)  # so that no trial counts the ARP reply

    def trial(self, traffic: Traffic, rate: float, seconds: float) -> Trial:
        """A rate of 0 is as fast as the sender can go."""
        sent = allowed = 0
        with self._device.namespace.entered(), _on_core(self._core):
            before, began = _arrivals(), time.monotonic()
            while (left := began + seconds - time.monotonic()) > 0:
                count = self._blaster.blast(traffic.frames, rate, min(left, _LONGEST_CALL_SECONDS))
                sent += count
                allowed += count // traffic.period
            in_time, took = _arrivals() - before, time.monotonic() - began
            arrived = _last_arrivals() - before
        if traffic.period > 1 and arrived > 2 * allowed:  # allows for ARP and late frames
            raise FanwallError(f"{arrived:,} frames came out, but only {allowed:,} were allowed")
        lossless = allowed - arrived < MOST_LOSS * allowed
        return Trial(sent / took, in_time * traffic.period / took, lossless)


@contextmanager
def _on_core(core: int) -> Iterator[None]:
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)


def _arrivals() -> int:
    table = Path("/proc/thread-self/net/dev").read_text()
    return int(table.partition(f"{bare_end(2)}:")[2].split()[1])


def _last_arrivals() -> int:
    earlier, count = None, _arrivals()
    while count != earlier:
        time.sleep(_SILENCE_SECONDS)
        earlier, count = count, _arrivals()
    return count
