"""The controller dies, and comes back."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from threading import Event

import pytest
from scapy.layers.inet import UDP

from fanwall.api import call
from fanwall.errors import FanwallError
from fanwall.program.pipeline import Pipeline
from fanwall_controller.p4runtime.endpoint import Endpoint
from fanwall_controller.p4runtime.switch import Switch
from fanwall_lab.firewall import FANWALL, Settings
from fanwall_lab.rig import rig
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, C, D, Harness, S, Talk, policy, tcp
from tests.controller.test_algs import announce, numbers, only
from tests.controller.test_changes import DENY_HTTPS, block
from tests.controller.test_nat_cases import ROOMY
from tests.controller.test_switch_restarts import restart_controller, restart_switch

POLICY = policy(more=ROOMY)


@pytest.fixture
def wall(switch_kind, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    settings = Settings(
        policy_file=tmp_path / "policy.yaml", switch=switch_kind, profile="standard"
    )
    with rig(settings, tmp_path) as running, closing(Harness(running)) as wall:
        yield wall


def kill_controller(wall):
    wall.firewall.controller.signal_all(signal.SIGKILL)
    wall.firewall.controller.wait(20)


def identities(sessions):
    return sorted((s["id"], s["source"], s["source_port"], str(s["translated"])) for s in sessions)


@pytest.mark.parametrize("number", [300, pytest.param(10_000, marks=pytest.mark.long)])
def test_a_restarted_controller_adopts_sessions_and_their_nat_ports(wall, number):
    first = Talk(wall).open()
    clashing = Talk(wall, D, client_port=first.client_port).open()
    talks = [first, clashing, Talk(wall, C6, S6, seen_as=None).open()]
    wall.fill(Talk(wall), number)
    before = identities(wall.sessions())
    assert len(before) == number + len(talks)
    with transfer(wall, talks[0]):
        kill_controller(wall)
        restart_controller(wall)
    for talk in talks:
        talk.exchange_data()
    assert identities(wall.sessions()) == before
    newcomer = Talk(wall, "10.0.0.4", client_port=clashing.seen_port).open()
    assert newcomer.seen_port not in (first.seen_port, clashing.seen_port)
    for talk in talks:
        talk.exchange_data(1005, 5005)
    with wall.counting("ended_closed"):
        first.close(1009, 5009)


def test_an_edited_ftp_connection_outlasts_the_controller_and_the_switch(wall):
    wall.commit(only("ftp"))
    talk, line = Talk(wall, port=21).open(), f"PORT {numbers(C, 1025)}\r\n"
    sent = announce(wall, talk, line)
    own, shifted = 1001 + len(line), 1001 + len(sent.load)
    assert own != shifted
    kill_controller(wall)
    restart_controller(wall)
    assert announce(wall, talk, line).load == sent.load
    restart_switch(wall)
    wall.send("wan", talk.from_server(tcp("A", 5001, shifted)))
    assert wall.receive("lan").ack == own
    again = announce(wall, talk, line, seq=own)
    assert again.seq == shifted
    assert again.load.startswith(b"PORT 192,")


@contextmanager
def transfer(wall, talk, denied=None):
    """Numbered segments flow all the while, and every one must arrive, in order."""
    template, stop = wall.frame("lan", talk.from_client(tcp("A", 0, 5001) / b"data")), Event()
    others = [wall.frame("lan", denied.from_client(tcp("S")))] if denied else []

    def send():
        for seq in count(1001, 4):
            wall.send("lan", template[:38] + seq.to_bytes(4) + template[42:], *others)
            assert wall.receive_frame("wan")[34:42] == talk_ports + seq.to_bytes(4)
            if stop.wait(0.0005):
                break
        return (seq - 1001) // 4

    talk_ports = talk.seen_port.to_bytes(2) + talk.port.to_bytes(2)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send)
        try:
            yield
        finally:
            stop.set()
        assert sending.result() > 10


@pytest.mark.parametrize("commits", [10, pytest.param(100, marks=pytest.mark.long)])
def test_commits_under_load_lose_nothing_and_leak_nothing(wall, commits):
    # The denying rule moves, so a packet that met a mix of the two policies would pass.
    policies = [
        policy("{service: [tcp/21-22, tcp/25], action: deny}", "{service: tcp/26, action: allow}"),
        policy(
            "{service: tcp/20-21, action: allow}",
            f"{{destination: {S}, service: tcp/22-30, action: deny}}",
        ),
    ]
    wall.commit(policies[1])
    with transfer(wall, Talk(wall).open(), denied=Talk(wall, port=22)):
        for number in range(commits):
            wall.commit(policies[number % 2])
    assert wall.strays() == []
    assert wall.counts()["policy"] > 10


def test_many_idle_sessions_end_together_and_a_busy_one_stays(wall):
    wall.commit(POLICY.replace("timeouts:", "timeouts:\n  udp: 1h"))
    busy = Talk(wall, D).exchange_datagrams()
    wall.fill(Talk(wall), 400)
    wall.commit(POLICY.replace("timeouts:", "timeouts:\n  udp: 3"))
    wait_until(lambda: busy.exchange_datagrams() and len(wall.sessions()) == 1)
    assert wall.counts()["opened"] == 401


def test_a_restart_keeps_commits_and_blocks_until_the_file_changes(wall):
    wall.commit(policy(DENY_HTTPS))
    block(wall, "add", "198.51.100.99")
    kill_controller(wall)
    restart_controller(wall)
    wall.drops("policy", "lan", Talk(wall).from_client(tcp("S")))
    wall.drops("block_list", "lan", Talk(wall, server="198.51.100.99").from_client(UDP()))
    ssh = Talk(wall, port=22).open()
    wall.firewall.settings.policy_file.write_text(policy("{service: tcp/22, action: deny}"))
    restart_controller(wall)
    wall.drops("policy", "lan", ssh.from_client(tcp("A", 1001, 5001)))
    Talk(wall).open()


async def read_routes(address):
    switch, standing_by = Switch(Endpoint(address), Pipeline.load()), asyncio.Event()
    waiting = asyncio.create_task(switch.become_primary(standing_by.set))
    await standing_by.wait()
    entries = await switch.read_tables(["routes4", "gateways"])
    waiting.cancel()
    await switch.close()
    return set(entries)


def test_a_restart_does_not_renumber_the_gateways_of_open_sessions(wall):
    def routes():
        with wall.firewall.namespace.entered():
            return asyncio.run(read_routes(wall.firewall.switch.address))

    Talk(wall).open()
    wall.commit(POLICY.replace("routes:", "routes:\n  - {to: 10.9.0.0/16, via: 10.0.0.9}"))
    wait_until(lambda: sum(e.table == "gateways" for e in routes()) == 2, 10, "both routers' MACs")
    before = routes()
    restart_controller(wall)
    assert routes() == before
    assert "gateways" in {entry.table for entry in before}


def test_an_unconfirmed_commit_is_undone_even_if_the_controller_died_meanwhile(wall):
    wall.commit(policy(DENY_HTTPS), confirm=1)
    kill_controller(wall)
    restart_controller(wall)
    wait_until(lambda: not wall.call("status")["confirm_by"])
    Talk(wall).open()


def test_a_standby_waits_and_then_takes_over(wall, tmp_path):
    firewall, talk = wall.firewall, Talk(wall).open()
    wall.commit(policy("{service: tcp/22, action: deny}"))
    socket = tmp_path / "standby" / "control.sock"
    command = [*FANWALL, "run", tmp_path / "policy.yaml", "--p4runtime", firewall.switch.address]
    places = {"FANWALL_RUN_DIR": str(socket.parent), "FANWALL_STATE_DIR": str(tmp_path / "state")}

    def state():
        try:
            return call("status", socket=socket)["state"]
        except FanwallError:
            return ""

    with firewall.namespace.start("the standby", command, tmp_path / "standby.log", places):
        wait_until(lambda: state().startswith("standing by"))
        wall.commit(policy("{service: tcp/21, action: deny}"))
        with pytest.raises(FanwallError, match="not in charge"):
            call("sessions", socket=socket)
        for _ in range(2):  # the one that has the sessions must win
            restart_switch(wall)
            talk.exchange_data()
            wait_until(lambda: state().startswith("standing by"))
        kill_controller(wall)
        killed = time.monotonic()
        wait_until(lambda: state() == "running")
        Talk(wall, port=22).open()
        print(f"a new connection opened {time.monotonic() - killed:.2f} s after the kill")
        talk.exchange_data()
        assert len(call("sessions", socket=socket)) == 2
        assert call("status", socket=socket)["revision"] == 3
