"""The switch's interfaces and CPU port, and the C thread that forwards between them."""

import ctypes
import errno
import logging
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint32, c_uint64, c_void_p

from fanwall import native
from fanwall.errors import FanwallError
from fanwall.isolation import MARK, isolate

from . import library
from .interfaces import Interface
from .pipeline import CompiledPipeline

SO_SNDBUFFORCE = 32
CPU_QUEUE_BYTES = 16 << 20
STAT_NAMES = (
    "received",
    "sent",
    "overflowed",
    "oversized",
    "unsent",
    "too_long",
    "unfinished_checksum",
)
Stats = c_uint64 * len(STAT_NAMES)

SOURCES = (*native.RING, *(library.RUNTIME / name for name in ("ports.c", "sink.h", "bits.h")))
FUNCTIONS: library.Signatures = {
    "ports_create": (c_void_p, c_uint32, c_int, c_bool),
    "ports_destroy": (None, c_void_p),
    "ports_open": (c_int, c_void_p, c_uint32, c_char_p, c_uint32, c_uint32, c_bool),
    "ports_start": (c_int, c_void_p, c_void_p, c_void_p),
    "ports_stats": (None, c_void_p, c_uint32, POINTER(Stats)),
}

log = logging.getLogger(__name__)


class Ports:
    """The ports discard every frame until a program is attached."""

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
        self.interfaces: dict[int, Interface] = {}
        self._cpu_port, self._slots, self._xdp = cpu_port, ring_slots, xdp
        self._opened: dict[int, tuple[int, int]] = {}  # the ifindex and MTU of each port's ring
        self._counted_before: dict[int, dict[str, int]] = {}  # counts from a port's closed rings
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
        try:
            self._take(interfaces)
        except FanwallError:
            self.close()
            raise
        self._start()

    def _take(self, names: Mapping[int, str]) -> None:
        for port, name in names.items():
            try:
                interface = Interface(name)
                self._open(port, interface)
            except OSError as error:
                advice = "; run as root" if error.errno == errno.EPERM else ""
                cause = error.strerror or error
                raise FanwallError(f"cannot open interface {name!r}: {cause}{advice}") from None
            self.interfaces[port] = interface
        isolate(list(names.values()))  # before prepare() sets the links up
        for port in names:
            self.interfaces[port].prepare()

    def _open(self, port: int, interface: Interface) -> None:
        """Opens the port's ring, with slots sized for the interface's present MTU."""
        self._opened[port] = interface.index, interface.mtu
        counted = self._stats(port) if port in self.interfaces else {}
        name = os.fsencode(interface.name)
        error = self._library.ports_open(self._handle, port, name, self._slots, MARK, self._xdp)
        if error:
            raise OSError(error, os.strerror(error))
        self._counted_before[port] = counted

    def follow_interfaces(self) -> None:
        """Reopens each port whose MTU has changed, or whose interface has been recreated."""
        for port, interface in self.interfaces.items():
            try:
                found = socket.if_nametoindex(interface.name), interface.mtu
            except OSError:
                continue  # the interface is deleted, and may come back
            if found == self._opened[port]:
                continue
            try:
                if found[0] == interface.index:
                    self._open(port, interface)
                else:
                    self._take({port: interface.name})
            except (OSError, FanwallError) as error:
                log.error("port %d: %s", port, error)
            self._start()

    def attach(self, pipeline: CompiledPipeline) -> None:
        before, self._pipeline = self._pipeline, pipeline
        self._start()
        del before  # the old pipeline had to stay alive until the thread stopped using it

    def stats(self) -> dict[int, dict[str, int]]:
        return {port: self._stats(port) for port in (*self.interfaces, self._cpu_port)}

    def _stats(self, port: int) -> dict[str, int]:
        stats, before = Stats(), self._counted_before.get(port, {})
        self._library.ports_stats(self._handle, port, stats)
        return {name: n + before.get(name, 0) for name, n in zip(STAT_NAMES, stats, strict=True)}

    def close(self) -> None:
        self._library.ports_destroy(self._handle)
        self.cpu.close()
        self._far_end.close()
        for interface in self.interfaces.values():
            interface.restore()

    def _start(self) -> None:
        process, handle = None, None
        if self._pipeline:
            process = ctypes.cast(self._pipeline.library.pipeline_process, c_void_p)
            handle = self._pipeline.handle
        if error := self._library.ports_start(self._handle, process, handle):
            raise FanwallError(f"cannot start the forwarding thread: {os.strerror(error)}")
