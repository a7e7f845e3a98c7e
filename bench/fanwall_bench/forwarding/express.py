"""Packets a second through the express path, after RFC 2544, beside nftables and BMv2."""

import json
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fanwall import native
from fanwall.errors import FanwallError
from fanwall_bench.figures import Figure
from fanwall_bench.forwarding import devices, workload
from fanwall_bench.forwarding.devices import Device
from fanwall_lab.rig import bare_end
from fanwall_lab.switches import SwitchKind, has_bmv2

HEADINGS = ("DEVICE", "TRAFFIC", ">LOSSLESS KPPS", ">RATIO", ">FLOODED KPPS", ">RATIO", "AGAINST")

_LOSS = 0.00001
_HALVINGS = 6
_LEAST_RATE = 100
_FEWEST_FRAMES = 1200
_DENIED_PER_ALLOWED = 4
_WINDOW = 48  # BMv2 queues only 64 packets for the controller


@dataclass(frozen=True)
class Result:
    device: str
    traffic: str
    lossless_kpps: Figure  # the highest offered rate at which under 0.001% was lost
    lossless_ratio: Figure
    flooded_kpps: Figure  # what gets through when the sender goes flat out
    flooded_ratio: Figure
    against: str

    def row(self) -> tuple[str, ...]:
        lossless = self.lossless_kpps.show(0), f"{self.lossless_ratio.median:.2f}"
        flooded = self.flooded_kpps.show(0), f"{self.flooded_ratio.median:.2f}"
        return self.device, self.traffic, *lossless, *flooded, self.against


class _Load:
    """Frames for one device, of which one in `period` is allowed. Rates count them all."""

    def __init__(self, device: Device, frames: Sequence[bytes], period: int = 1) -> None:
        self._device = device
        self._period = period
        self._file = device.directory / f"frames-{id(self)}"
        self._file.write_bytes(b"".join(len(frame).to_bytes(2) + frame for frame in frames))
        self._blaster = native.build(
            "blaster", [*native.RING, Path(__file__).with_name("blaster.c")]
        )
        self.lossless: list[float] = []
        self.flooded: list[float] = []

    def measure(self, seconds: float) -> None:
        offered, delivered = self._trial(0, seconds)
        if offered * delivered < _LEAST_RATE:
            raise FanwallError("next to nothing got through; the device is not forwarding")
        self.flooded.append(offered * delivered / 1000)
        best, low, high = (offered if delivered > 1 - _LOSS else 0), 0.0, offered * delivered * 1.2
        for _ in range(0 if best else _HALVINGS):
            rate = (low + high) / 2
            offered, delivered = self._trial(rate, seconds)
            if delivered > 1 - _LOSS:
                best, low = max(best, offered), rate
            else:
                high = rate
        self.lossless.append(max(best, 1) / 1000)

    def _trial(self, rate: float, seconds: float) -> tuple[float, float]:
        """The rate that was really offered, and the share of the allowed frames that arrived."""
        self._device.greet()
        before = self._arrived()
        command = (self._blaster, bare_end(1), self._file, rate, 1000 * seconds)
        sent, nanoseconds = map(int, self._device.namespace.run(*command).split())
        return 1e9 * sent / nanoseconds, (self._arrived() - before) / (sent // self._period)

    def _arrived(self) -> int:
        """Waits until no more come."""
        counts = [-2, -1]
        while counts[-1] != counts[-2]:
            shown = self._device.namespace.run("ip", "-j", "-s", "link", "show", bare_end(2))
            counts.append(json.loads(shown)[0]["stats64"]["rx"]["packets"])
        return counts[-1]


def _primed(device: Device, sessions: int) -> list[bytes]:
    flows = workload.flows(sessions)
    device.open(flows, _WINDOW)
    for cable in device.ports.values():
        cable.close()  # or the kernel would copy every frame to it
    random.Random(0).shuffle(flows)
    return [device.frame(flow) for flow in flows]


def _loads(stack: ExitStack, sessions: int) -> dict[tuple[str, str], _Load]:
    small = {
        "nftables": stack.enter_context(devices.nftables()),
        "embedded": stack.enter_context(devices.fanwall(SwitchKind.EMBEDDED))[0],
    }
    if has_bmv2():
        small["BMv2"] = stack.enter_context(devices.fanwall(SwitchKind.BMV2))[0]
    (flow,) = workload.flows(1)
    for device in small.values():
        _primed(device, 1)
    loads = {
        (name, label): _Load(device, [device.frame(flow, size) for size in sizes])
        for label, sizes in workload.SIZES.items()
        for name, device in small.items()
    }

    embedded = small["embedded"]
    denied = workload.flows(_FEWEST_FRAMES * _DENIED_PER_ALLOWED, port=workload.DENIED_PORT)
    mixed: list[bytes] = []
    for number, each in enumerate(denied, 1):
        mixed += map(embedded.frame, [each] if number % _DENIED_PER_ALLOWED else [each, flow])
    loads["embedded", "64, 80% denied"] = _Load(embedded, mixed, _DENIED_PER_ALLOWED + 1)

    large, _ = stack.enter_context(devices.fanwall(SwitchKind.EMBEDDED, many_rules=True))
    label = f"64, {workload.MANY_RULES:,} rules, {sessions:,} sessions"
    loads["embedded", label] = _Load(large, _primed(large, sessions))
    return loads


def measure(
    sessions: int, seconds: float, repeats: int, progress: Callable[[str], None]
) -> list[Result]:
    with ExitStack() as stack:
        progress("opening sessions")
        loads = _loads(stack, sessions)
        for repeat in range(repeats):
            for (device, traffic), load in loads.items():
                progress(f"run {repeat + 1}: {device}, {traffic}")
                load.measure(seconds)

    results = []
    for (device, traffic), load in loads.items():
        against = ("nftables", traffic) if traffic in workload.SIZES else ("embedded", "64")
        lossless, flooded = Figure.of(load.lossless), Figure.of(load.flooded)
        ratios = (
            lossless.over(Figure.of(loads[against].lossless)),
            flooded.over(Figure.of(loads[against].flooded)),
        )
        results.append(
            Result(device, traffic, lossless, ratios[0], flooded, ratios[1], ", ".join(against))
        )
    return results
