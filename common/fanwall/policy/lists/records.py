"""Entries with named fields: the rows of a CSV file under a heading, and JSON objects."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fanwall.policy.lists.entries import Block, from_parts, is_block
from fanwall.policy.lists.lines import read_line
from fanwall.policy.problems import Invalid, quote

# Patterns for column names, which are first reduced to lower-case letters and digits.
_FIRST = re.compile(r"(ip|range)?(start|first|from|begin)(ip|address)?")
_LAST = re.compile(r"(ip|range)?(end|last|to)(ip|address)?")
_ADDRESS = re.compile(
    r"(src|source|dst|destination)?(ip(v[46])?(addr|address)?|addr|address)(e?s)?"
)
_INDICATOR = re.compile(r"ioc(value)?|indicator")  # abuse.ch writes these as ADDRESS:PORT
_NETWORK = re.compile(r"(ip(v[46])?)?(cidr|prefix|subnet|netblock|net(work)?|range)s?")
_LENGTH = re.compile(
    r"(cidr|prefix|(sub)?net|mask)?(mask|len|length|bits)|cidr|prefix|subnet|netblock"
)
_HOST_NAMES = ("hostname", "rdns", "ptr")  # these columns may hold an address as a name

_WITH_PORT = re.compile(r"([\d.]+):\d+|\[(.*)\]:\d+")
_DATED_ROW = re.compile(r'"?\d{4}-\d\d-\d\d[ T][\d:]+"?,"?[\d.]+"?,"?(\d{3,5})\b')
_LONGEST_HEADING = 2000


@dataclass(frozen=True)
class Columns:
    names: Sequence[str]
    first: int
    last: int | None
    length: int | None

    def read(self, cells: Sequence[str]) -> Block:
        places = (self.first, self.last, self.length)
        if any(at is not None and at >= len(cells) for at in places):
            raise Invalid("this row has fewer columns than the heading; is it cut short?")
        first, last, length = ("" if at is None else cells[at] for at in places)
        if self.last is not None and not last and not length:
            raise Invalid("the end of this range has no value; is it cut short?")
        for at, cell in enumerate(cells):
            name = self.names[at] if at < len(self.names) else ""
            if at not in places and name not in _HOST_NAMES and cell != first and is_block(cell):
                raise Invalid(f"cannot tell whether {quote(cell)} is to be blocked too; remove it")
        if _INDICATOR.fullmatch(self.names[self.first]) and (host := _WITH_PORT.fullmatch(first)):
            first = host[1] or host[2]
        return from_parts(first, last, length)


@lru_cache(maxsize=64)
def _columns(headings: tuple[str, ...]) -> Columns | None:
    """Finds the columns that hold the entry. None if no heading names it, or several do."""
    names = [re.sub(r"[^a-z0-9]", "", heading.lower()) for heading in headings]

    def named(*patterns: re.Pattern[str]) -> list[int]:
        return [at for at, name in enumerate(names) if any(p.fullmatch(name) for p in patterns)]

    # Next to an address column, "first" and "last" are dates, and "cidr" is a prefix length.
    firsts, lasts = named(_ADDRESS, _INDICATOR), []
    if not firsts and named(_FIRST) and (named(_LAST) or named(_LENGTH)):
        firsts, lasts = named(_FIRST), named(_LAST)
    firsts = firsts or named(_NETWORK)[:1]
    lengths = [at for at in named(_LENGTH) if at not in firsts]
    if len(firsts) != 1 or len(lasts) > 1 or len(lengths) > 1:
        return None
    return Columns(names, firsts[0], next(iter(lasts), None), next(iter(lengths), None))


@dataclass(frozen=True)
class Table:
    columns: Columns
    delimiter: str

    def cells(self, line: str) -> list[str]:
        if self.delimiter in "\t ":  # such feeds have stray quotes, which csv would refuse
            return [cell.strip('" ') for cell in line.split(self.delimiter.strip(" ") or None)]
        try:
            rows = csv.reader([line], delimiter=self.delimiter, skipinitialspace=True, strict=True)
            return [cell.strip() for cell in next(rows)]
        except csv.Error as error:
            raise Invalid(f"this is not a row of CSV: {error}; is it cut short?") from None

    def fits(self, row: str) -> bool:
        return row.count(self.delimiter) >= max(len(self.columns.names) - 1, 1)

    def read(self, line: str) -> Block | None:
        cells, columns = self.cells(line), self.columns
        if not any(cells):
            return None
        if len(cells) == 1 and columns.last is None and columns.length is None:
            return read_line(line)
        return columns.read(cells)


def heading(line: str) -> Table | None:
    """The table that this line is the heading of, or None if it is no heading."""
    delimiter = max(",;\t|", key=line.count)
    if delimiter not in line and line.lower().split()[:2] == ["start", "end"]:
        delimiter = " "  # DShield's heading, with its tabs turned to spaces
    if len(line) > _LONGEST_HEADING or re.search(r"\d\.\d+\.\d|:[0-9a-fA-F]*:|[<{]", line):
        return None
    columns = _columns(tuple(line.split(delimiter.strip(" ") or None)))
    return Table(columns, delimiter) if columns else None


def implied_heading(row: str) -> Table | None:
    """Recognises an abuse.ch row with no heading, by a port too large to be a prefix length."""
    dated = _DATED_ROW.match(row)
    return heading("first_seen,dst_ip,dst_port") if dated and int(dated[1]) > 128 else None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)
_BETWEEN_VALUES = re.compile(r"(?:[\s\ufeff]+|(?:#|;|//).*)*+")


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value in the text, with its offset. Raises JSONDecodeError."""
    at = 0
    while (gap := _BETWEEN_VALUES.match(text, at)) and (start := gap.end()) < len(text):
        try:
            value, at = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise json.JSONDecodeError(str(error), text, start) from None
        yield start, value


def read_json(value: Any, depth: int = 0) -> Iterator[Block]:
    """Reads a string, a record, or a list of either, perhaps inside a feed's wrapper object."""
    if isinstance(value, str):
        yield from_parts(value)
    elif isinstance(value, dict) and (columns := _columns(tuple(value))) and _is_flat(value):
        yield columns.read(["" if cell is None else str(cell).strip() for cell in value.values()])
    elif depth < 3 and (members := _members(value)) is not None:
        for member in members:
            yield from read_json(member, depth + 1)
    else:
        raise Invalid(
            f"cannot tell what {quote(json.dumps(value))} blocks; it needs one field such as"
            ' "cidr" or "ip_address"'
        )


def _is_flat(record: dict[str, Any]) -> bool:
    """Whether the record's nested lists and objects are free of addresses."""
    nested = (json.dumps(each) for each in record.values() if isinstance(each, list | dict))
    return not any(is_block(word) for each in nested for word in each.split('"'))


def _members(value: Any) -> list[Any] | None:
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return None
    if value.get("type") == "metadata":  # Spamhaus's last line
        return []
    if value.keys() - {"meta", "query_status"} == {"data"}:  # AbuseIPDB's and abuse.ch's APIs
        return [value["data"]]
    if value and all(key.isdigit() for key in value):  # ThreatFox's export, by id
        return list(value.values())
    return None
