"""A running lab: a firewall among real Linux hosts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanwall_lab.caps import Caps
from fanwall_lab.dhcp import await_addresses, start_servers
from fanwall_lab.firewall import Firewall, Report, switch_interface
from fanwall_lab.interrupts import uninterrupted
from fanwall_lab.network import Network, running_network
from fanwall_lab.nodes import Host
from fanwall_lab.topology import LabSettings


@dataclass(frozen=True)
class Lab:
    network: Network
    firewall: Firewall
    caps: Caps

    @property
    def hosts(self) -> dict[str, Host]:
        return self.network.hosts


@contextmanager
def running_firewall(
    network: Network,
    report: Report = lambda late: None,
    *,
    logs: Path | None = None,
    run_directory: Path | None = None,
) -> Iterator[Lab]:
    """Yields once the firewall is ready. Until then, `report` gets the parts still starting."""
    settings, net = network.settings, network.net
    servers = {server.name: net[server.name].namespace for server in settings.policy.servers}
    firewall = Firewall(
        settings,
        network.directory,
        network.middle.namespace,
        servers,
        logs=logs,
        run_directory=run_directory,
    )
    with Caps() as caps:
        try:
            if settings.server_cpu:
                for name in servers:
                    caps.set(name, settings.server_cpu)
            firewall.cgroups = caps.groups
            start_servers(network)
            firewall.start()
            firewall.wait_ready(report)
            await_addresses(network, firewall, report)
            if settings.server_cpu and settings.threaded_receiving:
                # This needs GRO, which the embedded switch turns off as it starts.
                for server in settings.policy.servers:
                    network.middle.receive_in_thread(switch_interface(server.port))
            yield Lab(network, firewall, caps)
        finally:
            with uninterrupted():
                caps.lift()
                firewall.stop()


@contextmanager
def running_lab(
    settings: LabSettings, directory: Path, report: Report = lambda late: None
) -> Iterator[Lab]:
    with running_network(settings, directory) as network, running_firewall(network, report) as lab:
        yield lab


def drain_all_but(lab: Lab, count: int) -> None:
    """Drains all servers but the first `count`."""
    for index, (name, server) in enumerate(lab.firewall.status()["servers"].items()):
        if server["draining"] != (index >= count):
            lab.firewall.call("drain" if index >= count else "undrain", server=name)
