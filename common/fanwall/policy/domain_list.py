"""Reads files of domains as people publish and save them. An ambiguous line is an error."""

import csv
import json
import re
from collections.abc import Callable, Iterator

from fanwall.garbage import collector_paused
from fanwall.policy.block_list import MAX_LIST_LINES, WEB_PAGE
from fanwall.policy.domains import LABEL, LONGEST_NAME, parse_domain
from fanwall.policy.problems import MAX_PROBLEMS, Invalid, PolicyError, Problem, quote
from fanwall.policy.profile_table import DomainList

# A fast path for the usual line of a plain list, a hosts file or an Adblock list.
_USUAL = re.compile(
    rf"(?:(?:0\.0\.0\.0|127\.0\.0\.1)[ \t]+|(\|\|))?((?:{LABEL}+\.)+[a-z][a-z0-9-]{{0,62}})(?(1)\^)"
)
_COMMENT = re.compile(
    r"^(?:[#;!]|//|sep=|\[(?i:adblock|adguard|ublock)).*|[ \t,](?:#|;(?=\s)|//).*"
)
_HOSTS = re.compile(
    r"(?:\d+(?:\.\d+){3}|0|[0-9a-fA-F]*:[0-9a-fA-F:]*:[0-9a-fA-F]*(?:%\w+)?)\s+(.+)"
)
_OWN_NAMES = frozenset(("localhost.localdomain", "0.0.0.0"))
_ADBLOCK = re.compile(r"\|\|([^^$/]+)\^\|?(?:\$(?:important|all|doc|document))?")
_DNSMASQ = re.compile(r"(?:address|server|local)=/(.+)/(?:#|0\.0\.0\.0|127\.0\.0\.1|::1?)?")
_UNBOUND = re.compile(
    r'local-zone:\s*"?([^\s"]+)"?\s+(?:always_(?:nxdomain|null|refuse|deny)|refuse|deny|static|redirect)'
    r'|local-data:\s*"(\S+)\s[^"]*"'
)
_RPZ = re.compile(r"(\S+)(?:\s+\d+)?(?:\s+IN)?\s+CNAME\s+(?:\*?\.|rpz-drop\.)", re.IGNORECASE)
_PREAMBLE = re.compile(r"server:|\$TTL\s.*|(?:@\s+)?(?:\d+\s+)?(?:IN\s+)?(?:SOA|NS)\s.*")
_HEADING = re.compile(r"(?:blocked |allowed )?(?:domain|host|fqdn|site|website)(?:[ _]?name)?s?")
_DELIMITERS = ",;\t"


def parse_domain_list(text: str, name: str) -> DomainList:
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if len(lines) > MAX_LIST_LINES:
        raise PolicyError(Problem(name, 1, f"the list has more than {MAX_LIST_LINES:,} lines"))
    problems: list[Problem] = []

    def report(line: int, cause: str) -> None:
        problems.append(Problem(name, line, cause))
        if len(problems) == MAX_PROBLEMS:
            raise PolicyError(*problems)

    start = text[:1000].lstrip()
    if WEB_PAGE.match(start):
        cause = "this is a web page, and not a list of domains; did its download fail?"
        raise PolicyError(Problem(name, 1, cause))
    is_json = re.match(r'\{|\[\s*["\]{]', start)
    with collector_paused():
        # Not a set: most lists come sorted, and sorting those again takes no time.
        domains = dict.fromkeys(_read_json(text, report) if is_json else _read(lines, report))
        if problems:
            raise PolicyError(*problems)
        return DomainList.of(domains)


def _read_json(text: str, report: Callable[[int, str], None]) -> Iterator[str]:
    try:
        items = json.loads(text)
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise Invalid('a JSON list of domains must be just that, like ["a.example"]')
        yield from map(_domain, items)
    except json.JSONDecodeError as error:
        report(error.lineno, f"this is not valid JSON ({error.msg}); is it cut short?")
    except (Invalid, RecursionError, ValueError) as error:
        report(1, str(error))


def _read(lines: list[str], report: Callable[[int, str], None]) -> Iterator[str]:
    """Reads line by line. The format may change midway, since people concatenate lists."""
    column: tuple[str, int] | None = None  # a delimiter and an index, from the latest heading
    match_usual = _USUAL.fullmatch
    for number, line in enumerate(lines, 1):
        if (usual := match_usual(line)) and len(line) <= LONGEST_NAME:
            if usual[2] not in _OWN_NAMES:
                yield usual[2]
            continue
        row = _COMMENT.sub("", line.strip("\ufeff \u00a0"))
        if not row.strip(f'{_DELIMITERS} "') or row.lstrip().startswith("#"):
            continue
        try:
            if heading := _heading(row):
                column = heading
            elif column and column[0] in row:
                yield from map(_domain, filter(None, _cells(row, column[0])[column[1] :][:1]))
            else:
                yield from _read_line(row.strip())
        except Invalid as error:
            report(number, str(error))


def _cells(row: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([row], delimiter=delimiter))]
    except csv.Error:
        raise _unclear(row) from None


def _heading(row: str) -> tuple[str, int] | None:
    if "." in row:
        return None
    delimiter = max(_DELIMITERS, key=row.count)
    cells = (cell.lower() for cell in _cells(row, delimiter))
    index = next((index for index, cell in enumerate(cells) if _HEADING.fullmatch(cell)), None)
    return None if index is None else (delimiter, index)


def _read_line(line: str) -> list[str]:
    if hosts := _HOSTS.fullmatch(line):
        names = hosts[1].partition("#")[0].split()
        return [parse_domain(name) for name in names if "." in name and name not in _OWN_NAMES]
    if dnsmasq := _DNSMASQ.fullmatch(line):
        return [parse_domain(name) for name in dnsmasq[1].split("/")]
    if rule := _ADBLOCK.fullmatch(line) or _UNBOUND.fullmatch(line) or _RPZ.fullmatch(line):
        return [parse_domain(rule[rule.lastindex or 1])]
    if _PREAMBLE.fullmatch(line):
        return []
    if line.startswith(("@@", "||")) or "##" in line:
        raise Invalid(f"{quote(line)} is not about a whole domain; use the list's form for DNS")
    # A number in a cell is a rank, as in the lists of popular sites.
    cells = [cell for cell in _cells(line, max(_DELIMITERS, key=line.count)) if cell]
    cells = cells[len(cells) > 1 and cells[0].isdigit() :]
    if len(cells) != 1 or len(cells[0].split()) > 1:
        raise _unclear(line)
    return [_domain(cells[0])]


def _domain(text: str) -> str:
    """A stray word, or a line that was cut short, must not stand for a whole top-level domain."""
    domain = parse_domain(text)
    if "." not in domain and not text.startswith((".", "*.")):
        raise Invalid(
            f'{quote(text)} is one word; start a title with "#", or write "*.{domain}" for a whole'
            " top-level domain"
        )
    return domain


def _unclear(line: str) -> Invalid:
    return Invalid(
        f"cannot tell which domain {quote(line)} names; write one a line and start anything else"
        ' with "#", or head its column "domain"'
    )
