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
from fanwall.site import MAX_SITE_BYTES, Report, Site
from fanwall.transfer import Parcel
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
