"""`fanwall capture`."""

import json
import os
import signal
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Annotated, Any, cast

import typer

from fanwall import api
from fanwall.errors import FanwallError
from fanwall.text import counted, printable

app = typer.Typer()

_FILE_SIZE = "100MB"
_SMALLEST_FILE = 1000
_ENDINGS = {
    "count": "reached --count",
    "duration": "reached --duration",
    "size": "reached --size",
    "session": "the session has ended",
    "interrupted": "interrupted",
}


def _limit(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Limits", **more)


@app.command()
def capture(
    output: Annotated[
        str, typer.Option("--write", "-w", metavar="FILE", help="The pcapng file, or - for a pipe.")
    ] = "-",
    host: Annotated[str | None, typer.Option(help="An address or a network.")] = None,
    protocol: Annotated[
        str | None, typer.Option("--protocol", "-p", help="Only this protocol of the host.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Only this port, at either end.")
    ] = None,
    number: Annotated[int | None, typer.Option("--id", help="A session, as listed.")] = None,
    community_id: Annotated[
        str | None, typer.Option(help="A session, as an alert gives it.")
    ] = None,
    count: Annotated[int | None, _limit("Packets in the file.", "--count", "-c", min=1)] = None,
    duration: Annotated[str | None, _limit("Such as 30 (s) or 5m.", metavar="TIME")] = None,
    size: Annotated[
        str | None,
        _limit("Of the file.", metavar="BYTES", show_default=f"{_FILE_SIZE}, or none for a pipe"),
    ] = None,
    snaplen: Annotated[
        int | None, _limit("Bytes of each packet.", "--snaplen", "-s", min=1)
    ] = None,
) -> None:
    """Write a session's or a host's packets to a pcapng file, as they arrive and as they leave."""
    from fanwall.policy import values

    if [host, number, community_id].count(None) != 2:
        raise FanwallError("say what to capture, with one of --host, --id and --community-id")
    if host is None and (protocol, port) != (None, None):
        raise FanwallError("--protocol and --port narrow --host; a session needs neither")
    if output == "-" and sys.stdout.isatty():
        raise FanwallError("a capture is binary; give --write FILE, or pipe it to `tcpdump -nr -`")
    if size is None and output != "-":
        size = _FILE_SIZE
    seconds = None if duration is None else values.duration(duration)
    most_bytes = None if size is None else values.byte_count(size)
    if seconds == 0 or (most_bytes is not None and most_bytes < _SMALLEST_FILE):
        raise FanwallError("nothing would be captured; give a longer --duration or a larger --size")
    pages = api.stream(
        "capture",
        host=host,
        protocol=protocol,
        port=port,
        session={"id": number, "community_id": community_id} if host is None else None,
        limits={"count": count, "seconds": seconds, "size": most_bytes, "snaplen": snaplen},
    )
    name = "standard output" if output == "-" else printable(output)
    try:
        with _ending_at_signals(), closing(cast(Generator[bytes, None, None], pages)):
            _record(map(json.loads, pages), output, name)
    except BrokenPipeError:
        pass  # the reader has seen enough
    except OSError as error:
        raise FanwallError(f"cannot write {name}: {error.strerror}") from None


@contextmanager
def _ending_at_signals() -> Iterator[None]:
    """The first signal has the controller end the capture and report. A second one exits."""
    request = api.Request()

    def on_signal(*_: object) -> None:
        if request.is_withdrawn or not request.has_begun:
            raise api.Interrupted("Interrupted.")
        request.withdraw()

    before = {each: signal.signal(each, on_signal) for each in (signal.SIGINT, signal.SIGTERM)}
    token = api.next_request.set(request)
    try:
        yield
    finally:
        api.next_request.reset(token)
        for each, handler in before.items():
            signal.signal(each, handler)


def _open(output: str) -> int:
    if output == "-":
        return os.dup(sys.stdout.fileno())
    return os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)  # packets are private


def _record(pages: Iterator[list[dict[str, Any]]], output: str, name: str) -> None:
    from fanwall_cli.pcapng import CaptureWriter

    rate = next(pages)[0]["rate"]  # first, so that a refusal leaves an existing file alone
    with closing(CaptureWriter(_open(output))) as writer:
        writer.write([])
        _say(f"Capturing to {name}. Ctrl-C ends it.")
        try:
            for page in pages:
                if page and "ended" in page[0]:
                    ending = page[0]
                    break
                writer.write(page)
        except api.Interrupted:
            raise
        except FanwallError as error:
            raise FanwallError(f"{error}\n{counted(writer.written, 'packet')} written") from None
        writer.write_missed(sum(ending["missed"].values()))
    missed = [
        f"{ending['missed'][key]:,} missed, {why}"
        for key, why in (
            ("rate", f"over the switch's {rate:,} a second"),
            ("controller", "as the controller was busy"),
            ("reader", f"as {name} took them too slowly"),
        )
        if ending["missed"][key]
    ]
    written = f"{counted(writer.written, 'packet')} written ({_ENDINGS[ending['ended']]})"
    _say("; ".join([written, *(missed or ["none missed"])]))


def _say(text: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(text, file=sys.stderr, flush=True)
