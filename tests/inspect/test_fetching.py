"""Large files on their way to a server, over a link that the test makes unreliable."""

import asyncio
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.batches import split_batch
from fanwall.transfer import PIECE, WINDOW_PIECES, Parcel, answer, is_piece, key_of
from fanwall_inspect.fetching import Fetcher

CONTENT = random.Random(1).randbytes(300_000)
PARCEL = Parcel.of(CONTENT, [b"", b"small"])


class Link:
    def __init__(self, directory, *, loss=0.0, mtu=1500, change=lambda piece: piece):
        self.loss, self.mtu, self.change, self.sent = loss, mtu, change, 0
        self.chance = random.Random(2)
        self.fetcher = Fetcher(directory, os.getgid(), 1500, self.ask, lambda: None)

    def ask(self, request):
        if self.chance.random() < self.loss:
            return
        for piece in answer(request, [PARCEL], self.mtu):
            self.sent += len(piece) - PIECE.size
            assert len(piece) - PIECE.size <= self.mtu
            if self.chance.random() >= self.loss:
                delay = self.chance.random() * self.loss / 100
                asyncio.get_running_loop().call_later(delay, self.deliver, piece)

    def deliver(self, piece):
        self.fetcher.on_piece(self.change(piece))

    def fetch(self):
        asyncio.run(asyncio.wait_for(self.fetcher.fetch(PARCEL.files), 60))


def stored(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(("loss", "mtu"), [(0, 1500), (0.2, 1500), (0.05, 576)])
def test_files_arrive_whole_despite_loss_disorder_and_a_small_mtu(tmp_path, loss, mtu):
    Link(tmp_path, loss=loss, mtu=mtu).fetch()
    assert stored(tmp_path) == {name: PARCEL.read(name) for name in PARCEL.files}


def test_a_restarted_server_fetches_only_what_it_lacks_or_finds_damaged(tmp_path):
    Link(tmp_path).fetch()
    (again := Link(tmp_path)).fetch()
    assert again.sent == 0

    (tmp_path / PARCEL.root).write_bytes(CONTENT[:1000])
    Link(tmp_path).fetch()
    assert stored(tmp_path)[PARCEL.root] == CONTENT


def test_a_file_that_arrives_damaged_is_fetched_again(tmp_path, monkeypatch):
    monkeypatch.setattr("fanwall_inspect.fetching._RETRY_SECONDS", 0)
    errors = []

    def damage_until_noticed(piece):
        errors.append(link.fetcher.error)
        return piece if any(errors) else piece[:-1] + bytes([piece[-1] ^ 1])

    (link := Link(tmp_path, change=damage_until_noticed)).fetch()
    assert "a file from the controller arrived damaged" in errors
    assert link.fetcher.error is None
    assert stored(tmp_path)[PARCEL.root] == CONTENT


def test_files_that_nothing_names_are_removed(tmp_path):
    (link := Link(tmp_path)).fetch()
    link.fetcher.keep_only({PARCEL.root})
    assert list(stored(tmp_path)) == [PARCEL.root]


@given(st.integers(0, 2**16 - 1), st.integers(0, 2**19), st.integers(0, 2**32 - 1))
def test_no_request_gets_more_than_a_window(length, offset, size):
    request = PIECE.pack(file=key_of(PARCEL.root), length=length, offset=offset, size=size)
    pieces = list(answer(request, [PARCEL], 1500))
    assert len(pieces) <= WINDOW_PIECES
    assert PARCEL.files[PARCEL.root][offset:].startswith(b"".join(p[PIECE.size :] for p in pieces))


def test_no_part_of_a_batch_is_taken_for_a_piece():
    assert not any(map(is_piece, split_batch(0, CONTENT)))
