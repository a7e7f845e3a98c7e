"""Homes that lose their memory, Suricatas that stop, and rules that change."""

import json
import os
import signal
import time

import pytest

from fanwall.headers import Spread
from fanwall_controller.sessions.registers import BLOCKED, JUDGED
from fanwall_inspect.supervisor import HUNG_SECONDS
from fanwall_lab.waiting import wait_until
from tests.agent.bed import running_bed
from tests.agent.talk import ACK, CLIENT, FILLER, ONE_ADOPTION, SERVER, SYN, Tcp, Udp


def test_sessions_outlive_their_home(bed):
    tail = Tcp(bed).open().reach_tail(SERVER)
    plain = Tcp(bed, version=6, vlan=7, scales=None, timestamps=False).open()
    opening = Tcp(bed)
    opening.send(CLIENT, flags=SYN)
    datagrams = Udp(bed)
    datagrams.send(CLIENT, FILLER)
    blocked = Tcp(bed).open()
    blocked.send(CLIENT, b"FATAL")
    bed.settle()
    bed.crash_home()

    with bed.counting() as gained:
        opening.send(SERVER, flags=SYN | ACK)
        for talk in (tail, plain, opening):
            talk.exchange(CLIENT, b"ONE-")
            talk.exchange(CLIENT, b"TWO")
        tail.reach_tail(SERVER)
        tail.next[SERVER] += 5_000_000  # within the window only by its real scale
        tail.exchange(SERVER, b"WATCH")
        datagrams.send(SERVER, b"WATCH")
        blocked.exchange(SERVER)

    assert gained["adopted"] == 5
    assert [talk.alerts for talk in (tail, plain, opening, datagrams)] == [[6, 1], [6], [6], [11]]
    assert all(talk.slot.missing == [] for talk in (tail, plain, opening, datagrams))
    assert tail.slot.spreads
    assert (len(blocked.slot.missing), blocked.slot.blocked) == (3, True)


def test_a_session_that_no_home_has_seen_is_taken_up_midstream(bed):
    talk = Tcp(bed)
    with bed.counting() as gained:
        talk.exchange(CLIENT, b"ONE-")
        talk.exchange(CLIENT, b"TWO")
        talk.reach_tail(SERVER)
    assert (gained["adopted"], talk.alerts, talk.slot.missing) == (1, [6], [])
    assert talk.slot.spreads


@pytest.mark.parametrize("kind", [Tcp, Udp])
@pytest.mark.parametrize("first", [CLIENT, SERVER])
def test_a_session_taken_up_midstream_meets_the_ip_only_rules(bed, kind, first):
    talk = kind(bed)
    talk.addresses[CLIENT] = bytes([10, 0, 0, 66])
    talk.send(first, FILLER)
    talk.send(int(not first), FILLER)
    bed.settle()
    assert (talk.slot.released, talk.slot.blocked) == ([], True)
    assert 41 in talk.alerts


def test_a_session_that_returns_from_another_home_is_adopted_afresh(bed):
    talk = Tcp(bed).open().reach_tail()
    talk.next[CLIENT] += 2**30
    talk.slot.session_flags += ONE_ADOPTION
    with bed.counting() as gained:
        talk.exchange(CLIENT, b"ONE-")
        talk.exchange(CLIENT, b"TWO")
    assert (gained["adopted"], talk.alerts, talk.slot.missing) == (1, [6], [])


@pytest.mark.parametrize(("flags", "first"), [(JUDGED, CLIENT), (None, SERVER)])
def test_so_is_one_that_returns_after_the_switch_has_lost_its_count_of_homes(bed, flags, first):
    talk = Tcp(bed).open()
    bed.settle()
    bed.give_up()
    talk.next[CLIENT] += 2**30
    talk.slot.session_flags = flags or talk.slot.session_flags
    with bed.counting() as gained:
        talk.exchange(first)
        talk.exchange(CLIENT, b"ONE-")
        talk.exchange(CLIENT, b"TWO")
    assert (gained["adopted"], talk.alerts, talk.slot.missing) == (1, [6], [])


def test_a_session_that_was_nowhere_else_keeps_its_state_through_a_new_term(bed):
    talk = Tcp(bed).open()
    talk.exchange(CLIENT, b"ONE-")
    bed.settle()
    bed.give_up()
    with bed.counting() as gained:
        talk.exchange(CLIENT, b"TWO")
    assert (gained["adopted"], talk.alerts, talk.slot.missing) == (0, [6], [])


@pytest.mark.parametrize("first", [CLIENT, SERVER])
def test_a_session_that_returns_before_its_client_has_spoken_is_still_reassembled(bed, first):
    talk = Tcp(bed).open()
    for _ in range(2):
        bed.settle()
        talk.next[SERVER] += 2**20
        talk.slot.session_flags += ONE_ADOPTION
        talk.send(first)
    talk.exchange(CLIENT, b"ONE-")
    talk.exchange(CLIENT, b"TWO")
    bed.settle()
    assert (talk.alerts, talk.slot.missing) == ([6], [])


def test_each_takeover_has_sessions_adopted_afresh_once_and_frees_no_blocked_one(bed):
    talk, blocked = Tcp(bed).open().reach_tail(), Tcp(bed).open()
    blocked.send(CLIENT, b"FATAL")
    bed.settle()
    for number in (7, 9):
        talk.next[CLIENT] += 2**30
        blocked.slot.session_flags = JUDGED
        with bed.counting() as gained:
            bed.take_over(number)
            talk.exchange(CLIENT, b"ONE-")
            bed.take_over(number)  # rosters are repeated
            bed.take_over(0)  # and a restarted controller knows of no takeover
            talk.exchange(CLIENT, b"TWO")
            blocked.send(SERVER, FILLER)
        assert gained["adopted"] == 2
    assert (talk.alerts, talk.slot.missing) == ([6, 6], [])
    assert (len(blocked.slot.missing), blocked.slot.blocked) == (3, True)


@pytest.mark.parametrize("first", [CLIENT, SERVER])
def test_a_copied_session_goes_on_though_suricata_has_its_flow_from_another_slot(bed, first):
    talk = Tcp(bed).open().reach_tail()
    bed.settle()
    talk.next[CLIENT] += 2**30
    talk.slot = bed.new_slot()
    talk.slot.session_flags = JUDGED
    talk.exchange(first)
    talk.exchange(CLIENT, b"ONE-")
    talk.exchange(CLIENT, b"TWO")
    talk.reach_tail()
    bed.settle()
    assert (talk.slot.missing, talk.slot.spreads) == ([], True)
    assert 6 in talk.alerts  # the first packets are inspected in both flows


def test_every_drop_in_a_blocked_session_says_again_that_it_is_blocked(bed):
    talk, stays = Tcp(bed), []
    talk.slot.session_flags = BLOCKED
    talk.send(CLIENT, FILLER)
    bed.report(talk.slot)
    bed.reports.on_stay.append(lambda *report: stays.append(report))
    talk.send(CLIENT, FILLER)
    bed.report(talk.slot)
    bed.reports.on_stay.clear()
    assert stays == [(talk.slot.number, talk.slot.epoch, "blocked")]


def test_a_hung_home_is_not_ready_and_releases_nothing(bed):
    talk = Tcp(bed).open()
    bed.settle()
    with bed.frozen("suricata"):
        talk.exchange(CLIENT, b"WATCH")
        bed.until(lambda: not bed.heartbeat["ready"])
        assert len(talk.slot.missing) == 2
    bed.settle()
    assert (talk.alerts, talk.slot.missing) == ([1], [])


@pytest.mark.long
def test_an_agent_that_starts_slowly_is_not_taken_for_hung(tmp_path):
    def stall(process):
        state = tmp_path / "serve.json"
        [agent] = wait_until(lambda: state.exists() and json.loads(state.read_text())["agents"], 60)
        os.kill(agent, signal.SIGSTOP)
        time.sleep(3 * HUNG_SECONDS)
        assert "ready" not in process.output()
        os.kill(agent, signal.SIGCONT)

    with running_bed(tmp_path, {}, while_starting=stall) as bed:
        assert "hangs" not in bed.process.output()


def test_a_frozen_agent_loses_no_packet(bed):
    talk = Tcp(bed).open().reach_tail()
    with bed.counting() as gained, bed.frozen("agents"):
        for payload in (*[FILLER] * 200, b"WATCH", FILLER):  # several slices of prefiltering
            talk.exchange(CLIENT, payload)
    assert (talk.alerts, talk.slot.missing) == ([1], [])
    assert (gained["helped"], gained["suspect"]) == (202, 1)


def test_a_tail_spreads_under_new_rules_though_it_had_no_need_to_before(bed):
    bed.set_spread(Spread.AUTO)
    talk = Tcp(bed).open().reach_unspread_tail()

    def watch():
        talk.exchange(CLIENT, b"WATCH")
        bed.settle()

    bed.add_rule('alert tcp any any -> any any (content:"NOVEL"; sid:99;)', watch)
    watched = sum(frame.endswith(b"WATCH") for _, frame in talk.slot.sent)
    bed.set_spread(Spread.ALWAYS)
    talk.reach_tail()
    with bed.counting() as gained:
        for payload in (*[FILLER] * 20, b"NOVEL", FILLER):
            talk.exchange(CLIENT, payload)
            bed.catch_up(talk.slot)
    assert (talk.alerts, talk.slot.missing) == ([1] * watched + [99], [])
    assert gained["spread"] > 10
