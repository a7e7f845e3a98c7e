"""The batches that sessions travel in, and what a sender keeps while its peer does not answer."""

import asyncio
import random
import sys
from collections import Counter
from contextlib import suppress
from ipaddress import IPv4Address
from unittest.mock import MagicMock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanwall.errors import FanwallError
from fanwall.flows import UDP, Flow
from fanwall_controller.pair import session_copies as packing
from fanwall_controller.pair.session_copies import HAS_EDITS, HAS_NAME, HAS_TRAFFIC, Batch, Copy
from fanwall_controller.pair.session_sender import Sender, Unheard
from fanwall_controller.sessions.keys import KEY_LENGTHS, make_key, reply_key
from fanwall_controller.sessions.session import CLOSING, ESTABLISHED, Session, Traffic
from fanwall_controller.sessions.table import SessionTable

NOW = 1000.0
GATEWAYS = {(1, 4, int(IPv4Address("192.0.2.254"))): 1, (2, 6, 2**128 - 1): 255}
HAS_ALL = HAS_NAME | HAS_EDITS | HAS_TRAFFIC

keys = st.sampled_from(KEY_LENGTHS).flatmap(lambda n: st.binary(min_size=n, max_size=n))
hops = st.sampled_from([None, *GATEWAYS])
edits = st.lists(st.tuples(st.integers(0, 2**40), st.integers(0, 2**40), st.text(), st.integers()))


@st.composite
def copies(draw):
    key = draw(keys)
    name = draw(st.none() | st.tuples(st.integers(0, 255), st.binary(max_size=255)))
    its_edits = draw(st.none() | st.tuples(edits, edits))
    traffic = draw(st.none() | st.builds(Traffic, *[st.integers(0, 2**64 - 1)] * 4))
    extras = {HAS_NAME: name, HAS_EDITS: its_edits, HAS_TRAFFIC: traffic}
    flags = draw(st.integers(0, 0xFFFF)) & ~HAS_ALL | sum(n for n in extras if extras[n])
    began = NOW - draw(st.integers(0, 10**7))
    return Copy(flags, key, key[::-1], draw(hops), draw(hops), began, name, its_edits, traffic)


def packed(batch):
    def one(copy):
        gateways = GATEWAYS.get(copy.back, 0) << 8 | GATEWAYS.get(copy.out, 0)
        data = packing.pack_copy(*copy[:3], gateways, NOW - copy.began)
        packers = packing.pack_name, packing.pack_edits, packing.pack_traffic
        return data + b"".join(pack(it) for pack, it in zip(packers, copy[-3:], strict=True) if it)

    return packing.pack_batch(GATEWAYS, dict(batch.ends), list(map(one, batch.copies)))


@settings(max_examples=40)
@given(st.dictionaries(keys, st.booleans(), max_size=3), st.lists(copies(), max_size=3))
def test_a_batch_arrives_as_it_was_sent(ends, some):
    batch = Batch(list(ends.items()), some)
    assert packing.unpack_batch(packed(batch), NOW) == batch


def example():
    extras = (3, b"example.org"), ([(1, 9, "192,0,2,1", 0)], []), Traffic(1, 2, 3, 4)
    full = Copy(HAS_ALL, bytes(38), bytes(38), *GATEWAYS, NOW, *extras)
    plain = Copy(0, bytes(14), bytes(14), None, None, NOW, None, None, None)
    return packed(Batch([(bytes(14), True), (bytes(41), False)], [plain, full]))


def test_a_batch_that_is_too_short_or_too_long_is_refused():
    data = example()
    for damaged in (*(data[:length] for length in range(len(data))), data + b"\0"):
        with pytest.raises(FanwallError, match="garbled"):
            packing.unpack_batch(damaged, NOW)


def test_a_damaged_batch_is_refused_or_has_whole_keys():
    whole, taken = example(), 0
    for _ in range(20_000):
        data = bytearray(whole)
        for _ in range(random.randint(1, 3)):
            at = random.randrange(len(data))
            data[at : at + random.choice((0, 1, 1, 2))] = random.randbytes(random.choice((0, 1, 1)))
        with suppress(FanwallError):
            ends, some = packing.unpack_batch(bytes(data), NOW)
            found = [key for key, _ in ends] + [key for copy in some for key in copy[1:3]]
            assert {len(key) for key in found} <= set(KEY_LENGTHS)
            taken += 1
    assert 0 < taken < 20_000


def open_session(controller, port):
    flow = Flow(4, UDP, 1, 2, port, 53)
    both = make_key(1, 0, flow), reply_key(2, 0, flow)
    session = Session(both, None, None, None, 0, 0, ESTABLISHED)
    controller.table.add(session, 4, is_copy=True)
    for listener in controller.first_packets.opener.on_open:
        listener(session)
    return session


def bare_controller():
    controller = MagicMock()
    controller.context.configure_mock(events=Counter(), gateways={})
    controller.context.options.ledger = None
    controller.context.switch.pipeline.size.return_value = 2 * 4096
    controller.first_packets.opener.on_open = []
    controller.expiry.ask_states = lambda sessions: asyncio.sleep(0)
    controller.table = SessionTable(controller.context)
    return controller


def test_a_batch_that_is_under_way_when_the_link_fails_raises_a_plain_error():
    async def lose_link(_):
        raise Unheard("it was silent")

    controller = bare_controller()
    sender = Sender(controller, lose_link)
    sender.set_heard(True)
    with pytest.raises(Unheard):
        asyncio.run(sender.send([open_session(controller, 1)]))


@pytest.mark.parametrize("is_heard", [True, False], ids=["slow", "down"])
def test_a_sender_keeps_no_ended_session_for_a_peer_that_does_not_answer(is_heard):
    controller = bare_controller()
    table = controller.table

    async def churn():
        sender = Sender(controller, lambda _: asyncio.Event().wait())
        sender.set_heard(is_heard)
        jobs = sender.keep_ripening, sender.keep_sending, sender.keep_hurrying
        tasks = [asyncio.create_task(job()) for job in jobs]
        stuck = open_session(controller, 0)
        while is_heard and not sender.shared[stuck.slot]:
            await asyncio.sleep(0.01)
        sessions = [open_session(controller, port) for port in range(1, 1000)]
        for session in sessions:
            table.set_state(session, ESTABLISHED)
            table.set_blocked(session, True)
            table.set_state(session, CLOSING)
            table.end(session, "closed")
        watched = sessions[0]
        del sessions, session
        table._ending.clear()  # as the table would, with a switch to write to and later sessions
        table._opening.clear()
        table._lately_ended.clear()
        async with asyncio.timeout(10):
            while sys.getrefcount(watched) > 2:
                await asyncio.sleep(0.01)
        assert not any(task.done() for task in tasks)

    asyncio.run(churn())
