"""A server's side of gathering alerts: it follows Suricata's eve.json and sends them in-band.

The file is the queue. The sender reads on only once the controller has a batch, and keeps a
bookmark, so alerts wait out a lossy link and a restart of either end.
"""

import asyncio
import ctypes
import json
import logging
import os
import secrets
import socket
import struct
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from fanwall.wire import CONSTANTS, HEADERS, MACS, SHIM, Kind, message, message_body, split_shim

log = logging.getLogger(__name__)

MAX_RECORD_BYTES = 1 << 20
BATCH_BYTES = 64 << 10  # and the rest of its last record
MAX_BATCH_BYTES = BATCH_BYTES + MAX_RECORD_BYTES
PART_BYTES = 512  # fits the smallest MTU

_ALERTS, _RECEIPT = HEADERS["alerts_h"], HEADERS["receipt_h"]
_MARK = b'"event_type":"alert"'
_SCAN_BYTES = 1 << 20
_POLL_SECONDS = 0.2
_REPEAT_SECONDS = 0.5
_PARTS_AT_ONCE = 16  # BMv2 queues only 64 packets for the controller
_SO_ATTACH_FILTER = 26


class AlertFile:
    """Follows a file across rotation and truncation."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bookmark = path.with_name("alerts.sent")
        self._file: BinaryIO | None = None
        self._overlong = False
        self.caught_up = False

    def read(self) -> bytes:
        """The alerts among the next whole lines."""
        file = self._file or self._open()
        here = os.fstat(file.fileno())
        if here.st_size < file.tell():
            file.seek(0)
        alerts = bytearray()
        stop = file.tell() + _SCAN_BYTES
        self.caught_up = False
        while len(alerts) < BATCH_BYTES and file.tell() < stop:
            line = file.readline(MAX_RECORD_BYTES)
            whole = line.endswith(b"\n")
            if not whole and len(line) < MAX_RECORD_BYTES:
                file.seek(-len(line), os.SEEK_CUR)
                self._follow_rotation(here, bool(alerts))
                break
            if _MARK in line and not self._overlong:
                alerts += line if whole else b"\n"  # the controller counts an empty line as lost
            self._overlong = not whole
        return bytes(alerts)

    def _open(self) -> BinaryIO:
        file = self._file = self._path.open("rb")
        with suppress(OSError, ValueError, TypeError):
            inode, offset = json.loads(self._bookmark.read_text())
            if inode == os.fstat(file.fileno()).st_ino:
                file.seek(offset)
        return file

    def _follow_rotation(self, here: os.stat_result, has_news: bool) -> None:
        self.caught_up = True
        with suppress(FileNotFoundError):
            # Suricata writes to the old file until it has begun the new one.
            new = self._path.stat()
            if not has_news and new.st_size and not os.path.samestat(new, here):
                assert self._file
                if os.fstat(self._file.fileno()).st_size == here.st_size:
                    self.close()
                    self._bookmark.unlink(missing_ok=True)
                self.caught_up = False

    def mark_sent(self) -> None:
        assert self._file
        place = os.fstat(self._file.fileno()).st_ino, self._file.tell()
        with suppress(OSError):  # on a full disk, a restart repeats some alerts
            self._bookmark.write_text(json.dumps(place))

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def batch_frames(number: int, lines: bytes) -> Iterator[bytes]:
    packed = zlib.compress(lines)
    starts = range(0, len(packed), PART_BYTES)
    for part, start in enumerate(starts):
        data = packed[start : start + PART_BYTES]
        header = _ALERTS.pack(batch=number, part=part, parts=len(starts), length=len(data))
        yield message(header + data, kind=Kind.ALERTS)


async def keep_sending_alerts(interface: str, eve: Path) -> None:
    """Nothing that goes wrong here may stop the server."""
    numbers = count(secrets.randbits(62))
    complaint = ""
    with closing(AlertFile(eve)) as file:
        while True:
            try:
                with _open_link(interface) as link:
                    while True:
                        if lines := file.read():
                            await _deliver(link, next(numbers), lines)
                            file.mark_sent()
                        await asyncio.sleep(_POLL_SECONDS if file.caught_up else 0)
            except OSError as error:
                if complaint != (complaint := str(error)):
                    log.warning("cannot send alerts to the controller: %s", error)
                await asyncio.sleep(1)


async def _deliver(link: socket.socket, number: int, lines: bytes) -> None:
    frames, receipt = list(batch_frames(number, lines)), _RECEIPT.pack(batch=number)
    loop = asyncio.get_running_loop()
    while True:
        for position, frame in enumerate(frames, 1):
            with suppress(OSError):  # the link is down or full: as if the frame were lost
                link.send(frame)
            if position % _PARTS_AT_ONCE == 0:
                await asyncio.sleep(0.005)
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPEAT_SECONDS):
                while True:
                    with suppress(OSError):  # reported once when the link goes down
                        _, answer = split_shim(await loop.sock_recv(link, 128))
                        if message_body(answer).startswith(receipt):
                            return


def _open_link(interface: str) -> socket.socket:
    """It hears receipts alone. The kernel filters, as the link carries all inspected traffic."""
    kind_at = MACS + next(field.offset for field in SHIM.fields if field.name == "kind") // 8
    steps = [
        (0x30, 0, 0, kind_at),  # load a byte
        (0x15, 0, 1, Kind.RECEIPT),  # skip one unless equal
        (0x06, 0, 0, 128),  # keep
        (0x06, 0, 0, 0),  # discard
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
    try:
        described = struct.pack("HP", len(steps), ctypes.addressof(program))
        link.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)
        link.bind((interface, CONSTANTS["TYPE_SHIM"]))
    except OSError:
        link.close()
        raise
    return link
