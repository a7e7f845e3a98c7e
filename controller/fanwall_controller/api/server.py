"""Serves the control socket, which only its owner and group can use."""

import asyncio
import fcntl
import json
import logging
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, aclosing, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

from pydantic import ValidationError, validate_call

from fanwall.api import PAGE_END, PAGE_START, WITHDRAW, Interrupted
from fanwall.errors import FanwallError
from fanwall.paths import short_address
from fanwall_controller.api.callers import Caller, caller
from fanwall_controller.api.notes import note_writer
from fanwall_controller.api.withdrawal import withdrawn
from fanwall_controller.daemon import Daemon
from fanwall_controller.quantum import yield_to_loop
from fanwall_controller.telemetry.journal import Journal

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 128 << 20

Pages = AsyncGenerator[bytes, None]  # each is a JSON array, on one line
Operation = Callable[..., Awaitable[object] | Pages]


class Operations:
    """Each public coroutine method of a subclass is an operation, unless it is named keep_*."""

    def __init__(self, daemon: Daemon, journal: Journal) -> None:
        self._daemon, self._journal = daemon, journal


@asynccontextmanager
async def serving(path: Path, operations: Mapping[str, Operation]) -> AsyncIterator[None]:
    """An operation's arguments are checked against its annotations."""
    checked = {name: validate_call(operation) for name, operation in operations.items()}
    with ExitStack() as stack:
        try:
            listener = _listen(path, stack)
        except BlockingIOError:
            raise FanwallError(
                f"a controller is already running at {path}; give this one another FANWALL_RUN_DIR"
            ) from None
        except OSError as error:
            raise FanwallError(
                f"cannot make {path}: {error.strerror}; run as root, or set FANWALL_RUN_DIR"
            ) from None
        answer = partial(_answer, checked)
        with closing(
            await asyncio.start_unix_server(answer, sock=listener, limit=MAX_REQUEST_BYTES)
        ):
            yield


def _listen(path: Path, stack: ExitStack) -> socket.socket:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = stack.enter_context(path.with_suffix(".lock").open("w"))
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    path.unlink(missing_ok=True)
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    with short_address(path) as address:
        listener.bind(address)
    stack.callback(path.unlink, missing_ok=True)
    path.chmod(0o660)  # nobody can connect before it listens
    return listener


async def _answer(
    operations: Mapping[str, Operation], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    # asyncio would log a traceback for a cancelled handler, such as `alerts --follow` at exit.
    with closing(writer), suppress(ConnectionError, asyncio.CancelledError):
        try:
            answer: dict[str, object] = await _perform(operations, reader, writer)
        except ConnectionError:
            return
        except Interrupted as error:
            answer = {"error": str(error), "interrupted": True}
        except FanwallError as error:
            answer = {"error": str(error)}
        except ValidationError as error:
            problem = error.errors()[0]
            answer = {"error": f"bad request: {problem['loc'][0]}: {problem['msg']}"}
        except Exception:
            log.exception("a request failed")
            answer = {"error": "a fault in fanwall stopped the request; see the controller's log"}
        writer.write(json.dumps(answer).encode() + b"\n")
        await writer.drain()


async def _perform(
    operations: Mapping[str, Operation], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> dict[str, object]:
    """Returns the answer's last line."""
    try:
        request = json.loads(await reader.readline())
        operation, arguments = operations[request["operation"]], dict(request["arguments"])
    except (ValueError, KeyError, TypeError):
        raise FanwallError(
            f"bad request: send one line of JSON, under {MAX_REQUEST_BYTES >> 20} MiB, with"
            f' "arguments" and an "operation": {", ".join(operations)}'
        ) from None
    caller.set(Caller.of(writer.get_extra_info("socket"), request.get("sudo_user")))
    withdrawn.set(asyncio.Event())
    note_writer.set(writer if request.get("notes") else None)
    listening = asyncio.create_task(_hear_withdrawal(reader))
    try:
        return await _work(operation(**arguments), writer)
    finally:
        listening.cancel()


async def _hear_withdrawal(reader: asyncio.StreamReader) -> None:
    with suppress(OSError, asyncio.IncompleteReadError):
        if await reader.readexactly(len(WITHDRAW)) == WITHDRAW:
            withdrawn.get().set()


async def _work(work: Awaitable[object] | Pages, writer: asyncio.StreamWriter) -> dict[str, object]:
    if isinstance(work, Awaitable):
        return {"result": await work}
    async with aclosing(work):
        async for page in work:
            writer.write(PAGE_START + page + PAGE_END)
            await writer.drain()
            await yield_to_loop()
    return {"end": True}
