"""Downloads between lab hosts, with curl."""

import hashlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO
from urllib.parse import urlencode

from fanwall_lab import origin
from fanwall_lab.entering import inside
from fanwall_lab.nodes import Host
from fanwall_lab.processes import Command, Process, require

_READ_BYTES = 1 << 20
_TIMEOUT, _SHORT_TIMEOUT = 30, 1.5  # seconds without a byte
_START_SECONDS = 1  # extra wait for the first byte, so that curl reports a failed connect itself
_NEAR_BYTES = 10_000


@dataclass(frozen=True)
class Page:
    """A URL on the lab's web server (see origin.py), and the content to expect from it."""

    address: str
    size: int = 0
    plants: Mapping[int, bytes] = field(default_factory=dict)  # bytes to put in, by offset
    marks: int = 0
    path: str = "/"
    port: int = 80

    @property
    def url(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        # Planted bytes go in hex, or a rule that looks for them would match the request itself.
        plants = [f"{offset}:{text.hex()}" for offset, text in self.plants.items()]
        query = urlencode(
            {"size": self.size, "plant": plants, "marks": self.marks or []}, doseq=True
        )
        return f"http://{host}:{self.port}{self.path}?{query}"

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for block in origin.content(self.size, self.plants, self.marks):
            digest.update(block)
        return digest.hexdigest()


@dataclass(frozen=True)
class Download:
    size: int
    sha256: str
    error: str  # empty if it is complete
    seen_from: str  # the client's address, as the server saw it
    longest_pause: float  # seconds between two reads


def start_origin(host: Host, port: int = 80) -> Process:
    server = host.spawn("origin", [sys.executable, "-m", origin.__name__, port])
    server.wait_for_output(origin.READY)
    return server


def once_past(size: int, action: Callable[[], object]) -> Callable[[int], None]:
    """A `progress` callback that calls `action` once, after more than `size` bytes."""
    pending = [action]

    def progress(received: int) -> None:
        if pending and received > size:
            pending.pop()()

    return progress


def download(
    client: Host,
    page: Page,
    progress: Callable[[int], None] = lambda size: None,
    *,
    stalls_near: int | None = None,
) -> Download:
    """Fetches the page with curl, calling `progress` with the bytes received so far.

    A download that is expected to be blocked at byte `stalls_near` gives up sooner there.
    """
    require("curl")

    def timeout(size: int) -> float:
        near = stalls_near is not None and size >= stalls_near - _NEAR_BYTES
        return _SHORT_TIMEOUT if near else _TIMEOUT

    command: Command = [
        *("curl", "--disable", "--silent", "--show-error", "--no-buffer", "--globoff", "--fail"),
        *("--connect-timeout", timeout(0), "--write-out", "%{stderr}%header{x-client}", page.url),
    ]
    digest, size, longest_pause = hashlib.sha256(), 0, 0.0
    words = inside(client.pid, command)
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as curl:
        assert curl.stdout and curl.stderr
        try:
            last = time.monotonic()
            while data := _read(curl.stdout, timeout(size) + (0 if size else _START_SECONDS)):
                if size:
                    longest_pause = max(longest_pause, time.monotonic() - last)
                last = time.monotonic()
                digest.update(data)
                size += len(data)
                progress(size)
            report = "stalled\n" if data is None else curl.stderr.read().decode()
        finally:
            curl.kill()
    error, _, seen_from = report.rpartition("\n")
    return Download(size, digest.hexdigest(), error, seen_from, longest_pause)


def _read(pipe: IO[bytes], seconds: float) -> bytes | None:
    """The next bytes from the pipe: empty at its end, and None on a timeout."""
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return os.read(pipe.fileno(), _READ_BYTES) if poll.poll(seconds * 1000) else None
