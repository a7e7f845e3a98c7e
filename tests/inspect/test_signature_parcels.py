"""What the controller finds wrong with the policy's signatures before any server sees them."""

import gzip
import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.errors import FanwallError
from fanwall.signatures.index import Index, read_parcel, shrinkage


def rules(count, start=1):
    return "".join(
        f'alert tcp any any -> any any (msg:"a (b)"; content:"x"; sid:{sid};)\n'
        for sid in range(start, start + count)
    )


def naming(option):
    return f"alert http any any -> any any (http.uri; {option}; sid:9;)\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.rules", None, r"a\.rules: cannot read the rules: No such file"),
        ("a.rules", b"\n", r"a\.rules: it is empty"),
        ("a.rules", b"# all off\n", r"a\.rules: no rule is enabled"),
        ("a.rules", b"\n<!DOCTYPE html>\n<title>502</title>", r"a\.rules:1: this is a web page"),
        ("a.rules", b"429: Too Many Requests\n", r"a\.rules:1: this is not a rule"),
        ("a.rules", rules(3).replace("2;)", "2)").encode(), r"a\.rules:2: this is not a rule"),
        ("a.rules", rules(2).encode() + bytes(99), r"a\.rules: not UTF-8 text"),
        ("a.rules.gz", gzip.compress(rules(99).encode())[:-9], r"a\.rules\.gz: cannot read"),
        ("a.rules.xz", b"<html>", r"a\.rules\.xz: cannot read"),
        ("a.rules", naming("lua:gone.lua").encode(), r"a\.rules:1: the rule names .*/gone\.lua"),
    ],
    ids=range(10),
)
def test_a_file_that_is_plainly_broken_is_refused_with_its_place(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(FanwallError, match=cause):
        read_parcel([tmp_path / name])


@pytest.mark.parametrize("last", [rules(1, 2), "# " + rules(1, 2)], ids=["enabled", "disabled"])
def test_a_file_cut_anywhere_in_a_rule_is_refused(tmp_path, last):
    path = tmp_path / "cut.rules"
    for length in range(len("# alert t"), len(last) - 1):
        path.write_text(rules(1) + last[:length])
        with pytest.raises(FanwallError, match=r"cut\.rules:2: the file is cut off"):
            read_parcel([path])
    path.write_text(rules(1) + last.rstrip())
    assert read_parcel([path]).root


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.rules")
    with pytest.raises(FanwallError, match="not a regular file"):
        read_parcel([tmp_path])


def test_a_file_that_halves_or_leaves_its_directory_is_doubted_unless_the_policy_drops_it(tmp_path):
    feed, local = tmp_path / "feed.rules", tmp_path / "local.rules"
    feed.write_text(rules(200))
    local.write_text(rules(1, 999))
    before = read_parcel([tmp_path])

    def doubt(*paths):
        return shrinkage(before, read_parcel(paths), paths)

    feed.write_text(rules(100))
    assert doubt(tmp_path) is None
    feed.write_text(rules(99))
    assert doubt(feed, local).startswith(f"{feed}: it has 99 rules, and had 200")
    feed.unlink()
    assert "it has 0 rules" in doubt(tmp_path)
    assert doubt(local) is None


def test_the_parcel_follows_the_files_that_rules_name_and_not_how_they_are_packed(tmp_path):
    path, listed = tmp_path / "a.rules.gz", tmp_path / "lists/paths.lst"
    text = naming("dataset:isset,a,type string,load lists/paths.lst") + naming(
        "dataset:set,b,type string,load later.lst,save later.lst"
    )
    listed.parent.mkdir()
    listed.write_text("YQ==\n")
    path.write_bytes(gzip.compress(text.encode(), mtime=1))
    first = read_parcel([path])
    assert first.read(Index.of(first).names[listed]) == b"YQ==\n"

    path.write_bytes(gzip.compress(text.encode(), mtime=2))
    assert read_parcel([path]) == first
    listed.write_text("Yg==\n")
    assert read_parcel([path]).root != first.root


@given(st.binary(max_size=40), st.integers(0, 90))
def test_any_bytes_in_a_rule_are_read_or_refused(tmp_path_factory, noise, at):
    path, text = tmp_path_factory.getbasetemp() / "any.rules", naming("lua:x").encode()
    path.write_bytes(text[:at] + noise + text[at:])
    with suppress(FanwallError):
        parcel = read_parcel([path])
        assert set(Index.of(parcel).names.values()) | {parcel.root} == set(parcel.files)
