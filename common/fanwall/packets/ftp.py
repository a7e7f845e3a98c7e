"""Finds where an FTP control connection announces a data connection (RFC 959, RFC 2428)."""

import re
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, ip_address
from typing import NamedTuple

_LONGEST_LINE = 512  # a longer one announces nothing
_NUMBERS = rb"(?P<text>(?:\d{1,3},){5}\d{1,3})"
_PORT = re.compile(rb"PORT +" + _NUMBERS + rb" *\r?\n", re.IGNORECASE)
_EPRT = re.compile(
    rb"EPRT +(?P<text>([!-~])[12]\2(?P<address>[0-9a-f.:]+)\2(?P<port>\d{1,5})\2) *\r?\n",
    re.IGNORECASE,
)
_ASKS = re.compile(rb"(PASV|EPSV)\b", re.IGNORECASE)
_PASSIVE = re.compile(rb"227 \D*" + _NUMBERS + rb"(?![\d,])")
_EXTENDED_PASSIVE = re.compile(rb"229 [^(]*\((?P<text>([!-~])\2\2(?P<port>\d{1,5})\2)\)")


class Announcement(NamedTuple):
    start: int  # of its address and port, in the data; negative if that began in earlier data
    end: int
    version: int | None  # this and the address are None in a reply to EPSV
    address: int | None
    port: int
    is_extended: bool

    def spelling(self, address: int, port: int) -> bytes:
        """The same announcement of another IPv4 address and port."""
        if not self.is_extended:
            return ",".join(map(str, address.to_bytes(4) + port.to_bytes(2))).encode()
        named = "|" if self.address is None else f"1|{IPv4Address(address)}"
        return f"|{named}|{port}|".encode()


class Dialogue:
    """Reads each direction's bytes, in order. Only the start of a line can announce anything."""

    def __init__(self) -> None:
        self._unfinished = [b"", b""]  # the client's line, and the server's
        self._has_asked = False  # for a passive connection

    def read(self, from_server: bool, data: bytes) -> Iterator[Announcement]:
        earlier = self._unfinished[from_server]
        *lines, rest = (earlier + data).split(b"\n")
        self._unfinished[from_server] = rest[:_LONGEST_LINE]
        at = -len(earlier)
        for line in lines:
            if len(line) < _LONGEST_LINE and (match := self._match(from_server, line + b"\n")):
                with suppress(ValueError):  # such as an octet of 256
                    yield _announcement(match, at)
            at += len(line) + 1

    def _match(self, from_server: bool, line: bytes) -> re.Match[bytes] | None:
        if not from_server:
            self._has_asked |= bool(_ASKS.match(line))
            return _PORT.match(line) or _EPRT.match(line)
        match = _PASSIVE.match(line) or _EXTENDED_PASSIVE.match(line)
        if match and self._has_asked:
            self._has_asked = False
            return match
        return None


def _announcement(match: re.Match[bytes], at: int) -> Announcement:
    start, end, named = at + match.start("text"), at + match.end("text"), match.groupdict()
    if "port" not in named:
        octets = bytes(map(int, match["text"].split(b",")))
        address, port = int.from_bytes(octets[:4]), int.from_bytes(octets[4:])
        return Announcement(start, end, 4, address, port, is_extended=False)
    port = int(named["port"])
    if port > 0xFFFF:
        raise ValueError(port)
    if "address" not in named:
        return Announcement(start, end, None, None, port, is_extended=True)
    host = ip_address(named["address"].decode())
    return Announcement(start, end, host.version, int(host), port, is_extended=True)
