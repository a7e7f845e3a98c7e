"""What is wrong with a file, and where."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import NamedTuple, TypeVar

from fanwall.errors import FanwallError
from fanwall.text import printable

T = TypeVar("T")

MAX_PROBLEMS = 50
_LONGEST_QUOTE = 80
_MOST_NAMES_COMPARED = 5000


class Problem(NamedTuple):
    file: str
    line: int  # 0: the file as a whole
    cause: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.cause}"


class PolicyError(FanwallError):
    """One line of `file:line: cause` for each problem."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = tuple(sorted(problems))

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems]
        if len(lines) >= MAX_PROBLEMS:
            lines.append(f"stopped after {len(lines)} problems")
        return "\n".join(lines)


class Invalid(FanwallError):
    """A bad value. The caller that knows the file and line turns it into a Problem."""


def quote(text: str) -> str:
    """Shortens, escapes and quotes a user's text for a one-line message."""
    if len(text) > _LONGEST_QUOTE:
        text = text[:_LONGEST_QUOTE] + "..."
    return f'"{printable(text)}"'


def closest(word: str, names: Iterable[str]) -> str | None:
    by_folded = {name.casefold(): name for name in islice(names, _MOST_NAMES_COMPARED)}
    matches = get_close_matches(word[:_LONGEST_QUOTE].casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def unknown(kind: str, word: str, names: Iterable[str], otherwise: str) -> Invalid:
    guess = closest(word, names)
    advice = f"use {quote(guess)} or {otherwise}" if guess else otherwise
    return Invalid(f"unknown {kind} {quote(word)}; {advice}")


def one_named(kind: str, known: Mapping[str, T], advice: str) -> Callable[[str], T]:
    def find(name: str) -> T:
        if name not in known:
            raise unknown(kind, name, known, advice)
        return known[name]

    return find
