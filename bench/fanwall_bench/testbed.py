"""The lab that benchmarks run in: a client inside, a server outside, and NAT between them."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.lab import Lab, running_lab
from fanwall_lab.switches import SwitchKind
from fanwall_lab.topology import LabSettings

CLIENT, SERVER = "client", "server"
CONGESTION_CONTROL = "cubic"  # Linux's own default, whatever this machine's is

Progress = Callable[[str], None]

_POLICY = """\
interfaces:
  client: {{port: 1, zone: inside, addresses: [10.0.1.1/24], mtu: {mtu}}}
  server: {{port: 2, zone: outside, addresses: [198.51.100.1/24], mtu: {mtu}}}
rules:
  - {{name: everything, from: inside, action: inspect}}
nat:
  - {{from: inside, to: outside, masquerade: true}}
inspection:
  servers:
    ids1: {{port: 11}}
"""


@dataclass(frozen=True, kw_only=True)
class Testbed:
    __test__ = False  # to pytest

    switch: SwitchKind
    signatures: Path = LAB_RULES
    server_cpu: float | None = None
    mtu: int = 1500
    round_trip: float = 0  # seconds to add

    @contextmanager
    def lab(self, servers: int, progress: Progress, spread: str = "auto") -> Iterator[Lab]:
        with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
            policy = Path(directory, "testbed.yaml")
            policy.write_text(_POLICY.format(mtu=self.mtu))
            settings = LabSettings(
                policy_file=policy,
                switch=self.switch,
                servers=servers,
                signatures=self.signatures,
                spread=spread,
                server_cpu=self.server_cpu,
                delays={SERVER: self.round_trip / 2},
            )
            with running_lab(
                settings, Path(directory), lambda late: progress(f"waiting for {', '.join(late)}")
            ) as lab:
                yield lab
