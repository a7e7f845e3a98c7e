"""Compiles filter rules into the file that prefilter.c runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from ctypes import Structure, sizeof
from dataclasses import dataclass

from fanwall.errors import FanwallError
from fanwall.signatures.syntax import Header
from fanwall_inspect.prefilter import hyperscan, layout, rarity
from fanwall_inspect.prefilter.clauses import LONGEST_PAYLOAD, payload_test
from fanwall_inspect.prefilter.ends import Ends, HeaderReader, Set, ranges
from fanwall_inspect.prefilter.layout import Op, Span
from fanwall_inspect.prefilter.rarity import Trigger
from fanwall_inspect.prefilter.steps import Step
from fanwall_inspect.rules.placement import Match
from fanwall_inspect.suricata.settings import Settings

# A rule for no more than these ports is scanned for only on them. Each distinct group of rules
# needs its own database, so the compiler takes the first limit that keeps its work in bounds.
_FEW_PORTS = (256, 32, 4, 1, 0)
_SPARE_WORK, _DATABASE_WORK = 50_000, 100  # in rules
_FEW_RULES = 3  # these are quicker to run than to scan for


@dataclass(frozen=True, eq=False)
class _Rule:
    packed: bytes
    trigger: Trigger | None
    ends: Ends


_PortMap = dict[int, tuple[_Rule, ...]]  # the rules from each of these ports until the next


def compile_prefilter(
    filters: Sequence[Match],
    stay_home: Sequence[Header],
    pins: Sequence[Header],
    settings: Settings,
    digest: int,
) -> bytes:
    """Raises only FanwallError, on which a server carries on without a prefilter."""
    try:
        return _compile(filters, stay_home, pins, settings, digest)
    except FanwallError:
        raise
    except Exception as error:
        raise FanwallError(f"its compiler failed: {error!r}") from error


def _compile(
    filters: Sequence[Match],
    stay_home: Sequence[Header],
    pins: Sequence[Header],
    settings: Settings,
    digest: int,
) -> bytes:
    file = _File(HeaderReader(settings))
    program = layout.Program(digest=digest)
    for name in ("tcp", "udp"):
        transport = getattr(program, name)
        rules = [
            rule
            for number, match in enumerate(filters)
            if _is_for(name, match.header)
            for rule in file.rules(number, match)
        ]
        anywhere, maps = _by_port(rules)
        transport.scanners = file.scanners(anywhere)
        transport.by_port[:] = [file.port_map(each) for each in maps]
        transport.stay_home = file.headers(each for each in stay_home if _is_for(name, each))
        transport.pins = file.headers(each for each in pins if _is_for(name, each))
    return file.finish(program)


def _is_for(transport: str, header: Header) -> bool:
    return header.protocol.startswith((transport, "ip"))


def _by_port(rules: Sequence[_Rule]) -> tuple[list[_Rule], list[_PortMap]]:
    """The rules to scan for on every port, and the others by the sender's and receiver's port."""
    for most in _FEW_PORTS:
        by_side = defaultdict(list)
        for rule in rules:
            by_side[_narrow_side(rule.ends, most)].append(rule)
        maps = [_port_map(by_side[side], side) for side in (0, 1)]
        groups = {group for each in maps for group in each.values()}
        work = sum(len(group) + _DATABASE_WORK * (len(group) > _FEW_RULES) for group in groups)
        if work <= len(rules) + _SPARE_WORK:
            break
    return by_side[None], maps


def _narrow_side(ends: Ends, most: int) -> int | None:
    counts = [sum(ports[1::2]) - sum(ports[::2]) for ports in ends.ports]
    return counts.index(min(counts)) if min(counts) <= most else None


def _port_map(rules: Sequence[_Rule], side: int) -> _PortMap:
    by_port = defaultdict(list)
    for rule in rules:
        for start, end in ranges(rule.ends.ports[side]):
            for port in range(start, end):
                by_port[port].append(rule)
    edges = sorted({*by_port, *(port + 1 for port in by_port)})
    return {port: tuple(by_port[port]) for port in edges if by_port[port] != by_port[port - 1]}


class _File:
    def __init__(self, headers: HeaderReader) -> None:
        self._headers = headers
        self._bytes = bytearray(sizeof(layout.Program))
        self._places: dict[bytes, int] = {}
        self._ends: dict[Ends, layout.Ends] = {}
        self._sets: dict[tuple[Set, int], Span] = {}
        self._scanners: dict[tuple[_Rule, ...], layout.Scanner] = {}
        self._regexes: dict[tuple[bytes, int], int] = {}

    def finish(self, program: layout.Program) -> bytes:
        program.bytes = len(self._bytes)
        program.scanners, program.regexes = len(self._scanners), len(self._regexes)
        self._bytes[: sizeof(program)] = bytes(program)
        return bytes(self._bytes)

    def rules(self, number: int, match: Match) -> list[_Rule]:
        """A rule for each direction."""
        test = payload_test(match.options)
        trigger = rarity.trigger_of(test)
        rule = layout.Rule(
            steps=self._array([self._step(step) for step in rarity.quickest_order(test)]),
            number=number,
            shortest=test.shortest,
            longest=test.longest,
            trigger_end=trigger.end if trigger else LONGEST_PAYLOAD,
            is_conditional=match.is_conditional,
        )
        rules = []
        for ends in self._headers.directions(match.header):
            rule.ends = self._array([self._header(ends)]).at
            rules.append(_Rule(bytes(rule), trigger, ends))
        return rules

    def headers(self, headers: Iterable[Header]) -> Span:
        every = {ends for header in headers for ends in self._headers.directions(header)}
        return self._array([self._header(ends) for ends in every])

    def port_map(self, groups: _PortMap) -> layout.PortMap:
        starts = self._set(tuple(groups), layout.PORT_KEY_BYTES)
        return layout.PortMap(starts, self._array([Span(), *map(self.scanners, groups.values())]))

    def scanners(self, rules: Sequence[_Rule]) -> Span:
        by_reach = defaultdict(list)
        for rule in rules:
            by_reach[rule.trigger and rule.trigger.end <= rarity.NEAR].append(rule)
        return self._array([self._scanner(tuple(some)) for some in by_reach.values()])

    def _scanner(self, rules: tuple[_Rule, ...]) -> layout.Scanner:
        if rules not in self._scanners:
            scanner = layout.Scanner(number=len(self._scanners))
            by_literal = defaultdict(list)
            for rule in rules:
                trigger = rule.trigger if len(rules) > _FEW_RULES else None
                by_literal[trigger and (trigger.text, trigger.nocase)].append(rule.packed)
                scanner.reach = max(scanner.reach, trigger.end if trigger else 0)
            if literals := [literal for literal in by_literal if literal]:
                scanner.database = self._text(hyperscan.compile_literals(literals))
            scanner.triggers = self._array([self._array(some) for some in by_literal.values()])
            self._scanners[rules] = scanner
        return self._scanners[rules]

    def _step(self, step: Step) -> layout.Step:
        packed = layout.Step(**{**vars(step), "text": self._text(step.text)})
        if step.op is Op.CONTENT:
            packed.rare[:] = rarity.rarest_places(step.text)
        elif step.op is Op.PCRE:
            packed.regex = self._regexes.setdefault((step.text, step.value), len(self._regexes))
        return packed

    def _header(self, ends: Ends) -> layout.Ends:
        if ends not in self._ends:
            self._ends[ends] = layout.Ends(
                tuple(self._set(ports, layout.PORT_KEY_BYTES) for ports in ends.ports),
                tuple(self._set(some, layout.ADDRESS_KEY_BYTES) for some in ends.addresses),
            )
        return self._ends[ends]

    def _set(self, members: Set, width: int) -> Span:
        if (key := (members, width)) not in self._sets:
            self._sets[key] = self._array([member.to_bytes(width) for member in members])
        return self._sets[key]

    def _array(self, items: Sequence[Structure | bytes]) -> Span:
        return Span(self._text(b"".join(map(bytes, items))).at, len(items))

    def _text(self, text: bytes) -> Span:
        if text not in self._places:
            self._bytes += bytes(-len(self._bytes) % 8)
            self._places[text] = len(self._bytes)
            self._bytes += text
        return Span(self._places[text], len(text))
