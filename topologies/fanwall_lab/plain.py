"""The baseline: plain Suricata in the firewall's place, with a lab server's rules and cap."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fanwall_inspect.reference import reference_command
from fanwall_lab.caps import Caps
from fanwall_lab.firewall import switch_interface
from fanwall_lab.network import Network
from fanwall_lab.processes import Command, Process, threads

_LOAD_SECONDS = 900
_WORKER = re.compile(r"W(?:-NFQ)?#(\d+)")


class PlainSuricata:
    """A Suricata that may still be loading its rules, so that a lab can start meanwhile."""

    def __init__(self, network: Network, process: Process, caps: Caps) -> None:
        self.process = process
        self._network = network
        self._caps = caps

    def ready(self) -> Network:
        """Waits until the rules are loaded, then gives each worker the cap of a whole server.

        Suricata's management threads stay uncapped, which favours the baseline.
        """
        self.process.wait_for_output("Engine started", _LOAD_SECONDS)
        if share := self._network.settings.server_cpu:
            for thread, name in threads(self.process.pid).items():
                if worker := _WORKER.match(name):
                    self._caps.set(worker[1], share)
                    self._caps.add_thread(worker[1], thread)
            if not self._caps.groups:
                raise self.process.failure("has no worker to cap")
        return self._network


@contextmanager
def plain_suricata(network: Network, options: Command) -> Iterator[PlainSuricata]:
    """Starts Suricata in the firewall's node. `options` choose its capture method."""
    command = reference_command([network.settings.signatures], network.directory)
    with (
        Caps() as caps,
        network.middle.spawn("suricata", [*command, *options, "--runmode", "workers"]) as process,
    ):
        try:
            yield PlainSuricata(network, process, caps)
        finally:
            caps.lift()


@contextmanager
def bump_in_the_wire(network: Network, workers: int = 1) -> Iterator[PlainSuricata]:
    """Suricata inline on AF_PACKET between two hosts. Linux hashes each flow to one worker."""
    hosts = list(network.hosts.values())
    # No router is between the hosts, so each takes the address of the other's gateway.
    for host, other in (hosts, hosts[::-1]):
        (router,) = other.plan.routers
        host.run("ip", "address", "add", str(router), "dev", "lo")
    near, far = (switch_interface(host.plan.interface.port) for host in hosts)
    sides = [
        {"interface": own, "copy-iface": other, "copy-mode": "ips", "cluster-id": number}
        | {"threads": workers, "cluster-type": "cluster_flow", "use-mmap": True}
        | {"defrag": False}
        for number, (own, other) in enumerate([(near, far), (far, near)], 1)
    ]
    capture = network.directory / "capture.yaml"
    capture.write_text(f"%YAML 1.1\n---\n{json.dumps({'af-packet': sides})}\n")
    enough_threads = "--set", f"threading.detect-thread-ratio={workers}"
    with plain_suricata(network, ["--include", capture, "--af-packet", *enough_threads]) as plain:
        yield plain
