"""`why` names the cause that it saw, and no other; `status` and the metrics count it."""

import os
import re
import signal
import threading
from contextlib import contextmanager

import pytest
from scapy.layers.inet import ICMP, IP, UDP, fragment
from scapy.layers.l2 import Ether

from fanwall_controller.inspection.server_reports import CAUSES
from fanwall_controller.telemetry.drops import SERVER_MEANINGS
from fanwall_lab.firewall import switch_interface
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.controller.conftest import start_wall
from tests.controller.harness import C, D, N, R, S, Talk, ip, policy, tcp
from tests.controller.test_algs import announce, numbers, port_in
from tests.controller.test_uplinks import two_uplinks
from tests.operations.test_metrics import value

SILENT_RULE = 'drop tcp any any -> any any (content:"HUSH"; noalert; sid:77;)\n'
BAD_CHUNK = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n\r\n"


@pytest.fixture(scope="module")
def running_wall(switch_kind, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wall")
    (directory / "silent.rules").write_text(SILENT_RULE)
    options = ("--signatures", directory / "silent.rules", "--set", "stream.reassembly.memcap=2mb")
    yield from start_wall(switch_kind, directory, server_options=options)


@pytest.fixture
def inspected(wall):
    wall.commit(policy(action="inspect"))
    return wall


@pytest.fixture
def embedded(switch_kind):
    if switch_kind is not SwitchKind.EMBEDDED:
        pytest.skip("BMv2 does not report on its ports")


def why(talk, protocol="tcp"):
    ends = {
        "source": f"{talk.client}:{talk.client_port}",
        "destination": f"{talk.server}:{talk.port}",
    }
    return talk.wall.call("why", protocol=protocol, **ends)


def blames(talk, cause, protocol="tcp"):
    """Waits for `why` to name that cause alone, and returns its findings."""
    wait_until(lambda: why(talk, protocol)["causes"], what=f"why to name {cause}")
    report = why(talk, protocol)
    text = "\n".join(report["findings"])
    assert [each for each in report["causes"] if each != "blocked_earlier"] == [cause], text
    assert "passed it in both directions" not in text
    return text


def assert_counted(wall, fanwall, cause):
    wait_until(lambda: wall.call("status")["servers"]["ids1"]["drops"][cause], what="a heartbeat")
    assert value(wall, "fanwall_server_dropped_packets_total", server="ids1", cause=cause) > 0
    assert re.search(rf"^{cause} +[\d,]+ +ids1 ", fanwall("status"), re.MULTILINE)
    server = wall.call("status")["servers"]["ids1"]
    assert sum(server["drops"].values()) == server["dropped"] + server["shed"]


@contextmanager
def flooding(wall, frame):
    """With a datagram of no payload, from one port after another."""

    def send():
        for port in range(1, 60_000):
            wall.send("lan", frame[:-8] + port.to_bytes(2) + frame[-6:])
            if over.wait(0.002):
                return

    over, thread = threading.Event(), threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def test_every_cause_on_a_server_has_a_meaning():
    assert tuple(SERVER_MEANINGS) == CAUSES


def test_a_connection_that_works_gets_no_cause(inspected):
    talk = Talk(inspected).open()
    talk.exchange_data()
    report = why(talk)
    assert report["causes"] == []
    assert report["findings"][-1] == "The firewall passed it in both directions."
    assert [session["stays_home"] for session in inspected.sessions()] == ["head"]


@pytest.mark.parametrize("action", ["allow", "inspect", "monitor"])
def test_datagrams_that_the_controller_carries_count_as_passed(wall, action):
    wall.commit(policy(action=action))
    talk = Talk(wall)
    out, back = talk.from_client(UDP() / bytes(3000)), talk.from_server(UDP() / bytes(2000))
    wall.send("lan", *fragment(out, 1480))
    wall.expect("wan", *fragment(talk.at_server(out), 1480))
    wall.send("wan", *fragment(back, 1480))
    wall.expect("lan", *fragment(talk.at_client(back), 1480))
    assert why(talk, "udp")["findings"][-1] == "The firewall passed it in both directions."
    talk.exchange_datagrams()
    (session,) = wall.sessions()
    assert (session["packets"], session["reply_packets"]) == (2, 2)
    assert session["bytes"] > 3000 > session["reply_bytes"] > 2000


def test_an_icmp_error_is_no_answer_and_is_not_denied(wall):
    talk = Talk(wall)
    query = talk.from_client(UDP() / b"question")
    wall.send("lan", query)
    wall.send("wan", ip(S, N) / ICMP(type=3, code=3) / bytes(wall.receive("wan")))
    assert wall.receive("lan")[ICMP].code == 3
    assert why(talk, "udp")["findings"][-1].endswith("did not answer, unless by an ICMP error.")


def test_a_rule_without_an_alert_is_named(inspected, fanwall):
    talk = Talk(inspected).open()
    inspected.send("lan", talk.from_client(tcp("PA", 1001, 5001) / b"HUSH"))
    assert "(sid 77)" in blames(talk, "signature")
    assert_counted(inspected, fanwall, "signature")


def test_a_drop_is_not_blamed_on_a_later_try_with_the_same_ports(inspected):
    talk = Talk(inspected, port=9)
    inspected.send("lan", talk.from_client(UDP() / b"FORBIDDEN"))
    wait_until(lambda: "forbidden" in blames(talk, "signature", "udp"), what="the alert")
    inspected.call("sessions", kill=True)
    inspected.commit(policy())
    talk.exchange_datagrams()
    assert why(talk, "udp")["causes"] == []


def test_a_monitored_drop_was_allowed(wall):
    wall.commit(policy(action="monitor"))
    talk = Talk(wall).open()
    talk.client_says(tcp("PA", 1001, 5001) / b"FORBIDDEN")
    said = "was allowed. Suricata would have dropped its packets: forbidden (sid 1)."
    wait_until(lambda: said in why(talk)["findings"][-1], what="the alert")
    assert why(talk)["causes"] == []


def test_a_parser_error_is_named_with_its_reset(inspected, fanwall):
    talk = Talk(inspected, port=80).open()
    inspected.send("lan", talk.from_client(tcp("PA", 1001, 5001) / BAD_CHUNK))
    wait_until(lambda: "reset both ends" in blames(talk, "parser_error"))
    assert_counted(inspected, fanwall, "parser_error")
    assert {name for name, _ in inspected.drain()} == {"lan", "wan"}


def test_a_bad_checksum_is_named(inspected, fanwall):
    talk = Talk(inspected).open()
    inspected.send("lan", talk.from_client(tcp("PA", 1001, 5001, chksum=1) / b"data"))
    blames(talk, "bad_checksum")
    assert_counted(inspected, fanwall, "bad_checksum")


def test_a_memcap_is_named(inspected, fanwall):
    talks, size = [Talk(inspected).open() for _ in range(48)], 8000
    for number in range(8):  # nothing is acknowledged, so Suricata must keep it all
        for talk in talks:
            segment = tcp("A", 1001 + number * size, 5001) / (b"x" * size)
            inspected.send("lan", talk.from_client(segment))
        inspected.call("sync")
    assert_counted(inspected, fanwall, "reassembly_memcap")
    blames(wait_until(lambda: next((t for t in talks if why(t)["causes"]), 0)), "reassembly_memcap")
    for talk in talks:  # frees the memory
        inspected.send("wan", talk.from_server(tcp("R", 5001)))
    wait_until(lambda: inspected.call("status")["servers"]["ids1"]["held"] == 0)
    inspected.call("sync")
    inspected.drain()


def test_what_a_frozen_server_held_is_named(inspected, fanwall):
    talk = Talk(inspected, port=9).exchange_datagrams()
    state = inspected.firewall.server_directory("ids1") / "serve.json"
    home = int(re.findall(r'"suricata": \[(\d+)', state.read_text())[0])
    term = inspected.call("status")["servers"]["ids1"]["term"]
    os.kill(home, signal.SIGSTOP)
    try:
        inspected.send("lan", talk.from_client(UDP() / b"late"))
        wait_until(lambda: "no_server" in why(talk, "udp")["causes"], 30, "it to be given up")
        # `why` knows before the switch and the server do, so the packet could still leave.
        wait_until(lambda: inspected.call("status")["servers"]["ids1"]["term"] != term)
    finally:
        os.kill(home, signal.SIGCONT)
    inspected.firewall.wait_ready()
    blames(talk, "stale", "udp")
    assert_counted(inspected, fanwall, "stale")


def test_a_silent_next_hop_is_named_only_once_it_was_asked(wall):
    Talk(wall).open()  # so that the client's MAC address is known
    wall.answers_neighbours = False
    talk = Talk(wall, server="192.0.2.77")
    assert why(talk)["causes"] == []
    wall.send("lan", talk.from_client(tcp("S")))
    assert "192.0.2.77 does not answer ARP" in blames(talk, "neighbour_silent")
    wait_until(lambda: wall.call("status")["controller"].get("neighbour_silent"))
    wait_until(lambda: "lan" in dict(wall.drain()), what="the error for the client")


def test_a_link_that_is_down_is_named_only_on_its_way(wall, fanwall, embedded):
    cable = switch_interface(wall.policy.interfaces["narrow"].port)
    wall.firewall.namespace.run("ip", "link", "set", cable, "down")
    try:
        assert "of narrow is down" in blames(Talk(wall, server="203.0.113.9"), "port")
        assert why(Talk(wall))["causes"] == []
        assert re.search(r"^3 +sw3 +narrow +DOWN", fanwall("status"), re.MULTILINE)
        assert value(wall, "fanwall_port_up", port="3") == 0
    finally:
        wall.firewall.namespace.run("ip", "link", "set", cable, "up")
    wait_until(lambda: value(wall, "fanwall_port_up", port="3") == 1)


def test_a_server_link_that_loses_long_frames_is_named(inspected, embedded):
    talk, server = Talk(inspected).open(), inspected.firewall.server_namespaces["ids1"]
    server.run("ip", "link", "set", "eth0", "mtu", "1500")
    try:
        inspected.send("lan", talk.from_client(tcp("PA", 1001, 5001) / bytes(3000)))
        assert "of ids1 has lately lost frames" in blames(talk, "port")
    finally:
        server.run("ip", "link", "set", "eth0", "mtu", "9064")


def test_a_limit_is_named_until_a_later_try_gets_through(wall):
    wall.commit(policy(nat=["{to: outside, masquerade: true, ports: 30000-30000}"]))
    Talk(wall, D, port=53).exchange_datagrams()
    talk = Talk(wall, port=53)
    wall.send("lan", talk.from_client(UDP()))
    blames(talk, "nat_exhausted", "udp")
    wall.call("sessions", kill=True)
    talk.exchange_datagrams()
    assert why(talk, "udp")["causes"] == []


def test_a_protocol_that_nat_cannot_translate_is_named(wall):
    wall.drops("nat_protocol", "lan", IP(src=C, dst=S, proto=51) / bytes(24))
    assert (
        wall.call("why", protocol="proto/51", source=C, destination=S)["reason"] == "nat_protocol"
    )


def test_a_flood_in_its_zone_is_named_while_it_lasts(wall):
    wall.commit(policy(more="zones: {inside: {new_sessions: 1}}"))
    frame = wall.frame("lan", ip(D, S) / UDP(sport=1, dport=9, chksum=0))
    with flooding(wall, frame):
        wait_until(lambda: "punt_rate" in why(Talk(wall))["causes"])
    wall.call("sync")
    wall.drain()
    assert why(Talk(wall))["causes"] == []


def test_a_session_that_keeps_to_a_withdrawn_route_is_named(wall):
    wall.commit(two_uplinks())
    talk = Talk(wall).open()
    assert why(talk)["causes"] == []
    wall.commit(two_uplinks().replace("metric: 0}", f"metric: 0, probe: {R}}}"))  # R never answers
    text = blames(talk, "route_withdrawn")
    assert "Its session keeps to wan, whose route is withdrawn" in text
    wall.commit(policy())
    wall.call("sync")
    assert all(ICMP in Ether(frame) for _, frame in wall.drain())


def test_an_announced_data_connection_is_named_though_no_rule_permits_it(wall):
    wall.commit(policy("{name: files, from: inside, service: ftp, action: allow}"))
    port = port_in(announce(wall, Talk(wall, port=21).open(), f"PORT {numbers(C, 5000)}\r\n"))
    Talk(wall, S, C, 5000, 20, "wan", "lan", seen_as=None, dialled=(N, port)).open()
    report = wall.call("why", protocol="tcp", source=f"{S}:20", destination=f"{N}:{port}")
    assert report["findings"] == [
        "Its last try was a data connection that FTP or TFTP had announced,"
        " and so rule files permitted it."
    ]
    assert (report["causes"], len(report["sessions"])) == ([], 1)
