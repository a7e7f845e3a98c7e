"""A home's own prefiltering, and what keeps any prefilter in step with Suricata."""

import pytest

from fanwall.headers import Spread
from tests.agent.talk import CLIENT, FILLER, SERVER, Tcp, Udp

KINDS = {
    "ipv4": lambda bed: Tcp(bed).open(),
    "ipv6 and vlan": lambda bed: Tcp(bed, version=6, vlan=7).open(),
    "udp": Udp,
}


@pytest.fixture
def lone(bed):
    bed.set_spread(Spread.AUTO, helpers=1)
    return bed


def send(talk, payloads, side=CLIENT):
    """Returns what the server's counters gained."""
    with talk.bed.counting() as gained:
        for payload in payloads:
            talk.exchange(side, payload)
    return gained


@pytest.mark.parametrize(
    ("kind", "side", "sids"),
    [("ipv4", CLIENT, [1, 2]), ("ipv6 and vlan", SERVER, [1, 2]), ("udp", CLIENT, [11, 12])],
)
def test_a_lone_home_clears_its_tail_but_for_what_a_rule_matches(lone, kind, side, sids):
    talk = KINDS[kind](lone).reach_unspread_tail(side)
    gained = send(talk, [*[FILLER] * 200, b"..WATCH..", *[FILLER] * 50, b"LONE"], side)
    assert talk.alerts == sids
    assert [frame[-4:] for frame in talk.slot.missing] == [b"LONE"]
    counts = [gained[name] for name in ("cleared", "suspect", "spread", "carried")]
    assert counts == [250, 2, 0, 0]
    assert gained["inspected"] <= 2 * gained["suspect"]  # and the ACK behind each


def test_the_padding_of_a_short_frame_hides_no_payload(lone):
    talk = Udp(lone).reach_unspread_tail()
    talk.dispatch(CLIENT, talk.frame(CLIENT, b"\0\x0d\0\0WATCH").ljust(60, b"\0"))
    lone.settle()
    assert talk.alerts == [11]


def test_under_spread_never_a_known_tail_goes_through_suricata(lone):
    talk = Tcp(lone).open().reach_unspread_tail()
    lone.set_spread(Spread.NEVER)
    gained = send(talk, [FILLER] * 20)
    assert (gained["inspected"], gained["cleared"]) == (40, 0)


def test_a_short_tail_does_not_wait_behind_anothers_backlog(lone):
    heavy, light = (Udp(lone).reach_unspread_tail() for _ in range(2))
    lone.release_order.clear()
    with lone.counting(), lone.frozen("agents"):
        for _ in range(200):
            heavy.send(CLIENT, FILLER)
        light.send(CLIENT, FILLER)
    assert lone.release_order.index(light.slot.number) < 64


def test_dense_suspects_go_round_the_prefilter_until_they_end(lone):
    talk = Tcp(lone).open().reach_unspread_tail()

    dense = send(talk, [b"WATCH", FILLER] * 200)
    assert lone.report(talk.slot).stay == "suspects"
    after = send(talk, [FILLER] * 200)

    assert (talk.alerts, talk.slot.missing) == ([1] * 200, [])
    assert dense["suspect"] + dense["cleared"] < 400 / 4  # each suspect spares it eight packets
    assert after["cleared"] >= 200 - 8
    assert lone.report(talk.slot).stay == "alone"


def test_spread_always_prefilters_however_dense_the_suspects(bed):
    talk = Tcp(bed).open().reach_tail()
    gained = send(talk, [b"WATCH", FILLER] * 50)
    assert (gained["suspect"], gained["cleared"], talk.slot.spreads) == (50, 50, True)


@pytest.mark.parametrize(("spread", "sid"), [(Spread.AUTO, 97), (Spread.ALWAYS, 98)])
def test_once_a_new_rule_has_matched_it_misses_no_packet(bed, spread, sid):
    """A session in its head shows when Suricata has the rule. The tail's packet comes later."""
    bed.set_spread(spread, helpers=1)
    tail, word = Udp(bed).reach_unspread_tail(), f"ADDED-{sid}".encode()
    assert (send(tail, [word])["cleared"], tail.slot.spreads) == (1, spread == Spread.ALWAYS)
    rounds = []

    def released(talk):
        return [(shim["tag"], frame) for shim, frame in talk.slot.released[-2:]]

    def send_both():
        head = Udp(bed)
        for talk in (head, tail):
            talk.send(CLIENT, word)
            talk.send(CLIENT, FILLER)
            bed.catch_up(talk.slot)
        rounds.append(tuple(talk.slot.sent[-2] in released(talk) for talk in (head, tail)))

    bed.add_rule(f'drop udp any any -> any any (content:"{word.decode()}"; sid:{sid};)', send_both)
    tail.reach_unspread_tail()
    gained = send(tail, [FILLER, word, FILLER])

    assert not any(tail_passed and not head_passed for head_passed, tail_passed in rounds)
    assert (rounds[0], rounds[-1]) == ((True, True), (False, False))
    assert (gained["cleared"], gained["suspect"], gained["signature"]) == (2, 1, 1)
    assert gained["helped"] == (3 if spread == Spread.ALWAYS else 0)
