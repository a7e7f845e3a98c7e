"""Lines that need no heading: plain entries, DShield's, P2P and eMule ranges, and `ipset save`."""

import re

from fanwall.policy.lists.entries import Block, from_parts, is_block, parse_block
from fanwall.policy.problems import Invalid, quote

_LONGEST_ENTRY = 1000
_V4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_ADDRESS = rf"(?:{_V4}|[0-9a-fA-F]*:[0-9a-fA-F:]+)"
_GAP = r'[\s",;]+'

# A semicolon starts a comment, unless an address follows: that may be a spreadsheet's column.
_COMMENT = re.compile(r'#|//|;(?![\s"]*(?:\d+\.\d+\.\d+\.|[0-9a-fA-F:]*:[0-9a-fA-F]*:))')
# An entry, perhaps quoted, and then perhaps a spreadsheet's further columns.
_ENTRY = re.compile(r'"?\s*([^\s",;-]+(?:\s*-\s*[^\s",;]+)?)[\s",;]*(.*)')
# Text after an entry that is not safe to ignore: a second address, a mask or a prefix length.
_NOT_A_NOTE = re.compile(
    r"^(?:[/\u2013\u2014-]|\d{1,3}\b(?![-/]))|\d+\.\d+\.\d+\.\d+|::|(?:\w+:){7}"
)
_EMULE = re.compile(rf"({_V4})\s*[-,]\s*({_V4})\s*,\s*(\d{{3}}|0)\s*(?:,.*)?")
_DSHIELD = re.compile(rf'"?({_ADDRESS}){_GAP}({_ADDRESS}){_GAP}/?(\d{{1,3}})({_GAP}.*)?')
_P2P = re.compile(rf'(?!"?{_ADDRESS}(?![\w.])).*:\s*({_V4}\s*-\s*{_V4})')
_IPSET_ADD = re.compile(
    r'add \S+ (\S+)(?: (?:timeout|packets|bytes) \d+| comment "[^"]*"| -exist)*'
)
_IPSET_CREATE = re.compile(r"create \S+ (?:hash:ip|hash:net|bitmap:ip)(?!.*mask)(?: .*)?")
_EMULE_ALLOWS = 128


def read_line(line: str) -> Block | None:
    """The line's entry, or None if it is blank or a comment."""
    content = _COMMENT.split(line, maxsplit=1)[0].strip()
    if not content.strip('",; \t'):
        return None
    if len(content) > _LONGEST_ENTRY:
        raise _unclear(content)
    if ranged := _EMULE.fullmatch(line):
        if int(ranged[3]) >= _EMULE_ALLOWS:
            raise Invalid(f"level {ranged[3]} allows this range, which a block list cannot")
        return from_parts(ranged[1], ranged[2])
    if columns := _DSHIELD.fullmatch(line):
        notes = re.split(r"[\t,;]" if "\t" in line else _GAP, columns[4] or "")
        if any(is_block(note.strip('" ')) for note in notes):
            raise _unclear(line)
        return from_parts(columns[1], columns[2], columns[3])
    if labelled := _P2P.fullmatch(line):
        return parse_block(labelled[1])
    if line.startswith(("add ", "create ")):
        return _read_ipset(line)
    match = _ENTRY.fullmatch(content)
    if match is None or _NOT_A_NOTE.search(match[2]):
        raise _unclear(content)
    try:
        return parse_block(match[1])
    except Invalid as error:
        if re.search(r"[0-9:]", match[1]):
            raise
        raise Invalid(f'{error}; start a heading or comment with "#"') from None


def _read_ipset(line: str) -> Block | None:
    if added := _IPSET_ADD.fullmatch(line):
        return parse_block(added[1])
    if _IPSET_CREATE.fullmatch(line):
        return None
    raise Invalid(
        f"cannot tell what {quote(line)} blocks; only sets of plain addresses and networks are"
        " read, without nomatch or netmask"
    )


def _unclear(content: str) -> Invalid:
    return Invalid(
        f"cannot tell what {quote(content)} blocks; write one ADDRESS, ADDRESS/LENGTH or "
        'FIRST-LAST a line and start anything else with "#", or name the columns in a heading'
    )
