"""A machine's own stack neither hears nor speaks on the switch's ports, or on a server's link."""

import signal
import socket
import sys
from contextlib import ExitStack, suppress

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import ARP, Ether

from fanwall.errors import FanwallError
from fanwall.headers import SHIM_TYPE, message
from fanwall_inspect.network import prepare_interface
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.switches import Switch, SwitchKind
from fanwall_lab.waiting import wait_until

MAC, NEIGHBOUR_MAC, PORT = "02:00:00:00:00:01", "02:00:00:00:00:02", 7777
MANAGEMENT = "192.0.2.1"
DATAGRAMS = {
    "link-local": Ether(dst=MAC) / IPv6(src="fe80::2", dst="fe80::1"),
    "all nodes": Ether(dst="33:33:00:00:00:01") / IPv6(src="fe80::2", dst="ff02::1"),
    "another interface's address": Ether(dst=MAC) / IP(src="10.0.0.2", dst=MANAGEMENT),
    "broadcast": Ether(dst="ff:ff:ff:ff:ff:ff") / IP(src="10.0.0.2", dst="255.255.255.255"),
}
SHIMMED = message()


class Machine:
    """It has a listener on [::], and interfaces `data` and `manage`."""

    def __init__(self, stack):
        self.namespace = namespace = stack.enter_context(Namespace.create())
        neighbour = stack.enter_context(Namespace.create())
        for name in ("data", "manage"):
            add_veth(namespace, name, neighbour, name)
        for name in ("all", "data"):
            namespace.sysctl(f"ipv4/conf/{name}/rp_filter", 0)
        namespace.run("ip", "link", "set", "data", "address", MAC, "addrgenmode", "none")
        namespace.sysctl("ipv6/conf/data/disable_ipv6", 0)
        namespace.run("ip", "address", "add", "fe80::1/64", "dev", "data", "nodad")
        namespace.run("ip", "address", "add", f"{MANAGEMENT}/24", "dev", "manage")
        namespace.run("ip", "route", "add", "10.0.0.0/24", "dev", "data")
        self.cable = stack.enter_context(neighbour.packet_socket("data"))
        with namespace.entered():
            self.index = socket.if_nametoindex("data")
            self.listener = stack.enter_context(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM))
        self.listener.bind(("::", PORT))

    def exposure(self):
        """What the listener hears, and the kinds of frame that the machine sends."""
        drain(self.cable)
        for name, start in DATAGRAMS.items():
            datagram = start / UDP(sport=PORT, dport=PORT) / name
            datagram[Ether].src = NEIGHBOUR_MAC
            self.cable.send(bytes(datagram))
        asking = ARP(hwsrc=NEIGHBOUR_MAC, psrc="10.0.0.2", pdst=MANAGEMENT)
        self.cable.send(bytes(Ether(src=NEIGHBOUR_MAC, dst="ff:ff:ff:ff:ff:ff") / asking))
        with suppress(OSError):
            self.listener.sendto(b"hello", ("ff02::1", 9, 0, self.index))
        heard = {data.decode() for data in drain(self.listener)}
        return heard, {Ether(frame).payload.name for frame in drain(self.cable)}


def drain(source):
    source.settimeout(0.1)
    found = []
    with suppress(TimeoutError):
        while True:
            found.append(source.recv(2048))
    return found


@pytest.fixture
def machine():
    with ExitStack() as stack:
        machine = Machine(stack)
        wait_until(lambda: machine.exposure() == (set(DATAGRAMS), {"ARP", "IPv6"}))
        yield machine


def test_the_machine_is_cut_off_from_a_port_even_after_the_switch_is_killed(machine, tmp_path):
    for ending in (signal.SIGKILL, signal.SIGTERM):
        with Switch(
            SwitchKind.EMBEDDED, machine.namespace, {1: "data"}, tmp_path / "log"
        ) as switch:
            switch.wait_listening()
            assert machine.exposure() == (set(), set())
            switch.signal_all(ending)
            switch.wait(30)
        assert machine.exposure() == (set(), set())
    machine.namespace.run("tc", "qdisc", "del", "dev", "data", "clsact")
    wait_until(lambda: machine.exposure()[0] == set(DATAGRAMS))


def test_a_server_hears_and_sends_only_shims_on_its_link(machine):
    with machine.namespace.entered():
        prepare_interface("data", 1400)
        own = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    with own:
        own.bind(("data", SHIM_TYPE))
        assert machine.exposure() == (set(), set())
        own.send(SHIMMED)
        machine.cable.send(SHIMMED)
        assert (drain(own), drain(machine.cable)) == ([SHIMMED], [SHIMMED])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("manage", "nothing could reach this machine without it"), ("lo", "is the loopback")],
)
def test_the_switch_will_not_cut_off_the_only_way_in(machine, name, cause):
    with pytest.raises(FanwallError, match=cause):
        command = (sys.executable, "-m", "fanwall_softswitch", "-i", f"1@{name}")
        machine.namespace.run(*command, timeout=30)
    assert "clsact" not in machine.namespace.run("tc", "qdisc", "show")
