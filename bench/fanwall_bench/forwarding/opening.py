"""New sessions through the controller: how many a second, how soon, and in how much memory."""

import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_bench.figures import Figure
from fanwall_bench.forwarding import devices, workload
from fanwall_bench.forwarding.devices import Device
from fanwall_lab.processes import Process
from fanwall_lab.switches import SwitchKind

HEADINGS = (
    ">SESSIONS",
    ">A SECOND",
    ">FIRST PACKET MS",
    ">SWITCH B/SESSION",
    ">CONTROLLER B/SESSION",
)

_IDLE_SESSIONS = 200
_IDLE_SECONDS = 0.005
_WINDOWS = {SwitchKind.EMBEDDED: 1024, SwitchKind.BMV2: 48}
_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Result:
    sessions: int
    per_second: Figure  # over each tenth of them
    first_packet_ms: float  # the median, when idle
    switch_bytes: float  # growth of resident memory, for each session
    controller_bytes: float

    def row(self) -> tuple[str, ...]:
        memory = f"{self.switch_bytes:.0f}", f"{self.controller_bytes:.0f}"
        return f"{self.sessions:,}", self.per_second.show(0), f"{self.first_packet_ms:.2f}", *memory


def _resident(parts: Iterable[Process]) -> list[int]:
    statuses = (Path(f"/proc/{part.pid}/status").read_text() for part in parts)
    return [1024 * int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) for status in statuses]


def _pass(device: Device, frames: Sequence[bytes], window: int) -> float:
    """Returns the seconds until all were through, with `window` on their way at a time."""
    near, far = device.ports[1], device.ports[2]
    far.settimeout(_WAIT_SECONDS)
    began = time.perf_counter()
    for frame in frames[:window]:
        near.send(frame)
    try:
        for following in range(window, window + len(frames)):
            while far.recv(64)[12:14] != b"\x08\0":
                pass
            if following < len(frames):
                near.send(frames[following])
    except TimeoutError:
        raise FanwallError("a session did not open; the switch may be full") from None
    return time.perf_counter() - began


def measure(switch: SwitchKind, sessions: int, progress: Callable[[str], None]) -> list[Result]:
    first, *flows = workload.flows(1 + _IDLE_SESSIONS + sessions)
    with devices.fanwall(switch) as (device, firewall):
        device.open([first], 1)
        frames = [device.frame(flow) for flow in flows]
        delays = []
        for frame in frames[sessions:]:
            time.sleep(_IDLE_SECONDS)
            delays.append(1000 * _pass(device, [frame], 1))

        before, rates, tenth = _resident(firewall.parts), [], -(-sessions // 10)
        for start in range(0, sessions, tenth):
            progress(f"{start:,} sessions are open")
            some = frames[start : min(start + tenth, sessions)]
            rates.append(len(some) / _pass(device, some, _WINDOWS[switch]))
        grown = [(b - a) / sessions for a, b in zip(before, _resident(firewall.parts), strict=True)]
    return [Result(sessions, Figure.of(rates), statistics.median(delays), *grown)]
