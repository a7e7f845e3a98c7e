"""The parts of the exchange between the controller and its servers, without a switch."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.batches import Assembler, deliver, split_batch
from fanwall.policy import load_policy
from fanwall.policy.model import Server
from fanwall.site import MAX_SITE_BYTES, Report, Site
from fanwall.transfer import Parcel
from fanwall_controller.inspection.health import Health
from fanwall_controller.inspection.liveness import (
    LEAST_ROUNDS,
    MOST_ROUNDS,
    ROUND_SECONDS,
    Liveness,
)
from fanwall_controller.inspection.site_sync import SiteSync
from fanwall_controller.telemetry.server_report import warnings
from tests.support.labs import OFFICE, WIRE

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=5,
)


def test_megabytes_arrive_whole_over_a_link_that_loses_a_tenth(monkeypatch):
    monkeypatch.setattr("fanwall.batches._PAUSE_SECONDS", 0)
    monkeypatch.setattr("fanwall.batches._REPEAT_SECONDS", 0)
    chance, assembler, received = random.Random(3), Assembler(MAX_SITE_BYTES), []
    data = chance.randbytes(4 << 20)

    async def exchange():
        done = asyncio.Event()

        def link(part):
            if chance.random() > 0.1 and (batch := assembler.add(part)) and batch.data:
                received.append(batch)
                done.set()

        await deliver(split_batch(7, data), link, done)

    asyncio.run(exchange())
    assert received == [(7, data)]


@given(st.dictionaries(st.sampled_from([*Site.__dataclass_fields__, "new"]), JSON) | JSON)
def test_any_description_of_the_site_is_understood_or_refused(document):
    with suppress(ValueError):
        site = Site.decode(json.dumps(document).encode())
        assert Site.decode(site.encode()) == site


def site_sync_for(policy):
    context = SimpleNamespace(policy=load_policy(policy), events=Counter(), sent=[])
    context.signatures = context.profiles = Parcel()
    context.signal = lambda kind, part, home: context.sent.append((home, part))
    sync = SiteSync(context, 1000, {})
    sync.follow_policy([])
    return sync, context


def test_a_server_is_told_until_it_reports_and_again_after_a_change():
    sync, context = site_sync_for(OFFICE)
    assembler = Assembler(MAX_SITE_BYTES)

    async def hear_and_report():
        while not context.sent:
            await asyncio.sleep(0)
        ((home, part),) = context.sent
        context.sent.clear()
        assert not sync.is_in_force(home)
        batch = assembler.add(part)
        sync.on_report(home, json.loads(Report("8", batch.number, True).encode()))
        assert sync.is_in_force(home)
        return Site.decode(batch.data)

    async def exchange():
        task = asyncio.create_task(sync.keep_sending())
        sync.forget_report(3)
        assert "10.0.1.0/24" in (await hear_and_report()).home_networks
        context.policy = load_policy(WIRE)
        sync.follow_policy([3])
        await asyncio.sleep(0)
        assert (await hear_and_report()).home_networks == ()
        task.cancel()

    asyncio.run(exchange())


@given(st.dictionaries(st.sampled_from(list(Report.__dataclass_fields__)), JSON))
def test_any_report_is_shown_or_counted_as_unreadable(fields):
    sync, context = site_sync_for(OFFICE)

    sync.on_report(1, {"suricata": "8"} | fields)

    report = sync.status(1)
    assert (report is None) == (context.events["alerts_unreadable"] == 1)
    assert all(line.isprintable() for line in warnings({"ids1": {"report": report}}))


def rounds_until_dead(liveness):
    for rounds in range(1, 1000):
        liveness.on_round()
        if liveness.is_dead:
            return rounds
    return None


def pause(liveness, rounds):
    for _ in range(rounds):
        liveness.on_round()
    liveness.on_heartbeat(restarted=False)


@pytest.mark.parametrize(("lateness", "patience"), [(1, LEAST_ROUNDS), (5, 19), (500, MOST_ROUNDS)])
def test_a_server_that_has_been_late_gets_longer_but_not_for_ever(lateness, patience):
    liveness = Liveness()
    pause(liveness, lateness)
    assert rounds_until_dead(liveness) == patience + 1


def test_old_lateness_is_forgotten():
    liveness = Liveness()
    pause(liveness, 8)
    for _ in range(round(180 / ROUND_SECONDS)):
        pause(liveness, 1)
    assert rounds_until_dead(liveness) == LEAST_ROUNDS + 1


class Fleet:
    """Three live servers, for which the test reports."""

    def __init__(self):
        _, self.context = site_sync_for(OFFICE)
        self.health = {n: Health(Server(f"ids{n}", n, n), live=True) for n in (1, 2, 3)}
        self.sync = SiteSync(self.context, 1000, self.health)
        self.sync.follow_policy([])
        for server in self.health:
            self.sync.forget_report(server)

    def report(self, progress, *servers):
        for server in servers:
            report = Report("8", self.sync._peers[server].number, True, progress=progress)
            self.sync.on_report(server, json.loads(report.encode()))

    def turns(self):
        return {server for server, peer in self.sync._peers.items() if peer.told.has_turn}


def test_live_servers_load_one_at_a_time_and_only_after_the_commit():
    fleet = Fleet()
    with fleet.sync.changing_to(Parcel.of(b"new", [])):
        fleet.sync.review()
        fleet.report("waiting", 1, 2, 3)
        assert fleet.turns() == set()
    fleet.report("loading", 1)
    assert fleet.turns() == {1}
    fleet.report("failed", 1)
    assert fleet.turns() == {1, 2}
    fleet.health[2].live = False
    fleet.sync.review()
    assert fleet.turns() == {1, 2, 3}


def test_a_rollback_waits_for_the_server_that_is_still_loading_what_it_undoes():
    fleet = Fleet()
    with fleet.sync.changing_to(Parcel.of(b"old", [])):
        pass
    fleet.report("waiting", 1, 3)
    fleet.report("loading", 2)
    assert fleet.turns() == set()
    fleet.report("in_force", 2)
    assert fleet.turns() == {1}


def test_a_server_of_an_earlier_release_never_counts_as_running_the_policys_signatures():
    fleet = Fleet()
    fleet.report(None, 1)
    assert fleet.sync.is_in_force(1)
    with fleet.sync.changing_to(Parcel.of(b"new", [])):
        pass
    fleet.report(None, 1)
    assert not fleet.sync.is_in_force(1)
    assert "upgrade it" in fleet.sync.status(1)["signatures_error"]
