"""The real agent as a helper. The test plays the home."""

import time
from contextlib import contextmanager

import pytest

from fanwall.headers import CONSTANTS, MACS, Kind
from tests.agent.bed import MTU
from tests.agent.peer import OTHER, SERVER, STRIPE, VERDICTS, described, places, segment_fields
from tests.agent.talk import ACK, CLIENT, FILLER, FIN, Tcp, Udp

SPREAD, UNFILTERED = CONSTANTS["SESSION_SPREAD"], CONSTANTS["SESSION_UNFILTERED"]
BUFFERS = 16384  # of one worker, as main.c has it
LEASE_SECONDS = 10


@pytest.fixture
def home(bed):
    yield bed.other
    bed.fence()  # so that no later test finds these packets


@contextmanager
def counting(bed):
    """As `Bed.counting`, which alone would not wait for a helper to finish its work."""

    def await_fresh_heartbeat():
        workers = len(bed.other.flush())
        # The first worker sends the others' counters with its own, so theirs are a beat behind.
        for _ in range(1 if workers == 1 else 3):
            beat = bed.heartbeat
            bed.until(lambda beat=beat: bed.heartbeat is not beat)

    if bed.heartbeat["carrying"]:
        await_fresh_heartbeat()
    with bed.counting() as gained:
        yield gained
        await_fresh_heartbeat()


def spreading(bed, kind=Tcp, flags=0, **options):
    """A session of the other home. Its next tag starts the last stripe before the tags wrap."""
    talk = kind(bed, **options)
    talk.slot.session_flags, talk.slot.tag = SPREAD | flags, 2**32 - STRIPE - 1
    return talk


def send(talk, *payloads, **fields):
    return [talk.send(CLIENT, payload, home=OTHER, **fields) for payload in payloads]


def held(talk, packets):
    """The tags of that many clean packets, once the helper has sent their records."""
    tags = send(talk, *[FILLER[:100]] * packets)
    talk.bed.other.wait_for_records(talk.slot, tags)
    return tags


def left(talk):
    talk.bed.other.flush()
    released = [(shim["tag"], frame) for shim, frame in talk.slot.released]
    assert set(released) <= set(talk.slot.sent)
    return [tag for tag, _ in released]


def forwarded(talk, count):
    """The tag and the verdict of each FORWARD, which must carry its packet unchanged."""
    messages, sent = talk.bed.other.wait(talk.slot, Kind.FORWARD, count), dict(talk.slot.sent)
    assert all(each["rest"] == sent[each["tag"]][MACS:] for each in messages)
    names = {value: name for name, value in VERDICTS.items()}
    return {each["tag"]: names[each["verdict"]] for each in messages}


@pytest.mark.parametrize("kind", [{}, {"version": 6, "vlan": 7, "timestamps": False}], ids=str)
def test_a_record_has_what_the_home_needs_and_nothing_leaves_without_an_order(bed, home, kind):
    talk = spreading(bed, **kind)
    with counting(bed) as gained:
        data, ack = talk.exchange(1, FILLER, home=OTHER), talk.slot.tag
        records = home.wait_for_records(talk.slot, [data, ack])
    frames = dict(talk.slot.sent)
    assert records == {
        data: segment_fields(frames[data]) | {"place": 0, "pad": 0, "clean": 1, "reply": 1},
        ack: segment_fields(frames[ack]) | {"place": 1, "pad": 0, "clean": 0, "reply": 0},
    }
    expected = described(talk) | {"digest": bed.heartbeat["digest"], "session_flags": SPREAD}
    expected |= {"home": OTHER, "helper": SERVER, "epoch": talk.slot.epoch}
    for message in home.got(talk.slot, Kind.RECORDS):
        assert {name: message[name] for name in expected} == expected
    assert [gained[name] for name in ("carried", "carrying", "helped", "received")] == [2, 2, 1, 0]
    assert left(talk) == []


def test_costly_rules_do_not_keep_a_helper_from_its_messages_for_a_whole_stripe(bed, home):
    """Records go out between slices, which is also when a helper takes its orders."""
    costly = 'content:"SLOW"; pcre:"/(?:ab|a){500}[cd]/"'
    bed.add_rule(f"alert udp any any -> any 83 ({costly}; sid:96;)", bed.settle)
    talk = spreading(bed, Udp, port=83)
    with bed.frozen("agents"):
        tags = send(talk, *[b"SLOW" + b"a" * 1400] * (2 * STRIPE))
    home.wait_for_records(talk.slot, tags)
    assert len(home.got(talk.slot, Kind.RECORDS)) > 2


def test_suspect_and_odd_packets_go_home_whole(bed, home):
    talk = spreading(bed)
    with counting(bed) as gained:
        first, watched, lone = send(talk, FILLER, b"WATCH", b"LONE")
        [slow] = send(talk, FILLER, slow=1)
        damaged = talk.dispatch(CLIENT, talk.segment(CLIENT, b"a")[:-1] + b"b", home=OTHER)
        [last] = send(talk, FILLER)
        [fin] = send(talk, FILLER, flags=FIN | ACK)
        verdicts = forwarded(talk, 5)
        assert list(home.wait_for_records(talk.slot, [last])) == [first, last]
    assert verdicts == {
        **dict.fromkeys([watched, lone], "SUSPECT"),
        **dict.fromkeys([slow, damaged, fin], "NONE"),
    }
    assert (gained["carrying"], left(talk)) == (2, [])


def test_a_suspect_of_the_full_mtu_under_two_vlan_tags_goes_home_whole(bed, home):
    talk = spreading(bed, vlan=7, outer_tags=[(0x88A8, 100)])
    [tag] = send(talk, b"WATCH".rjust(MTU - 52, b"."))
    assert forwarded(talk, 1) == {tag: "SUSPECT"}


def test_an_unfiltered_packet_is_held_but_never_called_clean(bed, home):
    talk = spreading(bed, flags=UNFILTERED)
    with counting(bed) as gained:
        tags = send(talk, FILLER, b"WATCH")
        records = home.wait_for_records(talk.slot, tags)
    assert ([record["clean"] for record in records.values()], gained["helped"]) == ([0, 0], 0)


def test_an_order_releases_the_packets_that_it_names_and_drops_the_rest_of_its_run(bed, home):
    talk = spreading(bed)
    with counting(bed) as gained:
        tags = held(talk, 6)
        home.order(talk.slot, tags[:4], without=[tags[1]], go=1)
        [done] = home.wait(talk.slot, Kind.DONE)
    assert (left(talk), done["tag"]) == ([tags[0], *tags[2:4]], tags[4])
    assert {shim["kind"] for shim, _ in talk.slot.released} == {Kind.HELPER_RELEASE}
    assert (gained["carrying"], gained["abandoned"]) == (2, 0)


@pytest.mark.parametrize("first", [Kind.ORDER, Kind.GO], ids=["order-first", "go-first"])
def test_a_run_leaves_only_with_both_its_order_and_its_turn(bed, home, first):
    talk = spreading(bed)
    tags = held(talk, STRIPE)
    steps = {
        Kind.ORDER: lambda: home.order(talk.slot, tags, next_helper=OTHER, next_tag=5),
        Kind.GO: lambda: home.send(talk.slot, Kind.GO, tags[0], home=OTHER),
    }
    steps.pop(first)()
    assert left(talk) == []
    steps.popitem()[1]()
    [go] = home.wait(talk.slot, Kind.GO)
    assert len(talk.slot.released) == STRIPE  # so the GO came behind them all
    assert (go["tag"], go["home"]) == (5, OTHER)
    assert (left(talk), home.got(talk.slot, Kind.DONE)) == (tags, [])


def test_the_turn_of_an_earlier_tag_or_another_session_releases_nothing(bed, home):
    talk = spreading(bed)
    tags = held(talk, 4)
    home.order(talk.slot, tags[2:])
    home.send(talk.slot, Kind.GO, tags[1], home=OTHER)
    home.send(talk.slot, Kind.GO, tags[2], home=OTHER + 1)
    talk.slot.epoch += 1
    home.send(talk.slot, Kind.GO, tags[2], home=OTHER)
    home.order(talk.slot, tags, go=1)
    assert left(talk) == []


def test_a_repeated_order_is_answered_again_and_releases_nothing_twice(bed, home):
    talk = spreading(bed)
    tags = held(talk, 4)
    for run in (tags[:2], tags[:2], tags[2:], tags[2:]):
        home.order(talk.slot, run, go=1, repeat=1)
    assert left(talk) == tags
    turns = [done["tag"] for done in home.got(talk.slot, Kind.DONE)]
    assert turns == [tags[2], tags[2], tags[3] + 1, tags[3] + 1]


def test_a_monitored_copy_is_settled_but_does_not_leave(bed, home):
    talk = spreading(bed)
    with counting(bed) as gained:
        tags = send(talk, FILLER, FILLER, copy=1)
        home.wait_for_records(talk.slot, tags)
        home.order(talk.slot, tags, go=1)
        home.wait(talk.slot, Kind.DONE)
    assert all(message["copy"] for message in home.got(talk.slot, Kind.RECORDS))
    assert (left(talk), gained["abandoned"]) == ([], 0)


def test_a_recalled_packet_goes_home_and_can_no_longer_be_ordered_out(bed, home):
    talk = spreading(bed)
    tags = held(talk, 3)
    home.send(talk.slot, Kind.RECALL, tags[0], places=places(tags[1:2]))
    assert forwarded(talk, 1) == {tags[1]: "NONE"}
    home.send(talk.slot, Kind.RECALL, tags[0], places=places(tags[1:2]))
    first, again = home.wait(talk.slot, Kind.FORWARD, 2)
    assert (first["recalled"], again["recalled"], again["tag"]) == (1, 1, tags[1])
    assert not any(again["rest"])
    home.order(talk.slot, tags, go=1)
    assert left(talk) == [tags[0], tags[2]]


def test_a_question_about_a_gap_gets_its_records_and_is_answered_only_if_there_are_none(bed, home):
    talk = spreading(bed)
    tags = held(talk, STRIPE + 10)
    home.got(talk.slot, Kind.RECORDS).clear()
    home.send(talk.slot, Kind.ASK, tags[STRIPE + 2], first=tags[STRIPE - 3])
    home.flush()
    assert set(home.records(talk.slot)) == set(tags[STRIPE - 3 : STRIPE + 2])
    assert home.got(talk.slot, Kind.ANSWER) == []
    [answer] = home.ask(talk.slot, tags[-1] + 1, tags[-1] + 5)
    assert (answer["tag"], answer["sync"]) == (tags[-1] + 5, 0)


def test_a_home_that_orders_nothing_is_reminded_of_the_last_record(bed, home):
    talk = spreading(bed)
    tags = held(talk, 5)
    messages = home.got(talk.slot, Kind.RECORDS)
    bed.until(lambda: messages[-1]["reminder"])
    assert (messages[-1]["tag"], messages[-1]["count"]) == (tags[-1], 1)


def test_a_new_home_cancels_older_packets_and_orders_that_await_their_turn(bed, home):
    talk = spreading(bed)
    with counting(bed) as gained:
        tags = held(talk, 8)
        home.order(talk.slot, tags[2:5])
        [answer] = home.ask(talk.slot, tags[3], tags[3], sync=1)
        home.send(talk.slot, Kind.GO, tags[2], home=OTHER)
        assert (answer["sync"], left(talk)) == (1, [])
        home.order(talk.slot, tags, go=1)
        assert left(talk) == tags[5:]
    assert (gained["abandoned"], gained["carrying"]) == (5, 0)


def test_a_fenced_helper_discards_what_it_held_and_then_works_again(bed, home):
    talk = spreading(bed)
    with counting(bed) as gained:
        old = held(talk, 5)
        home.order(talk.slot, old)
        bed.fence()
    assert (gained["abandoned"], gained["carrying"]) == (5, 0)
    home.send(talk.slot, Kind.GO, old[0], home=OTHER)
    new = held(talk, 2)
    home.order(talk.slot, old + new, go=1)
    assert left(talk) == new


def test_an_order_is_obeyed_before_a_backlog_is_prefiltered(bed, home):
    talk, backlog = spreading(bed), spreading(bed)
    judged = held(talk, 1)
    with bed.frozen("agents"):
        send(backlog, *[FILLER] * 2 * STRIPE)
        home.order(talk.slot, judged, go=1)
    bed.until(lambda: talk.slot.released)
    assert home.records(backlog.slot) == {}


def test_no_order_releases_a_packet_that_still_waits_for_the_prefilter(bed, home):
    talk = spreading(bed)
    with bed.frozen("agents"):
        home.order(talk.slot, send(talk, b"WATCH"), go=1)
    home.wait(talk.slot, Kind.DONE)
    assert left(talk) == []


def test_a_full_helper_sends_packets_home_and_holds_no_more(bed, home):
    talk = spreading(bed, Udp, UNFILTERED)
    datagram = talk.frame(CLIENT, b"\0\x28\0\0" + bytes(32))
    with counting(bed) as gained:
        for _ in range(BUFFERS // 1024 + 1):
            tags = [talk.dispatch(CLIENT, datagram, home=OTHER) for _ in range(1024)]
            home.flush()
    assert (gained["carrying"], gained["abandoned"]) == (BUFFERS, 0)
    assert forwarded(talk, 1024) == dict.fromkeys(tags, "NONE")


@pytest.mark.long
def test_what_a_dead_home_left_is_freed_when_its_lease_ends(bed, home):
    talk, start = spreading(bed), time.monotonic()
    with counting(bed) as gained:
        tags = held(talk, 5)
        bed.await_receipt()
        bed.until(lambda: not bed.heartbeat["carrying"])
    assert time.monotonic() - start > LEASE_SECONDS
    home.order(talk.slot, tags, go=1)
    assert (left(talk), gained["abandoned"]) == ([], 5)


def test_workers_share_the_stripes_and_hand_the_turn_to_each_other(cramped):
    talk, home = spreading(cramped), cramped.other
    with counting(cramped) as gained:
        runs = [held(talk, STRIPE) for _ in range(8)]
    assert gained["carrying"] == gained["helped"] == 8 * STRIPE

    home.order(talk.slot, runs[-1])
    for run, following in zip(runs[-2::-1], runs[:0:-1], strict=True):
        home.order(talk.slot, run, next_helper=SERVER, next_tag=following[0])
    assert left(talk) == []
    home.send(talk.slot, Kind.GO, runs[0][0], home=OTHER)
    [done] = home.wait(talk.slot, Kind.DONE)
    assert (done["tag"], talk.slot.missing) == (runs[-1][-1] + 1, [])


def test_every_worker_answers_a_question_and_obeys_a_recall_and_a_fence(cramped):
    talk, home = spreading(cramped), cramped.other
    with counting(cramped) as gained:
        tags = held(talk, 4 * STRIPE)
        home.got(talk.slot, Kind.RECORDS).clear()
        home.send(talk.slot, Kind.ASK, tags[-1] + 1, first=tags[0])
        answers = home.ask(talk.slot, tags[-1] + 1, tags[-1] + 2)
        assert sorted((each["worker"], each["workers"]) for each in answers) == [(0, 2), (1, 2)]
        assert set(home.records(talk.slot)) == set(tags)
        for tag in tags[::STRIPE]:
            home.send(talk.slot, Kind.RECALL, tag, places=1)
        assert set(forwarded(talk, 4)) == set(tags[::STRIPE])
        cramped.fence()
    assert (gained["abandoned"], gained["carrying"]) == (len(tags) - 4, 0)
