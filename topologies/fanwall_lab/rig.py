"""A switch or a whole firewall without hosts, for sending raw frames to its ports."""

import socket
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanwall_lab.firewall import SERVER_INTERFACE, Firewall, Settings, switch_interface
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.switches import Switch, SwitchKind


def bare_end(port: int) -> str:
    """The interface at the far end of a switch port's cable, in the switch's own namespace."""
    return f"port{port}"


@dataclass(frozen=True)
class Rig:
    firewall: Firewall
    ports: Mapping[int, socket.socket]  # a raw socket for each switch port without a server

    def interface(self, name: str) -> socket.socket:
        """The raw socket that is connected to the policy's interface `name`."""
        return self.ports[self.firewall.settings.policy.interfaces[name].port]


@contextmanager
def bare_switch(kind: SwitchKind, port_mtus: Mapping[int, int], log: Path) -> Iterator[Switch]:
    """A listening switch with no program. It and its bare_end()s are in `switch.namespace`."""
    with Namespace.create() as namespace:
        for port, mtu in port_mtus.items():
            add_veth(namespace, switch_interface(port), namespace, bare_end(port), mtu)
        interfaces = {port: switch_interface(port) for port in port_mtus}
        with Switch(kind, namespace, interfaces, log) as switch:
            switch.wait_listening()
            yield switch


@contextmanager
def rig(
    settings: Settings, directory: Path, servers: Collection[str] | None = None
) -> Iterator[Rig]:
    """Starts a firewall with the named `servers`: by default all, or none without signatures."""
    with ExitStack() as stack:
        namespace = stack.enter_context(Namespace.create())
        bare = dict(settings.policy.port_mtus)
        server_namespaces = {}
        for server in settings.policy.servers:
            if settings.signatures and (servers is None or server.name in servers):
                far = server_namespaces[server.name] = stack.enter_context(Namespace.create())
                mtu = bare.pop(server.port)
                add_veth(namespace, switch_interface(server.port), far, SERVER_INTERFACE, mtu)
        ports = {}
        for port, mtu in bare.items():
            add_veth(namespace, switch_interface(port), namespace, bare_end(port), mtu)
            ports[port] = stack.enter_context(namespace.packet_socket(bare_end(port)))
        firewall = Firewall(settings, directory, namespace, server_namespaces)
        stack.callback(firewall.stop)
        firewall.start()
        firewall.wait_ready()
        yield Rig(firewall, ports)
