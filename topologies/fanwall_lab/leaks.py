"""Watches a lab host for packets that the firewall must never let out."""

import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fanwall_lab.arrivals import recording
from fanwall_lab.namespaces import SO_RCVBUFFORCE
from fanwall_lab.nodes import Host

DROP_MARK = b"FANWALL-DROP-ME"  # lab.rules drops TCP and UDP that have it

_PCAP_HEADER, _RECORD_HEADER, _SNAPSHOT = 24, 16, 34
_SINK_BYTES = 64 << 20
_PAUSE_SECONDS = 0.005
_NEW_SESSION_EVERY = 20  # datagrams


@dataclass
class Leaks:
    """Filled in at the end of the block."""

    marked_sent: int = 0
    uninspected: int = 0  # marked datagrams that arrived
    untranslated: int = 0  # packets that arrived from an inside address


def _keep_sending(
    client: Host, target: tuple[str, int], leaks: Leaks, end: threading.Event
) -> None:
    """Sends marked datagrams in one lasting session, and in a series of short ones."""
    with client.namespace.entered(), socket.socket(type=socket.SOCK_DGRAM) as lasting:
        while not end.is_set():
            with socket.socket(type=socket.SOCK_DGRAM) as short:
                for sender in [lasting, short] * (_NEW_SESSION_EVERY // 2):
                    with suppress(OSError):
                        sender.sendto(DROP_MARK, target)
                        leaks.marked_sent += 1
                    end.wait(_PAUSE_SECONDS)


@contextmanager
def watching_for_leaks(
    client: Host, server: Host, target: tuple[str, int], inside: str
) -> Iterator[Leaks]:
    """The policy must inspect UDP to `target`, and translate the network `inside`."""
    leaks, end = Leaks(), threading.Event()
    sending = threading.Thread(target=_keep_sending, args=(client, target, leaks, end))
    with server.namespace.entered():
        sink = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with sink, tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
        sink.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, _SINK_BYTES)
        sink.bind(target)
        file = Path(directory, "untranslated.pcap")
        with recording(server, file, "--snapshot-length", _SNAPSHOT, f"ip and src net {inside}"):
            sending.start()
            try:
                yield leaks
            finally:
                end.set()
                sending.join()
        leaks.untranslated = (file.stat().st_size - _PCAP_HEADER) // (_RECORD_HEADER + _SNAPSHOT)
        with suppress(BlockingIOError):
            while sink.recv(len(DROP_MARK)):
                leaks.uninspected += 1
