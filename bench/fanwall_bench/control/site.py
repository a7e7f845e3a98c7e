"""A running firewall with a traffic generator, and its processes' memory and CPU time."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.flows import TCP, UDP
from fanwall_bench.control.callers import NETWORK, Callers
from fanwall_bench.forwarding import devices
from fanwall_lab.firewall import FANWALL, Firewall
from fanwall_lab.processes import Process
from fanwall_lab.switches import SwitchKind

PORT = 443
OUTBOUND = "  - {name: outbound, from: inside, to: outside, action: allow}\n"
WINDOWS = {SwitchKind.EMBEDDED: 1024, SwitchKind.BMV2: 24}  # BMv2 queues only 64 packets

_PROBE_INTERVAL = 0.01


@dataclass(frozen=True)
class Run:
    seconds: float  # from start to exit
    output: str
    delays_ms: list[float]  # of the first packets of sessions that opened meanwhile


@dataclass(frozen=True)
class Site:
    firewall: Firewall
    callers: Callers

    def fill(self, sessions: int) -> None:
        syns = self.callers.first_packets(sessions, TCP, PORT)
        self.callers.call(syns[:1])  # one call first, since few packets can wait for ARP
        self.callers.call(syns[1:])

    def wait_for_handshakes(self) -> None:
        """Waits for the controller's poll of the new sessions, which would disturb a timing."""
        time.sleep(self.firewall.settings.policy.timeouts.tcp_opening / 4)

    def probe_until(self, done: Callable[[], bool]) -> list[float]:
        delays = [self.callers.delay_ms(UDP, PORT)]
        while not done():
            time.sleep(_PROBE_INTERVAL)
            delays.append(self.callers.delay_ms(UDP, PORT))
        return delays

    def run(self, *words: str | Path, probing: bool = True) -> Run:
        """Runs a `fanwall` command. `probing` opens a trickle of new sessions meanwhile."""
        env = os.environ | {"FANWALL_RUN_DIR": str(self.firewall.run_directory)}
        began = time.perf_counter()
        with tempfile.TemporaryFile("w+") as file:
            with subprocess.Popen([*FANWALL, *words], env=env, stdout=file, stderr=file) as command:
                delays = self.probe_until(lambda: command.poll() is not None) if probing else []
            seconds = time.perf_counter() - began
            file.seek(0)
            output = file.read()
        if command.returncode:
            raise FanwallError(f"fanwall {words[0]} failed: {output[-300:]}")
        return Run(seconds, output, delays)


@contextmanager
def site(switch: SwitchKind, more_policy: str = "") -> Iterator[Site]:
    with devices.fanwall(switch, f"{NETWORK}{more_policy}rules:\n{OUTBOUND}") as (device, firewall):
        yield Site(firewall, Callers(device.policy, device.ports, WINDOWS[switch]))


def resident_bytes(process: Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", status)[0])


def cpu_seconds(process: Process) -> float:
    """The CPU time of all the process's threads, from clock_getcpuclockid(3)'s clock."""
    return time.clock_gettime(~process.pid << 3 | 2)
