"""A server's exchange with the controller: alerts and reports go up, and the site comes down."""

import asyncio
import ctypes
import logging
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from fanwall.batches import Assembler, Damaged, batch_numbers, deliver, split_batch
from fanwall.errors import FanwallError
from fanwall.headers import HEADERS, MACS, SHIM, SHIM_TYPE, Kind, message, message_body, split_shim
from fanwall.site import MAX_SITE_BYTES, REPORT_SECONDS, Report, Site
from fanwall.transfer import LONGEST_PIECE, is_piece
from fanwall_inspect.outbox import Outbox

log = logging.getLogger(__name__)

_RECEIPT, _HEARTBEAT = HEADERS["receipt_h"], HEADERS["heartbeat_h"]
_SO_ATTACH_FILTER, _SO_RCVBUFFORCE = 26, 33
_BUFFER_BYTES = 4 << 20
_LONGEST_MESSAGE = LONGEST_PIECE + 128


class Uplink:
    """Runs the exchange. It ignores link errors, which must never stop the server."""

    def __init__(self, interface: str, outbox: Outbox) -> None:
        self.site: Site | None = None  # the controller's latest description of the site
        self.site_number: int | None = None
        self.on_site: Callable[[], None] = lambda: None
        self.on_piece: Callable[[bytes], None] = lambda _: None
        self._outbox = outbox
        self._link = _open_link(interface)
        self._assembler = Assembler(MAX_SITE_BYTES)
        self._numbers = batch_numbers()
        self._report: Report | None = None
        self._must_report = False
        self._receipt, self._has_receipt = b"", asyncio.Event()

    def report(self, report: Report) -> None:
        if report != self._report:
            self._report = report
            self._report_again()

    def ask_for_pieces(self, body: bytes) -> None:
        self._send(Kind.ALERTS, body)

    def say_not_ready(self) -> None:
        """Sends "not ready" for an agent that has ended, so the controller need not time it out."""
        self._send(Kind.HEARTBEAT, _HEARTBEAT.pack())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_listening())
            tasks.create_task(self._keep_calling())
            while True:
                self._outbox.has_news.clear()
                if self._must_report and self._report:
                    self._must_report = False
                    await self._deliver(self._report.encode())
                if lines := self._next_alerts():
                    await self._deliver(lines)
                    self._outbox.remove(len(lines))
                else:
                    await self._outbox.has_news.wait()

    def close(self) -> None:
        self._link.close()

    def _next_alerts(self) -> bytes:
        try:
            return self._outbox.peek()
        except OSError as error:
            self._outbox.error = error.strerror
            return b""

    def _report_again(self) -> None:
        self._must_report = True
        self._outbox.has_news.set()

    async def _deliver(self, lines: bytes) -> None:
        number = next(self._numbers)
        self._receipt, self._has_receipt = _RECEIPT.pack(batch=number), asyncio.Event()
        parts = split_batch(number, lines)
        await deliver(parts, lambda part: self._send(Kind.ALERTS, part), self._has_receipt)

    def _send(self, kind: Kind, body: bytes) -> None:
        with suppress(OSError):  # the link is down or full: as if the frame were lost
            self._link.send(message(body, kind=kind))

    async def _keep_calling(self) -> None:
        """A server with no rules has no heartbeat, so only this tells a new controller of it."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            if self._report and not self._report.site_in_force:
                self._report_again()

    async def _keep_listening(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            # The socket raises once when the link goes down, and can then be read again.
            with suppress(OSError, ValueError, Damaged):
                shim, frame = split_shim(await loop.sock_recv(self._link, _LONGEST_MESSAGE))
                body = message_body(frame)
                if shim["kind"] == Kind.SITE and is_piece(body):
                    self.on_piece(body)
                elif shim["kind"] == Kind.SITE:
                    self._take_part(body)
                elif body.startswith(self._receipt):
                    self._has_receipt.set()

    def _take_part(self, body: bytes) -> None:
        batch = self._assembler.add(body)
        if batch and batch.data is None:  # a repeat, so the controller missed the last report
            self._report_again()
        elif batch and batch.data is not None:
            try:
                self.site, self.site_number = Site.decode(batch.data), batch.number
            except ValueError as error:
                log.error("cannot understand what the controller says of the site: %s", error)
            self.on_site()


def _open_link(interface: str) -> socket.socket:
    """Opens a socket whose BPF filter keeps only RECEIPT and SITE, out of all inspected traffic."""
    kind_at = MACS + next(field.offset for field in SHIM.fields if field.name == "kind") // 8
    steps = [
        (0x30, 0, 0, kind_at),  # load the shim's kind
        (0x15, 1, 0, Kind.RECEIPT),  # keep a RECEIPT
        (0x15, 0, 1, Kind.SITE),  # keep a SITE, and discard anything else
        (0x06, 0, 0, _LONGEST_MESSAGE),  # return: keep the frame
        (0x06, 0, 0, 0),  # return: discard the frame
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
    try:
        described = struct.pack("HP", len(steps), ctypes.addressof(program))
        link.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)
        with suppress(PermissionError):  # a container forbids this; lost parts are sent again
            link.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        link.bind((interface, SHIM_TYPE))
    except OSError as error:
        link.close()
        raise FanwallError(f"cannot open {interface}: {error.strerror}") from error
    return link
