"""The lab as a file for Mininet's own command:

mn --custom custom.py --topo fanwall,POLICY[,servers=N][,switch=KIND][,signatures=F][,server_cpu=S]
"""

import atexit
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import mininet.net

from fanwall.paths import run_dir
from fanwall_lab.daemon import tidy_run_dir
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.lab import running_firewall
from fanwall_lab.network import Network
from fanwall_lab.nodes import spare_host_sysctls
from fanwall_lab.switches import choose_switch
from fanwall_lab.topology import LabSettings, LabTopo


def fanwall_topo(
    policy: str, switch: str | None = None, signatures: str | Path = LAB_RULES, **options: Any
) -> LabTopo:
    return LabTopo(
        LabSettings(
            policy_file=Path(policy),
            switch=choose_switch(switch),
            signatures=Path(signatures),
            **options,
        )
    )


class FanwallNet(mininet.net.Mininet):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        spare_host_sysctls()
        super().__init__(**options | {"controller": None})
        self._running = ExitStack()

    def start(self) -> None:
        with ExitStack() as stack:
            stack.callback(tidy_run_dir)
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="fanwall-"))
            network = Network(self, Path(directory))
            stack.callback(network.stop)
            network.start()
            stack.enter_context(running_firewall(network, run_directory=run_dir()))
            self._running = stack.pop_all()
        atexit.register(self.stop)

    def stop(self) -> None:
        self._running.close()


# mn reads these globals from a --custom file, and lets them replace its own.
topos = {"fanwall": fanwall_topo}
Mininet = FanwallNet


def cleanup() -> None:
    """Replaces mn's clean-up, which kills processes by name and so would end other labs too."""
