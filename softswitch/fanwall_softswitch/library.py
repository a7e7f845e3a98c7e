"""Compiles a translated program with the runtime, and declares its C interface to ctypes."""

import ctypes
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_int,
    c_size_t,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from fanwall import native

from .status import Refused

RUNTIME = Path(__file__).parent / "runtime"
PORT_COUNT = 512
MAX_FRAME_BYTES = 1 << 17
RESPONSE_BYTES = 1 << 15
FLAGS = ("-fno-strict-aliasing", "-g1")  # full debug information is slow to make
PROGRAM_SOURCES = (
    native.DIRECTORY / "clock.h",
    native.DIRECTORY / "ring.h",
    *sorted(path for path in RUNTIME.glob("*.[ch]") if path.name != "ports.c"),
)


class Problem(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", c_char_p))


def check(problem: "ctypes._Pointer[Problem]") -> None:
    if problem:
        raise Refused(problem.contents.code, problem.contents.message.decode())


class Writer(ctypes.Structure):
    _fields_ = (("length", c_size_t), ("full", c_bool), ("bytes", ctypes.c_uint8 * RESPONSE_BYTES))

    def written(self) -> bytes:
        return ctypes.string_at(self.bytes, self.length)


class Reading(ctypes.Structure):
    _fields_ = (
        ("request", c_char_p),
        ("request_length", c_size_t),
        ("offset", c_size_t),
        ("position", c_size_t),
        ("next_entry", c_size_t),
        ("deferred", c_bool),
    )


class Workload(ctypes.Structure):
    _fields_ = (
        ("count", c_size_t),
        ("ports", POINTER(c_uint32)),
        ("lengths", POINTER(c_uint32)),
        ("data", c_char_p),
    )


UpdateListener = ctypes.CFUNCTYPE(None, c_size_t, POINTER(Problem))
FrameListener = ctypes.CFUNCTYPE(None, c_uint32, c_void_p, c_size_t)

Signatures = dict[str, tuple[Any, ...]]  # the result, then the arguments

PROGRAM_FUNCTIONS: Signatures = {
    "decode_meter": (POINTER(Problem), c_char_p, c_size_t, c_void_p),
    "encode_counters": (c_uint32, c_void_p, c_uint32, c_uint32, c_uint32, POINTER(Writer)),
    "pipeline_array": (c_void_p, c_void_p, c_uint32),
    "pipeline_create": (c_void_p,),
    "pipeline_destroy": (None, c_void_p),
    "pipeline_feed": (None, c_void_p, POINTER(Workload), c_uint64, c_void_p, c_void_p),
    "pipeline_locate": (POINTER(Problem), c_void_p, c_char_p, c_size_t, c_bool, POINTER(c_size_t)),
    "pipeline_read": (POINTER(Problem), c_void_p, POINTER(Reading), POINTER(Writer)),
    "pipeline_set_replicas": (None, c_void_p, c_uint16, c_void_p),
    "pipeline_store": (None, c_void_p, c_void_p, c_void_p, c_size_t),
    "pipeline_write": (None, c_void_p, c_char_p, c_size_t, UpdateListener),
}


def load(path: Path, signatures: Signatures) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def load_program(source: str) -> ctypes.CDLL:
    generated = {"program.c": source}
    path = native.build("program", PROGRAM_SOURCES, generated=generated, shared=True, flags=FLAGS)
    return load(path, PROGRAM_FUNCTIONS)
