"""Reads capture files with libpcap, as Suricata and tcpdump do, and writes pcap files."""

import ctypes
import gzip
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_long, c_uint32, c_void_p
from ctypes.util import find_library
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from fanwall.errors import FanwallError
from fanwall.flows import maker

ETHERNET = 1  # libpcap's link type DLT_EN10MB

_GZIP_MAGIC = b"\x1f\x8b"
_ERROR_BYTES = 256
_END_OF_FILE = -2
_WRITE_BUFFER = 1 << 18
_MICROSECONDS = 1_000_000
_FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262144, ETHERNET)
_RECORD_HEADER = struct.Struct("<IIII")


class Record(NamedTuple):
    time: int  # in microseconds
    link_type: int
    data: bytes
    length: int  # of the original packet, before the snapshot length cut it


_make_record = maker(Record)


class _PacketHeader(ctypes.Structure):
    _fields_ = (
        ("seconds", c_long),
        ("microseconds", c_long),
        ("captured", c_uint32),
        ("length", c_uint32),
    )


@cache
def _libpcap() -> ctypes.CDLL:
    name = find_library("pcap")
    if not name:
        raise FanwallError("libpcap is needed to read captures; on Debian, install libpcap0.8")
    library = ctypes.CDLL(name)
    library.pcap_open_offline.argtypes = (c_char_p, c_char_p)
    library.pcap_open_offline.restype = c_void_p
    library.pcap_datalink.argtypes = library.pcap_close.argtypes = (c_void_p,)
    library.pcap_geterr.argtypes = (c_void_p,)
    library.pcap_geterr.restype = c_char_p
    library.pcap_datalink_val_to_description_or_dlt.argtypes = (c_int,)
    library.pcap_datalink_val_to_description_or_dlt.restype = c_char_p
    return library


def describe_link_type(link_type: int) -> str:
    description: bytes = _libpcap().pcap_datalink_val_to_description_or_dlt(link_type)
    return description.decode()


@dataclass(frozen=True)
class CaptureFile:
    """A pcap or pcapng file, which can be read any number of times."""

    name: str  # for messages; `path` may be a temporary copy
    path: Path

    def __iter__(self) -> Iterator[Record]:
        library = _libpcap()
        error = ctypes.create_string_buffer(_ERROR_BYTES)
        handle = library.pcap_open_offline(os.fsencode(self.path.absolute()), error)
        if not handle:
            raise self._unreadable(error.value, 0)
        try:
            link_type = library.pcap_datalink(handle)
            header, data = POINTER(_PacketHeader)(), POINTER(c_char)()
            # Typed here and not by `argtypes`, whose conversions would take most of each call.
            read, arguments = library.pcap_next_ex, (c_void_p(handle), byref(header), byref(data))
            whole = 0
            while (result := read(*arguments)) > 0:
                fields = header[0]
                time = fields.seconds * _MICROSECONDS + fields.microseconds
                yield _make_record((time, link_type, data[: fields.captured], fields.length))
                whole += 1
            if result != _END_OF_FILE:
                raise self._unreadable(library.pcap_geterr(handle), whole)
        finally:
            library.pcap_close(handle)

    def _unreadable(self, message: bytes, whole: int) -> FanwallError:
        cause = message.decode(errors="replace")
        if cause.startswith("truncated"):
            advice = f"; `tcpdump -r FILE -w NEW` saves the {whole} whole ones" if whole else ""
            return FanwallError(
                f"{self.name}: truncated: the file ends before packet {whole + 1} does{advice}"
            )
        place = f"packet {whole + 1}" if whole else "it as pcap or pcapng"
        return FanwallError(f"{self.name}: cannot read {place}: {cause}")


@contextmanager
def open_capture(path: Path) -> Iterator[CaptureFile]:
    """A gzipped file or a pipe is first copied to a temporary file."""
    with ExitStack() as stack:
        plain = path
        try:
            with path.open("rb") as file:
                gzipped = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
                if gzipped or not file.seekable():
                    copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="fanwall-"))
                    shutil.copyfileobj(gzip.GzipFile(fileobj=file) if gzipped else file, copy)
                    copy.flush()
                    plain = Path(copy.name)
        except EOFError:
            raise FanwallError(f"{path}: truncated: its gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise FanwallError(f"{path}: its gzip stream is damaged: {error}") from None
        except OSError as error:
            raise FanwallError(f"{path}: {error.strerror}") from None
        yield CaptureFile(str(path), plain)


class PcapWriter:
    """Writes Ethernet frames to a pcap file, with times in microseconds."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=_WRITE_BUFFER)
        self._file.write(_FILE_HEADER)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, time: int, frame: bytes) -> None:
        self.write_all([(time, frame)])

    def write_all(self, records: Iterable[tuple[int, bytes]]) -> None:
        write, pack = self._file.write, _RECORD_HEADER.pack
        for time, frame in records:
            write(pack(time // _MICROSECONDS % 2**32, time % _MICROSECONDS, len(frame), len(frame)))
            write(frame)
