"""Searches every packet that reaches a host for marks, even one that its TCP never delivers."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader

from fanwall_bench.soak.exchanges import LEAKED, MARKS, PART_FAILED, WATCH_MARK, Results
from fanwall_lab import capture
from fanwall_lab.nodes import HOST_INTERFACE, Host

WATCHED = "marks that only alert"

_READ_BYTES = 1 << 20
_OVERLAP = 40  # longer than a mark with its number


def search(recording: BufferedReader, host: str, results: Results) -> None:
    """The marks that only alert do arrive, which shows that the search finds what is there."""
    seen, rest = set(), b""
    while data := recording.read1(_READ_BYTES):
        data = rest + data
        for found in MARKS.finditer(data):
            mark, number = found[1].decode(), found[2].decode()
            if (mark, number) in seen:
                continue
            seen.add((mark, number))
            if mark == WATCH_MARK:
                results.count(WATCHED)
            else:
                exchange = results.find(int(number or 0))
                results.fail(LEAKED, f"{host} received {mark} of {exchange or number}")
        rest = data[-_OVERLAP:]


@contextmanager
def tapped(host: Host, results: Results) -> Iterator[None]:
    host.logs.mkdir(parents=True, exist_ok=True)
    os.mkfifo(pipe := host.logs / "tap")

    def read() -> None:
        with pipe.open("rb") as recording:
            search(recording, host.name, results)

    (reader := threading.Thread(target=read, daemon=True)).start()
    # An ICMP error may quote a host's own marked packet back to it.
    command = capture.tcpdump(HOST_INTERFACE, pipe, "--direction=in", "tcp or udp")
    try:
        with host.spawn("tap", command) as tcpdump:
            tcpdump.wait_for_output(capture.LISTENING)
            yield
            tcpdump.check()
        reader.join()
    finally:
        pipe.unlink()
    if not re.search("^0 packets dropped by kernel", tcpdump.output(), re.MULTILINE):
        results.fail(PART_FAILED, str(tcpdump.failure("missed packets")))
