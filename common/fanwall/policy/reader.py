"""Typed access to a YAML document. It records each problem and goes on, to find the rest."""

from collections.abc import Callable, Iterator
from typing import TypeVar, overload

from fanwall.policy.document import Node
from fanwall.policy.problems import MAX_PROBLEMS, Invalid, PolicyError, Problem, closest, quote
from fanwall.policy.schema import Schema

T = TypeVar("T")


class Reader:
    def __init__(self, name: str) -> None:
        self.name = name
        self.problems: set[Problem] = set()

    def report(self, line: int, cause: str) -> None:
        self.problems.add(Problem(self.name, line, cause))
        if len(self.problems) >= MAX_PROBLEMS:
            raise PolicyError(*self.problems)

    def attempt(self, line: int, parse: Callable[[str], T], text: str) -> T | None:
        try:
            return parse(text)
        except Invalid as error:
            self.report(line, str(error))
            return None

    def value(self, node: Node, what: str, parse: Callable[[str], T]) -> T | None:
        if isinstance(node.value, str):
            return self.attempt(node.line, parse, node.value.strip())
        self._misshapen(node, what, "one value")
        return None

    def words(self, node: Node, what: str) -> list[tuple[str, int]]:
        """The words of a value, a list or a comma-separated value, each with its line."""
        words = []
        pending = [node]
        while pending:
            item = pending.pop()
            if isinstance(item.value, str):
                words += [(word.strip(), item.line) for word in item.value.split(",")]
            elif isinstance(item.value, list) and item.value:
                pending += reversed(item.value)
            else:
                self._misshapen(item, what, "a value or a list")
        return words

    def items(self, node: Node | None, what: str, limit: int) -> list[Node]:
        if node is None or node.value is None:
            return []
        if not isinstance(node.value, list):
            self._misshapen(node, what, 'a list, with "- " before each item')
            return []
        self._limit(node, what, len(node.value), limit)
        return node.value

    def named(self, node: Node | None, what: str, limit: int | None = None) -> dict[str, Node]:
        if node is None or node.value is None:
            return {}
        if not isinstance(node.value, dict):
            self._misshapen(node, what, '"key: value" pairs')
            return {}
        if limit is not None:
            self._limit(node, what, len(node.value), limit)
        return node.value

    def fields(self, node: Node | None, what: str, schema: Schema) -> "Fields":
        entries = self.named(node, what)
        line = node.line if node else 0
        known = schema["properties"]
        misspelled = set()
        for key in entries.keys() - known.keys():
            guess = closest(key, known)
            misspelled.add(guess)
            advice = f"use {quote(guess)}" if guess else f"use one of {', '.join(known)}"
            if entries[key].value is None and not guess:
                advice = "put a list in [brackets], and a space after each colon"
            self.report(entries[key].line, f"unknown key {quote(key)} in {what}; {advice}")
        if node is None or not isinstance(node.value, str | list):
            for key in schema["required"]:
                if key not in entries and key not in misspelled:
                    self.report(line, f"{what} needs {quote(key)}")
        return Fields(self, entries, line)

    def _limit(self, node: Node, what: str, count: int, limit: int) -> None:
        if count > limit:
            self.report(node.line, f"{what} has {count:,} items; the limit is {limit:,}")
            raise PolicyError(*self.problems)

    def _misshapen(self, node: Node, what: str, expected: str) -> None:
        if not node.value:
            cause = f"{what} is empty; give it a value or remove it"
        elif isinstance(node.value, dict) and any(":" in key for key in node.value):
            cause = f'{what} holds an IPv6 address that ends in ":"; put it in quotes'
        else:
            cause = f"{what} must be {expected}"
        self.report(node.line, cause)


class Fields:
    """A mapping with known keys. A bad value is reported, and then treated as absent."""

    def __init__(self, reader: Reader, entries: dict[str, Node], line: int) -> None:
        self._reader = reader
        self._entries = entries
        self.line = line

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def node(self, key: str) -> Node | None:
        return self._entries.get(key)

    def report(self, key: str, cause: str) -> None:
        self._reader.report(self._entries[key].line if key in self else self.line, cause)

    @overload
    def get(self, key: str, parse: Callable[[str], T | None]) -> T | None: ...
    @overload
    def get(self, key: str, parse: Callable[[str], T], default: T) -> T: ...
    def get(self, key: str, parse: Callable[[str], T | None], default: T | None = None) -> T | None:
        node = self._entries.get(key)
        value = None if node is None else self._reader.value(node, key, parse)
        return default if value is None else value

    def each(self, key: str, parse: Callable[[str], T]) -> list[T]:
        node = self._entries.get(key)
        words = self._reader.words(node, key) if node else []
        parsed = (self._reader.attempt(line, parse, word) for word, line in words)
        return [value for value in parsed if value is not None]
