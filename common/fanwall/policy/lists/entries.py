"""One address, network or range, however a list writes it."""

import re

from fanwall.flows import ADDRESS_BITS
from fanwall.policy import values
from fanwall.policy.problems import Invalid, quote
from fanwall.policy.ranges import Range

Block = tuple[int, Range]  # an IP version and a range of addresses

_PADDED = re.compile(r"(?<![\d.])\d{3}\.\d{3}\.\d{3}\.\d{3}(?![\d.])")
_SHORTEST_WITH_HOST_BITS = {4: 8, 6: 16}


def parse_block(text: str) -> Block:
    """Parses an address, a network or a range. A network's host bits are ignored."""
    # Octets that are all padded to three digits are decimal, whatever they start with.
    text = _PADDED.sub(lambda found: ".".join(str(int(n)) for n in found[0].split(".")), text)
    version, run = values.address_range(text, _network)
    if run[0] == 0 and run[1] + 1 == 1 << ADDRESS_BITS[version]:
        raise Invalid(f"{quote(text)} would block every IPv{version} address; use a deny rule")
    return version, run


def _network(text: str) -> tuple[int, int, int]:
    version, address, length = values.address_and_length(text)
    # A /24 that lost its last digit would block a quarter of the Internet.
    if length < _SHORTEST_WITH_HOST_BITS[version] and address % (
        1 << ADDRESS_BITS[version] - length
    ):
        raise Invalid(f"{quote(text)} is not the start of so large a network; is it cut short?")
    return version, address, length


def from_parts(first: str, last: str = "", length: str = "") -> Block:
    """Parses an entry from several columns, which must agree. `length` may be a netmask."""
    if length and not re.fullmatch(r"/?\d+|\d+(\.\d+){3}", length):
        raise Invalid(f"{quote(length)} is not a prefix length or a netmask")
    network = f"{first}/{length.removeprefix('/')}" if length else first
    if not last:
        return parse_block(network)
    block = parse_block(f"{first}-{last}")
    if length and block != parse_block(network):
        raise Invalid(f"the range {quote(f'{first}-{last}')} is not the network {quote(network)}")
    return block


def is_block(text: str) -> bool:
    if "." not in text and ":" not in text:
        return False
    try:
        parse_block(text)
    except Invalid:
        return False
    return True
