"""The part of a rule that the prefilter can test on a packet's payload."""

import re
from dataclasses import dataclass
from itertools import takewhile

from fanwall.signatures.syntax import Option, Rule
from fanwall_inspect.rules import keywords

_IN_CHAIN = keywords.PAYLOAD_MATCHES | keywords.PAYLOAD_MODIFIERS | {"base64_decode"}
# Suricata reads the flags from the last unescaped slash to the next quote, and ignores the rest.
_PCRE_FLAGS = re.compile(r'.*(?<!(?<!\\)\\)/([^"]*)')


@dataclass(frozen=True)
class Payload:
    options: tuple[Option, ...]  # match every payload that the rule's own options match
    required: bool  # the rule never matches a packet without payload
    widened_by: str = ""  # the keyword that left only the rule's literals usable


def payload_of(rule: Rule) -> Payload:
    """The payload test of a rule that has only known keywords, none of the application layer."""
    chain: list[Option] = []
    obstacle = ""
    on_payload = True
    for option in rule.options:
        if option.name in keywords.PACKET_BUFFERS or option.name == "pkt_data":
            on_payload = option.name == "pkt_data"
            # Byte variables and modifiers can reach from one buffer into another.
            obstacle = obstacle or ("" if on_payload else option.name)
        elif _is_opaque(option):
            obstacle = obstacle or option.name
        if on_payload and option.name in _IN_CHAIN:
            chain.append(option)

    # With nothing before it on the payload, a relative match goes back to the last buffer.
    has_buffer = not rule.keywords.isdisjoint(keywords.PACKET_BUFFERS)
    required = any(
        option.name in keywords.PAYLOAD_MATCHES and not (has_buffer and _is_relative(option))
        for option in chain
    )
    if not obstacle:
        return Payload(tuple(chain), required)
    # Once the decoded data matches, Suricata skips the rest of the payload's keywords.
    tested = takewhile(lambda option: option.name != "base64_decode", chain)
    literals = filter(is_literal, tested)
    options = tuple(option for literal in literals for option in (literal, Option("nocase")))
    return Payload(options, required, obstacle)


def is_literal(option: Option) -> bool:
    return option.name == "content" and not option.value.startswith("!")


def reads_application_buffer(pcre: Option) -> bool:
    return not _captures(pcre) and not keywords.PCRE_APPLICATION_FLAGS.isdisjoint(_flags(pcre))


def _is_relative(option: Option) -> bool:
    if option.name == "pcre":
        return _captures(option) or "R" in _flags(option)
    return option.name != "content" and "relative" in option.value.lower()


def _is_opaque(option: Option) -> bool:
    if option.name == "pcre":
        return _captures(option) or not keywords.PCRE_PLAIN_FLAGS.issuperset(_flags(option))
    if option.name.startswith("byte_"):
        return "dce" in option.value.lower()  # the byte order comes from the DCERPC parser
    return option.name in keywords.OPAQUE or option.name in keywords.TRANSFORMS


def _captures(pcre: Option) -> bool:
    return any(kind in pcre.value for kind in ("flow:", "pkt:", "alert:"))


def _flags(pcre: Option) -> str:
    return match[1] if (match := _PCRE_FLAGS.match(pcre.value)) else ""
