"""Compiles literals with Hyperscan, or with Vectorscan, which has the same name and interface."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint, c_void_p
from functools import cache

from fanwall.errors import FanwallError

_CASELESS, _SINGLEMATCH, _BLOCK_MODE = 1, 8, 1


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libhs.so.5")
    except OSError:
        raise FanwallError("Hyperscan is missing; `fanwall doctor` names its package") from None


def version() -> str:
    library().hs_version.restype = c_char_p
    return str(library().hs_version().decode().split()[0])


def compile_literals(literals: Sequence[tuple[bytes, bool]]) -> bytes:
    """A serialized database that reports, by index, the first place of each (text, nocase)."""
    hs, count = library(), len(literals)
    database, error = c_void_p(), POINTER(c_char_p)()
    # As expressions, since some releases refuse a plain literal that starts with a zero.
    status = hs.hs_compile_multi(
        (c_char_p * count)(*(b"\\x%02x" * len(text) % tuple(text) for text, _ in literals)),
        (c_uint * count)(*(_SINGLEMATCH | _CASELESS * nocase for _, nocase in literals)),
        (c_uint * count)(*range(count)),
        *(count, _BLOCK_MODE, None, byref(database), byref(error)),
    )
    if status != 0:
        raise FanwallError(f"Hyperscan cannot compile the prefilter: {error[0].decode()}")
    serialized, length = c_void_p(), c_size_t()
    status = hs.hs_serialize_database(database, byref(serialized), byref(length))
    hs.hs_free_database(database)
    if status != 0:
        raise MemoryError
    result = ctypes.string_at(serialized, length.value)
    ctypes.CDLL(None).free(serialized)
    return result
