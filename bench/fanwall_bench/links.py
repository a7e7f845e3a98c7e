"""The traffic on the switch's links, from the kernel's interface counters."""

from pathlib import Path
from typing import NamedTuple

from fanwall_lab.firewall import switch_interface
from fanwall_lab.network import Network

_COLUMNS = 0, 8, 9  # of /proc/net/dev, in the order of Counts' fields


class Counts(NamedTuple):
    """As seen from the switch."""

    received_bytes: int
    sent_bytes: int
    sent_packets: int


class LinkMeter:
    """Counts from its creation until stop()."""

    def __init__(self, network: Network) -> None:
        self._policy = network.settings.policy
        self._file = Path(f"/proc/{network.middle.pid}/net/dev")
        self._start = self._end = self._read()

    def _read(self) -> dict[str, list[str]]:
        lines = (line.partition(":") for line in self._file.read_text().splitlines())
        return {name.strip(): counters.split() for name, _, counters in lines}

    def stop(self) -> None:
        self._end = self._read()

    def _port(self, port: int) -> Counts:
        start, end = (each[switch_interface(port)] for each in (self._start, self._end))
        return Counts(*(int(end[column]) - int(start[column]) for column in _COLUMNS))

    def host(self, name: str) -> Counts:
        return self._port(self._policy.interfaces[name].port)

    def busiest_server_bytes(self) -> int:
        """The most that any server's link carried in one direction."""
        links = (self._port(server.port) for server in self._policy.servers)
        return max(max(link.received_bytes, link.sent_bytes) for link in links)
