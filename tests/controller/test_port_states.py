"""What `status` says of the switch's ports, and what the switch puts right by itself."""

import signal
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from scapy.layers.inet import UDP
from scapy.layers.l2 import Dot1AD, Dot1Q, Ether

from fanwall.errors import FanwallError
from fanwall_lab.firewall import Settings
from fanwall_lab.namespaces import add_veth
from fanwall_lab.rig import rig
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.controller.harness import HOST_MAC, C, Harness, S, Talk, ip, tcp

POLICY = """
interfaces:
  left: {port: 1, zone: left, wire_to: right}
  right: {port: 2, zone: right}
inspection:
  servers:
    ids1: {port: 11}
rules:
  - {name: outbound, from: left, action: allow}
"""
WITH_ANOTHER_SERVER = POLICY.replace("    ids1:", "    ids2: {port: 12}\n    ids1:")
SOL_PACKET, PACKET_VNET_HDR = 263, 15


@pytest.fixture(scope="module")
def wall(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ports")
    (directory / "policy.yaml").write_text(POLICY)
    settings = Settings(
        policy_file=directory / "policy.yaml",
        switch=SwitchKind.EMBEDDED,
        profile="standard",
        switch_options=("--ring-slots", "64"),
    )
    with rig(settings, directory) as running, closing(Harness(running)) as wall:
        yield wall


def port(wall, number):
    return wall.call("status").get("ports", {}).get(str(number), {})


def run(wall, command):
    return wall.firewall.namespace.run(*command.split())


def datagram(size=0):
    return ip(C, S) / UDP(sport=1, dport=9) / bytes(size)


def test_sound_ports_have_no_problems(wall):
    ports = wall.call("status")["ports"]
    assert {n: (p["users"], p["name"], p["state"], p["problems"]) for n, p in ports.items()} == {
        "1": (["left"], "sw1", "up", []),
        "2": (["right"], "sw2", "up", []),
        "11": (["ids1"], "sw11", "up", []),
    }
    assert not any(count for each in ports.values() for count in each["losses"].values())


def test_a_link_that_is_down_is_named(wall):
    run(wall, "ip link set port11 down")
    wait_until(lambda: port(wall, 11).get("problems") == ["port 11 (sw11) of ids1 is down"], 10)
    assert port(wall, 11)["state"] == "down"
    run(wall, "ip link set port11 up")
    wait_until(lambda: port(wall, 11)["state"] == "up")


def test_the_switch_sets_mtu_offloads_and_link_right_and_puts_them_back(wall):
    def settings():
        link = run(wall, "ip link show sw11")
        has_gro = "generic-receive-offload: on" in run(wall, "ethtool -k sw11")
        return int(link.split()[4]), has_gro, ",UP" in link

    wall.firewall.switch.stop()
    run(wall, "ip link set sw11 mtu 1500 down")
    run(wall, "ethtool -K sw11 gro on")
    wall.firewall.start_switch()
    wall.firewall.wait_ready()
    assert settings() == (1564, False, True)
    received = wall.call("sync")["packets"]["no_interface"]
    with wall.firewall.namespace.packet_socket("port11") as cable:
        cable.send(bytes(Ether(src=HOST_MAC, dst=HOST_MAC) / datagram(1564 - 28)))
    wait_until(lambda: wall.counts()["no_interface"] == received + 1)
    wall.firewall.switch.stop()
    assert settings() == (1500, True, False)
    wall.firewall.start_switch()
    wall.firewall.wait_ready()


def test_a_wire_has_room_for_two_tags_on_a_full_frame(wall):
    tags = Dot1AD(vlan=5) / Dot1Q(vlan=6)
    frame = bytes(Ether(src=HOST_MAC, dst=HOST_MAC) / tags / datagram(1500 - 28))
    for end in ("port1", "port2"):
        run(wall, f"ip link set {end} mtu 1508")
    wall.send("left", frame)
    assert wall.receive_frame("right")[14:] == frame[14:]


def test_losses_are_counted_by_cause(wall):
    def lost(number, cause):
        wait_until(lambda: port(wall, number)["losses"][cause], 10, cause)
        return port(wall, number)["losses"][cause]

    talk = Talk(wall, near="left", far="right", seen_as=None).exchange_datagrams()
    run(wall, "ip link set port2 mtu 1000")
    wall.send("left", talk.from_client(UDP() / bytes(1200)))
    assert lost(2, "unsent") == 1

    run(wall, "ip link set port1 mtu 9000")
    with pytest.raises(OSError, match="No buffer space"):  # a veth tells its sender
        wall.send("left", datagram(5000))
    assert lost(1, "receive_errors") == 1

    run(wall, "ethtool -K port1 tx on tso on")
    with wall.firewall.namespace.packet_socket("port1") as cable:
        cable.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
        # The switch can finish neither a checksum where SCTP has it, nor segments over its MTU.
        for gso_type, size, checksum_at in ((0, 100, 8), (1, 5000, 16)):
            segment = talk.from_client(tcp("A") / bytes(size))
            offloads = struct.pack("BBHHHH", 1, gso_type, 54, 2000 * gso_type, 34, checksum_at)
            cable.send(offloads + wall.frame("left", segment))
    assert (lost(1, "unfinished_checksum"), lost(1, "merged")) == (1, 1)

    wall.firewall.switch.signal_all(signal.SIGSTOP)
    wall.send("right", *[wall.frame("right", datagram())] * 1000)
    wall.firewall.switch.signal_all(signal.SIGCONT)
    assert lost(2, "overflowed") <= 1000 - 64
    assert port(wall, 2)["problems"][-1] == (
        "port 2 (sw2) of right has lately lost frames"
        " that arrived faster than the switch could take them"
    )


def test_an_interface_that_is_made_anew_is_taken_again(wall):
    namespace = wall.firewall.namespace
    run(wall, "ip link del sw11")
    wait_until(lambda: port(wall, 11).get("state") == "missing", 10)
    add_veth(namespace, "sw11", namespace, "port11")
    wait_until(
        lambda: port(wall, 11)["mtu"] == 1564 and "clsact" in run(wall, "tc qdisc show dev sw11")
    )
    received = wall.counts()["no_interface"]
    with namespace.packet_socket("port11") as cable:
        cable.send(bytes(Ether(src=HOST_MAC, dst=HOST_MAC) / datagram()))
    wait_until(lambda: wall.counts()["no_interface"] == received + 1)


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_commit_that_names_a_port_that_the_switch_lacks_is_refused(wall, dry_run):
    cause = r'policy.yaml:7: "ids2" is on port 12, which the switch lacks; it has 1, 2, 11'
    with pytest.raises(FanwallError, match=cause):
        wall.commit(WITH_ANOTHER_SERVER, dry_run=dry_run)
    assert wall.call("status")["revision"] == 1


def test_a_start_with_such_a_port_names_it_and_runs_the_others(wall):
    wall.firewall.settings.policy_file.write_text(WITH_ANOTHER_SERVER)
    wall.firewall.start_controller()
    wall.firewall.wait_ready()
    assert port(wall, 12)["problems"] == ["the switch lacks port 12 of ids2"]
    assert "the switch lacks port 12 of ids2" in wall.firewall.controller.output()
    wall.drain()
    Talk(wall, near="left", far="right", seen_as=None).exchange_datagrams()


def test_frames_that_arrive_while_the_switch_starts_are_not_its_losses(wall):
    """Until the switch has cut a port off, the kernel counts a frame that it has no use for."""
    heartbeat, started = bytes(Ether(src=HOST_MAC, dst=HOST_MAC, type=0x88B5)), threading.Event()

    def keep_sending():
        with wall.firewall.namespace.packet_socket("port11") as cable:
            while not started.wait(0.002):
                cable.send(heartbeat)

    wall.firewall.switch.stop()
    run(wall, "tc qdisc delete dev sw11 clsact")
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(keep_sending)
        try:
            wall.firewall.start_switch()
        finally:
            started.set()
        sending.result()
    wall.firewall.wait_ready()
    assert port(wall, 11)["losses"]["receive_errors"] == 0
