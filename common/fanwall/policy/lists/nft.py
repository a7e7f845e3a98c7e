"""The elements of nftables sets, as `nft list set` prints them and as scripts add them."""

import re
from collections.abc import Iterator

from fanwall.policy.lists.entries import Block, parse_block
from fanwall.policy.problems import Invalid, quote

START = re.compile(
    r"(?:(?:add )?table|(?:add )?set|define|add element|flush set) \S.*|elements ?=.*"
)

_NOTES = re.compile(r'comment "[^"]*"|#.*')
_OPENING = re.compile(r"(?:elements|define \w+)\s*=\s*\{|add element(?: [\w-]+){2,3}\s*\{")
_FRAME = re.compile(
    r"(?:(?:add |flush )?(?:table|set)(?: [\w-]+){1,3}|type ipv[46]_addr|typeof ip6? [sd]addr"
    r"|flags [a-z, ]+|auto-merge|counter|(?:size|timeout|gc-interval|policy) \w+|)"
)
_ELEMENT = re.compile(
    r"(\S+(?: - \S+)?)(?: (?:timeout|expires) \w+| counter(?: packets \d+ bytes \d+)?)*"
)


class NftReader:
    """Refuses chains and maps, since what they do with an address may not be to block it."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_elements = False

    def read(self, line: str) -> Iterator[Block]:
        for part in re.split(r"(?<=[{}])|(?=\})|;", " ".join(_NOTES.sub("", line).split())):
            part = part.strip()
            self.depth += part.count("{") - part.count("}")
            if part == "}":
                self._in_elements = False
            elif self._in_elements:
                yield from map(_element, filter(None, map(str.strip, part.split(","))))
            elif _OPENING.fullmatch(part):
                self._in_elements = True
            elif not _FRAME.fullmatch(part.removesuffix("{").strip()):
                raise Invalid(
                    f"cannot tell what {quote(part)} blocks; save only sets of addresses, with"
                    " `nft list set`"
                )


def _element(text: str) -> Block:
    element = _ELEMENT.fullmatch(text)
    return parse_block(element[1] if element else text)
