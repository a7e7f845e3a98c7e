"""`suricata -r` on a named pipe, so that it loads its rules once and each part is timed alone."""

import fcntl
import os
import select
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fanwall.flows import Flow
from fanwall.packets.making import ip_packet
from fanwall.packets.parsing import ACK, SYN
from fanwall.packets.rewriting import reverse
from fanwall_inspect.reference import reference_command
from fanwall_lab.processes import Process, threads
from fanwall_lab.waiting import wait_until
from fanwall_replay.pcap import PcapWriter

_PIPE_BYTES = 1 << 20
_SEGMENTS_PER_ACK = 32  # as few ACKs as the window allows, since the prefilter is given none
_LINK_HEADER = bytes.fromhex("020000000001 020000000002 0800")
_EMPTY_FRAME = bytes(60)
_START_MICROSECONDS = 1_700_000_000_000_000
_LOAD_SECONDS = 900


class Download:
    """The frames of a TCP connection whose data go in the direction of `flow`."""

    def __init__(self, flow: Flow) -> None:
        self._down, self._up = flow, reverse(flow)
        self._sequences = {self._down: 1000, self._up: 2000}

    def handshake(self) -> list[bytes]:
        steps = (self._up, SYN), (self._down, SYN | ACK), (self._up, ACK)
        return [self._frame(flow, flags) for flow, flags in steps]

    def carry(self, segments: Sequence[bytes]) -> Iterator[bytes]:
        for count, segment in enumerate(segments, 1):
            yield self._frame(self._down, ACK, segment)
            if count % _SEGMENTS_PER_ACK == 0 or count == len(segments):
                yield self._frame(self._up, ACK)

    def _frame(self, flow: Flow, flags: int, data: bytes = b"") -> bytes:
        numbers = self._sequences[flow], self._sequences[reverse(flow)] if flags & ACK else 0
        ports = flow.source_port, flow.destination_port
        header = struct.pack("!HHIIBBH4x", *ports, *numbers, 0x50, flags, 0xFFFF)
        self._sequences[flow] = (numbers[0] + len(data) + bool(flags & SYN)) % 2**32
        ends = flow.source, flow.destination
        return _LINK_HEADER + ip_packet(flow.version, flow.protocol, *ends, header + data)


class Peer:
    def __init__(self, process: Process, pipe: int, directory: Path) -> None:
        self._process, self._pipe, self._directory = process, pipe, directory
        self._frames = 0
        self._file_header = self._capture([])
        os.write(pipe, self._file_header)
        wait_until(self._is_drained, _LOAD_SECONDS, "Suricata to load its rules")
        # Suricata starts only once it has seen a first frame.
        os.write(pipe, self._capture([_EMPTY_FRAME]).removeprefix(self._file_header))
        process.wait_for_output("Engine started")
        [worker] = (thread for thread, name in threads(process.pid).items() if name[:2] == "W#")
        self._worker = Path(f"/proc/{process.pid}/task/{worker}")

    def nanoseconds(self, frames: Iterable[bytes]) -> int:
        """The worker thread's CPU time for the frames."""
        records = self._capture(frames).removeprefix(self._file_header)
        before = self._used()
        while records:  # the pipe is empty before each write, so Suricata never has to wake us
            records = records[os.write(self._pipe, records[:_PIPE_BYTES]) :]
            wait_until(self._is_idle, what="Suricata to read its packets")
        return self._used() - before

    def _capture(self, frames: Iterable[bytes]) -> bytes:
        with PcapWriter(file := self._directory / "part.pcap") as writer:
            for frame in frames:
                writer.write(_START_MICROSECONDS + self._frames, frame)
                self._frames += 1
        return file.read_bytes()

    def _used(self) -> int:
        return int((self._worker / "schedstat").read_text().split()[0])

    def _is_drained(self) -> bool:
        self._process.check()
        return not select.select([self._pipe], [], [], 0)[0]

    def _is_idle(self) -> bool:
        return self._is_drained() and ") S " in (self._worker / "stat").read_text()


@contextmanager
def reading_suricata(signatures: Path, directory: Path) -> Iterator[Peer]:
    os.mkfifo(path := directory / "pipe.pcap")
    # The agent verifies checksums outside its prefilter, so Suricata is spared them.
    command = [*reference_command([signatures], directory), "-k", "none", "-r", str(path)]
    with Process("Suricata", command, directory / "output.log") as process:
        pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        try:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            yield Peer(process, pipe, directory)
        finally:
            os.close(pipe)
