"""Sends the log's records to syslog. A thread does, so a bad collector never holds up traffic."""

import fcntl
import json
import logging
import os
import re
import select
import socket
import sys
import termios
import time
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from fanwall.errors import FanwallError
from fanwall.log_file import LogQueue

log = logging.getLogger(__name__)

_LOCAL5 = 21 << 3  # the facility that Suricata uses
_WARNING, _NOTICE, _INFO = 4, 5, 6
_SEVERITIES = {b"alert": _WARNING, b"flow": _INFO}
_LONGEST_RECORD = 7500  # with its header, that fits rsyslog's default of 8,096 bytes
_ESSENTIALS = (
    *("timestamp", "event_type", "host", "src_ip", "src_port", "dest_ip", "dest_port", "proto"),
    *("community_id", "fanwall", "alert"),
)
_KIND = re.compile(rb'"event_type":"(\w{1,32})"')
_TIME = re.compile(rb'\{"timestamp":"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{1,6}[+-]\d\d)(\d\d)"')
_RETRY_SECONDS, _CONNECT_SECONDS, _STALL_SECONDS = 1, 5, 2
_REFUSAL_SECONDS = 0.2  # for the ICMP error that says that nothing listens on a UDP port
_BATCH, _UDP_BATCH, _UDP_PAUSE = 1000, 50, 0.002  # a longer burst overruns a collector's socket


class Collector(NamedTuple):
    text: str
    transport: str  # "unix", "udp" or "tcp"
    place: str  # a path or a host
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if text == "local" or text.startswith("/"):
            return cls(text, "unix", "/dev/log" if text == "local" else text)
        try:
            url = urlsplit(text)
            is_plain = text == f"{url.scheme}://{url.netloc}" and "@" not in text
            if is_plain and url.scheme in ("udp", "tcp") and url.hostname and url.port != 0:
                url.hostname.encode("idna")  # as the resolver will
                return cls(text, url.scheme, url.hostname, url.port or 514)
        except ValueError:
            pass
        raise FanwallError(
            f"--syslog {text!r} names no collector;"
            " give `local`, a socket's path, udp://HOST[:PORT] or tcp://HOST[:PORT]"
        )


def _shortened(line: bytes) -> bytes:
    """The essentials of a record that a collector would cut off, as JSON that is still whole."""
    record, kept = json.loads(line), {"truncated": True}
    for key in filter(record.__contains__, _ESSENTIALS):
        if len(json.dumps(more := kept | {key: record[key]})) <= _LONGEST_RECORD:
            kept = more
    return json.dumps(kept, separators=(",", ":")).encode()


class Syslog(LogQueue):
    """Records wait while the collector is down or slow. Those that find no room are counted."""

    def __init__(self, collector: Collector) -> None:
        super().__init__()
        self._collector = collector
        self._socket: socket.socket | None = None
        self._is_proven = False  # whether this socket has delivered anything
        self._last_burst = 0  # datagrams
        host = re.sub(r"[^!-~]", "", socket.gethostname()) or "-"
        self._origin = f"{host} fanwall {os.getpid()}".encode()
        self._unsent: list[bytes] = []
        self._writer.start()

    def status(self) -> dict[str, Any]:
        waiting = len(self._waiting) + len(self._unsent)
        return {"collector": self._collector.text, "waiting": waiting, **super().status()}

    def close(self) -> None:
        super().close()
        if waiting := self.status()["waiting"]:
            log.error("%d records never reached %s", waiting, self._collector.text)

    def _write(self, lines: list[bytes]) -> None:
        self._unsent += lines
        while self._unsent:
            try:
                self._send_some()
            except OSError as error:
                self._disconnect()
                self._report(error.strerror or str(error))
                with self._changed:
                    if self._changed.wait_for(lambda: self._closing, _RETRY_SECONDS):
                        return
            else:
                self._report(None)
        if self._closing:
            self._disconnect()

    def _report(self, error: str | None) -> None:
        if error and not self._error:
            log.error("cannot log to %s: %s; traffic goes on", self._collector.text, error)
        elif self._error and not error:
            log.info("logging to %s again", self._collector.text)
        self._error = error

    def _message(self, line: bytes) -> bytes:
        kind = found[1] if (found := _KIND.search(line)) else b"-"
        priority = _LOCAL5 | _SEVERITIES.get(kind, _NOTICE)
        text = line.rstrip() if len(line) <= _LONGEST_RECORD else _shortened(line)
        if self._collector.transport == "unix":  # journald does not read RFC 5424
            return b"<%d>fanwall[%d]: %b" % (priority, os.getpid(), text)
        stamp = b"%b:%b" % found.groups() if (found := _TIME.match(line)) else b"-"
        return b"<%d>1 %b %b %b - %b" % (priority, stamp, self._origin, kind, text)

    def _connect(self) -> socket.socket:
        _, transport, place, port = self._collector
        self._is_proven, self._last_burst = False, 0
        if transport == "tcp":
            return socket.create_connection((place, port), _CONNECT_SECONDS)
        address: Any = place
        family = socket.AF_UNIX
        if transport == "udp":
            found = socket.getaddrinfo(place, port, type=socket.SOCK_DGRAM)
            # A name's addresses take turns, since the collector may listen on only one.
            family, *_, address = found[int(time.monotonic() / _RETRY_SECONDS) % len(found)]
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        self._socket.settimeout(_STALL_SECONDS)
        self._socket.connect(address)
        return self._socket

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _send_some(self) -> None:
        is_stream = self._collector.transport == "tcp"
        if is_stream and self._socket and _has_closed(self._socket):
            self._disconnect()
        self._socket = connection = self._socket or self._connect()
        if is_stream:
            self._send_stream(connection)
        else:
            self._send_datagrams(connection)

    def _send_datagrams(self, connection: socket.socket) -> None:
        is_udp = self._collector.transport == "udp"
        sent = 0
        try:
            for line in self._unsent[: _UDP_BATCH if self._is_proven else 1]:
                connection.send(self._message(line))
                sent += 1
            if is_udp:
                time.sleep(_UDP_PAUSE if self._is_proven else _REFUSAL_SECONDS)
                _raise_pending(connection)
            self._is_proven, self._last_burst = True, sent
        except ConnectionRefusedError:
            if is_udp and sent:  # the refusal is of an earlier datagram, so send these again
                sent = 0
            elif is_udp:
                self._lose(self._last_burst)
            raise
        finally:
            del self._unsent[:sent]

    def _send_stream(self, connection: socket.socket) -> None:
        """Frames by length (RFC 6587). A record waits until the collector's TCP has taken it."""
        messages = [b"%d %b" % (len(m), m) for m in map(self._message, self._unsent[:_BATCH])]
        data = memoryview(b"".join(messages))
        sent = taken = 0
        progressed = time.monotonic()
        connection.setblocking(False)
        try:
            while taken < len(data):
                with suppress(BlockingIOError):
                    sent += connection.send(data[sent:])
                if (now_taken := sent - _unacknowledged(connection)) > taken:
                    taken, progressed = now_taken, time.monotonic()
                elif time.monotonic() - progressed > _STALL_SECONDS:
                    self._report("it takes no more")
                time.sleep(0 if taken == len(data) else 0.1 if self._error else 0.005)
                _raise_pending(connection)
        finally:
            del self._unsent[: bisect_right(list(accumulate(map(len, messages))), taken)]


def _raise_pending(connection: socket.socket) -> None:
    if number := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(number, os.strerror(number))


def _has_closed(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


def _unacknowledged(connection: socket.socket) -> int:
    """Bytes that TCP has yet to deliver."""
    return int.from_bytes(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
