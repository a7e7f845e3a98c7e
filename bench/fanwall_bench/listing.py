"""How long `fanwall sessions` takes on a large table, and what new sessions wait meanwhile."""

import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from fanwall.errors import FanwallError
from fanwall_bench.figures import Figure
from fanwall_lab.firewall import FANWALL, Settings
from fanwall_lab.rig import Rig, rig
from fanwall_lab.switches import SwitchKind

_POLICY = """
interfaces:
  client: {port: 1, zone: inside, wire_to: server}
  server: {port: 2, zone: outside}
zones:
  inside: {sessions: 999999, sessions_per_source: 999999,
           new_sessions: 999999, new_sessions_per_source: 999999}
timeouts: {udp: 1d}
rules:
  - {name: everything, from: inside, action: allow}
"""
_FILL_WINDOW = 48  # BMv2 queues only 64 packets for the controller
_PROBE_INTERVAL = 0.01
_QUIET_SECONDS = 1
_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Result:
    command: str
    sessions: int
    seconds: Figure | None  # from start to exit
    median_opening_ms: Figure  # a first packet's way through the firewall
    worst_opening_ms: Figure

    def row(self) -> tuple[str, ...]:
        took = self.seconds.show(2) if self.seconds else "-"
        waits = self.median_opening_ms.show(1), self.worst_opening_ms.show(0)
        return self.command, f"{self.sessions:,}", took, *waits


HEADINGS = ("WHILE RUNNING", ">SESSIONS", ">SECONDS", ">NEW SESSION: MEDIAN MS", ">WORST MS")


class _Client:
    def __init__(self, running: Rig) -> None:
        self._near, self._far = running.interface("client"), running.interface("server")
        self._far.settimeout(_WAIT_SECONDS)
        self._frames = self._first_packets()

    @staticmethod
    def _first_packets() -> Iterator[bytes]:
        link = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
        frame = bytes(link / IP(src="10.0.0.1", dst="10.0.0.2") / UDP(chksum=0))
        return (frame[:-8] + ports.to_bytes(4) + frame[-4:] for ports in count(1 << 16))

    def open(self, sessions: int) -> float:
        """Returns the seconds until all were through."""
        began = time.perf_counter()
        for frame in islice(self._frames, sessions):
            self._near.send(frame)
        try:
            while sessions:
                sessions -= self._far.recvfrom(2048)[1][2] != socket.PACKET_OUTGOING
        except TimeoutError:
            raise FanwallError("a session did not open; the switch may be full") from None
        return time.perf_counter() - began

    def probe_until(self, done: Callable[[], bool]) -> list[float]:
        waits = [1000 * self.open(1)]
        while not done():
            time.sleep(_PROBE_INTERVAL)
            waits.append(1000 * self.open(1))
        return waits


def _quietly(client: _Client) -> list[float]:
    end = time.monotonic() + _QUIET_SECONDS
    return client.probe_until(lambda: time.monotonic() > end)


def _list(
    client: _Client, directory: Path, options: tuple[str, ...], sessions: int
) -> tuple[float, list[float]]:
    env, listing = os.environ | {"FANWALL_RUN_DIR": str(directory)}, directory / "listing"
    began = time.perf_counter()
    with (
        listing.open("wb") as file,
        subprocess.Popen(
            [*FANWALL, "sessions", *options], env=env, stdout=file, stderr=subprocess.STDOUT
        ) as command,
    ):
        waits = client.probe_until(lambda: command.poll() is not None)
    seconds, output = time.perf_counter() - began, listing.read_text()
    if command.returncode or output.count("everything") < sessions:
        raise FanwallError(f"the listing is not whole: {output[-300:]}")
    return seconds, waits


def _result(command: str, sessions: int, seconds: list[float], waits: list[list[float]]) -> Result:
    medians, worst = map(statistics.median, waits), map(max, waits)
    took = Figure.of(seconds) if seconds else None
    return Result(command, sessions, took, Figure.of([*medians]), Figure.of([*worst]))


def measure(switch: SwitchKind, sessions: int, repeats: int) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="fanwall-") as name:
        directory = Path(name)
        (policy := directory / "listing.yaml").write_text(_POLICY)
        with rig(Settings(policy_file=policy, switch=switch), directory) as running:
            client = _Client(running)
            for start in range(0, sessions, _FILL_WINDOW):
                client.open(min(_FILL_WINDOW, sessions - start))
            results = [_result("nothing", sessions, [], [_quietly(client) for _ in range(repeats)])]
            for options in ((), ("--json",)):
                runs = [_list(client, directory, options, sessions) for _ in range(repeats)]
                seconds, waits = [run[0] for run in runs], [run[1] for run in runs]
                results.append(_result(" ".join(("sessions", *options)), sessions, seconds, waits))
            return results
