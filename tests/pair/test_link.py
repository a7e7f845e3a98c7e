"""The link between two members, on loopback."""

import asyncio
import functools
import os
import shutil
import socket
import ssl
import struct
import subprocess
from collections import Counter
from contextlib import asynccontextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.errors import FanwallError
from fanwall.policy.pair import Member, Pair
from fanwall_controller.pair import link as link_module
from fanwall_controller.pair.connection import LARGEST_PAYLOAD, Frame, Kind, LinkDown, read_frame
from fanwall_controller.pair.key import make_key, read_key
from fanwall_controller.pair.link import VERSION, Link

A, B, STRANGER = "127.0.0.1", "127.0.0.2", "127.0.0.3"
HELLO = Frame(Kind.HELLO, call=VERSION, payload=b"a").pack()


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(asyncio.wait_for(test(*arguments, **options), 60))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def says(link, words):
    return until(lambda: any(words in each for each in link.problems()))


class Two:
    """`a` connects, and `b` listens."""

    def __init__(self, directory):
        self.keys = {name: directory / f"{name}.pem" for name in "ab"}
        make_key(self.keys["a"])
        shutil.copy(self.keys["a"], self.keys["b"])
        with socket.create_server((B, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.events = Counter()
        self.a, self.b = Link(Counter(), 0.05), Link(self.events, 0.05)
        members = Member("a", A), Member("b", B, self.port)
        self.a.configure(Pair(members, self.keys["a"], 0))
        self.b.configure(Pair(members, self.keys["b"], 1))

    def replace_key(self, name):
        self.keys[name].unlink()
        make_key(self.keys[name])

    def linked(self):
        return until(lambda: self.a.connected and self.b.connected)

    @asynccontextmanager
    async def client(self, source=A, context=None):
        """Connects to `b` in the place of `a`."""
        await until(
            lambda: "not been reached" not in self.b.why_down and "no key" not in self.b.why_down
        )
        reader, writer = await asyncio.open_connection(
            B, self.port, local_addr=(source, 0), ssl=context
        )
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


@asynccontextmanager
async def running(*links):
    tasks = [asyncio.create_task(link.keep_linked()) for link in links]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        for task in tasks:
            with suppress(asyncio.CancelledError):
                await task


@pytest.fixture
def two(tmp_path):
    return Two(tmp_path)


@in_loop
async def test_messages_keep_their_order_across_channels(two):
    heard = []
    two.b.listen("even", heard.append)
    two.b.listen("odd", heard.append)
    sent = [bytes([number]) * number * 100 for number in range(200)]
    assert not two.a.send("even", b"too early")
    async with running(two.a, two.b):
        await two.linked()
        for number, payload in enumerate(sent):
            assert two.a.send("odd" if number % 2 else "even", payload)
        await until(lambda: len(heard) == len(sent))
        assert two.a.problems() == two.b.problems() == []
    assert heard == sent


@in_loop
async def test_long_calls_cross_both_ways_and_errors_come_back(two):
    async def reverse(payload):
        if payload == b"no":
            raise FanwallError("it will not")
        return payload[::-1]

    two.a.answer("reverse", reverse)
    two.b.answer("reverse", reverse)
    long = os.urandom(3 * LARGEST_PAYLOAD + 1)
    async with running(two.a, two.b):
        await two.linked()
        calls = [link.call("reverse", each) for link in (two.a, two.b) for each in (long, b"")]
        assert await asyncio.gather(*calls) == [long[::-1], b""] * 2
        with pytest.raises(FanwallError, match="it will not"):
            await two.a.call("reverse", b"no")
        with pytest.raises(FanwallError, match="does not answer on the channel other"):
            await two.a.call("other")


@in_loop
async def test_a_call_fails_when_the_peer_stops_and_the_link_returns_with_it(two):
    asked, changes = asyncio.Event(), []

    async def hang(_):
        asked.set()
        await asyncio.Event().wait()

    two.b.answer("hang", hang)
    two.a.on_connect.append(lambda: changes.append("up"))
    two.a.on_disconnect.append(lambda: changes.append("down"))
    async with running(two.a):
        async with running(two.b):
            await two.linked()
            call = asyncio.create_task(two.a.call("hang"))
            await asked.wait()
        with pytest.raises(LinkDown, match=f"no link to b at {B}: it closed"):
            await call
        await says(two.a, "Connection refused")
        async with running(two.b):
            await two.linked()
            assert changes == ["up", "down", "up"]


@in_loop
async def test_a_slow_listener_holds_the_sender_back_without_breaking_the_link(two):
    go, heard = asyncio.Event(), []

    async def slowly(payload):
        await go.wait()
        heard.append(len(payload))

    async def flood():
        for _ in range(100):
            two.a.send("much", bytes(LARGEST_PAYLOAD))
            await two.a.drain()

    two.b.listen("much", slowly)
    async with running(two.a, two.b):
        await two.linked()
        flooding = asyncio.create_task(flood())
        await asyncio.sleep(1)  # longer than the silence that ends a link
        assert not flooding.done() and two.a.backlog <= 2 * LARGEST_PAYLOAD
        go.set()
        await until(lambda: len(heard) == 100)
        assert two.events["pair_links"] == 1


@in_loop
async def test_a_sender_that_never_drains_loses_the_link_and_not_its_memory(two):
    two.b.listen("much", lambda _: asyncio.Event().wait())
    async with running(two.a, two.b):
        await two.linked()
        assert not all(two.a.send("much", bytes(LARGEST_PAYLOAD)) for _ in range(100))
        await says(two.a, "64 MiB behind")


@in_loop
async def test_members_with_different_keys_both_say_so_and_link_once_that_is_mended(two):
    two.replace_key("b")
    async with running(two.a, two.b):
        await says(two.a, "its key is not the one in")
        await says(two.b, "have the same b.pem")
        assert not two.events["pair_links"]
        shutil.copy(two.keys["b"], two.keys["a"])
        await two.linked()


@in_loop
async def test_the_key_is_replaced_one_member_at_a_time_without_a_break(two):
    async with running(two.b):
        async with running(two.a):
            await two.linked()
            old = read_key(two.keys["a"])
            two.replace_key("a")
            await says(two.b, "is not the key that a has")
            shutil.copy(two.keys["a"], two.keys["b"])
            await until(lambda: two.a.problems() == two.b.problems() == [])
            assert two.events["pair_links"] == 1
        old.client.verify_mode = 0
        async with two.client(context=old.client) as (_, writer):
            writer.write(HELLO)
            await says(two.b, "its key is not the one in")


@in_loop
async def test_strangers_get_nothing_and_do_not_disturb_the_link(two):
    async with running(two.a, two.b):
        await two.linked()
        no_certificate = ssl.create_default_context()
        no_certificate.check_hostname, no_certificate.verify_mode = False, 0
        for source, context in ((STRANGER, None), (A, None), (A, no_certificate)):
            async with two.client(source, context) as (reader, writer):
                writer.write(HELLO)
                with suppress(OSError):
                    assert b"\x01\x00" not in await reader.read()
        await until(lambda: two.events["pair_handshakes_failed"] == 2)
        assert two.events["pair_connections_refused"] == two.events["pair_links"] == 1
        assert two.b.problems() == []


@pytest.mark.parametrize(
    "sent, words",
    [
        (Frame(Kind.HELLO, call=99, payload=b"a").pack(), "speaks version 99"),
        (Frame(Kind.HELLO, call=VERSION, payload=b"b").pack(), "calls itself b too"),
        (Frame(Kind.MESSAGE, "early").pack(), "garbled frame"),
        (HELLO + bytes(10), "garbled frame"),
        (HELLO + struct.pack("!BBII", Kind.MESSAGE, 0, 0, 2**32 - 1), "too long"),
        (HELLO + Frame(Kind.MESSAGE, "number", 0, b"ten").pack(), "could not use"),
        (HELLO + Frame(Kind.REQUEST_PIECE, "x", 1, bytes(2000)).pack(), "MiB at once"),
        (HELLO, "silent for 0.6 s"),
        (b"", "did not finish the handshake"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@in_loop
async def test_a_faulty_peer_is_dropped_with_the_cause(two, sent, words, monkeypatch):
    monkeypatch.setattr(link_module, "LARGEST_CALL", 1000)
    two.b.listen("number", lambda payload: print(int(payload)))
    async with running(two.b):
        async with two.client(context=read_key(two.keys["a"]).client) as (_, writer):
            writer.write(sent)
            await says(two.b, words)
        async with running(two.a):
            await two.linked()


@in_loop
async def test_a_key_that_is_out_of_date_by_this_clock_still_links(two):
    """To a member whose clock is behind, a new certificate is not valid yet."""
    key, text = two.keys["a"], two.keys["a"].read_text()
    expired = subprocess.check_output(
        ["openssl", "x509", "-in", key, "-key", key, "-days", "0"], text=True
    )
    await asyncio.sleep(1.1)  # it is valid only for the second in which it was made
    for path in two.keys.values():
        path.write_text(text[: text.index("-----BEGIN CERT")] + expired)
    async with running(two.a, two.b):
        await two.linked()


@given(st.binary(max_size=40))
def test_any_bytes_are_a_frame_or_end_the_link(data):
    async def read():
        reader = asyncio.StreamReader()
        reader.feed_data(data)
        reader.feed_eof()
        with suppress(LinkDown):
            assert data.startswith((await read_frame(reader)).pack())

    asyncio.run(read())


def test_a_key_is_private_and_is_never_overwritten(tmp_path):
    key = make_key(path := tmp_path / "pair.pem")
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FanwallError, match="exists"):
        make_key(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_key(path).fingerprint == key.fingerprint


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.chmod(0o644), "every user"),
        (lambda path: path.write_text(""), "not a whole key"),
        (lambda path: path.write_text(path.read_text()[:-100]), "not a whole key"),
        (lambda path: path.write_text(path.read_text()[50:]), "not a whole key"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a whole key"),
    ],
)
def test_a_bad_key_file_is_named(tmp_path, spoil, words):
    make_key(path := tmp_path / "pair.pem")
    spoil(path)
    with pytest.raises(FanwallError, match=words):
        read_key(path)
