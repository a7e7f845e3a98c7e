"""Sends frames on a lab's interface, faster than Python can."""

import os
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

from fanwall import native
from fanwall.errors import FanwallError
from fanwall_lab.namespaces import Namespace
from fanwall_softswitch import library

_SOURCES = (*native.RING, Path(__file__).with_name("blaster.c"))
_FUNCTIONS: library.Signatures = {
    "blast": (c_uint64, c_void_p, c_char_p, c_size_t, c_double, c_double),
    "forge": (c_uint64, c_void_p, c_char_p, c_size_t, c_double, c_double, POINTER(c_bool)),
    "ring_close": (None, c_void_p),
    "ring_open": (c_int, c_char_p, c_uint32, POINTER(c_void_p)),
    "ring_use_xdp": (None, c_void_p),
}


class Blaster:
    """blaster.c describes the ways to send. Each returns the number of frames sent."""

    def __init__(self, namespace: Namespace, interface: str) -> None:
        self._library = library.load(native.build("blaster", _SOURCES, shared=True), _FUNCTIONS)
        self._ring = c_void_p()
        with namespace.entered():
            if error := self._library.ring_open(interface.encode(), 1, self._ring):
                raise FanwallError(f"cannot send on {interface}: {os.strerror(error)}")
            self._library.ring_use_xdp(self._ring)

    def close(self) -> None:
        self._library.ring_close(self._ring)

    def blast(self, frames: bytes, rate: float, seconds: float) -> int:
        return int(self._library.blast(self._ring, frames, len(frames), rate, seconds))

    def forge(self, syn: bytes, rate: float, seconds: float, stop: c_bool) -> int:
        return int(self._library.forge(self._ring, syn, len(syn), rate, seconds, stop))
