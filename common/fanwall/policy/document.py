"""YAML as a tree of text with line numbers.

Every value stays text, so YAML cannot misread `no`, `22:22` or `010`: each key parses its own.
The tree is built from libyaml's events, which is fast and lets us limit depth and aliases.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import yaml

from fanwall.policy.problems import PolicyError, Problem, quote

MAX_VALUES = 2_000_000  # counting every value that an alias repeats
MAX_DEPTH = 16

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_MERGE_KEY = "<<"
_NEGATION_ADVICE = 'to negate, write "not NAME"'


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    line: int  # the line of the node's key, if it has one


def parse_document(text: str, name: str, report: Callable[[int, str], None]) -> Node:
    """Passes repeated keys to `report` and goes on. Any other fault raises PolicyError."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    # A lone surrogate is left for libyaml to refuse, with its position.
    encoded = text.encode(errors="surrogatepass")
    parser = yaml.CBaseLoader(encoded)
    try:
        return _Builder(parser.get_event, name, report).document()
    except yaml.MarkedYAMLError as error:
        raise PolicyError(_syntax_problem(error, text, name)) from None
    except yaml.reader.ReaderError as error:
        line = encoded.count(b"\n", 0, error.position) + 1
        raise PolicyError(Problem(name, line, f"{error.reason}; save it as UTF-8 text")) from None
    except UnicodeDecodeError:
        raise PolicyError(Problem(name, 0, f"bad YAML tag; {_NEGATION_ADVICE}")) from None
    finally:
        parser.dispose()


def _syntax_problem(error: yaml.MarkedYAMLError, text: str, name: str) -> Problem:
    line = error.problem_mark.line + 1 if error.problem_mark else 0
    cause = f"bad YAML: {error.problem}"
    if error.context_mark and error.context_mark.line + 1 != line:
        cause += f" {error.context} that starts on line {error.context_mark.line + 1}"
    source = "".join(text.split("\n")[line - 1 : line])
    if "\t" in source:
        cause += "; indent with spaces, not tabs"
    elif "!" in source:
        cause += f"; {_NEGATION_ADVICE}"
    elif "::" in source:
        cause += "; put IPv6 addresses in quotes"
    else:
        cause += "; check the indentation, brackets and quotes"
    return Problem(name, line, cause)


class _Builder:
    def __init__(
        self, next_event: Callable[[], Any], name: str, report: Callable[[int, str], None]
    ) -> None:
        self._next_event = next_event
        self._name = name
        self._report = report
        self._anchors: dict[str, tuple[Node, int]] = {}  # each with its number of values
        self._values = 0

    def document(self) -> Node:
        self._next_event()
        if isinstance(self._next_event(), yaml.StreamEndEvent):
            return Node(None, 1)
        root = self._node(self._next_event(), 0)
        self._next_event()
        while not isinstance(event := self._next_event(), yaml.StreamEndEvent):
            if self._node(self._next_event(), 0).value is not None:
                self._refuse(event.start_mark.line + 1, 'a second document; remove this "---"')
            self._next_event()
        return root

    def _refuse(self, line: int, cause: str) -> NoReturn:
        raise PolicyError(Problem(self._name, line, cause))

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._alias(event.anchor, line)
        if event.tag is not None:
            self._refuse(line, f"YAML reads {quote(event.tag)} as a tag; {_NEGATION_ADVICE}")
        before = self._values
        self._count(1, line)
        if kind is yaml.ScalarEvent:
            is_null = event.value in _NULLS and not event.style
            node = Node(None if is_null else event.value, line)
        elif depth == MAX_DEPTH:
            self._refuse(line, f"nested more than {MAX_DEPTH} deep; check the brackets")
        elif kind is yaml.SequenceStartEvent:
            node = Node(self._sequence(depth + 1), line)
        else:
            node = Node(self._mapping(depth + 1), line)
        if event.anchor is not None:
            self._anchors[event.anchor] = node, self._values - before
        return node

    def _count(self, values: int, line: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            self._refuse(
                line,
                f"more than {MAX_VALUES:,} values, counting what aliases repeat; "
                "name groups under addresses, or move long lists to block_lists",
            )

    def _alias(self, anchor: str, line: int) -> Node:
        if anchor not in self._anchors:
            self._refuse(line, f"unknown alias {quote('*' + anchor)}; define its anchor above")
        node, values = self._anchors[anchor]
        self._count(values, line)
        return Node(node.value, line)

    def _sequence(self, depth: int) -> list[Node]:
        items = []
        while type(event := self._next_event()) is not yaml.SequenceEndEvent:
            items.append(self._node(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        while type(event := self._next_event()) is not yaml.MappingEndEvent:
            key = self._node(event, depth)
            value = self._node(self._next_event(), depth)
            value.line = key.line
            if not isinstance(key.value, str):
                self._report(key.line, "expected a name before the colon; try it in quotes")
            elif key.value in entries:
                first = entries[key.value].line
                self._report(key.line, f"{quote(key.value)} repeats line {first}; keep only one")
            else:
                entries[key.value] = value
        if merged := entries.pop(_MERGE_KEY, None):
            self._merge(entries, merged)
        return entries

    def _merge(self, entries: dict[str, Node], merged: Node) -> None:
        for source in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(source.value, dict):
                self._refuse(merged.line, f"{_MERGE_KEY} needs an alias of a mapping")
            for key, value in source.value.items():
                entries.setdefault(key, value)
