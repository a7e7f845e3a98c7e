"""Single values of the policy language, from text. Each parser raises Invalid with advice."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from enum import StrEnum
from socket import AF_INET, AF_INET6, inet_pton
from typing import TypeVar

from fanwall.flows import ADDRESS_BITS, DCCP, ICMP, ICMP6, SCTP, TCP, UDP, UDP_LITE, ip
from fanwall.policy.model import service_key
from fanwall.policy.problems import Invalid, quote
from fanwall.policy.ranges import Range, Ranges, merge
from fanwall.policy.service_names import SERVICE_NAMES

Choice = TypeVar("Choice", bound=StrEnum)

MAX_NAME = 128
MAX_DEVICE_NAME = 15  # Linux's IFNAMSIZ, less the NUL

PROTOCOLS = {
    "icmp": ICMP,
    "igmp": 2,
    "ipip": 4,
    "tcp": TCP,
    "udp": UDP,
    "dccp": DCCP,
    "gre": 47,
    "esp": 50,
    "ah": 51,
    "icmp6": ICMP6,
    "icmpv6": ICMP6,
    "ospf": 89,
    "pim": 103,
    "vrrp": 112,
    "l2tp": 115,
    "sctp": SCTP,
    "udplite": UDP_LITE,
}
ICMP_TYPES = {
    ICMP: {"echo-reply": 0, "echo-request": 8, "timestamp": 13, "timestamp-reply": 14},
    ICMP6: {"echo-request": 128, "echo-reply": 129},
}

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BYTES = (
    _MULTIPLES
    | {f"{prefix}b": factor for prefix, factor in _MULTIPLES.items()}
    | {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
)
_INTEGER = re.compile(r"[0-9]{1,20}(_[0-9]{3}){0,6}")
_QUANTITY = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,9})?) *([a-z]*)")


def integer(text: str, low: int, high: int, what: str = "a number") -> int:
    """Always decimal: 010 is ten."""
    text = text.strip()
    if _INTEGER.fullmatch(text) and low <= (value := int(text)) <= high:
        return value
    raise Invalid(f"{quote(text)} is not {what} from {low} to {high}")


def between(low: int, high: int, what: str = "a number") -> Callable[[str], int]:
    return lambda text: integer(text, low, high, what)


def switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise Invalid(f"{quote(text)} is neither true nor false")
    return _SWITCHES[text.lower()]


def one_of(choices: type[Choice], what: str) -> Callable[[str], Choice]:
    def parse(text: str) -> Choice:
        try:
            return choices(text.lower())
        except ValueError:
            raise Invalid(f"unknown {what} {quote(text)}; use {', '.join(choices)}") from None

    return parse


def label(text: str) -> str:
    if "\ufffd" in text:
        raise Invalid(f"{quote(text)} is not UTF-8 text; save the file as UTF-8")
    if not 0 < len(text) <= MAX_NAME or not text.isprintable():
        raise Invalid(f"bad name {quote(text)}; use 1 to {MAX_NAME} printable characters")
    return text


def identifier(text: str) -> str:
    """The name of an interface, server or zone. A lab uses these to name hosts and files."""
    if not re.fullmatch(r"\w[\w.-]{0,62}", text) or text.lower() == "any":
        raise Invalid(
            f'bad name {quote(text)}; use up to 63 letters, digits, "_", "." and "-", but not "any"'
        )
    return text


def device_name(text: str) -> str:
    """A Linux network interface's name. One that starts with "-" would be read as an option."""
    if not re.fullmatch(r"[^-/:%\s][^/:%\s]*", text) or text in (".", ".."):
        raise Invalid(f"{quote(text)} is not a NIC's name; use one that `ip link` shows, like eth1")
    if len(label(text).encode()) > MAX_DEVICE_NAME:
        raise Invalid(f"{quote(text)} is too long: a NIC's name has up to {MAX_DEVICE_NAME} bytes")
    return text


def file_name(text: str) -> str:
    if not text or not text.isprintable():
        raise Invalid(f"{quote(text)} is not a file's name")
    return text


def _quantity(text: str, units: dict[str, int]) -> float | None:
    match = _QUANTITY.fullmatch(text.lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def duration(text: str, most_days: int = 30) -> float:
    seconds = _quantity(text, _SECONDS)
    if seconds is None or seconds > most_days * _SECONDS["d"]:
        raise Invalid(
            f"{quote(text)} is not a time of up to {most_days} days; write 90s, 5m, 2h or 1d"
        )
    return seconds


def timeout(text: str) -> float:
    seconds = duration(text)
    if seconds < 1:
        raise Invalid(f"a timeout of {quote(text)} would end sessions at once; use 1s or more")
    return seconds


def byte_count(text: str) -> int:
    count = _quantity(text, _BYTES)
    if count is None or not 1 <= count < 2**63:
        raise Invalid(f"{quote(text)} is not a size; write 500kB, 10MB or 1GiB")
    return int(count)


def rate(text: str) -> int:
    return integer(text.lower().removesuffix("/s"), 1, 10**9, "a number of sessions a second")


def bandwidth(text: str) -> int:
    """Bytes a second. Here letter case tells bits (Mb/s) from bytes (MB/s)."""
    match = re.fullmatch(r"(.*?)((?i:bit(?:/s)?)|bps|b/s|B/s)", text)
    count = _quantity(match[1], _MULTIPLES) if match else None
    if match is None or count is None:
        raise Invalid(f"{quote(text)} is not a bandwidth; write 10Mbit/s, or 10MB/s for bytes")
    per_second = int(count if match[2] == "B/s" else count / 8)
    if not 1000 <= per_second <= 10**12:
        raise Invalid(f"{quote(text)} is not a bandwidth from 8kbit/s to 8Tbit/s")
    return per_second


def moment(text: str, timezone: tzinfo | None = None, *, is_end: bool = False) -> float:
    """Unix time, to the minute. As an end, a date alone includes that day."""
    try:
        when = datetime.fromisoformat(text)
        if is_end and len(text) <= len("2030-01-31"):
            when += timedelta(days=1)
        return when.replace(second=0, microsecond=0, tzinfo=when.tzinfo or timezone).timestamp()
    except (ValueError, OverflowError):
        raise Invalid(f"{quote(text)} is not a date; write it like 2030-01-31 08:00") from None


def mac(text: str) -> int:
    digits = re.sub(r"[:.-]", "", text)
    if not re.fullmatch(r"[0-9a-fA-F]{12}", digits):
        raise Invalid(f"{quote(text)} is not a MAC address; write it like 02:00:00:00:00:01")
    value = int(digits, 16)
    if value == 0 or value >> 40 & 1:
        raise Invalid(f"{text} is not a unicast MAC address; start it with 02")
    return value


def address(text: str) -> tuple[int, int]:
    """Returns the IP version and the address."""
    text = text.strip()
    try:
        if ":" in text:
            return 6, int.from_bytes(inet_pton(AF_INET6, text))
        return 4, int.from_bytes(inet_pton(AF_INET, text))
    except (OSError, ValueError):
        padded = ":" not in text and re.search(r"\b0[0-9]", text)
        advice = "; drop the leading zeros, which some programs read as octal" if padded else ""
        raise Invalid(f"{quote(text)} is not an IP address{advice}") from None


def address_and_length(text: str) -> tuple[int, int, int]:
    """IP version, address and prefix length. An IPv4 netmask may stand for the length."""
    host, slash, suffix = text.partition("/")
    version, value = address(host)
    bits = ADDRESS_BITS[version]
    if not slash:
        return version, value, bits
    if version == 4 and "." in suffix:
        host_mask = address(suffix)[1] ^ 0xFFFFFFFF
        if host_mask & (host_mask + 1) or host_mask >> bits:
            raise Invalid(f"{quote(suffix)} is not a netmask; write a prefix length, such as /24")
        return version, value, bits - host_mask.bit_length()
    return version, value, integer(suffix, 0, bits, "a prefix length")


def network(text: str) -> tuple[int, int, int]:
    version, value, length = address_and_length(text)
    host_bits = value & (1 << ADDRESS_BITS[version] - length) - 1
    if host_bits:
        raise Invalid(
            f"{quote(text)} has host bits set; write {ip(version, value - host_bits)}/{length} "
            f"for the network or {ip(version, value)} for the host"
        )
    return version, value, length


def address_range(
    text: str, prefix: Callable[[str], tuple[int, int, int]] = network
) -> tuple[int, Range]:
    """An address, a network or FIRST-LAST, with its IP version."""
    start, dash, end = text.partition("-")
    if not dash:
        version, value, length = prefix(text)
        host_mask = (1 << ADDRESS_BITS[version] - length) - 1
        return version, (value & ~host_mask, value | host_mask)
    version, first = address(start)
    if end.strip().isdigit():
        raise Invalid(f"{quote(text)} is cut short; write both ends of the range in full")
    last_version, last = address(end)
    if last_version != version:
        raise Invalid(f"{quote(text)} mixes IPv4 and IPv6")
    if last < first:
        raise Invalid(f"{quote(text)} runs backwards; put the lower address first")
    return version, (first, last)


def endpoint(text: str) -> tuple[int, int, int | None]:
    """IP version, address and port of ADDRESS, ADDRESS:PORT or [ADDRESS]:PORT."""
    match = re.fullmatch(r"\[(.*)\](?::(.*))?", text) or re.fullmatch(r"([^:]*):([^:]*)", text)
    host, port = match.groups() if match else (text, None)
    return *address(host), None if port is None else integer(port, 0, 0xFFFF, "a port")


def port_range(text: str) -> Range:
    if ":" in text:
        raise Invalid(f"{quote(text)} is not a port; write a range like 1000-2000")
    start, dash, end = text.partition("-")
    first = integer(start, 0, 0xFFFF, "a port")
    last = integer(end, 0, 0xFFFF, "a port") if dash else first
    if last < first:
        raise Invalid(f"{quote(text)} runs backwards; write {last}-{first}")
    return first, last


def protocol(text: str) -> int:
    """A name, a number or proto/NUMBER."""
    text = text.lower()
    if text in PROTOCOLS:
        return PROTOCOLS[text]
    number = text.removeprefix("proto/")
    if not number.isdigit():
        raise Invalid(f"unknown protocol {quote(text)}; use {', '.join(PROTOCOLS)} or proto/NUMBER")
    return integer(number, 0, 255, "a protocol")


def icmp_range(number: int, text: str) -> Range:
    """TYPE or TYPE/CODE, as a range of type << 8 | code."""
    kind, slash, code = text.partition("/")
    names = ICMP_TYPES[number]
    what = f"one of {', '.join(names)}, or an ICMP type"
    first = (names[kind] if kind in names else integer(kind, 0, 255, what)) << 8
    if not slash:
        return first, first | 0xFF
    first |= integer(code, 0, 255, "an ICMP code")
    return first, first


def service(text: str) -> Ranges:
    """Such as tcp/80, udp/5000-5100, tcp, gre, proto/47, icmp/13, ping or ssh."""
    text = text.lower()
    if text in SERVICE_NAMES:
        return merge(run for member in SERVICE_NAMES[text].split() for run in service(member))
    if text == "ping":
        return service("icmp/echo-request") + service("icmp6/echo-request")
    name, slash, detail = (part.strip() for part in text.partition("/"))
    if name.isdigit():
        raise Invalid(f"{quote(text)} needs a protocol first; write tcp/{name} or udp/{name}")
    if name == "proto" or not slash:
        number, ports = protocol(text), (0, 0xFFFF)
    elif (number := protocol(name)) in (TCP, UDP):
        ports = port_range(detail)
    elif number in ICMP_TYPES:
        ports = icmp_range(number, detail)
    else:
        raise Invalid(f"only TCP and UDP are matched by port; write {name} alone")
    return ((service_key(number, ports[0]), service_key(number, ports[1])),)
