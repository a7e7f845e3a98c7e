"""What is remembered of a host name's answers."""

import pytest

from fanwall.policy.resolving import Answer
from fanwall_controller.config.host_addresses import MOST_ADDRESSES, HostAddresses, after_answer

A, B, V6 = "192.0.2.1", "192.0.2.2", "2001:db8::1"


def answer(*v4):
    return Answer({4: list(v4), 6: []}, 30, None)


def test_an_address_stays_until_it_has_been_absent_for_the_whole_time():
    held = {}
    for now, given, expected in [
        (100, A, {A}),
        (110, B, {A, B}),
        (150, A, {A, B}),
        (160, B, {A, B}),
        (219, B, {A, B}),
        (220, B, {B}),
    ]:
        held = after_answer(held, answer(given), 60, now)
        assert set(held) == expected


def test_a_question_that_fails_removes_none_of_its_addresses():
    only_v4 = Answer({4: [B]}, 30, "no answer")
    assert set(after_answer({A: None, V6: 1.0}, only_v4, 0, 1e9)) == {B, V6}


def test_a_name_with_endless_addresses_keeps_the_latest():
    old = {f"10.0.{n >> 8}.{n & 255}": 1.0 + n for n in range(MOST_ADDRESSES)}
    assert set(after_answer(old, answer(A), 1e9, 5000)) == {A, *old} - {"10.0.0.0"}


@pytest.mark.parametrize("text", ["", "{}x", "7", '[["a", [], 1, {"b": null}]]', "[[1, 2, 3, 4]]"])
def test_a_damaged_file_stops_no_start(tmp_path, text, caplog):
    (tmp_path / "hosts.json").write_text(text)
    assert HostAddresses(tmp_path).contents == {}
    assert "looked up afresh" in caplog.text
