"""Reads block-list files as threat feeds publish them. An ambiguous line is an error."""

import io
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import itemgetter
from pathlib import Path
from socket import AF_INET, inet_pton

from fanwall.garbage import collector_paused
from fanwall.policy.lists import nft
from fanwall.policy.lists.entries import Block
from fanwall.policy.lists.entries import parse_block as parse_block
from fanwall.policy.lists.lines import read_line
from fanwall.policy.lists.records import Table, heading, implied_heading, json_values, read_json
from fanwall.policy.loader import read_text
from fanwall.policy.model import AddressSet
from fanwall.policy.problems import MAX_PROBLEMS, Invalid, PolicyError, Problem
from fanwall.policy.ranges import Range, Ranges, merge, merge_sorted

MAX_LIST_BYTES = 128 << 20
MAX_LIST_LINES = 4_000_000
_SORTED_AT_ONCE = 20_000

Report = Callable[[int, str], None]  # called with a line's number and what is wrong with it

# A fast path for the usual line of a feed: one address or network, and perhaps a comment.
_THEN_A_COMMENT = r"\s*(?:(?:#|;\s*[G-Zg-z]).*)?"
_USUAL = re.compile(r"([0-9.]+)(/[0-9]+|)" + _THEN_A_COMMENT)
_USUAL_V6 = re.compile(r"([0-9a-fA-F]+:[0-9a-fA-F:]+(?:/[0-9]+)?)" + _THEN_A_COMMENT)
_HOST_MASKS = {"": 0} | {f"/{length}": (1 << 32 - length) - 1 for length in range(8, 33)}
_COMMENT_MARKS = ("#", ";", "//", "sep=")  # Excel starts a CSV file with "sep="
_FIRST_CONTENT = re.compile(r"^[ \t\ufeff]*+(?!#|;|//)(\S.*)", re.MULTILINE)
_JSON_START = re.compile(r'\{|\[\s*(?:[\]{"]|$)')
WEB_PAGE = re.compile(r"<(?:!doctype|html|head|body|\?xml)", re.IGNORECASE)


def read_block_list(path: Path | str) -> AddressSet:
    return parse_block_list(read_text(path, MAX_LIST_BYTES), str(path))


def parse_block_list(text: str, name: str) -> AddressSet:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LIST_LINES:
        raise PolicyError(Problem(name, 1, f"the list has more than {MAX_LIST_LINES:,} lines"))
    runs: dict[int, list[Range]] = {4: [], 6: []}
    problems: list[Problem] = []

    def report(line: int, cause: str) -> None:
        problems.append(Problem(name, line, cause))
        if len(problems) == MAX_PROBLEMS:
            raise PolicyError(*problems)

    with collector_paused():
        for version, run in _read(text, report):
            runs[version].append(run)
        if problems:
            raise PolicyError(*problems)
        return AddressSet(_merged(runs[4]), _merged(runs[6]))


def _merged(runs: list[Range]) -> Ranges:
    """Merges piece by piece, since one sort of a million would hold the GIL for half a second."""
    if len(runs) <= _SORTED_AT_ONCE:
        return merge(runs)
    cuts = sorted(first for first, _ in runs[:: _SORTED_AT_ONCE // 4])
    pieces: list[list[Range]] = [[] for _ in range(len(cuts) + 1)]
    for run in runs:
        pieces[bisect_right(cuts, run[0])].append(run)
    return merge_sorted(chain.from_iterable(sorted(each, key=itemgetter(0)) for each in pieces))


def _read(text: str, report: Report) -> Iterable[Block]:
    if (first := _FIRST_CONTENT.search(text)) is None:
        return ()
    line = first[1].strip()
    if WEB_PAGE.match(line):
        number = text.count("\n", 0, first.start()) + 1
        report(number, "this is a web page, and not a list of addresses; did its download fail?")
        return ()
    if _JSON_START.match(line) and not (line[0] == "{" and line[-1] == "}"):
        return _read_json_document(text, report)
    return _read_nft(text, report) if nft.START.fullmatch(line) else _read_lines(text, report)


def _read_lines(text: str, report: Report) -> Iterator[Block]:
    """Reads line by line. The format may change midway, since people concatenate lists."""
    table: Table | None = None
    commented: Table | None = None  # a heading in a comment, used if the next row fits it
    for number, line in enumerate(io.StringIO(text), 1):
        if table is None and (usual := _USUAL.fullmatch(line.strip())):
            try:
                address = int.from_bytes(inet_pton(AF_INET, usual[1]))
                host_mask = _HOST_MASKS[usual[2]]
            except (OSError, KeyError):
                pass  # the slow path below reports the error
            else:
                commented = None
                yield 4, (address & ~host_mask, address | host_mask)
                continue
        row = line.strip("\ufeff \n")  # keep a leading tab, which may mark an empty cell
        line = row.strip()
        is_row = table is not None and table.delimiter == ";" and line.count(";") > 1
        if line.startswith(_COMMENT_MARKS) and not (is_row and line[0] == ";"):
            commented = heading(line.lstrip("#;/ ")) or commented
            continue
        try:
            if table is None and (usual := _USUAL_V6.fullmatch(line)):
                commented = None
                yield parse_block(usual[1])
            elif line.startswith("{"):
                yield from (each for _, value in json_values(line) for each in read_json(value))
            elif headed := heading(row):
                table = headed
            elif line:
                if commented and commented.fits(row):
                    table = commented
                table, commented = table or implied_heading(line), None
                if found := table.read(row) if table else read_line(line):
                    yield found
        except Invalid as error:
            report(number, str(error))
        except json.JSONDecodeError as error:
            report(number, _not_json(error))


def _read_json_document(text: str, report: Report) -> Iterator[Block]:
    try:
        for offset, value in json_values(text):
            try:
                yield from read_json(value)
            except Invalid as error:
                report(text.count("\n", 0, offset) + 1, str(error))
    except json.JSONDecodeError as error:
        report(error.lineno, _not_json(error))


def _not_json(error: json.JSONDecodeError) -> str:
    is_cut = error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip()
    return f"this is not valid JSON ({error.msg}){'; is it cut short?' if is_cut else ''}"


def _read_nft(text: str, report: Report) -> Iterator[Block]:
    reader, number = nft.NftReader(), 0
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            yield from reader.read(line)
        except Invalid as error:
            report(number, str(error))
    if reader.depth:
        report(number, "its braces do not pair up; is it cut short?")
