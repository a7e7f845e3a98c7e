"""The real agent as the home of spread sessions. The test plays a helper."""

import time

import pytest

from fanwall.headers import CONSTANTS, Kind, Spread
from tests.agent.bed import running_bed
from tests.agent.peer import OTHER, SERVER, STRIPE, tags_at
from tests.agent.talk import CLIENT, FILLER, ONE_ADOPTION, Tcp, Udp

UNFILTERED = CONSTANTS["SESSION_UNFILTERED"]
BLAME_SECONDS = 2  # for so long after a fence, a home blames the helper for any gap


@pytest.fixture
def talk(bed):
    """A session that spreads, and whose next tag starts a stripe."""
    talk = Tcp(bed).open().reach_tail()
    while (talk.slot.tag + 1) % STRIPE:
        talk.send(CLIENT, b".")
    bed.catch_up(talk.slot)
    assert talk.slot.spreads
    return talk


def to_other(talk, *payloads):
    return [talk.send(CLIENT, payload, helper=OTHER) for payload in payloads]


def recalled(talk):
    recalls = talk.bed.other.got(talk.slot, Kind.RECALL)
    return sorted({tag for each in recalls for tag in tags_at(each["tag"], each["places"])})


def frames(talk, tags):
    return [frame for tag, frame in talk.slot.sent if tag in tags]


def test_clean_packets_leave_from_their_helper_unseen_by_home(bed, talk):
    with bed.counting() as gained:
        bed.other.record(talk, to_other(talk, *[FILLER] * 10))
    counts = [gained[name] for name in ("spread", "offloaded", "inspected", "carried")]
    assert (counts, talk.slot.missing, recalled(talk)) == ([10, 10, 0, 0], [], [])


def test_stripes_leave_in_order_whichever_helper_reports_first(bed, talk):
    with bed.counting() as gained:
        stripes = [
            [talk.send(CLIENT, b"data", helper=helper) for _ in range(STRIPE)]
            for helper in (OTHER, SERVER, OTHER, SERVER)
        ]
        bed.other.record(talk, stripes[2])
        bed.other.record(talk, stripes[0][5:])
        bed.other.record(talk, stripes[0])  # which repeats most of them
    assert (gained["spread"], gained["offloaded"]) == (4 * STRIPE, 2 * STRIPE)
    assert talk.slot.missing == []


def test_a_forwarded_suspect_is_judged_at_home_and_keeps_its_place(bed, talk):
    with bed.counting() as gained:
        first, watched, middle, lone = to_other(talk, FILLER, b"WATCH", FILLER, b"LONE")
        bed.other.forward(talk.slot, lone, "SUSPECT")
        bed.other.record(talk, [first, middle])
        bed.other.forward(talk.slot, watched, "SUSPECT")
    assert (talk.alerts, talk.slot.missing) == ([1, 2], frames(talk, [lone]))
    assert (gained["suspect"], gained["offloaded"]) == (2, 2)


def test_a_forward_that_claims_to_be_clean_is_still_inspected(bed, talk):
    bed.other.forward(talk.slot, *to_other(talk, b"WATCH"), "CLEAN")
    bed.settle()
    assert (talk.alerts, talk.slot.missing) == ([1], [])


def test_a_verdict_under_other_rules_causes_a_recall(bed, talk):
    with bed.counting() as gained:
        tags = to_other(talk, FILLER, b"WATCH")
        bed.other.record(talk, tags, digest=bed.heartbeat["digest"] ^ 1)
    assert (recalled(talk), talk.alerts, talk.slot.missing) == (tags, [1], [])
    assert (gained["cleared"], gained["suspect"], gained["spread"]) == (1, 1, 0)


@pytest.mark.parametrize("helper", [OTHER, SERVER], ids=["scripted", "real"])
def test_packets_that_a_stale_flag_left_unfiltered_are_recalled(bed, talk, helper):
    talk.slot.session_flags |= UNFILTERED
    with bed.counting() as gained:
        tags = [talk.send(CLIENT, payload, helper=helper) for payload in (FILLER, b"WATCH")]
        if helper == OTHER:
            bed.other.record(talk, tags, clean=0)
    assert (talk.alerts, talk.slot.missing) == ([1], [])
    assert (gained["cleared"], gained["suspect"], gained["helped"]) == (1, 1, 0)
    assert not talk.slot.session_flags & UNFILTERED


def test_a_clean_segment_that_the_shadow_state_refuses_is_recalled(bed, talk):
    old = talk.dispatch(CLIENT, talk.segment(CLIENT, FILLER, clock=-10_000), helper=OTHER)
    bed.other.record(talk, [old])
    assert bed.report(talk.slot).drops == {"stream_error": 1}
    assert (recalled(talk), talk.slot.missing) == ([old], frames(talk, [old]))


def test_the_flags_are_repeated_while_records_show_old_ones(bed, talk):
    stale = talk.slot.session_flags
    bed.set_spread(Spread.NEVER)
    for _ in range(3):
        talk.slot.session_flags = stale  # as if the switch had missed the change
        bed.other.record(talk, to_other(talk, FILLER))
        bed.until(lambda: not talk.slot.spreads)
        bed.catch_up(talk.slot)
    talk.send(CLIENT, b"WATCH")
    bed.settle()
    assert (talk.alerts, talk.slot.missing) == ([1], [])


def test_a_block_is_repeated_too_and_the_helper_is_told_to_drop_its_packets(bed, talk):
    stale = talk.slot.session_flags
    talk.send(1, b"FATAL")  # the server's side is still in its head
    # A packet that came before Suricata had confirmed the block could be recalled.
    assert bed.report(talk.slot).stay == "blocked"
    talk.slot.session_flags = stale
    with bed.counting() as gained:
        tags = to_other(talk, FILLER, FILLER)
        bed.other.record(talk, tags)
        order = bed.other.wait(talk.slot, Kind.ORDER)[0]
    assert (order["tag"], order["last"], order["release"]) == (*tags, 0)
    assert (gained["blocked_earlier"], len(talk.slot.missing), talk.slot.blocked) == (2, 3, True)


@pytest.mark.parametrize("fault", ["cut short", "old epoch", "fenced sender"])
def test_records_that_cannot_be_trusted_order_nothing(bed, talk, fault):
    [tag] = to_other(talk, b"WATCH")
    frame = {
        "cut short": bed.other.records_frame(talk, [tag])[:-1],
        "old epoch": bed.other.records_frame(talk, [tag], epoch=0, tag=(tag - STRIPE) % 2**32),
        "fenced sender": bed.other.records_frame(talk, [tag], helper=OTHER + 1),
    }[fault]
    bed.send(frame)
    bed.other.forward(talk.slot, tag, "SUSPECT")
    bed.settle()
    assert (talk.alerts, talk.slot.missing, bed.other.got(talk.slot, Kind.ORDER)) == ([1], [], [])


def test_lost_records_are_asked_for_and_later_packets_wait(bed, talk):
    bed.other.ignores.add(Kind.ASK)
    first, second, last = to_other(talk, FILLER, FILLER, FILLER)
    bed.other.record(talk, [last])
    ask, again = bed.other.wait(talk.slot, Kind.ASK, 2)[:2]
    assert (ask["first"], ask["tag"], ask["sync"], again) == (first, last, 0, ask)
    assert len(talk.slot.missing) == 3
    bed.other.record(talk, [first, second])
    bed.settle()
    assert talk.slot.missing == []


def test_a_gap_is_skipped_only_once_every_worker_of_every_helper_has_answered(bed, talk):
    time.sleep(max(0, bed.fenced_at + BLAME_SECONDS + 0.2 - time.monotonic()))
    bed.other.ignores.add(Kind.ASK)
    with bed.counting() as gained:
        lost, behind = talk.send(CLIENT, FILLER, lost=True), talk.send(CLIENT, FILLER)
        asks = bed.other.wait(talk.slot, Kind.ASK)
        for tag, worker in ((behind, 0), (behind, 0), (lost, 1)):
            bed.other.send(talk.slot, Kind.ANSWER, tag, worker=worker, workers=2)
        bed.other.wait(talk.slot, Kind.ASK, len(asks) + 2)
        assert len(talk.slot.missing) == 2
        bed.other.send(talk.slot, Kind.ANSWER, behind, worker=1, workers=2)
    assert (talk.slot.missing, gained["shed"]) == (frames(talk, [lost]), 0)


@pytest.mark.parametrize("kind", [Kind.ORDER, Kind.GO, Kind.RECALL], ids=lambda kind: kind.name)
def test_a_lost_message_is_made_good(bed, talk, kind):
    bed.other.ignores.add(kind)
    with bed.frozen("suricata"):  # so that both stripes are ordered together
        talk.send(CLIENT, FILLER, slow=1)
        for _ in range(STRIPE - 1):
            talk.send(CLIENT, b"data")
        bed.other.record(talk, to_other(talk, FILLER, FILLER), clean=int(kind != Kind.RECALL))
        bed.await_receipt()
    bed.other.wait(talk.slot, kind)
    bed.other.ignores.clear()
    bed.settle()
    assert talk.slot.missing == []


def test_a_recalled_packet_that_its_helper_no_longer_has_is_lost(bed, talk):
    tags = to_other(talk, b"WATCH", FILLER)
    bed.other.record(talk, tags, clean=0)
    bed.other.discard(talk.slot, tags[:1])
    assert bed.report(talk.slot).drops == {"helper_lost": 1}
    assert talk.slot.missing == frames(talk, tags[:1])


@pytest.mark.parametrize("owed", [Kind.ASK, Kind.RECALL, Kind.ORDER], ids=lambda kind: kind.name)
def test_a_silent_helper_holds_up_its_session_until_it_is_fenced(bed, talk, owed):
    bed.other.ignores.update([Kind.ASK, Kind.RECALL, Kind.ORDER])
    with bed.counting() as gained:
        tags = to_other(talk, FILLER, FILLER, FILLER)
        if owed != Kind.ASK:
            bed.other.record(talk, tags, clean=int(owed == Kind.ORDER))
        talk.send(CLIENT, b"WATCH")
        bed.other.wait(talk.slot, owed, 2)
        assert len(talk.slot.missing) == 4
        bed.trust(SERVER)
    assert (talk.alerts, talk.slot.missing) == ([1], frames(talk, tags))
    assert gained["shed"] == gained["helper_lost"] == 3
    assert bed.report(talk.slot).drops == {"helper_lost": 3}


@pytest.mark.long
def test_a_flood_behind_a_gap_leaves_room_for_other_sessions(bed, talk):
    bed.other.ignores.add(Kind.ASK)
    to_other(talk, b".")  # its record never comes
    for _ in range(70):  # thousands, which is more than a home can keep track of
        received = bed.heartbeat["received"]
        for tag in to_other(talk, *[b"."] * 1000):
            bed.other.forward(talk.slot, tag, "UNJUDGED")
        bed.until(lambda received=received: bed.heartbeat["received"] >= received + 1000)
    bystander = Tcp(bed).open()
    bystander.send(CLIENT, b"WATCH")
    bed.catch_up(bystander.slot)
    assert (bystander.slot.missing, talk.slot.missing != []) == ([], True)
    bed.trust(SERVER)
    bed.settle()


def test_a_new_home_releases_nothing_until_the_helpers_have_cancelled_old_orders(bed, talk):
    bed.other.ignores.add(Kind.ASK)
    talk.slot.session_flags += ONE_ADOPTION
    first = talk.send(CLIENT, b"WATCH")
    ask = bed.other.wait(talk.slot, Kind.ASK, 2)[-1]
    assert (ask["sync"], ask["tag"], len(talk.slot.missing)) == (1, first, 1)
    bed.other.ignores.clear()
    bed.settle()
    assert (talk.alerts, talk.slot.missing) == ([1], [])


def test_what_a_helper_forwards_after_its_home_was_given_up_never_leaves(bed, talk):
    tags = to_other(talk, b"WATCH")
    bed.give_up()
    bed.other.forward(talk.slot, *tags, "SUSPECT")
    bed.settle()
    assert talk.slot.missing == frames(talk, tags)


@pytest.mark.long
def test_without_a_controller_a_home_gives_up_a_silent_helper_after_its_lease(tmp_path):
    with running_bed(tmp_path, {}) as bed:  # of its own, since the home then shuns the helper
        talk = Tcp(bed).open().reach_tail()
        bed.other.ignores.update([Kind.ASK, Kind.ORDER])
        start, tags = time.monotonic(), to_other(talk, FILLER)
        bed.other.record(talk, tags)
        assert bed.report(talk.slot).drops == {"helper_lost": 1}
        assert time.monotonic() - start > 10
        talk.send(CLIENT, b"WATCH")
        bed.settle()
        assert (talk.alerts, talk.slot.missing) == ([1], frames(talk, tags))
        assert not talk.slot.spreads


def test_each_worker_is_a_home_for_stripes_that_both_workers_hold(cramped):
    talks = [Udp(cramped).reach_tail()]
    while len({each.slot.number % 2 for each in talks}) < 2:
        cramped.new_slot()
        talks.append(Udp(cramped).reach_tail())
    with cramped.counting() as gained:
        for talk in talks:
            for payload in (b"WATCH", b"LONE", b"WATCH", b"data"):
                for each in (payload, *[b"data"] * STRIPE):
                    talk.send(CLIENT, each)
                cramped.catch_up(talk.slot)
    for talk in talks:
        assert talk.alerts == [11, 12, 11]
        assert [frame[-4:] for frame in talk.slot.missing] == [b"LONE"]
    assert gained["spread"] > 2 * STRIPE * len(talks)
    assert gained["offloaded"] == 0
