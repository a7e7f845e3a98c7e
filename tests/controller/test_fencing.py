"""Which helpers the switch accepts, what the servers are told, and in which order."""

import asyncio
from itertools import groupby

import pytest

from fanwall.headers import Kind
from fanwall_controller.inspection.liveness import LEAST_ROUNDS
from fanwall_controller.p4runtime.installed import Installed
from tests.controller.cluster import Cluster, FakeSwitch, Roster

ALL = {1, 2, 3}
STALL = 5  # rounds of silence


@pytest.fixture
def cluster():
    with asyncio.Runner() as runner:
        yield Cluster(runner.run)


def steps(log):
    """The log in words, without repeats."""
    return [step for step, _ in groupby("rosters" if isinstance(e, Roster) else e for e in log)]


def freeze(cluster, server_id, rounds=STALL):
    cluster.frozen.add(server_id)
    cluster.rounds(rounds)


def test_working_servers_cause_no_writes_and_no_rosters(cluster):
    cluster.rounds(20)
    assert cluster.trusted == cluster.helpers == cluster.homes == ALL
    assert cluster.switch.log == []


def test_a_silent_server_is_fenced_long_before_its_sessions_move(cluster):
    freeze(cluster, 2, STALL - 2)
    assert cluster.trusted == ALL
    cluster.rounds(1)
    assert cluster.trusted == cluster.helpers == cluster.rosters(1)[-1].trusted == {1, 3}
    assert cluster.homes == ALL
    assert cluster.switch.accepts(12, Kind.ORDER)
    cluster.rounds(LEAST_ROUNDS - STALL + 1)
    assert cluster.homes == {1, 3}
    assert not cluster.switch.accepts(12, Kind.ORDER)
    assert cluster.context.events["helper_fenced"] == 1


def test_a_helper_that_often_pauses_gets_more_time_but_under_a_second(cluster):
    freeze(cluster, 2, 6)
    cluster.frozen.clear()
    cluster.rounds(2)
    freeze(cluster, 2, 6)
    assert cluster.trusted == ALL
    cluster.rounds(1)
    assert cluster.trusted == {1, 3}


def test_homes_give_up_a_helper_only_once_the_switch_refuses_it(cluster):
    cluster.switch.before_write = lambda _: cluster.servers._rosters.send_all()
    freeze(cluster, 2)
    log = cluster.switch.log
    refused = log.index("signals")
    assert {2 in each.trusted for each in log[:refused] if isinstance(each, Roster)} == {True}
    assert cluster.rosters(1)[-1].trusted == {1, 3}


def test_an_agent_that_exits_is_refused_before_anyone_takes_its_work(cluster):
    cluster.agents[2] |= {"server": 0, "ready": 0}
    cluster.beat(2)
    cluster.switch.log.clear()
    cluster.apply()
    order = ["signals", "home_buckets", "rosters", "helper_buckets", "rosters"]
    assert steps(cluster.switch.log) == order
    assert cluster.trusted == cluster.helpers == cluster.homes == {1, 3}


def test_a_helper_learns_its_new_term_only_after_its_stripes_have_moved(cluster):
    old = cluster.agents[2]["helper_term"]
    freeze(cluster, 2, STALL - 2)
    cluster.switch.before_write = lambda _: cluster.beat(2)  # it wakes while it is being fenced
    cluster.rounds(1)
    assert cluster.trusted == cluster.helpers == {1, 3}
    assert {roster.helper_term for roster in cluster.rosters(2)} == {old}
    cluster.beat(2)
    assert cluster.rosters(2)[-1].helper_term == old + 1


def test_a_fenced_helper_returns_only_once_it_has_discarded_its_stripes(cluster):
    freeze(cluster, 2)
    for _ in range(3):  # its roster is lost each time
        cluster.beat(2)
        cluster.apply()
        assert cluster.trusted == cluster.helpers == {1, 3}
    cluster.frozen.clear()
    cluster.rounds(1)
    assert cluster.trusted == cluster.helpers == ALL


def test_homes_know_of_a_helper_before_it_gets_a_stripe(cluster):
    freeze(cluster, 2)
    cluster.agents[2]["helper_term"] += 1
    cluster.beat(2)
    cluster.switch.log.clear()
    cluster.apply()
    order = ["signals", "rosters", "barrier", "helper_buckets", "rosters"]
    assert steps(cluster.switch.log) == order
    told = cluster.switch.log[: cluster.switch.log.index("barrier")][-3:]
    assert [(roster.to, roster.trusted) for roster in told] == [(1, ALL), (2, ALL), (3, ALL)]


def test_a_helpers_term_wraps(cluster):
    cluster.agents[2]["helper_term"] = 255
    cluster.start_controller()
    cluster.rounds(1)
    freeze(cluster, 2)
    cluster.frozen.clear()
    cluster.rounds(2)
    assert (cluster.agents[2]["helper_term"], cluster.trusted) == (0, ALL)


def test_an_agent_that_restarts_between_two_heartbeats_is_fenced_and_returns(cluster):
    cluster.start_agent(2)
    cluster.beat(2)
    cluster.apply()
    assert cluster.rosters(1)[-1].trusted == {1, 3}
    cluster.rounds(3)
    assert cluster.trusted == cluster.helpers == cluster.homes == ALL


@pytest.mark.parametrize("change", [{"ready": 0}, {"digest": 0}, {"digest": 8}])
def test_a_helper_that_cannot_filter_gets_no_stripes_but_may_release_its_own(cluster, change):
    cluster.agents[2] |= change
    cluster.rounds(3)
    assert (cluster.trusted, cluster.helpers) == (ALL, {1, 3})


@pytest.mark.parametrize("emptied", [False, True])
def test_a_drained_helper_gets_no_stripes_but_may_release_its_own(cluster, emptied):
    term = cluster.agents[2]["helper_term"]
    cluster.drained["b"] = emptied
    cluster.rounds(3)
    assert (cluster.trusted, cluster.helpers) == (ALL, {1, 3})
    assert cluster.agents[2]["helper_term"] == term


def test_a_drained_server_is_no_last_resort_until_it_has_discarded_its_queues(cluster):
    cluster.drained["a"] = True
    cluster.apply()
    cluster.drained.update(b=True, c=True)
    cluster.apply()
    assert cluster.homes == {2, 3}
    assert not cluster.switch.accepts(11, Kind.RELEASE)


def test_a_new_controller_disturbs_no_working_helper(cluster):
    before = {server_id: dict(agent) for server_id, agent in cluster.agents.items()}
    cluster.start_controller()
    cluster.rounds(3)
    cluster.servers._rosters.send_all()
    cluster.rounds(1)
    assert steps(cluster.switch.log) == ["rosters"]
    assert [roster.trusted for roster in cluster.rosters()] == [ALL] * 3
    assert cluster.agents == before


def test_a_new_controller_fences_a_helper_whose_worker_had_stalled(cluster):
    cluster.agents[2]["stalled"] = 1
    cluster.start_controller()
    cluster.rounds(3)
    assert cluster.trusted == ALL - {2}
    cluster.agents[2]["stalled"] = 0
    cluster.rounds(3)
    assert cluster.trusted == ALL


def test_a_new_controller_makes_a_fenced_helper_discard_its_stripes(cluster):
    old = cluster.agents[2]["helper_term"]
    freeze(cluster, 2)
    cluster.start_controller()
    cluster.frozen.clear()
    cluster.rounds(1)
    assert cluster.trusted == {1, 3}
    cluster.rounds(1)
    assert (cluster.trusted, cluster.agents[2]["helper_term"]) == (ALL, old + 1)


def test_a_new_controller_fences_a_helper_that_it_never_hears(cluster):
    cluster.start_controller()
    freeze(cluster, 2)
    assert cluster.trusted == cluster.helpers == cluster.rosters(1)[-1].trusted == {1, 3}


def test_a_server_that_a_commit_adds_helps_once_it_is_heard(cluster):
    cluster.run(cluster.commit({"a": 11, "b": 12, "c": 13, "d": 14}))
    assert not cluster.switch.accepts(14, Kind.RECORDS)
    cluster.start_agent(4)
    cluster.rounds(2)
    assert cluster.trusted == cluster.helpers == cluster.rosters(1)[-1].trusted == {1, 2, 3, 4}


def test_after_a_restart_of_the_switch_every_helper_discards_its_stripes(cluster):
    """Tags start again from 1, so a stripe from before could be taken for a new one."""
    old = {server_id: dict(agent) for server_id, agent in cluster.agents.items()}
    saved = cluster.servers.placement.entries
    cluster.switch = FakeSwitch()
    cluster.run(Installed(cluster.switch, ()).become(saved))
    cluster.start_controller(grace=10)
    assert (cluster.trusted, cluster.homes) == (set(), ALL)
    freeze(cluster, 3, 2)  # its link is not up yet, and no home may wait for its answer
    assert cluster.trusted == cluster.helpers == cluster.rosters(1)[-1].trusted == {1, 2}
    assert cluster.homes == ALL
    for server_id in (1, 2):
        assert cluster.agents[server_id]["helper_term"] == old[server_id]["helper_term"] + 1
        assert cluster.agents[server_id]["term"] == old[server_id]["term"]


@pytest.mark.parametrize("ports", [{"a": 11, "c": 13}, {"a": 11, "b": 20, "c": 13}])
def test_homes_give_up_a_removed_helper_as_soon_as_the_switch_refuses_it(cluster, ports):
    cluster.drained["b"] = True  # so that the commit moves no bucket
    cluster.rounds(2)
    cluster.switch.log.clear()

    def send_a_periodic_roster(table):
        if table == "signals" and cluster.switch.accepts(12, Kind.HELPER_RELEASE):
            cluster.servers._rosters.send(3)

    cluster.switch.before_write = send_a_periodic_roster
    cluster.run(cluster.commit(ports))
    assert cluster.trusted == {1, 3}
    assert cluster.rosters(3)[0].trusted == ALL
    assert [roster.trusted for roster in cluster.rosters(1)] == [{1, 3}]


def test_a_commit_that_overlaps_a_placement_trusts_no_unheard_server(cluster):
    async def overlap():
        async with cluster.table.writing:
            cluster.drained["c"] = False
            placing = asyncio.create_task(cluster.servers.placement.apply())
            committing = asyncio.create_task(cluster.commit({"a": 11, "b": 20, "c": 13}))
            for _ in range(20):  # enough turns of the loop for both to get as far as they can
                await asyncio.sleep(0)
        await asyncio.gather(placing, committing)

    cluster.run(overlap())
    assert not cluster.switch.accepts(20, Kind.HELPER_RELEASE)
    assert cluster.rosters(1)[-1].trusted == {1, 3}


def test_a_change_of_helpers_is_repeated_in_case_a_roster_is_lost(cluster):
    freeze(cluster, 2, STALL - 1)
    cluster.switch.log.clear()
    cluster.rounds(4)
    assert [roster.trusted for roster in cluster.rosters(1)] == [{1, 3}] * 2


def test_a_new_server_is_heard_at_once_though_a_placement_ran_during_its_commit(cluster):
    committing = cluster.commit({"a": 11, "b": 12, "c": 13, "d": 14})
    cluster.apply()  # it sees the new policy, but still the old servers
    cluster.run(committing)
    assert cluster.switch.accepts(14, Kind.HEARTBEAT)
