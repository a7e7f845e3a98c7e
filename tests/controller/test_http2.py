"""Our HTTP/2 frames, against the h2 library's and against damaged ones."""

import random
from collections import defaultdict
from contextlib import suppress

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes

from fanwall.rpc.http2 import Broken, Session

REQUEST = [(b":method", b"POST"), (b":path", b"/a"), (b":scheme", b"http"), (b":authority", b"h")]


class Heard:
    def __init__(self):
        self.streams = defaultdict(list)

    def on_headers(self, stream_id, headers):
        self.streams[stream_id].append(list(headers))

    def on_data(self, stream_id, data, counted):
        self.streams[stream_id].append((data, counted))

    def on_end(self, stream_id):
        self.streams[stream_id].append("end")

    def on_reset(self, stream_id):
        self.streams[stream_id].append("reset")

    def on_credit(self, stream_id, amount):
        self.streams[stream_id].append(amount)


def conversation(chance):
    """What an h2 client sends, and what a server should hear of it."""
    client, said = H2Connection(H2Configuration(client_side=True)), defaultdict(list)
    client.initiate_connection()
    for stream_id in range(1, 24, 2):
        note = chance.choice([b"usual"] * 4 + [b"%d" % stream_id * chance.choice([5, 900])])
        headers = [*REQUEST, (b"note", note)]
        client.send_headers(stream_id, headers, priority_weight=chance.choice([None, 7]))
        data, padding = chance.randbytes(chance.randrange(50)), chance.choice([None, 0, 9])
        client.increment_flow_control_window(stream_id, stream_id)
        client.ping(bytes(8))
        ends = chance.random() < 0.7
        client.send_data(stream_id, data, end_stream=ends, pad_length=padding)
        if not ends:
            client.reset_stream(stream_id)
        counted = len(data) + (0 if padding is None else 1 + padding)
        said[stream_id] = [headers, stream_id, (data, counted), "end" if ends else "reset"]
    return client.data_to_send(), said


@pytest.mark.parametrize("seed", range(10))
def test_frames_are_heard_however_the_bytes_are_cut(seed):
    chance, heard = random.Random(seed), Heard()
    session, (sent, said) = Session(heard, client_side=False), conversation(chance)
    while sent:
        cut = chance.choice([1, 5, 200])
        session.receive(sent[:cut])
        sent = sent[cut:]
    assert heard.streams == said


def test_damaged_frames_are_refused_or_heard_and_nothing_else():
    chance, refused = random.Random(0), 0
    sound, _ = conversation(chance)
    for _ in range(1500):
        damaged = bytearray(sound)
        for _ in range(chance.randint(1, 6)):
            damaged[chance.randrange(len(damaged))] = chance.choice(
                [0, 1, 9, chance.randrange(256)]
            )
        refused += 1
        with suppress(Broken):
            Session(Heard(), client_side=False).receive(damaged)
            refused -= 1
    assert 100 < refused < 1400


@pytest.mark.parametrize("client_side", [False, True])
def test_a_web_peer_is_told_from_a_grpc_one(client_side):
    with pytest.raises(Broken, match="does not speak gRPC"):
        Session(Heard(), client_side=client_side).receive(b"HTTP/1.1 400 Bad Request\r\n\r\n")


def test_what_we_send_keeps_to_the_other_ends_settings():
    ours, server = Session(Heard(), client_side=True), H2Connection(H2Configuration(False))
    server.initiate_connection()
    server.update_settings(
        {SettingCodes.INITIAL_WINDOW_SIZE: 99, SettingCodes.HEADER_TABLE_SIZE: 0}
    )
    ours.receive(server.data_to_send())
    assert (ours.room(0), ours.room(-99), ours.room(10**6)) == (99, 0, 16384)
    requests = [REQUEST, REQUEST, [*REQUEST, (b"long", b"x" * 40_000)], REQUEST]
    for number, headers in enumerate(requests):
        ours.send_headers(2 * number + 1, headers, end=True)
    heard = server.receive_data(bytes(ours.output))
    assert [e.headers for e in heard if isinstance(e, events.RequestReceived)] == requests
