"""Real FRR, in a lab's host or in the firewall's stack, with all of its files in one folder."""

import subprocess
import sys
from pathlib import Path

from fanwall_lab.entering import inside
from fanwall_lab.processes import Process, stop_all
from fanwall_lab.waiting import wait_until


def in_stack(lab, *command):
    run_directory = f"FANWALL_RUN_DIR={lab.firewall.run_directory}"
    return ["env", run_directory, Path(sys.executable).with_name("fanwall"), "exec", "--", *command]


class Frr:
    def __init__(self, directory, wrap, **configs):
        """`wrap` puts a command in the namespace. `configs` are by daemon, zebra's apart."""
        self._directory, self._wrap, self._configs = directory, wrap, configs
        directory.mkdir()
        self.daemons = {}

    @classmethod
    def on_host(cls, directory, host, **configs):
        return cls(directory, lambda *command: inside(host.pid, command), **configs)

    @classmethod
    def in_stack(cls, directory, lab, **configs):
        return cls(directory, lambda *command: in_stack(lab, *command), **configs)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self, *zebra_options):
        for name, config in {"zebra": "", **self._configs}.items():
            self._start(name, config, zebra_options if name == "zebra" else ())

    def _start(self, name, config, options):
        folder, ready = self._directory, self._directory / f"{name}.vty"
        (folder / f"{name}.conf").write_text(config)
        ready.unlink(missing_ok=True)
        command = self._wrap(
            *(f"/usr/lib/frr/{name}", "-u", "root", "-g", "frrvty", "-P", "0", "--log", "stdout"),
            *("-f", folder / f"{name}.conf", "-i", folder / f"{name}.pid"),
            *("-z", folder / "zserv", "--vty_socket", folder, *options),
        )
        daemon = self.daemons[name] = Process(name, command, folder / f"{name}.log")
        wait_until(lambda: daemon.check() or ready.exists(), 30, f"{name} to start")

    def stop(self):
        stop_all(list(self.daemons.values()))

    def vtysh(self, *commands):
        words = [word for command in commands for word in ("-c", command)]
        command = ["vtysh", "--vty_socket", self._directory, *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
