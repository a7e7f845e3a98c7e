"""A running lab: a firewall, or a pair of them, among real Linux hosts."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from fanwall_controller.pair.key import make_key
from fanwall_lab.caps import Caps
from fanwall_lab.dhcp import await_addresses, start_servers
from fanwall_lab.firewall import Firewall, Report, switch_interface
from fanwall_lab.interrupts import uninterrupted
from fanwall_lab.network import Network, running_network
from fanwall_lab.nodes import Host
from fanwall_lab.pair import Pair
from fanwall_lab.topology import PAIR_KEY, LabSettings


@dataclass(frozen=True)
class Lab:
    network: Network
    firewall: Firewall  # of a pair, the first member
    caps: Caps
    pair: Pair | None = None

    @property
    def firewalls(self) -> Mapping[str, Firewall]:
        return self.pair.members if self.pair else {"firewall": self.firewall}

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
    settings, net, machines = network.settings, network.net, network.topo.machines
    if settings.members:
        make_key(key := network.directory / PAIR_KEY)
        options = (*settings.controller_options, f"--lab-pair={settings.pair_overlay(key)}")
        settings = replace(settings, controller_options=options)
    firewalls: dict[str, Firewall] = {}
    for name, machine in machines.items():
        below = Path("members", name) if settings.members else Path()
        firewalls[name] = Firewall(
            settings,
            network.directory / below,
            net[machine.node].namespace,
            {server: net[node].namespace for server, node in machine.servers.items()},
            logs=logs and logs / below,
            run_directory=None if firewalls else run_directory,
        )
    first = next(iter(firewalls.values()))
    pair = Pair(network, firewalls) if settings.members else None
    with Caps() as caps, ExitStack() as stopping:
        try:
            for name, firewall in firewalls.items():
                stopping.callback(firewall.stop)
                if settings.server_cpu:
                    servers = machines[name].servers
                    for node in servers.values():
                        caps.set(node, settings.server_cpu)
                    firewall.cgroups = {each: caps.groups[node] for each, node in servers.items()}
            start_servers(network)
            if pair:
                pair.start_both(report)
            else:
                first.start()
                first.wait_ready(report)
            await_addresses(network, first, report)
            if settings.server_cpu and settings.threaded_receiving:
                # This needs GRO, which the embedded switch turns off as it starts.
                for machine, server in product(machines.values(), settings.policy.servers):
                    net[machine.node].receive_in_thread(switch_interface(server.port))
            yield Lab(network, first, caps, pair)
        finally:
            with uninterrupted():
                caps.lift()
                stopping.close()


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
