"""The controller's decisions, without a switch."""

import sqlite3
from collections import Counter
from ipaddress import ip_network
from itertools import chain
from pathlib import Path

import hpack
import pytest
from finsy.proto import p4r
from hypothesis import given
from hypothesis import strategies as st

from fanwall.errors import FanwallError
from fanwall.flows import ADDRESS_BITS, ICMP, TCP, UDP, Flow
from fanwall.headers import SHIM
from fanwall.policy import make_plan, parse_policy
from fanwall.policy.decision import SourceChoice
from fanwall.policy.model import SourceNatKind
from fanwall.program.entries import Entry
from fanwall.program.pipeline import DELETE, INSERT, Pipeline
from fanwall.rpc import headers
from fanwall_controller.config.manual_blocks import ManualBlocks
from fanwall_controller.config.store import Revision, Store
from fanwall_controller.inspection.homes_and_helpers import BUCKETS, Dispatch, apportion
from fanwall_controller.p4runtime.endpoint import make_endpoint
from fanwall_controller.sessions.columns import cells_in, rows_in
from fanwall_controller.sessions.hold_down import HOLD_DOWN_SECONDS, MOST_IN_A_PERIOD, HoldDown
from fanwall_controller.sessions.keys import flow_in, make_key, vlan_in
from fanwall_controller.sessions.nat import DEFAULT_PORTS, Mappings
from fanwall_controller.sessions.recovery import Recovery
from fanwall_controller.sessions.rows import EGRESS_KEYS, rows_of
from fanwall_controller.sessions.session import Session, State, Traffic, Views, keys_of
from tests.controller.harness import policy

PIPELINE = Pipeline.load()
POLICY = parse_policy(policy())
weights = st.dictionaries(st.integers(1, 32), st.integers(1, 10**6), min_size=1)


def session_of(views, slot=0, epoch=1):
    lan, wan = POLICY.interfaces["lan"], POLICY.interfaces["wan"]
    return Session(
        keys_of(lan, wan, 0, views), lan, wan, POLICY.rules[-1], 0, 0, State.OPENING, slot, epoch
    )


def translated_session(slot, port=40000, epoch=1):
    flow = Flow(4, TCP, 0x0A000002, 0xC633640A, port, 443)
    return session_of(Views(flow, flow, flow._replace(source=0xC0000201)), slot, epoch)


def entries_of(session):
    return [shape.entry(values) for rows in rows_of(session) for shape, values in rows]


def in_reading_order(session):
    matches, egress, destinations = rows_of(session)
    return egress + destinations + matches


@given(st.integers(0, 65535), st.integers(0, 65535), st.integers(1, 65535))
def test_ready_made_updates_say_what_the_entry_says(slot, port, epoch):
    for entry in entries_of(translated_session(slot, port, epoch)):
        (update,) = p4r.WriteRequest.FromString(PIPELINE.update(INSERT, entry)).updates
        assert update.entity.table_entry == PIPELINE.encode(entry)
        assert PIPELINE.decode(update.entity.table_entry) == entry
    for shape, values in chain(*rows_of(translated_session(slot, port, epoch))):
        for kind in (INSERT, DELETE):
            (fast,) = PIPELINE.row_updates(kind, [(shape, values)])
            assert fast == PIPELINE.update(kind, shape.entry(values))


@pytest.mark.parametrize("backwards", [False, True])
def test_rows_are_read_back_whatever_the_order_of_their_fields(backwards):
    sessions = [translated_session(slot, port=slot) for slot in (0, 7, 300)]
    rows = [row for session in sessions for row in in_reading_order(session)]
    for table in ("egress_sessions", "destination_nat", "sessions4", "sessions6"):
        written = [row for row in rows if row[0].table == table]
        entries = [shape.entry(values) for shape, values in written]
        if backwards:
            entries = [e._replace(match=e.match[::-1], params=e.params[::-1]) for e in entries]
        entities = [p4r.Entity(table_entry=PIPELINE.encode(entry)) for entry in entries]
        response = p4r.ReadResponse(entities=entities).SerializeToString()
        assert list(rows_in(PIPELINE, table, response)) == written


@pytest.mark.parametrize(("protocol", "port"), [(TCP, 8080), (UDP, 8080), (ICMP, 0x800), (47, 0)])
def test_a_sessions_service_is_the_one_after_destination_nat(protocol, port):
    inside = Flow(4, protocol, 1, 3, 4000 if port else 0, port)
    arrives = inside._replace(destination=2, destination_port=80 if port == 8080 else port)
    assert session_of(Views(arrives, inside, inside)).service == (protocol, port)


def test_only_growing_counters_are_activity():
    session = translated_session(1)
    session.count(0, 2, 2**40, now=10)
    assert not session.is_answered
    session.count(1, 1, 60, now=20)
    session.count(0, 1, 2**39, now=30)  # an older read
    session.count(1, 1, 60, now=40)
    assert (session.traffic, session.last_active) == (Traffic(2, 2**40, 1, 60), 20)
    assert session.is_answered


@pytest.mark.parametrize("ended", [0, 1, HOLD_DOWN_SECONDS - 1])
def test_a_port_is_held_down_for_a_whole_time_wait_and_not_for_ever(ended):
    hold_down, old, new = HoldDown(), 1 << 16 | 5000, 2 << 16 | 5000
    hold_down.add(b"earlier", old, 0)
    hold_down.add(b"key", old, ended)
    assert not hold_down.is_held_down(b"key", old, ended)
    assert hold_down.is_held_down(b"key", new, ended + HOLD_DOWN_SECONDS)
    assert not hold_down.is_held_down(b"key", new, ended + 2 * HOLD_DOWN_SECONDS)


def test_held_down_ports_are_bounded():
    hold_down, old, new = HoldDown(), 1 << 16 | 5000, 2 << 16 | 5000
    for key in range(2 * MOST_IN_A_PERIOD + 1):
        hold_down.add(key, old, 0)
    assert [hold_down.is_held_down(key, new, 0) for key in (0, MOST_IN_A_PERIOD)] == [False, True]


@pytest.mark.parametrize("priority", [1, 37, 127, 128, 16384])
def test_ready_made_updates_hold_masks_and_priorities(priority):
    for entry in make_plan(POLICY).entries:
        entry = entry._replace(priority=priority) if entry.priority else entry
        [update] = p4r.WriteRequest.FromString(PIPELINE.update(INSERT, entry)).updates
        assert update.type == INSERT
        # Compared as values, since a template pads one of three bytes to four.
        plain = PIPELINE.decode(PIPELINE.encode(entry))
        assert PIPELINE.decode(update.entity.table_entry) == plain
        assert plain.priority == entry.priority


@pytest.mark.parametrize("prefix", [(0, 0), (0x25000000, 8), (0xC0000225, 32)])
def test_ready_made_prefixes_say_what_the_entry_says(prefix):
    entry = Entry("blocked_sources4", (("address", prefix),), "block_source")
    for kind in (INSERT, DELETE):
        fast = PIPELINE.prefix_updates(kind, entry.table, entry.action, [prefix])
        assert list(fast) == [PIPELINE.update(kind, entry)]


@given(st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 3, 4, 5]), min_size=30, max_size=60))
def test_remembered_headers_follow_the_table_as_it_changes(choices):
    encoder, ours, plain = headers.Encoder(), headers.Decoder(), hpack.Decoder()
    for choice in choices:
        fields = [(b":path", b"/%d" % choice), (b"note", b"%d" % choice * 300 * choice)]
        block = encoder.encode(fields)
        assert ours.decode(block, raw=True) == plain.decode(block, raw=True) == fields


def test_a_layout_packs_as_its_header_does():
    values = {"kind": 3, "slot": 0x01020304, "session_flags": 0x0506, "interface": 7}
    assert SHIM.layout(*values).pack(*values.values()) == SHIM.pack(**values)


@pytest.mark.parametrize("slot", [0, 0x25, 0xFFFFF])
def test_ready_made_updates_hold_the_wider_slots_of_the_large_profile(slot):
    pipeline, flow = Pipeline.load("large"), Flow(6, UDP, 2**127 + 0x25, 7, 1, 2)
    for session in (translated_session(slot), session_of(Views(flow, flow, flow), slot)):
        updates = b"".join(pipeline.row_updates(INSERT, chain(*rows_of(session))))
        written = (each.entity.table_entry for each in p4r.WriteRequest.FromString(updates).updates)
        assert list(map(pipeline.decode, written)) == entries_of(session)


def test_blocks_are_stored_as_python_writes_them(tmp_path):
    networks = [ip_network(text) for text in ("192.0.2.0/25", "::ffff:1.2.3.4", "2001:db8::/32")]
    blocks = {(each.version, int(each.network_address), each.prefixlen) for each in networks}
    Store(tmp_path).change_blocks(ManualBlocks(set(), {}), ManualBlocks(blocks, {}))
    with sqlite3.connect(tmp_path / "state.sqlite3") as database:
        assert set(database.execute("SELECT * FROM blocks")) == {(str(n),) for n in networks}
    assert Store(tmp_path).blocks() == blocks


def test_senders_share_a_port_only_once_nearly_all_are_taken():
    mappings, choice = Mappings(), SourceChoice(SourceNatKind.MASQUERADE, ((9, 9),), None, 0)
    outsides = []
    for sender in range(70_000):
        inside = Flow(4, UDP, 100 + sender, sender, 5000, 53)
        outsides.append(mappings.choose(inside, choice, lambda flow: True))
        outside = outsides[-1]
        mappings.hold(*inside[1:3], inside.source_port, outside.source, outside.source_port)
    # While a fifth are free, 128 draws all miss them with a chance of 4 in 10**13.
    ports = DEFAULT_PORTS[1] - DEFAULT_PORTS[0] + 1
    roomy = ports * 4 // 5
    assert len({flow.source_port for flow in outsides[:roomy]}) == roomy
    # The search goes on until only one in 32 is free. Up to there it fails under 2 times in 100,
    # and over 10 in 100 of the senders are to spare.
    assert len({flow.source_port for flow in outsides}) >= ports * 31 // 32
    for outside in outsides:
        mappings.release(outside.protocol, outside.source, outside.source_port)
    assert vars(mappings) == vars(Mappings())


@given(st.sampled_from([4, 6]), st.data())
def test_a_key_keeps_every_field(version, data):
    widths = (8, ADDRESS_BITS[version], ADDRESS_BITS[version], 16, 16, 6, 12)
    *fields, zone, vlan = (data.draw(st.integers(0, 2**width - 1)) for width in widths)
    key = make_key(zone, vlan, Flow(version, *fields))
    assert (flow_in(key), vlan_in(key)) == ((version, *fields), vlan)
    assert key != make_key(zone ^ 32, vlan, Flow(version, *fields))


@given(st.sets(st.integers(0, 4), min_size=1))
def test_a_half_written_session_is_cleared_and_a_whole_one_adopted(missing):
    whole, torn = translated_session(1), translated_session(2, port=40001)
    rest = [row for n, row in enumerate(in_reading_order(torn)) if n not in missing]
    recovery = Recovery(POLICY)
    recovery.add(in_reading_order(whole) + rest)
    assert [(found.slot, found.client) for found in recovery.sessions] == [(1, whole.client)]
    assert recovery.strays == rest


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
    old = Counter(map(dispatch.home_bucket, flows))
    dispatch.place_homes({1, 2}, {1, 2}, old)
    assert {dispatch.homes[home_bucket] for home_bucket in old} == {1}
    new = Counter(dispatch.homes[dispatch.home_bucket(flow)] for flow in flows)
    assert 800 < new[2] < 1200
    dispatch.place_homes({2}, {2}, old)
    assert {dispatch.homes[home_bucket] for home_bucket in old} == {2}


def test_a_store_from_a_later_release_is_refused(tmp_path):
    Store(tmp_path).add_revision(Revision(0, 1, "start", Path("a.yaml"), "text", {}))
    assert Store(tmp_path).revision(1).text == "text"
    with sqlite3.connect(tmp_path / "state.sqlite3") as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(FanwallError, match="later release"):
        Store(tmp_path)


@pytest.mark.parametrize(
    ("address", "cause"),
    [("192.0.2.1:9559", "--clear-text"), ("switch", "not HOST:PORT"), ("[::1]:x", "not HOST:PORT")],
)
def test_an_unsafe_or_mistyped_switch_address_is_refused(address, cause):
    with pytest.raises(FanwallError, match=cause):
        make_endpoint(address, 1, (None, None, None), clear_text=False)


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 1 << 40])] * 2)))
def test_counts_stay_with_their_entries_though_protobuf_omits_zeros(counts):
    response = p4r.ReadResponse()
    for slot, (packets, octets) in enumerate(counts):
        cell = response.entities.add().direct_counter_entry
        cell.table_entry.CopyFrom(PIPELINE.encode(EGRESS_KEYS.entry((slot, 7, 1))))
        cell.data.CopyFrom(p4r.CounterData(packet_count=packets, byte_count=octets))
    assert list(cells_in(PIPELINE, response.SerializeToString())) == [
        ((slot, 7, 1), *pair) for slot, pair in enumerate(counts) if any(pair)
    ]
