"""Block-list files: an address, network or range on each line, as threat feeds publish them."""

import io
import re
from pathlib import Path
from socket import AF_INET, inet_pton

from fanwall.policy import values
from fanwall.policy.collector import collector_paused
from fanwall.policy.loader import read_text
from fanwall.policy.model import AddressSet
from fanwall.policy.problems import MAX_PROBLEMS, Invalid, PolicyError, Problem, quote
from fanwall.policy.ranges import Range, merge

MAX_LIST_BYTES = 128 << 20
MAX_LIST_LINES = 4_000_000

_LONGEST_ENTRY = 1000
# Nearly every line of a feed, which skips the general way.
_USUAL = re.compile(r"([0-9.]+)(/[0-9]+|)\s*(?:(?:#|;\s*[G-Zg-z]).*)?")
_HOST_MASKS = {"": 0} | {f"/{length}": (1 << 32 - length) - 1 for length in range(1, 33)}
# After a semicolon, an address is no comment: it may be a spreadsheet's next column.
_COMMENT = re.compile(r'#|//|;(?![\s"]*(?:\d+\.\d+\.\d+\.|[0-9a-fA-F:]*:[0-9a-fA-F]*:))')
# An entry, perhaps quoted, and then perhaps a spreadsheet's further columns.
_ENTRY = re.compile(r'"?\s*([^\s",;-]+(?:\s*-\s*[^\s",;]+)?)[\s",;]*(.*)')
# A second address, a mask or a prefix length might belong to the entry.
_NOT_A_NOTE = re.compile(
    r"^(?:[/\u2013\u2014-]|\d{1,3}\b(?![-/]))|\d+\.\d+\.\d+\.\d+|::|(?:\w+:){7}"
)
_PADDED = re.compile(r"(?<![\d.])\d{3}\.\d{3}\.\d{3}\.\d{3}(?![\d.])")


def parse_block(text: str) -> tuple[int, Range]:
    """The IP version and range of one entry. A network's host bits are ignored."""
    # Octets that are all padded to three digits are decimal, whatever they start with.
    text = _PADDED.sub(lambda found: ".".join(str(int(n)) for n in found[0].split(".")), text)
    version, run = values.address_range(text, values.address_and_length)
    if run[0] == 0 and run[1] + 1 == 1 << (32 if version == 4 else 128):
        raise Invalid(f"{quote(text)} would block every IPv{version} address; use a deny rule")
    return version, run


def read_block_list(path: Path | str) -> AddressSet:
    return parse_block_list(read_text(path, MAX_LIST_BYTES), str(path))


def parse_block_list(text: str, name: str) -> AddressSet:
    if text.count("\n") > MAX_LIST_LINES:
        raise PolicyError(Problem(name, 1, f"the list has more than {MAX_LIST_LINES:,} lines"))
    runs: dict[int, list[Range]] = {4: [], 6: []}
    problems: list[Problem] = []
    with collector_paused():
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            try:
                if found := _read_line(line.strip()):
                    runs[found[0]].append(found[1])
            except Invalid as error:
                problems.append(Problem(name, number, str(error)))
                if len(problems) == MAX_PROBLEMS:
                    break
        if problems:
            raise PolicyError(*problems)
        return AddressSet(merge(runs[4]), merge(runs[6]))


def _read_line(line: str) -> tuple[int, Range] | None:
    if usual := _USUAL.fullmatch(line):
        try:
            address = int.from_bytes(inet_pton(AF_INET, usual[1]))
            host_mask = _HOST_MASKS[usual[2]]
            return 4, (address & ~host_mask, address | host_mask)
        except (OSError, KeyError):
            pass  # the general way has the message
    line = line.lstrip("\ufeff")  # lists that were joined end to end have these in the middle
    content = "" if line.startswith(";") else _COMMENT.split(line, maxsplit=1)[0].strip()
    if not content.strip('",; \t'):
        return None
    match = _ENTRY.fullmatch(content) if len(content) <= _LONGEST_ENTRY else None
    if match is None or _NOT_A_NOTE.search(match[2]):
        raise Invalid(
            f"cannot tell what {quote(content)} blocks; write one ADDRESS, ADDRESS/LENGTH or "
            'FIRST-LAST a line, and start anything else with "#"'
        )
    try:
        return parse_block(match[1])
    except Invalid as error:
        if re.search(r"[0-9:]", match[1]):
            raise
        raise Invalid(f'{error}; start a heading or comment with "#"') from None
