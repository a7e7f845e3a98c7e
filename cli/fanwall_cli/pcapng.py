"""Writes a capture's copies as pcapng, with Scapy."""

import struct
import time
from base64 import b64decode
from typing import Any

from scapy.data import DLT_EN10MB
from scapy.utils import RawPcapNgWriter

_INBOUND, _OUTBOUND = 1, 2
_STATISTICS_BLOCK, _ISB_IFDROP = struct.pack("<I", 5), 5


class _Packet(bytes):
    """A frame with the attributes that Scapy's writer looks for, and no cost of dissecting it."""


class CaptureWriter:
    def __init__(self, descriptor: int) -> None:
        """Takes over an open file."""
        self.written = 0
        self._writer = RawPcapNgWriter(descriptor)  # type: ignore[arg-type]
        self._writer.linktype = DLT_EN10MB
        self._writer.write_header(None)

    def write(self, copies: list[dict[str, Any]]) -> None:
        for copy in copies:
            packet, comment = _Packet(b64decode(copy["frame"])), copy["comment"].encode()
            vars(packet).update(
                sniffed_on=copy["interface"],
                direction=_OUTBOUND if copy["leaves"] else _INBOUND,
                comments=[comment],
                comment=comment,  # for Scapy 2.6
            )
            self._writer.write_packet(packet, sec=copy["time"], wirelen=copy["length"])
        self._writer.flush()
        self.written += len(copies)

    def write_missed(self, missed: int) -> None:
        """Wireshark shows this as dropped packets, in the file's properties."""
        now = divmod(time.time_ns() // 1000, 1 << 32)
        body = struct.pack("<IIIHHQI", 0, *now, _ISB_IFDROP, 8, missed, 0)
        self._writer.f.write(self._writer.build_block(_STATISTICS_BLOCK, body))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
