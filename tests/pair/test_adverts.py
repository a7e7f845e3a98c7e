"""Only the peer's own, fresh advertisements reach keepalived, whatever else arrives."""

import time
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.packets.parsing import Drop
from fanwall.policy import parse_policy
from fanwall.policy.load_pair import as_member
from fanwall_controller.pair import paths
from fanwall_controller.pair.adverts import frame_of
from fanwall_controller.pair.paths import Paths
from tests.pair.harness import policy

POLICIES = [as_member(parse_policy(policy()), index) for index in (0, 1)]
MESSAGE = bytes(range(24))
ADDRESSES_AT = 22


class End:
    def __init__(self, index, secret=b"secret"):
        self._policy, self.heard = POLICIES[index], []
        self.listeners, self.sent = {}, []
        self.link = SimpleNamespace(
            pair=self._policy.pair,
            key=SimpleNamespace(secret=secret),
            listen=self.listeners.__setitem__,
            send=lambda *message: self.sent.append(message),
            on_connect=[],
        )
        self.paths = Paths(self.link, self.heard.append)

    def frames(self, message=MESSAGE):
        context = MagicMock(policy=self._policy)
        self.paths.send(context, message)
        return [call.args[0] for call in context.send.call_args_list]


FRAME = End(0).frames()[0]


def heard_of(frame):
    end = End(1)
    with suppress(Drop):
        end.paths.takes(frame)
    return end.heard


def test_an_advertisement_goes_by_every_port_and_is_heard_once():
    sender, receiver = End(0), End(1)
    assert [receiver.paths.takes(frame) for frame in sender.frames()] == [True, True]
    assert receiver.heard == [MESSAGE] and receiver.paths.heard_on.keys() == {1, 2}


def test_a_member_does_not_hear_itself_even_with_the_addresses_swapped():
    own = End(1).frames()[0]
    assert heard_of(own) == heard_of(frame_of(own[54:], 0, 1, 2)) == []


def test_another_key_is_refused_and_noticed():
    receiver = End(1, b"another")
    with pytest.raises(Drop, match="vrrp_forged"):
        receiver.paths.takes(FRAME)
    assert receiver.paths.hears_forgeries and not receiver.heard


def test_a_recording_keeps_neither_the_peer_nor_a_port_alive(monkeypatch):
    receiver = End(1)
    receiver.paths.takes(FRAME)
    before = receiver.paths.heard_at, dict(receiver.paths.heard_on)
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 60, time_ns=time.time_ns)
    monkeypatch.setattr(paths, "time", later)
    with suppress(Drop):
        receiver.paths.takes(FRAME)
    assert (receiver.paths.heard_at, receiver.paths.heard_on) == before


def test_a_member_that_has_just_linked_refuses_what_the_peer_sent_before():
    sender, receiver = End(0), End(1)
    recorded = sender.frames()[0]
    for listener in sender.link.on_connect:
        listener()
    channel, told = sender.sent[-1]
    receiver.listeners[channel](told)
    with suppress(Drop):
        receiver.paths.takes(recorded)
    assert receiver.heard == []
    assert receiver.paths.takes(sender.frames()[0]) and receiver.heard == [MESSAGE]


def test_no_signed_bit_can_be_changed_and_no_byte_cut():
    assert heard_of(FRAME) == [MESSAGE]
    for at in range(ADDRESSES_AT, len(FRAME)):
        assert heard_of(FRAME[:at] + bytes([FRAME[at] ^ 1 << at % 8]) + FRAME[at + 1 :]) == []
        assert heard_of(FRAME[:at]) == []


@given(st.integers(0, len(FRAME)), st.integers(0, len(FRAME)), st.binary(max_size=100))
def test_a_garbled_frame_is_dropped_or_says_the_same(start, end, noise):
    assert heard_of(FRAME[:start] + noise + FRAME[end:]) in ([], [MESSAGE])


@given(st.binary(max_size=100))
def test_nothing_unsigned_is_heard(body):
    assert heard_of(frame_of(body, 0, 1, 2)) == []
