"""Mininet's prompt, attached to the lab that the lab daemon runs."""

from typing import Any

from mininet.cli import CLI
from mininet.link import Link
from mininet.log import setLogLevel
from mininet.net import Mininet
from mininet.node import Node

from fanwall_lab.daemon import State
from fanwall_lab.entering import inside
from fanwall_lab.nodes import spare_host_sysctls


class Visitor(Node):  # type: ignore[misc]
    """A second shell in one of the running lab's nodes."""

    def _popen(self, cmd: list[str], **params: Any) -> Any:
        return super()._popen(inside(self.params["visits"], cmd), **params)


class _ExistingLink(Link):  # type: ignore[misc]
    @classmethod
    def makeIntfPair(cls, *args: Any, **kwargs: Any) -> None:
        """Does nothing, because the lab daemon has already made the veth pair."""


def prompt(state: State) -> None:
    spare_host_sysctls()
    setLogLevel("output")
    net = Mininet(host=Visitor, switch=Visitor, link=_ExistingLink, controller=None)
    try:
        for add, nodes in ((net.addHost, state.hosts), (net.addSwitch, state.boxes)):
            for name, pid in nodes.items():
                add(name, visits=pid, inNamespace=False)
        for near, name, far, peer in state.links:
            link = net.addLink(near, far, intfName1=name, intfName2=peer, up=None)
            link.intf2.updateAddr()
        CLI(net)
    finally:
        for node in net.values():
            node.terminate()
