"""The agent's prefilter, called from Python."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from fanwall import native
from fanwall.errors import FanwallError
from fanwall.flows import ADDRESS_BITS, Flow
from fanwall_inspect import prefilter
from fanwall_inspect.agent import header
from fanwall_inspect.prefilter.layout import Program

_AGENT_HEADERS = [Path(__file__).with_name(name) for name in ("packet.h", "bytes.h")]


class Tuple(ctypes.Structure):
    """The agent's struct tuple."""

    _fields_ = (
        ("address", c_uint8 * 16 * 2),
        ("port", c_uint16 * 2),
        ("version", c_uint8),
        ("protocol", c_uint8),
    )

    @classmethod
    def of(cls, flow: Flow) -> Self:
        ports = (flow.source_port, flow.destination_port)
        result = cls(port=ports, version=flow.version, protocol=flow.protocol)
        size = ADDRESS_BITS[flow.version] // 8
        result.address[0][:size] = flow.source.to_bytes(size)
        result.address[1][:size] = flow.destination.to_bytes(size)
        return result


class _Suspicion(ctypes.Structure):
    _fields_ = (("rule", c_uint32), ("undecided", c_bool))


class Suspicion(NamedTuple):
    rule: int  # its place among the filter rules
    undecided: bool


class Matcher:
    def __init__(self, program: bytes) -> None:
        self._library = library()
        with os.fdopen(os.memfd_create("prefilter"), "wb") as file:
            file.write(program)
            file.flush()
            digest = c_uint64(Program.from_buffer_copy(program).digest)
            self._handle = c_void_p(self._library.prefilter_open(file.fileno(), digest))
        if not self._handle:
            raise FanwallError("no memory for the prefilter")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._library.prefilter_close(self._handle)

    def suspects(self, ends: Tuple, payload: bytes) -> Suspicion | None:
        if self._library.prefilter_clears(self._handle, ctypes.byref(ends), payload, len(payload)):
            return None
        found = self._library.prefilter_suspicion(self._handle)
        return Suspicion(found.rule, found.undecided)

    def keeps_home(self, ends: Tuple) -> bool:
        return bool(self._library.prefilter_keeps_home(self._handle, ctypes.byref(ends)))

    def may_pin(self, ends: Tuple) -> bool:
        return bool(self._library.prefilter_may_pin(self._handle, ctypes.byref(ends)))


def build(
    program: Sequence[Path] = (), *, flags: Sequence[str] = (), compiler: str | None = None
) -> Path:
    """The prefilter as a shared library, or linked into `program`."""
    return native.build(
        "fanwall-prefilter",
        [*prefilter.SOURCES, *_AGENT_HEADERS, *program],
        generated={"headers.h": header.c_header(), **prefilter.generated()},
        shared=not program,
        flags=[*flags, *prefilter.LIBRARIES],
        compiler=compiler,
    )


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(build()))
    loaded.prefilter_open.restype = c_void_p
    loaded.prefilter_clears.argtypes = (c_void_p, c_void_p, c_char_p, c_size_t)
    loaded.prefilter_suspicion.restype = _Suspicion
    for test in (loaded.prefilter_clears, loaded.prefilter_keeps_home, loaded.prefilter_may_pin):
        test.restype = c_bool
    return loaded
