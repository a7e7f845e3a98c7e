import gzip
import lzma
import random

import pytest

from fanwall.errors import FanwallError
from fanwall.signatures import files
from fanwall.signatures.files import read_signatures
from fanwall.signatures.syntax import Header, Option, parse_rule
from fanwall_inspect.rules.affinity import affinity_of
from fanwall_inspect.rules.keywords import KNOWN
from fanwall_inspect.rules.placement import Place, place_rule

FIRST = 'alert tcp any any -> any 80 (msg:"caf\u00e9"; content:"a\\;b"; sid:1;)'
SECOND = 'drop udp any any -> any any (content:"x"; sid:2;)'
CLEAN = f"{FIRST}\n{SECOND}\n"


def read(tmp_path, content, name="local.rules"):
    (tmp_path / name).write_bytes(content)
    return read_signatures([tmp_path / name])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.rules", CLEAN.encode("utf-8-sig")),
        ("joined.rules", f"{FIRST}\n".encode("utf-8-sig") + SECOND.encode("utf-8-sig")),
        ("crlf.rules", CLEAN.replace("\n", "\r\n").encode()),
        ("cr.rules", CLEAN.replace("\n", "\r").encode()),
        ("indented.rules", f"  {FIRST}  \n\n\t{SECOND}".encode()),
        ("continued.rules", CLEAN.replace("; sid", "; \\ \r\nsid").encode()),
        ("open.rules", f"{FIRST}\n{SECOND}\\".encode()),
        ("comments.rules", b"# caf\xe9 \\\n" + f"{FIRST}\n  # {FIRST}\n{SECOND}".encode()),
        ("packed.rules.gz", gzip.compress(CLEAN.encode())),
        ("packed.rules.xz", lzma.compress(CLEAN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert [signature.text for signature in read(tmp_path, content, name)] == [FIRST, SECOND]


def test_a_continued_rule_is_placed_at_its_first_line(tmp_path):
    text = "# note\n" + CLEAN.replace("; sid", "; \\\n  sid")

    assert [signature.line for signature in read(tmp_path, text.encode())] == [2, 4]


def test_a_directory_stands_for_its_rule_files(tmp_path):
    (tmp_path / "b.rules").write_text(SECOND)
    (tmp_path / "a.rules").write_text(FIRST)
    (tmp_path / "notes.txt").write_text("not a rule")

    assert [signature.text for signature in read_signatures([tmp_path])] == [FIRST, SECOND]


def test_latin_1_is_mended_in_a_message_but_never_in_a_pattern(tmp_path):
    (signature,) = read(tmp_path, b'alert ip any any -> any any (msg:"\xe9"; content:"\xe9";)')

    assert signature.rule.first("msg") == "\ufffd"
    assert signature.rule.first("content").encode(errors="surrogateescape") == b"\xe9"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("wide.rules", CLEAN.encode("utf-16"), "save it again as UTF-8"),
        ("cut.rules.xz", lzma.compress(CLEAN.encode())[:-9], "ended before"),
        ("plain.rules.gz", CLEAN.encode(), "Not a gzipped file"),
    ],
    ids=("utf-16", "truncated", "misnamed"),
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(FanwallError, match=f"{name}: .*{cause}"):
        read(tmp_path, content, name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FanwallError, match=r"gone\.rules: .*No such file"):
        read_signatures([tmp_path / "gone.rules"])


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_CHARACTERS", 1 << 20)

    with pytest.raises(FanwallError, match="limit of 1 MiB"):
        read(tmp_path, gzip.compress(b"#" * (2 << 20)), "bomb.rules.gz")


def test_a_rule_splits_where_suricata_splits_it():
    rule = parse_rule('Alert TCP [a, [b, c]] any <> !$X [1, 2] ( Content: "x\\;(y)" ;nocase; )')

    assert rule.header == Header("tcp", "[a, [b, c]]", "any", "<>", "!$X", "[1, 2]")
    assert rule.options == (Option("content", '"x\\;(y)"'), Option("nocase"))


PIECES = [*'"\\;:,|!/() \t<>1aU$', "isset", "set", "load "]
PARSED = ["content", "pcre", "flowbits", "flowint", "xbits", "dataset", "flags", "dsize", "flow"]
NAMES = [*sorted(KNOWN), *PARSED * 50]


def test_any_line_is_placed_and_survives_being_written_back():
    rng = random.Random(1)
    for _ in range(3000):
        body = "".join(
            f"{name}:{''.join(rng.choices(PIECES, k=rng.randrange(5)))};"
            for name in rng.choices(NAMES, k=rng.randrange(5))
        )
        protocol = rng.choice(["tcp", "udp", "ip", "http", "dns", "["])
        rule = parse_rule(f"drop {protocol} $A any -> any any ({body})")

        placement = place_rule(rule, {"A": "$A"})

        assert bool(placement.filters) == (placement.place is Place.TAIL)
        assert bool(placement.stay_home or placement.pins) == (placement.place is Place.HOME)
        if rule:
            affinity_of([rule])
            assert parse_rule(str(rule)).options == rule.options
