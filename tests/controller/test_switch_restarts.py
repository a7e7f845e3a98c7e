"""The switch loses all that it holds, and the controller puts the sessions back."""

import asyncio
import signal
import time
from contextlib import closing

import pytest
from scapy.layers.inet import UDP

from fanwall.errors import FanwallError
from fanwall.program.pipeline import Pipeline
from fanwall_controller.p4runtime.endpoint import Endpoint
from fanwall_controller.p4runtime.switch import Switch
from fanwall_lab.firewall import Settings
from fanwall_lab.rig import rig
from fanwall_lab.waiting import wait_until
from tests.controller.conftest import SIGNATURES
from tests.controller.harness import (
    C6,
    S6,
    SHORT_PORT,
    SHORT_SECONDS,
    C,
    D,
    Harness,
    N,
    S,
    Talk,
    policy,
    tcp,
)
from tests.controller.test_algs import announce, numbers, port_in, syn
from tests.controller.test_nat_cases import ROOMY

INSPECTED = 8000
POLICY = policy(
    f"{{from: inside, service: tcp/{INSPECTED}, action: inspect}}",
    "{service: ftp, action: allow}",
    more=ROOMY,
).replace("    ids1: {port: 11}", "    ids1: {port: 11}\n    ids2: {port: 12}\n  on_failure: pass")


@pytest.fixture(scope="module")
def running(switch_kind, tmp_path_factory):
    directory = tmp_path_factory.mktemp("restarts")
    (directory / "policy.yaml").write_text(POLICY)
    (directory / "test.rules").write_text(SIGNATURES)
    settings = Settings(
        policy_file=directory / "policy.yaml",
        switch=switch_kind,
        signatures=directory / "test.rules",
        profile="standard",
    )
    with rig(settings, directory) as started, closing(Harness(started)) as wall:
        yield wall


@pytest.fixture
def wall(running):
    running.call("sessions", kill=True)
    running.drain()
    yield running
    assert running.strays() == []


def is_in_charge(wall):
    try:
        return wall.call("status")["ready"]
    except FanwallError:  # the switch went away during the request
        return None


def restart_switch(wall, meanwhile=lambda: None):
    wall.firewall.switch.signal_all(signal.SIGKILL)
    wait_until(lambda: is_in_charge(wall) is False)
    meanwhile()
    wall.firewall.start_switch()
    wait_until(lambda: is_in_charge(wall))


def restart_controller(wall):
    wall.firewall.start_controller()
    wall.firewall.wait_ready()


def reload_by_another_client(wall):
    async def reload():
        switch = Switch(Endpoint(wall.firewall.switch.address), Pipeline.load())
        await switch.become_primary(lambda: outbid(switch))
        await switch.load_program()
        await asyncio.to_thread(wait_until, lambda: is_in_charge(wall) is False)
        await switch.close()

    def outbid(switch):
        if switch._election_id < 1 << 100:
            switch._election_id = 1 << 100
            switch._bid()

    with wall.firewall.namespace.entered():
        asyncio.run(reload())
    wait_until(lambda: is_in_charge(wall))


def described(wall):
    kept = ("id", "source", "source_port", "translated", "state", "packets", "home", "rule")
    return sorted(([s[name] for name in kept] for s in wall.sessions()), key=lambda row: row[0])


@pytest.mark.parametrize("wipe", [restart_switch, reload_by_another_client])
def test_sessions_come_back_with_their_nat_ports_and_counts(wall, wipe):
    first = Talk(wall).open()
    talks = [first, Talk(wall, D, client_port=first.client_port).open()]
    talks.append(Talk(wall, C6, S6, seen_as=None).open())
    datagrams = Talk(wall).exchange_datagrams()
    wall.fill(Talk(wall, port=9), 100)
    before = described(wall)
    wipe(wall)
    assert described(wall) == before
    datagrams.server_says(UDP() / b"unasked")
    for talk in talks:
        talk.exchange_data()
    assert [s["packets"] for s in wall.sessions() if s["protocol"] == 6] == [3, 3, 3]
    newcomer = Talk(wall, "10.0.0.4", client_port=talks[1].seen_port).open()
    assert newcomer.seen_port not in (first.seen_port, talks[1].seen_port)
    with wall.counting("ended_closed"):
        first.close(1005, 5005)


@pytest.mark.parametrize("restart", [restart_switch, restart_controller])
def test_an_ftp_announcement_outlasts_a_restart_and_still_opens_one_connection(wall, restart):
    port = port_in(announce(wall, Talk(wall, port=21).open(), f"PORT {numbers(C, 5000)}\r\n"))
    restart(wall)
    wall.call("sync")
    Talk(wall, S, C, 5000, 20, "wan", "lan", seen_as=None, dialled=(N, port)).open()
    restart(wall)
    wall.call("sync")
    wall.drops("policy", "wan", syn(S, N, port, source_port=2020))


def test_tcp_state_comes_back(wall):
    unanswered = Talk(wall)
    unanswered.client_says(tcp("S", 1000))
    assert wall.states() == ["opening"]
    young = Talk(wall).open()  # the controller has not heard yet that it is established
    restart_switch(wall)
    young.exchange_data()
    wall.drops("tcp_state", "lan", unanswered.from_client(tcp("PA", 1001, 5001) / b"early"))
    assert wall.states() == ["opening", "established"]
    unanswered.server_says(tcp("SA", 5000, 1001))
    unanswered.client_says(tcp("A", 1001, 5001))
    assert wall.states() == ["established", "established"]


def test_an_outage_ends_the_sessions_that_it_outlasts_and_takes_no_commit(wall):
    def outage():
        with pytest.raises(FanwallError, match="not in charge of the switch: cannot reach"):
            wall.commit(policy())
        time.sleep(SHORT_SECONDS)

    lasting, brief = Talk(wall).open(), Talk(wall, port=SHORT_PORT).open()
    restart_switch(wall, outage)
    wall.drops("no_session", "lan", brief.from_client(tcp("A", 1001, 5001)))
    lasting.exchange_data()
    assert wall.call("status")["revision"] == 1


def test_inspected_sessions_go_on_at_their_homes_and_a_blocked_one_stays_blocked(wall):
    def servers():
        return wall.call("sync")["servers"].values()

    talks = [Talk(wall, f"10.0.0.{n}", port=INSPECTED).open() for n in range(10, 22)]
    blocked = Talk(wall, port=INSPECTED).open()
    wall.send("lan", blocked.from_client(tcp("PA", 1001, 5001) / b"FORBIDDEN"))
    wait_until(lambda: sum(server["dropped"] for server in servers()) == 1)
    before = described(wall)
    assert {row[-2] for row in before} == {"ids1", "ids2"}

    restart_switch(wall, lambda: wall.firewall.servers["ids2"].signal_all(signal.SIGSTOP))
    time.sleep(1.5)  # as if its link took that long, which would otherwise pass for death
    wall.firewall.servers["ids2"].signal_all(signal.SIGCONT)
    for talk in talks:
        talk.exchange_data()
    assert [row[-2] for row in described(wall)] == [row[-2] for row in before]
    assert [server["adopted"] for server in servers()] == [0, 0]
    later = blocked.from_client(tcp("PA", 1010, 5001) / b"harmless")
    wall.send("lan", later)
    wait_until(lambda: sum(server["dropped"] for server in servers()) == 2)

    # With no home left to remember it, only the session flags in the switch stand in its way.
    for name in ("ids1", "ids2"):
        wall.firewall.stop_server(name)
    wait_until(lambda: not any(session["home"] for session in wall.sessions()))
    restart_switch(wall)
    talks[0].exchange_data(1005, 5005)
    wall.drops("no_server", "lan", later)
