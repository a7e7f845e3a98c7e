"""A restarted controller opens new sessions while the old ones still wait in its ledger."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import UDP, fragment

from fanwall.flows import ICMP, TCP, Flow
from fanwall.packets.rewriting import reverse
from fanwall_controller.sessions.backlog import Backlog
from fanwall_controller.sessions.keys import make_key
from fanwall_controller.sessions.ledger import REMOVING, WHOLE, WRITING, Ledger
from fanwall_controller.sessions.session import Record
from fanwall_controller.sessions.tally import Tally
from fanwall_lab import firewall
from fanwall_lab.rig import rig
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, D, Harness, Talk, policy, tcp
from tests.controller.test_changes import DENY_HTTPS, block
from tests.controller.test_restarts import POLICY, identities, kill_controller, restart_controller
from tests.controller.test_switch_restarts import restart_switch
from tests.controller.test_uplinks import by_second, two_uplinks
from tests.support import adoption_gate

SLOTS = 65536


@pytest.fixture(scope="module")
def running(request, switch_kind, tmp_path_factory):
    server, directory = getattr(request, "param", None), tmp_path_factory.mktemp("adoption")
    (directory / "policy.yaml").write_text(POLICY)
    settings = firewall.Settings(
        policy_file=directory / "policy.yaml",
        switch=SwitchKind.EMBEDDED if server else switch_kind,
        profile="standard",
        servers=0,
        switch_options=("--behave-as", server) if server else (),
        controller_options=("--tofino-server", server) if server else (),
    )
    with rig(settings, directory) as started, closing(Harness(started)) as wall:
        yield wall


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def wall(running, gate, monkeypatch):
    monkeypatch.setattr(firewall, "FANWALL", (sys.executable, adoption_gate.__file__, gate))
    yield running
    gate.touch()
    assert running.strays() == []
    assert "fault" not in running.counts()
    running.commit(POLICY)
    running.call("sessions", kill=True)
    wait_until(lambda: not running.call("status")["unadopted"])


def restart(wall, meanwhile=lambda: None):
    kill_controller(wall)
    meanwhile()
    restart_controller(wall)


def unadopted(wall):
    return wall.call("status")["unadopted"]


def ledger_path(wall):
    return wall.firewall.run_directory / "sessions.ledger"


def test_new_sessions_take_nothing_of_the_unadopted_ones_even_across_another_kill(wall, gate):
    old = [Talk(wall).open() for _ in range(3)] + [Talk(wall, C6, S6, seen_as=None).open()]
    datagrams = Talk(wall).exchange_datagrams()
    wall.call("sessions", where={"port": str(old.pop(1).client_port)}, kill=True)  # frees a slot
    before = identities(wall.sessions())
    restart(wall)
    new = [Talk(wall, D, port=444, client_port=talk.seen_port).open() for talk in old[:2]]
    assert not {talk.seen_port for talk in new} & {talk.seen_port for talk in old}
    assert (unadopted(wall), wall.call("status")["sessions"]) == (4, 6)

    answer = datagrams.from_server(UDP() / bytes(2000))  # only the controller can carry this
    wall.send("wan", *fragment(answer, 1480))
    wall.expect("lan", *fragment(datagrams.at_client(answer), 1480))
    assert unadopted(wall) == 3

    restart(wall)
    assert unadopted(wall) == 6
    for talk in old + new:
        talk.exchange_data()
    with wall.counting("ended_closed"):
        old.pop().close(1005, 5005)
    gate.touch()
    after = identities(wall.sessions())
    assert len({slot for slot, *_ in after}) == 5
    assert [each for each in after if each[1] != D] == [each for each in before if each[1] != C6]


def test_a_policy_edited_meanwhile_and_commands_reach_the_unadopted_sessions(wall, gate):
    edited, committed, killed, kept = (Talk(wall, port=port).open() for port in (22, 443, 80, 81))
    blocked = Talk(wall, D, port=82).open()
    no_ssh = "{service: tcp/22, action: deny}"
    restart(wall, lambda: wall.firewall.settings.policy_file.write_text(policy(no_ssh)))
    wall.drops("policy", "lan", Talk(wall, port=22).from_client(tcp("S")))
    with ThreadPoolExecutor() as pool:
        blocking = pool.submit(block, wall, "add", D)
        wait_until(lambda: wall.call("status")["blocked"])
        killing = pool.submit(wall.call, "sessions", where={"port": "80"}, kill=True)
        committing = pool.submit(wall.commit, policy(no_ssh, DENY_HTTPS))
        young = Talk(wall).open()
        assert unadopted(wall) == 5
        gate.touch()
    assert blocking.result()["sessions_ended"] == len(killing.result()) == 1
    assert committing.result()["sessions_ended"] == 2
    block(wall, "remove", D)
    assert [session["destination_port"] for session in wall.sessions()] == [81]
    kept.exchange_data()
    for talk in (edited, committed, killed, blocked, young):
        wall.send("wan", talk.from_server(tcp("A", 5001, 1001)))


def test_unadopted_sessions_survive_the_switch_too(wall):
    talk = Talk(wall).open()
    restart(wall)
    assert unadopted(wall) == 1
    restart_switch(wall)
    talk.exchange_data()


@pytest.mark.parametrize(
    "running",
    [None, *(pytest.param(name, marks=pytest.mark.long) for name in ("stratum", "switchd"))],
    indirect=True,
)
def test_changes_that_a_kill_cut_short_are_completed(wall, gate):
    whole, torn = Talk(wall).open(), Talk(wall).open()
    slots = {session["source_port"]: session["id"] for session in wall.sessions()}

    def cut_short():
        with closing(Ledger(ledger_path(wall), SLOTS)) as ledger:
            assert ledger.reopen()
            record = ledger.read().record
            ledger.set_state([record(slots[whole.client_port])], WRITING)
            ledger.set_state([record(slots[torn.client_port])], REMOVING)
            # A session of the same round has reused the keys, and none of its entries is in yet.
            heir = record(slots[torn.client_port])
            heir.slot = 4000
            ledger.write([heir], WRITING)

    restart(wall, cut_short)
    assert unadopted(wall) == 2
    whole.exchange_data()
    torn.open()
    Talk(wall).open()
    gate.touch()
    assert {s["id"] for s in wall.sessions()} > {slots[whole.client_port], 4000}


@pytest.mark.parametrize("fault", ["stale", "garbled"])
def test_the_switch_is_read_if_the_ledger_cannot_be_trusted(wall, fault):
    path, talks = ledger_path(wall), [Talk(wall).open()]
    contents = path.read_bytes()
    if fault == "stale":  # a controller elsewhere has been in charge since
        restart(wall, path.unlink)
        talks.append(Talk(wall).open())
    else:
        contents = contents[:100] + b"\xff" * (len(contents) - 100)
    before = identities(wall.sessions())
    restart(wall, lambda: path.write_bytes(contents))
    assert (unadopted(wall), identities(wall.sessions())) == (0, before)
    for talk in talks:
        talk.exchange_data()


@st.composite
def records(draw):
    version, few = draw(st.sampled_from([4, 6])), st.integers(1, 3)
    protocol, scale = draw(st.sampled_from([TCP, ICMP, 47])), 1 << draw(st.sampled_from([0, 30]))
    ends = [draw(few) * scale ** (1 if version == 4 else 4) for _ in range(2)]
    arrives = leaves = Flow(version, protocol, *ends, draw(few), draw(few))
    if version == 4 and draw(st.booleans()):
        leaves = arrives._replace(source=draw(few), source_port=draw(few))
    vlan, home = draw(st.sampled_from([0, 1, 1 << 20])), draw(st.none() | st.integers(0, 255))
    keys = make_key(draw(few), vlan, arrives), make_key(4, vlan, reverse(leaves))
    return Record(*keys, draw(st.integers(0, 63)), 65535, home, draw(few), draw(few), draw(few))


def fields(record):
    return [getattr(record, name) for name in Record.__slots__]


@given(
    st.lists(
        records(),
        min_size=1,
        unique_by=(lambda r: r.slot, lambda r: r.client_key, lambda r: r.server_key),
    ),
    st.booleans(),
)
def test_a_backlog_counts_and_finds_what_the_ledger_was_told(tmp_path_factory, written, reply):
    with closing(Ledger(tmp_path_factory.getbasetemp() / "ledger", 64)) as ledger:
        ledger.start_empty()
        ledger.write(written, WHOLE)
        backlog = Backlog(ledger.read())
    expected, counted = Tally({4: 64, 6: 64}), Tally({4: 64, 6: 64})
    backlog.count_into(counted)
    for record in sorted(written, key=lambda record: record.slot):
        expected.add(record)
        key = record.server_key if reply else record.client_key
        assert fields(backlog.take_by_key(key)) == fields(record)
        assert backlog.take_by_key(key) is backlog.take(record.slot) is None
    assert vars(counted) | {"mappings": 0} == vars(expected) | {"mappings": 0}
    for record in written:  # the ports are held exactly as often as they are used
        assert counted.mappings._uses == expected.mappings._uses
        counted.remove(record)
        expected.remove(record)
    assert not any(vars(counted.mappings).values())


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_uplinks_and_data_connections_outlast_a_restart(wall, gate, ledger):
    rules = "{service: ftp, via: narrow, action: allow}", "{service: not tcp/21, action: deny}"
    wall.commit(two_uplinks(*rules))
    control = by_second(wall, port=21).open()
    control.client_says(tcp("PA", 1001, 5001) / b"EPSV\r\n")
    control.server_says(tcp("PA", 5001, 1007) / b"229 (|||5000|)\r\n")
    data = by_second(wall, port=5000).open()
    gate.touch()
    restart(wall, ledger_path(wall).unlink if ledger == "lost" else lambda: None)
    assert len(wall.sessions()) == 2
    data.exchange_data()
    control.exchange_data(1007, 5017)
