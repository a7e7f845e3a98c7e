"""Runs one iperf3 stream between lab hosts, and counts which servers inspected it."""

import json
from collections.abc import Mapping
from typing import Any

from fanwall.errors import FanwallError
from fanwall_lab.lab import Lab
from fanwall_lab.nodes import Host
from fanwall_lab.processes import Command, Process, require

_GRACE_SECONDS = 60


def start_iperf(host: Host) -> Process:
    """Starts a one-off iperf3 server, since a reused one may still be busy with its last stream."""
    require("iperf3")
    server = host.spawn("iperf3", ["iperf3", "--server", "--one-off", "--forceflush"])
    server.wait_for_output("listening")
    return server


def stream(
    client: Host, server: Host, seconds: int, *, warm_up: int = 0, options: Command = ()
) -> float:
    """The receiver's rate in bits a second, leaving out the first `warm_up` seconds."""
    command: Command = [
        *("iperf3", "--json", "--client", server.address()),
        *("--time", seconds, "--omit", warm_up, *options),
    ]
    with start_iperf(server):
        output = client.run(*command, timeout=seconds + warm_up + _GRACE_SECONDS)
    result = json.loads(output)
    if "error" in result:
        raise FanwallError(f"iperf3: {result['error']}")
    return float(result["end"]["sum_received"]["bits_per_second"])


class Tally:
    """How much the servers' counters have grown since the tally was created."""

    def __init__(self, lab: Lab) -> None:
        self._firewall = lab.firewall
        self._before = self._now()

    def _now(self) -> Mapping[str, Mapping[str, Any]]:
        servers: Mapping[str, Mapping[str, Any]] = self._firewall.status()["servers"]
        return servers

    def by_server(self, *counters: str) -> dict[str, int]:
        """Sums of heartbeat counters. A server that has restarted counts from its restart."""
        counts = {}
        for name, now in self._now().items():
            before = self._before[name] if self._before[name].get("boot") == now.get("boot") else {}
            counts[name] = sum(now.get(key, 0) - before.get(key, 0) for key in counters)
        return counts

    def total(self, *counters: str) -> int:
        return sum(self.by_server(*counters).values())

    def home(self) -> str | None:
        """The server that was home to the most packets, or None until a heartbeat counts one."""
        received = self.by_server("received")
        return max(received, key=received.__getitem__) if any(received.values()) else None

    def judged(self) -> dict[str, int]:
        """The packets that each server inspected, as home or as helper."""
        return self.by_server("inspected", "helped")


def shares(counts: Mapping[str, int]) -> dict[str, float]:
    return {name: count / max(sum(counts.values()), 1) for name, count in counts.items()}
