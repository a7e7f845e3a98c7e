"""Verdicts between servers. The test plays the second server."""

from tests.agent.bed import OTHER, VERDICTS
from tests.agent.talk import ACK, CLIENT, FILLER, FIN, Tcp


def spread_to_other(bed, payloads):
    """The session, and its tags whose verdicts the other server now owes."""
    talk = Tcp(bed).open().reach_tail()
    # An earlier test may have left that server marked as silent, which any verdict undoes.
    bed.give_verdicts(talk.slot, [talk.send(CLIENT, FILLER, helper=OTHER)])
    bed.settle()
    return talk, lambda: [talk.send(CLIENT, payload, helper=OTHER) for payload in payloads]


def test_a_helper_judges_data_in_order_and_releases_nothing(bed):
    talk = Tcp(bed)
    bed.verdicts.clear()
    tags = [talk.send(CLIENT, payload, home=OTHER) for payload in (FILLER, b"WATCH", b"", FILLER)]
    talk.send(CLIENT, FILLER, flags=FIN | ACK, home=OTHER)
    last = talk.send(CLIENT, b"LONE", home=OTHER)
    bed.until(lambda: len(bed.verdicts) >= 4)
    expected = {tags[0]: "CLEAN", tags[1]: "SUSPECT", tags[3]: "CLEAN", last: "SUSPECT"}
    names = {"slot": talk.slot.number, "epoch": talk.slot.epoch, "other_workers": 0}
    assert bed.verdicts == [
        (OTHER, bed.heartbeat["digest"], names | {"tag": tag, "result": VERDICTS[result]})
        for tag, result in expected.items()
    ]
    assert talk.slot.released == []


def test_clean_verdicts_release_packets_unseen_by_home(bed):
    talk, send = spread_to_other(bed, [FILLER] * 10)
    with bed.counting() as gained:
        bed.give_verdicts(talk.slot, send())
    assert (gained["spread"], gained["inspected"], talk.slot.missing) == (10, 0, [])


def test_a_verdict_under_other_rules_counts_for_nothing(bed):
    talk, send = spread_to_other(bed, [b"WATCH"])
    bed.give_verdicts(talk.slot, send(), digest=bed.heartbeat["digest"] ^ 1)
    bed.settle()
    assert talk.alerts == [1]


def test_a_verdict_for_another_epoch_counts_for_nothing(bed):
    talk, send = spread_to_other(bed, [b"WATCH"])
    tags = send()
    talk.slot.epoch += 1
    bed.give_verdicts(talk.slot, tags)
    bed.settle()
    assert talk.alerts == [1]


def test_a_packet_whose_verdict_is_lost_goes_home_alone(bed):
    talk, send = spread_to_other(bed, [FILLER, b"WATCH", FILLER])
    with bed.counting() as gained:
        first, _, last = send()
        bed.give_verdicts(talk.slot, [first, last])
    assert (gained["spread"], gained["late"]) == (2, 1)
    assert (talk.alerts, talk.slot.missing) == ([1], [])


def test_a_silent_helper_loses_no_packet_and_hides_no_payload(bed):
    talk, send = spread_to_other(bed, [FILLER, b"WATCH", FILLER])
    with bed.counting() as gained:
        send()
        talk.send(CLIENT, FILLER)
    assert gained["late"] >= 3
    assert (talk.alerts, talk.slot.missing) == ([1], [])


def test_a_message_cut_short_is_ignored(bed):
    talk, send = spread_to_other(bed, [b"WATCH"])
    tags = send()
    whole = bed.verdict_frame(talk.slot, tags * 4)
    bed.send(whole[:-1])
    bed.settle()
    assert talk.alerts == [1]
