"""Lists of members, with named groups and negation, flattened to ranges."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import chain

from fanwall.policy.document import Node
from fanwall.policy.members import Members, Part, Source, bounds, combine
from fanwall.policy.problems import Invalid, PolicyError, quote, unknown
from fanwall.policy.ranges import Ranges, merge, subtract
from fanwall.policy.reader import Reader
from fanwall.policy.values import label

MAX_NESTING = 32
MAX_MEMBERS = 2_000_000  # over all lists, with the groups in them written out
MAX_SOURCES_IN_A_LIST = 4096  # likewise; a first packet may be tested against each

_NEGATION = re.compile(r"(?:not\s|!)\s*(.*)", re.IGNORECASE | re.DOTALL)


class Groups:
    """The groups of one kind, such as addresses. A list means its members less the negated ones."""

    def __init__(
        self,
        reader: Reader,
        kind: str,
        *,
        literal: Callable[[str], Ranges],
        everything: Ranges,
        definitions: Mapping[str, Node] | None = None,
        section: str = "",
        built_in: Collection[str] = (),
        sources: Mapping[str, tuple[list[Source], Node | None]] | None = None,
    ) -> None:
        """`sources` has, for the groups that name files or hosts, those and the other members."""
        self._sources = sources or {}
        self._reader = reader
        self._kind = kind
        self._literal = literal
        self._everything = everything
        self._definitions = definitions or {}
        self._section = section
        self._built_in = built_in
        self._hidden = {
            name.lower(): name for name in self._definitions if name.lower() in built_in
        }
        self._groups: dict[str, Ranges | Members | None] = {}
        self._lists: dict[tuple[Source | str, ...], Ranges | Members] = {}
        self._open: list[str] = []
        self._members = 0
        for name, node in self._definitions.items():
            reader.attempt(node.line, self._check_name, name)
            self._group(name)

    @property
    def varying(self) -> dict[str, Members]:
        return {name: each for name, each in self._groups.items() if isinstance(each, Members)}

    def read(self, node: Node | None, what: str) -> Ranges | None:
        """Reads a list. An absent one means everything, and a bad one gives None."""
        found = self.read_varying(node, what)
        if not isinstance(found, Members):
            return found
        assert node
        cause = f"{what} takes no group of files or hosts, since those change; list the addresses"
        self._reader.report(node.line, cause)
        return None

    def read_varying(self, node: Node | None, what: str) -> Ranges | Members | None:
        """The same, for a list whose groups may name files and hosts."""
        if node is None:
            return self._everything
        return self._list(self._reader.words(node, what), [], node.line, what)

    def _list(
        self, words: list[tuple[str, int]], sources: list[Source], start: int, what: str
    ) -> Ranges | Members | None:
        key = (*sources, *(word for word, _ in words))
        if key in self._lists:
            return self._lists[key]
        included: list[Part] = [*sources]
        excluded: list[Part] = []
        for word, line in words:
            negation = _NEGATION.fullmatch(word)
            member = self._reader.attempt(line, self._member, negation[1] if negation else word)
            if member is not None:
                (excluded if negation else included).append(member)
        if not key or len(included) + len(excluded) < len(key):
            return None
        found = self._combine(included or [self._everything], excluded, start)
        if not bounds(found)[1]:
            self._reader.report(start, f'{what} matches nothing; "not" takes away all of it')
            return None
        if isinstance(found, Members) and found.weight > MAX_SOURCES_IN_A_LIST:
            cause = f"{what} names files and hosts over {MAX_SOURCES_IN_A_LIST:,} times"
            self._reader.report(start, f"{cause} once its groups are written out; flatten them")
            return None
        self._lists[key] = found
        return found

    def _combine(self, included: list[Part], excluded: list[Part], line: int) -> Ranges | Members:
        if len(included) == 1 and not excluded and isinstance(included[0], tuple | Members):
            return included[0]
        self._members += sum(max(map(len, bounds(part))) for part in (*included, *excluded))
        if self._members > MAX_MEMBERS:
            self._reader.report(
                line,
                f"lists have more than {MAX_MEMBERS:,} members once their groups are written out; "
                "give a large group a rule of its own rather than adding to it in many lists",
            )
            raise PolicyError(*self._reader.problems)
        plus, minus = ([p for p in parts if isinstance(p, tuple)] for parts in (included, excluded))
        if len(plus) + len(minus) < len(included) + len(excluded):
            return combine(included, excluded)
        return subtract(merge(chain(*plus)), merge(chain(*minus)))

    def _member(self, word: str) -> Ranges | Members | None:
        if word.lower() == "any":
            return self._everything
        if word in self._definitions:
            return self._group(word)
        own = self._hidden.get(word.lower())
        if own and own not in self._open:  # a slip of case must not select the built-in
            raise unknown(self._kind, word, [own], f"declare it under {self._section}")
        try:
            return self._literal(word)
        except Invalid:
            if not self._section or not _looks_like_a_name(word):
                raise
        advice = f"declare it under {self._section}"
        if self._kind == "address" and "." in word:
            advice = f"a group under addresses takes a host name as {{host: {quote(word)}}}"
        raise unknown(self._kind, word, [*self._built_in, *self._definitions], advice)

    def _group(self, name: str) -> Ranges | Members | None:
        if name in self._groups:
            return self._groups[name]
        if name in self._open:
            with suppress(Invalid):  # `gre: [gre]` means the protocol
                return self._literal(name)
            circle = " -> ".join([*self._open[self._open.index(name) :], name])
            raise Invalid(f"group {quote(name)} contains itself: {quote(circle)}")
        if len(self._open) == MAX_NESTING:
            raise Invalid(f"groups are nested more than {MAX_NESTING} deep; flatten them")
        self._open.append(name)
        node, what = self._definitions[name], f"group {quote(name)}"
        sources, others = self._sources.get(name, ([], node))
        words = self._reader.words(others, what) if others else []
        self._groups[name] = self._list(words, sources, node.line, what)
        self._open.pop()
        return self._groups[name]

    def _check_name(self, name: str) -> None:
        label(name)
        if name.lower() == "any" or "," in name or name != name.strip() or _NEGATION.match(name):
            raise Invalid(f"{quote(name)} would be misread in a list; rename the group")
        if _looks_like_a_name(name):
            return
        try:
            self._literal(name)
        except Invalid:
            return
        raise Invalid(f"{quote(name)} would hide the {self._kind} itself; rename the group")


def _looks_like_a_name(word: str) -> bool:
    return word[:1].isalpha() and "/" not in word and ":" not in word
