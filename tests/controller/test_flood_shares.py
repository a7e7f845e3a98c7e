"""What a flood is aimed at, whether it is forged, and what it leaves to others."""

import asyncio
import random
from math import inf
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.flows import ICMP, TCP, UDP, Flow
from fanwall.headers import Reason
from fanwall.policy import parse_policy
from fanwall.policy.model import Zone
from fanwall.program.pipeline import Pipeline
from fanwall_controller.p4runtime.context import Timing
from fanwall_controller.p4runtime.traits import Traits
from fanwall_controller.sessions.keys import make_key, reply_key
from fanwall_controller.sessions.session import ESTABLISHED, Session
from fanwall_controller.slow_path.fair_queue import FairQueue
from fanwall_controller.slow_path.flood import CALM_SECONDS, Flood, max_min, share_out
from fanwall_controller.slow_path.flood_targets import Target, heaviest
from tests.controller.harness import policy

ANY = None


def flows(count, protocol, address, port):
    rng = random.Random(count)
    return [
        Flow(4, protocol, n, address or rng.getrandbits(32), 1, port or rng.getrandbits(16))
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("traffic", "targets"),
    [
        ([(200, TCP, 1, 80), (50, TCP, 2, 80)], [(TCP, 1, 80)]),
        ([(200, TCP, 1, 80), (50, TCP, 1, 25)], [(TCP, 1, 80)]),
        ([(120, TCP, 1, 80), (100, TCP, 2, 25)], [(TCP, 1, 80), (TCP, 2, 25)]),
        ([(200, UDP, 1, ANY), (50, TCP, 1, 80)], [(UDP, 1, ANY)]),
        ([(245, TCP, ANY, 80), (10, TCP, 1, 80)], [(TCP, ANY, ANY)]),
        ([(200, ICMP, 1, 8 << 8)], [(ICMP, 1, ANY)]),
        ([(15, TCP, 1, 80)], []),
    ],
)
def test_the_target_is_as_narrow_as_the_flood(traffic, targets):
    sample = [flow for part in traffic for flow in flows(*part)]
    assert heaviest(sample) == [Target(4, *target) for target in targets]


def flood(protocol, demand=inf, **fields):
    zone, target = Zone("outside", 1), Target(4, protocol)
    return Flood(1, zone, Reason.NEW_SESSION, target, 0, demand=demand, **fields)


@given(st.lists(st.integers(0, 3000) | st.just(inf), min_size=1, max_size=8))
def test_shares_waste_nothing_and_none_is_below_an_equal_one(demands):
    limits = max_min(1000, dict(enumerate(demands))).values()
    assert sum(map(min, demands, limits)) == pytest.approx(min(sum(demands), 1000))
    assert min(limits) >= 1000 / len(demands) - 1e-6


def test_traffic_that_is_alone_gets_the_whole_rate():
    alone = flood(UDP)
    assert share_out(1500, 0, [alone]) == (750, {alone: 1500})
    assert share_out(1500, 200, [alone]) == (750, {alone: 1300})


def test_many_floods_of_udp_take_no_more_from_tcp_than_one():
    syns, datagrams = flood(TCP), [flood(UDP) for _ in range(10)]
    rest, rations = share_out(1500, inf, [syns, *datagrams])
    assert (rest, rations[syns], rations[datagrams[0]]) == (500, 500, 50)


@pytest.mark.parametrize(
    ("challenged", "returned", "is_forged"),
    [(50_000, 100, True), (400, 0, True), (40, 0, False), (6000, 3000, False), (0, 3000, False)],
)
def test_a_flood_is_forged_while_many_of_its_syns_never_come_back(challenged, returned, is_forged):
    syns = flood(TCP, ration=1500)
    syns.observe(100, 7, 9, 1500)
    syns.observe(101, 7 + challenged, 9 + returned, 1500)
    assert syns.forged_until == (101 + CALM_SECONDS if is_forged else 0)


@pytest.mark.parametrize("zone", ["outside", "left"])
@pytest.mark.parametrize("target", [(4, TCP), (4, TCP, 1, 0), (6, TCP, 1 << 127), (4, 0, 0)])
def test_a_flood_is_read_back_from_its_entry(zone, target):
    parsed, pipeline = parse_policy(policy()), Pipeline.load()
    old = Flood.beginning(7, parsed.zones[zone], Reason.NEW_SESSION, Target(*target), parsed, 0)
    old.try_challenging(0)
    new = Flood.from_entry(pipeline.decode(pipeline.encode(old.entry)), parsed, 0)
    assert vars(new) == vars(old)


def test_a_pause_does_not_end_a_flood():
    datagrams = flood(UDP, ration=1500)
    for now, count in ((0, 0), (1, 5000), (2, 5000), (9, 5000), (10, 6000), (19, 6100)):
        datagrams.observe(now, 0, count, 1500)
        assert now == 0 or not datagrams.is_over(now)
    assert datagrams.is_over(10 + CALM_SECONDS)


def test_a_hold_outlasts_the_packets_that_wait_as_a_floods():
    """Otherwise a session's later packets would overtake them."""
    parsed, flow, order = parse_policy(policy()), Flow(4, UDP, 1, 2, 3, 4), []
    wan, lan = parsed.interfaces["wan"], parsed.interfaces["lan"]
    keys = make_key(wan.zone.id, 0, flow), reply_key(lan.zone.id, 0, flow)
    session = Session(keys, wan, lan, parsed.rules[0], 0, 0, ESTABLISHED)
    context = SimpleNamespace(
        options=SimpleNamespace(timing=Timing()),
        policy=parsed,
        switch=SimpleNamespace(traits=Traits()),
    )

    async def run():
        queue = FairQueue(context, lambda punt, _: order.append(punt), lambda _: [(wan.zone.id, 7)])
        while not queue.defers(Reason.NEW_SESSION, wan.id, b"first", 7):
            pass  # until its time slice is used up
        queue.defers(Reason.NEW_SESSION, wan.id, b"second", 7)
        queue.after(session, lambda: order.append("released"))
        serving = asyncio.create_task(queue.keep_serving())
        await queue.catch_up()
        serving.cancel()

    asyncio.run(run())
    assert order == [b"first", b"second", "released"]
