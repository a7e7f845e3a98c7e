"""The controller's decisions, without a switch."""

import sqlite3
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
from finsy.proto import p4r
from hypothesis import given, settings
from hypothesis import strategies as st

from fanwall.dispatch import BUCKETS, Dispatch, apportion
from fanwall.endpoint import make_endpoint
from fanwall.errors import FanwallError
from fanwall.pipeline import DELETE, INSERT, Pipeline
from fanwall.policy import parse_policy
from fanwall.policy.model import ADDRESS_BITS, TCP, Flow
from fanwall.sessions.keys import flow_in, make_key, vlan_in
from fanwall.sessions.review import recover
from fanwall.sessions.rows import entries_of, rows_of
from fanwall.sessions.session import Session, State, Views
from fanwall.store import Revision, Store
from tests.controller.wall import policy

seeded = settings(derandomize=True, deadline=None, database=None)
PIPELINE = Pipeline.load()
POLICY = parse_policy(policy())
weights = st.dictionaries(st.integers(1, 32), st.integers(1, 10**6), min_size=1)


def translated_session(slot, port=40000, epoch=1):
    flow = Flow(4, TCP, 0x0A000002, 0xC633640A, port, 443)
    views = Views(flow, flow, flow._replace(source=0xC0000201))
    lan, wan = POLICY.interfaces["lan"], POLICY.interfaces["wan"]
    return Session(lan, wan, 0, views, POLICY.rules[-1], 0, 0, State.OPENING, slot, epoch)


@seeded
@given(st.integers(0, 65535), st.integers(0, 65535), st.integers(1, 65535))
def test_ready_made_updates_say_what_the_entry_says(slot, port, epoch):
    for entry in entries_of(translated_session(slot, port, epoch)):
        (update,) = p4r.WriteRequest.FromString(PIPELINE.update(INSERT, entry)).updates
        assert update.entity.table_entry == PIPELINE.encode(entry)
        assert PIPELINE.decode(update.entity.table_entry) == entry
    for shape, values in chain(*rows_of(translated_session(slot, port, epoch))):
        for kind in (INSERT, DELETE):
            fast = PIPELINE.row_update(kind, shape, values)
            assert fast == PIPELINE.update(kind, shape.entry(values))


@seeded
@given(st.sampled_from([4, 6]), st.data())
def test_a_key_keeps_every_field(version, data):
    widths = (8, ADDRESS_BITS[version], ADDRESS_BITS[version], 16, 16, 6, 12)
    *fields, zone, vlan = (data.draw(st.integers(0, 2**width - 1)) for width in widths)
    key = make_key(zone, vlan, Flow(version, *fields))
    assert (flow_in(key), vlan_in(key)) == ((version, *fields), vlan)
    assert key != make_key(zone ^ 32, vlan, Flow(version, *fields))


@seeded
@given(st.sets(st.integers(0, 4), min_size=1))
def test_a_half_written_session_is_cleared_and_a_whole_one_adopted(missing):
    whole, torn = translated_session(1), translated_session(2, port=40001)
    rest = [entry for n, entry in enumerate(entries_of(torn)) if n not in missing]
    sessions, strays = recover(POLICY, entries_of(whole) + rest)
    assert [(session.slot, session.client) for session in sessions] == [(1, whole.client)]
    assert set(strays) == set(rest)


@seeded
@given(weights, weights)
def test_buckets_follow_weights_and_move_no_more_than_they_must(first, second):
    before = apportion([0] * BUCKETS, first)
    after = apportion(before, second)
    had, has = Counter(before), Counter(after)
    assert has.keys() == second.keys()
    for server, weight in second.items():
        assert abs(has[server] - BUCKETS * weight / sum(second.values())) <= len(second)
    assert sum(a != b for a, b in zip(before, after, strict=True)) == (has - had).total()


def test_sessions_stay_home_when_a_server_joins_and_move_when_theirs_dies():
    dispatch = Dispatch()
    flows = [Flow(4, TCP, source, 99) for source in range(1000, 3000)]
    dispatch.place_homes({1}, {1}, {})
    old = Counter(map(dispatch.lane, flows))
    dispatch.place_homes({1, 2}, {1, 2}, old)
    assert {dispatch.homes[lane] for lane in old} == {1}
    new = Counter(dispatch.homes[dispatch.lane(flow)] for flow in flows)
    assert 800 < new[2] < 1200
    dispatch.place_homes({2}, {2}, old)
    assert {dispatch.homes[lane] for lane in old} == {2}


def test_a_store_from_a_later_release_is_refused(tmp_path):
    Store(tmp_path).add_revision(Revision(0, 1, "start", Path("a.yaml"), "text", {}))
    assert Store(tmp_path).revision(1).text == "text"
    with sqlite3.connect(tmp_path / "state.sqlite3") as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(FanwallError, match="later release"):
        Store(tmp_path)


@pytest.mark.parametrize(
    ("address", "cause"),
    [("192.0.2.1:9559", "--clear-text"), ("switch", "not HOST:PORT"), ("[::1]:x", "not HOST:PORT")],
)
def test_an_unsafe_or_mistyped_switch_address_is_refused(address, cause):
    with pytest.raises(FanwallError, match=cause):
        make_endpoint(address, 1, (None, None, None), clear_text=False)
