"""Sessions under Stratum, which zeroes a modified entry's counters and cuts long punts short."""

from contextlib import closing

import pytest
from scapy.layers.inet import ICMP, UDP, fragment
from scapy.layers.inet6 import ICMPv6PacketTooBig
from scapy.layers.l2 import Ether

from fanwall_lab.firewall import Settings
from fanwall_lab.rig import rig
from fanwall_lab.switches import SwitchKind
from tests.controller.harness import C6, Harness, Talk, ip, policy

JUMBO = bytes(8000)
BEYOND_NARROW, BEYOND_NARROW6 = "203.0.113.9", "2001:db8:3::9"


@pytest.fixture(scope="module")
def stratum(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stratum")
    (directory / "policy.yaml").write_text(policy())
    settings = Settings(
        policy_file=directory / "policy.yaml",
        switch=SwitchKind.EMBEDDED,
        profile="standard",
        switch_options=("--behave-as", "stratum"),
        controller_options=("--tofino-server", "stratum"),
    )
    with rig(settings, directory) as running, closing(Harness(running)) as wall:
        yield wall


@pytest.fixture
def wall(stratum):
    stratum.call("sessions", kill=True)
    if stratum.text != policy():
        stratum.commit(policy())
    yield stratum
    assert stratum.strays() == []
    assert "fault" not in stratum.counts()


@pytest.mark.parametrize("change", ["action: monitor", "action: allow, rate_limit: 1Gbit/s"])
def test_a_session_keeps_its_counts_when_its_rule_changes(wall, change):
    talk = Talk(wall, port=9).exchange_datagrams().exchange_datagrams()
    (before,) = wall.sessions()
    frame = wall.frame("lan", talk.from_client(UDP() / b"ping"))
    talk.exchange_datagrams()  # which the controller has not read yet
    wall.commit(policy(f"{{from: inside, service: udp/9, {change}}}"))
    talk.exchange_datagrams()
    (after,) = wall.sessions()
    assert (after["packets"], after["reply_packets"]) == (4, 4)
    for count in ("bytes", "reply_bytes"):
        assert after[count] == before[count] + 2 * len(frame), count


@pytest.mark.parametrize("is_open", [False, True], ids=["first", "later"])
def test_a_jumbo_packet_is_told_that_it_is_too_big(wall, is_open):
    talk = Talk(wall, server=BEYOND_NARROW, far="narrow", seen_as="203.0.113.1")
    talk6 = Talk(wall, C6, BEYOND_NARROW6, far="narrow", seen_as=None)
    if is_open:
        talk.exchange_datagrams()
        talk6.exchange_datagrams()
    packet = talk.from_client(UDP() / JUMBO, flags="DF")
    wall.send("lan", packet)
    frame = wall.receive_frame("lan")
    error = Ether(frame)[ICMP]
    assert (error.type, error.code, error.nexthopmtu) == (3, 4, 1280)
    assert frame[42:] == bytes(packet)[:548]
    wall.send("lan", talk6.from_client(UDP() / JUMBO))
    assert wall.receive("lan")[ICMPv6PacketTooBig].mtu == 1280


def test_a_jumbo_first_datagram_opens_its_session_and_is_counted_as_lost(wall):
    talk = Talk(wall)
    wall.drops("cut_punt", "lan", talk.from_client(UDP() / JUMBO))
    talk.client_says(UDP() / JUMBO)
    talk.server_says(UDP() / JUMBO)


def test_no_part_of_a_cut_packet_leaves(wall):
    wall.commit(policy("{destination: 10.0.0.1, service: ping, action: allow}"))
    talk = Talk(wall).exchange_datagrams()
    wall.drops("cut_punt", "lan", *fragment(talk.from_client(UDP() / JUMBO), 4008))
    wall.drops("cut_punt", "lan", talk.from_client(UDP() / JUMBO, options=b"\1\1\1\1"))
    wall.drops("cut_punt", "lan", ip(talk.client, "10.0.0.1") / ICMP() / JUMBO)
    to_narrow = Talk(wall, server=BEYOND_NARROW)
    wall.drops("cut_punt", "lan", to_narrow.from_client(UDP() / JUMBO))
