"""One member's election in simulated time, against a scripted peer and a model of keepalived."""

import asyncio
import selectors
import time
from collections import Counter
from dataclasses import replace
from math import inf
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from fanwall.policy import parse_policy
from fanwall.policy.load_pair import as_member
from fanwall_controller.pair import election, paths, presence
from fanwall_controller.pair.adverts import Advert
from fanwall_controller.pair.keepalived import ADVERT_SECONDS, STANDBY_PRIORITY
from fanwall_controller.pair.report import Report
from fanwall_controller.pair.role import Role, Roles
from tests.pair.harness import policy

STEP = 0.05
REVISION = 5


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 1000.0
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def _skip(self, seconds):
        self.now += seconds
        return []

    def time(self):
        return self.now


class ScriptedLink:
    """Its peer's kernel acknowledges what is sent, until it is cut."""

    def __init__(self, loop):
        self._loop, self._acknowledged_at = loop, -inf
        self.key, self.connected, self.is_cut, self.beats = "a key", False, False, True
        self.read_at, self.is_behind = 0, False  # as TCP is after a cut, until it sends again
        self.on_connect, self.on_disconnect, self.listeners = [], [], {}
        self.listen = self.listeners.__setitem__

    def send(self, *_):
        if self.connected and not self.is_cut:
            self._acknowledged_at = self._loop.now
            if not self.is_behind:
                self.read_at = self._loop.now

    def peer_acknowledges(self, seconds):
        return self.connected and self._loop.now - self._acknowledged_at < seconds


class ModelKeepalived:
    def __init__(self, loop):
        self._loop, self._outranked_at = loop, loop.now
        self.own_index, self.works, self.priority = 0, True, STANDBY_PRIORITY
        self.program = MagicMock(problem=None)
        self.replace_if_hung, self.stop = MagicMock(), AsyncMock()

    @property
    def is_master(self):
        return self._loop.now > self._outranked_at + 3.6 * ADVERT_SECONDS

    def set_priority(self, priority):
        self.priority = priority

    def deliver(self, message):
        if message[0] >= self.priority:
            self._outranked_at = self._loop.now


class Member:
    def __init__(self, loop, monkeypatch):
        self._loop, self.link, self.roles = loop, ScriptedLink(loop), Roles(Role.FAULT)
        self.keepalived, self.events = ModelKeepalived(loop), Counter()
        self.peer_priority = None  # while it advertises
        self.controller = MagicMock(table=[], barrier=AsyncMock())
        self.fitness = MagicMock(keep_testing=AsyncMock(), faults=list)
        clock = SimpleNamespace(monotonic=loop.time, time=time.time)
        for module in (election, paths, presence):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(election, "Keepalived", lambda *_: self.keepalived)
        monkeypatch.setattr(election, "Fitness", lambda _: self.fitness)
        monkeypatch.setattr(election, "announce", AsyncMock())
        monkeypatch.setattr(election, "remember", MagicMock())
        self.current = SimpleNamespace(
            policy=as_member(parse_policy(policy()), 0), revision=SimpleNamespace(number=REVISION)
        )
        in_force = SimpleNamespace(current=self.current)
        self.election = election.Election(self.roles, self.link, self.events, in_force)
        self.election.attach(self.controller)
        self.task = loop.create_task(self.election.keep_electing(MagicMock()))

    def told(self, role, revision=REVISION, faults=(), offer=None):
        self.link.connected, self.link.read_at = True, self._loop.now
        report = Report(role, revision, list(faults), [], [], offer, False)
        self.link.listeners["role"](report.pack())

    def advertise(self, priority):
        self.link.listeners["vrrp"](Advert(bytes([priority]), int(self._loop.now * 1e9)).pack())

    def after(self, seconds):
        """The role by then."""
        for _ in range(round(seconds / STEP)):
            if self.peer_priority:
                self.advertise(self.peer_priority)
            if self.link.beats:
                self.link.send()
            self._loop.run_until_complete(asyncio.sleep(STEP))
        assert not self.task.done()
        return self.roles.own

    def stall(self, seconds):
        self._loop.now += seconds

    def lose_link(self):
        self.link.connected = False
        for listener in self.link.on_disconnect:
            listener()


@pytest.fixture
def member(monkeypatch):
    loop = SimulatedLoop()
    member = Member(loop, monkeypatch)
    yield member
    member.task.cancel()
    loop.run_until_complete(asyncio.wait([member.task]))
    loop.close()


@pytest.fixture
def standby(member):
    member.peer_priority = 110
    member.told(Role.ACTIVE)
    assert member.after(5) is Role.STANDBY
    assert member.controller.context.stands_by
    return member


@pytest.fixture
def active(member):
    assert member.after(2) is Role.ACTIVE
    assert not member.controller.context.stands_by
    member.told(Role.STANDBY)
    member.after(1)
    return member


def test_a_member_that_starts_alone_listens_first(member):
    assert (member.after(1.4), member.after(0.4)) == (Role.STANDBY, Role.ACTIVE)


@pytest.mark.parametrize(
    ("revision", "own_faults", "defers"),
    [
        (REVISION, [], False),
        (REVISION + 1, [], True),
        (REVISION, ["no live server"], True),
        (REVISION - 1, ["no live server"], False),
    ],
)
def test_of_two_that_start_together_the_better_goes_first(member, revision, own_faults, defers):
    member.fitness.faults = lambda: own_faults
    member.told(Role.STANDBY, revision)
    assert member.after(4) is (Role.STANDBY if defers else Role.ACTIVE)
    assert member.after(1) is Role.ACTIVE


def test_a_standby_takes_over_soon_after_a_machine_dies(standby):
    standby.peer_priority, standby.link.is_cut = None, True
    assert (standby.after(0.6), standby.after(0.25)) == (Role.STANDBY, Role.ACTIVE)


@pytest.mark.parametrize("beats", [True, False], ids=["heartbeats", "late heartbeats"])
def test_a_standby_waits_for_a_busy_peer_until_the_link_gives_up(standby, beats):
    standby.peer_priority, standby.link.beats = None, beats
    assert standby.after(3) is Role.STANDBY
    standby.lose_link()
    assert standby.after(0.15) is Role.ACTIVE


def test_a_standby_does_not_take_its_own_stall_for_silence(standby):
    standby.lose_link()
    standby.peer_priority = None
    standby.stall(10)
    assert standby.after(0.4) is Role.STANDBY
    standby.peer_priority = 110
    assert standby.after(5) is Role.STANDBY


def test_a_standby_whose_switch_hangs_does_not_take_over(standby):
    standby.controller.barrier.cross = lambda: asyncio.sleep(60)
    standby.lose_link()
    standby.peer_priority = None
    assert standby.after(10) is Role.STANDBY


def test_a_standby_that_is_offered_the_role_waits_for_the_word(standby):
    standby.told(Role.ACTIVE, offer="prepare")
    assert standby.after(2) is Role.STANDBY and standby.election.report().is_prepared
    standby.told(Role.ACTIVE, offer="go")
    assert standby.after(STEP) is Role.ACTIVE


def test_an_offer_that_is_withdrawn_leaves_the_standby_as_it_was(standby):
    standby.told(Role.ACTIVE, offer="prepare")
    standby.after(2)
    standby.told(Role.ACTIVE)
    assert standby.after(2) is Role.STANDBY and not standby.keepalived.is_master


def test_a_standby_without_keepalived_is_in_fault_until_it_is_back(standby):
    standby.keepalived.works = False
    assert (standby.after(0.2), standby.election.why) == (Role.FAULT, "keepalived is not running")
    standby.keepalived.works = True
    assert standby.after(0.2) is Role.STANDBY


def test_an_active_without_keepalived_stays_but_one_without_its_switch_falls_silent(active):
    active.keepalived.works = False
    assert active.after(5) is Role.ACTIVE
    active.election.attach(None)
    assert active.roles.own is Role.FAULT and active.roles.stands_by


@pytest.mark.parametrize(("sessions", "role"), [(1000, Role.ACTIVE), (0, Role.STANDBY)])
def test_the_busier_of_two_actives_stays_even_before_the_link_is_missed(active, sessions, role):
    active.controller.table, active.link.is_cut = range(sessions), True
    active.after(0.7)
    active.peer_priority = 120
    assert active.after(1) is role


def test_an_active_stays_when_a_mended_link_brings_a_former_rivals_advertisements(active):
    active.link.is_cut = True
    active.after(1.5)
    active.stall(STEP)
    active.link.is_cut = False
    active.told(Role.ACTIVE)
    active.advertise(249)
    active.told(Role.STANDBY)
    assert active.after(2) is Role.ACTIVE and active.events["became_active"] == 1


def test_the_busier_stays_while_a_mended_link_has_yet_to_tell_of_the_rival(active):
    active.controller.table, active.link.is_cut = range(1000), True
    active.after(1.5)
    active.link.is_cut, active.link.is_behind, active.peer_priority = False, True, 120
    active.after(0.5)
    active.link.is_behind = False
    active.told(Role.ACTIVE)
    assert active.after(1) is Role.ACTIVE and active.events["became_active"] == 1


def test_an_active_that_wakes_to_find_another_gives_way_however_busy_it_was(active):
    active.controller.table = range(100_000)
    active.stall(4)
    active.lose_link()
    active.after(0.3)
    active.peer_priority = 110
    assert active.after(1) is Role.STANDBY


def test_an_active_that_wakes_and_finds_its_standby_competes_as_before(active):
    active.stall(4)
    assert active.after(1) is Role.ACTIVE and active.events["became_active"] == 1
    active.controller.table, active.link.is_cut = range(1000), True
    active.after(0.7)
    active.peer_priority = 120
    assert active.after(1) is Role.ACTIVE


def test_a_commit_takes_an_active_out_of_its_pair_and_back_with_no_silence(active):
    paired = active.current.policy
    active.current.policy = replace(paired, pair=None)
    assert active.after(0.5) is Role.ALONE and active.keepalived.stop.await_count == 1
    active.current.policy, before = paired, active.events["became_standby"]
    assert active.after(0.5) is Role.ACTIVE and active.events["became_standby"] == before
