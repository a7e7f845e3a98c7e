"""The switch's interfaces and CPU port, and the C thread that forwards between them."""

import ctypes
import errno
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint32, c_uint64, c_void_p

from fanwall import native
from fanwall.errors import FanwallError

from . import library
from .pipeline import CompiledPipeline

SO_SNDBUFFORCE = 32
CPU_QUEUE_BYTES = 16 << 20
STAT_NAMES = ("received", "sent", "overflowed", "oversized", "unsent")
Stats = c_uint64 * len(STAT_NAMES)

SOURCES = (*native.RING, *(library.RUNTIME / name for name in ("ports.c", "sink.h", "bits.h")))
FUNCTIONS: library.Signatures = {
    "ports_add": (c_int, c_void_p, c_uint32, c_char_p, c_uint32, c_bool),
    "ports_create": (c_void_p, c_uint32, c_int, c_bool),
    "ports_destroy": (None, c_void_p),
    "ports_start": (c_int, c_void_p, c_void_p, c_void_p),
    "ports_stats": (None, c_void_p, c_uint32, POINTER(Stats)),
}


class Ports:
    """Until a program is attached, what arrives is discarded."""

    def __init__(
        self,
        interfaces: Mapping[int, str],
        cpu_port: int,
        ring_slots: int,
        *,
        arrival_order: bool,
        xdp: bool,
    ) -> None:
        self._library = library.load(native.build("ports", SOURCES, shared=True), FUNCTIONS)
        self._numbers = [*interfaces, cpu_port]
        self._pipeline: CompiledPipeline | None = None
        self.cpu, self._far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.cpu.setblocking(False)
        for end in (self.cpu, self._far_end):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CPU_QUEUE_BYTES)
            with suppress(PermissionError):
                end.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, CPU_QUEUE_BYTES)

        self._handle = self._library.ports_create(cpu_port, self._far_end.fileno(), arrival_order)
        if not self._handle:
            raise FanwallError("there is not enough memory for the switch's ports")
        for port, name in interfaces.items():
            encoded = os.fsencode(name)
            if error := self._library.ports_add(self._handle, port, encoded, ring_slots, xdp):
                self.close()
                advice = "; run as root" if error == errno.EPERM else ""
                raise FanwallError(f"cannot open interface {name!r}: {os.strerror(error)}{advice}")
        self._start(None, None)

    def attach(self, pipeline: CompiledPipeline) -> None:
        self._start(ctypes.cast(pipeline.library.pipeline_process, c_void_p), pipeline.handle)
        self._pipeline = pipeline  # only now may the one before it be freed

    def stats(self) -> dict[int, dict[str, int]]:
        totals = {}
        for port in self._numbers:
            stats = Stats()
            self._library.ports_stats(self._handle, port, stats)
            totals[port] = dict(zip(STAT_NAMES, stats, strict=True))
        return totals

    def close(self) -> None:
        self._library.ports_destroy(self._handle)
        self.cpu.close()
        self._far_end.close()

    def _start(self, process: c_void_p | None, pipeline: int | None) -> None:
        if error := self._library.ports_start(self._handle, process, pipeline):
            raise FanwallError(f"cannot start the forwarding thread: {os.strerror(error)}")
