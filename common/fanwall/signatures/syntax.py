"""One rule, split the way Suricata splits it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

_OPTION_END = re.compile(r";(?<!\\;)")
_HEADER_TOKEN = re.compile(r"[\[\]]|[ \t]+")
_HEADER_FIELDS = 7


class Option(NamedTuple):
    name: str
    value: str = ""

    def __str__(self) -> str:
        text = f"{self.name}:{self.value}" if self.value else self.name
        return f"{text} ;" if text.endswith("\\") else f"{text};"

    @property
    def arguments(self) -> list[str]:
        return [argument.strip() for argument in self.value.split(",")]

    @property
    def bits(self) -> list[str]:
        """The names in an option such as `flowbits:isset,a|b`."""
        return [bit.strip() for bits in self.arguments[1:2] for bit in bits.split("|")]


@dataclass(frozen=True)
class Header:
    protocol: str
    source: str = "any"
    source_port: str = "any"
    arrow: str = "->"
    destination: str = "any"
    destination_port: str = "any"
    hook: str = ""  # when the rule runs, as in http1:request_line

    def __str__(self) -> str:
        return (
            f"{_qualified(self.protocol, self.hook)} {self.source} {self.source_port} {self.arrow} "
            f"{self.destination} {self.destination_port}"
        )

    def over(self, protocol: str) -> "Header":
        """This header's addresses and ports with another protocol, for a rule on single packets."""
        arrow = "->" if self.arrow == "=>" else self.arrow
        return replace(self, protocol=protocol, arrow=arrow, hook="")

    def reversed(self) -> "Header":
        return replace(
            self,
            source=self.destination,
            source_port=self.destination_port,
            destination=self.source,
            destination_port=self.source_port,
        )


@dataclass(frozen=True)
class Rule:
    action: str
    header: Header
    body: tuple[str, ...]  # the options as written; most rules never need theirs parsed
    scope: str = ""  # what the action applies to, as in drop:packet

    def __str__(self) -> str:
        return f"{_qualified(self.action, self.scope)} {self.header} ({join(self.options)})"

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset([text.partition(":")[0].strip(" \t").lower() for text in self.body])

    @cached_property
    def options(self) -> tuple[Option, ...]:
        parts = (text.partition(":") for text in self.body)
        return tuple(
            Option(name.strip(" \t").lower(), value.strip(" \t")) for name, _, value in parts
        )

    def with_options(self, options: Iterable[Option]) -> "Rule":
        return replace(self, body=tuple(str(option).removesuffix(";") for option in options))

    def all(self, *names: str) -> list[Option]:
        if self.keywords.isdisjoint(names):
            return []
        return [option for option in self.options if option.name in names]

    def first(self, name: str) -> str:
        """The value of the first such option, unquoted; empty if there is none."""
        return next((option.value.strip('"') for option in self.all(name)), "")


def join(options: Iterable[Option]) -> str:
    return " ".join(map(str, options))


def parse_rule(text: str) -> Rule | None:
    """None if the text does not have the shape of a rule."""
    fields, rest = _split_header(text)
    if len(fields) < _HEADER_FIELDS:
        return None
    *body, unterminated = _OPTION_END.split(rest.lstrip(" \t(").rstrip(" \t)"))
    if unterminated or not body:
        return None
    (action, scope), (protocol, hook) = map(_unqualified, fields[:2])
    return Rule(action, Header(protocol, *[*fields[2:], hook]), tuple(body), scope)


def _qualified(name: str, qualifier: str) -> str:
    return f"{name}:{qualifier}" if qualifier else name


def _unqualified(text: str) -> tuple[str, str]:
    """Suricata skips empty parts between colons, and ignores a third."""
    name, qualifier, *_ = [*filter(None, text.split(":")), "", ""]
    return name.lower(), qualifier


def _split_header(text: str) -> tuple[list[str], str]:
    """Blanks end a field, except inside a [list]."""
    fields: list[str] = []
    start = depth = 0
    for token in _HEADER_TOKEN.finditer(text):
        if token[0] == "[":
            depth += 1
        elif token[0] == "]":
            depth -= 1
        elif depth == 0:
            fields.append(text[start : token.start()])
            start = token.end()
            if len(fields) == _HEADER_FIELDS:
                break
    return fields, text[start:]
