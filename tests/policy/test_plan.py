import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanwall.policy import PolicyError, load_policy, make_plan, matcher
from fanwall.policy.classes import Classes, Sets
from fanwall.policy.decision import matchers
from fanwall.policy.fit import table_overflows
from fanwall.policy.prefix_tables import prefix_table
from fanwall.policy.problems import Invalid
from fanwall.policy.ranges import contains, intersect, merge, prefixes, subtract
from fanwall.program.pipeline import Pipeline
from tests.policy.sample import LINK_ENTRIES, OFFICE, site

VALUES = range(64)
EVERYTHING = ((0, 63),)
runs = st.tuples(st.sampled_from(VALUES), st.sampled_from(VALUES)).map(sorted).map(tuple)
sets = st.lists(runs, max_size=4).map(merge)
thorough = settings(max_examples=150)


def spelled_out(ranges):
    return {value for first, last in ranges for value in range(first, last + 1)}


def rule_entries(policy, now=None):
    return [each for each in make_plan(policy, 0, now).policy_entries if each.table == "rules"]


@thorough
@given(sets, sets)
def test_ranges_behave_as_sets(one, other):
    assert spelled_out(subtract(one, other)) == spelled_out(one) - spelled_out(other)
    assert spelled_out(intersect(one, other)) == spelled_out(one) & spelled_out(other)
    assert {value for value in VALUES if contains(one, value)} == spelled_out(one)


@thorough
@given(st.lists(sets, min_size=1, max_size=24), st.sampled_from((6, 7, 9, 16)))
def test_a_cover_matches_just_the_values_in_its_sets(family, width):
    known = Sets(EVERYTHING)
    conditions = [known.require(ranges) for ranges in family]
    classes = Classes(known, width, "value")
    for ranges, condition in zip(family, conditions, strict=True):
        for also, more in ((EVERYTHING, ()), (family[0], conditions[0])):
            cover = classes.cover(condition + more)
            matched = {v for v in VALUES if any(classes.code(v) & m == c for c, m in cover)}
            assert matched == spelled_out(intersect(ranges, also))
    assert max(map(classes.code, VALUES)) < 1 << width


@thorough
@given(st.lists(sets, max_size=6))
def test_a_prefix_table_gives_every_number_its_value(family):
    def value_at(number):
        return [contains(ranges, number) for ranges in family]

    candidates = [prefix for ranges in family for run in ranges for prefix in prefixes(*run, 6)]
    table = sorted(prefix_table(candidates, 6, value_at), key=lambda row: -row[0][1])
    for number in VALUES:
        matches = (value for (first, length), value in table if (first ^ number) >> 6 - length == 0)
        assert next(matches) == value_at(number)


def test_a_plan_depends_on_the_policy_alone():
    assert make_plan(load_policy(OFFICE)) == make_plan(load_policy(OFFICE))


def test_generations_share_no_entry_and_no_counter_but_the_default():
    old, new = (make_plan(load_policy(OFFICE), generation) for generation in (0, 1))
    assert not {each[:2] for each in old.policy_entries} & {each[:2] for each in new.policy_entries}
    assert set(old.counters.values()) & set(new.counters.values()) == {0}


def test_a_schedule_changes_only_its_own_rule():
    policy = site("""
        schedules: {early: {hours: 00:00-01:00, timezone: UTC}}
        rules: [{source: 10.0.1.7, schedule: early, action: allow}, {action: deny}]
    """)
    during, after = (set(make_plan(policy, 0, now).entries) for now in (0, 3600))
    assert after < during and [each.table for each in during - after] == ["rules"]


def test_large_groups_and_nested_networks_take_one_entry_a_rule():
    hosts = ", ".join(f"10.0.1.{n}" for n in range(2, 250, 2))
    rules = [
        f"  - {{source: 10.0.0.0/{n}, destination: hosts, action: allow}}"
        for n in range(30, 20, -1)
    ]
    assert (
        len(rule_entries(site("\n".join([f"addresses: {{hosts: [{hosts}]}}", "rules:", *rules]))))
        == 10 + LINK_ENTRIES
    )


def test_negations_do_not_multiply_each_other():
    rules = [
        f"  - {{source: not 10.{n}.0.0/16, service: tcp/{n}, action: deny}}" for n in range(1, 201)
    ]
    assert len(rule_entries(site("\n".join(["rules:", *rules])))) <= 200 * 8


def test_too_many_source_ports_are_refused_by_name():
    rules = [f"  - {{source_port: {port}, action: allow}}" for port in range(1, 300)]
    with pytest.raises(PolicyError, match="300 kinds of source port"):
        make_plan(site("\n".join(["rules:", *rules])))


def tangled(rules, members):
    chance = random.Random(1)

    def some(form):
        return ", ".join(form.format(n) for n in chance.sample(range(2, 250, 2), members))

    lines = [
        f"  - {{source: [{some('10.0.1.{}')}], destination: [{some('10.0.2.{}')}], "
        f"service: [{some('tcp/{}')}], action: allow}}"
        for _ in range(rules)
    ]
    return site("\n".join(["rules:", *lines]))


def test_a_misfit_names_the_costliest_rule():
    policy = tangled(60, 8)
    (problem,) = table_overflows(policy, make_plan(policy), Pipeline.load("standard"))
    assert f'("rule-{problem.line - 1}" takes the most' in problem.cause


def test_a_policy_that_would_explode_is_refused():
    with pytest.raises(PolicyError, match="past 500,000 entries"):
        make_plan(tangled(100, 60))


def test_the_matcher_refuses_to_outgrow_its_memory(monkeypatch):
    monkeypatch.setattr(matcher, "MAX_AXIS_BYTES", 1000)
    with pytest.raises(Invalid, match="too many different groups overlap"):
        matchers(tangled(100, 8))
