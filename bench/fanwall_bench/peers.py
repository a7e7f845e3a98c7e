"""What a user would run in fanwall's place."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fanwall_bench.testbed import Testbed
from fanwall_inspect.reference import reference_command
from fanwall_lab.caps import Caps
from fanwall_lab.firewall import switch_interface
from fanwall_lab.network import Network

_LOAD_SECONDS = 600


@contextmanager
def inline_suricata(testbed: Testbed) -> Iterator[Network]:
    """One stock Suricata as a bump in the wire, with a server's rules, settings and cap."""
    with Caps() as caps, replace(testbed, wire=True).network() as network:
        testbed.progress("waiting for plain Suricata")
        near, far = map(switch_interface, network.settings.policy.port_mtus)
        sides = [
            {"interface": own, "copy-iface": other, "copy-mode": "ips", "cluster-id": number}
            | {"threads": 1, "use-mmap": True, "defrag": False}
            for number, (own, other) in enumerate([(near, far), (far, near)], 1)
        ]
        capture = network.directory / "capture.yaml"
        capture.write_text(f"%YAML 1.1\n---\n{json.dumps({'af-packet': sides})}\n")
        command = reference_command([testbed.signatures], network.directory)
        suricata = network.middle.spawn(
            "suricata", [*command, "--include", capture, "--af-packet", "--runmode", "workers"]
        )
        suricata.wait_for_output("Engine started", _LOAD_SECONDS)
        if testbed.server_cpu:
            caps.set("suricata", testbed.server_cpu)
            (caps.groups["suricata"] / "cgroup.procs").write_text(str(suricata.pid))
        try:
            yield network
        finally:
            caps.lift()
