"""The gRPC server."""

import asyncio
import base64
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote
from weakref import WeakSet

import hpack
from finsy.proto import rpc_code
from google.protobuf.message import DecodeError, Message
from h2.errors import ErrorCodes

from fanwall.errors import FanwallError
from fanwall.paths import short_address
from fanwall.rpc.connection import CONTENT_TYPE, UNIX, Call, Connection, Headers, RpcError

# A handler sends its responses and returns, or raises RpcError.
Handler = Callable[[Call], Awaitable[None]]
Request = TypeVar("Request", bound=Message)

_MAX_CAUSE_CHARACTERS = 2000  # clients limit the size of trailers

log = logging.getLogger(__name__)


class _Answering(Connection):
    RESET_CODE = ErrorCodes.NO_ERROR  # sent after the trailers if the client is still sending

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        super().__init__(client_side=False)
        self._handlers = handlers
        self._tasks: dict[Call, asyncio.Task[None]] = {}

    def on_request(self, stream_id: int, headers: Headers) -> None:
        call = self.calls[stream_id] = Call(self, stream_id)
        call.headers.update(headers)
        self._tasks[call] = asyncio.create_task(self._answer(call, stream_id))

    def on_broken(self, call: Call, failure: RpcError) -> None:
        call.fail(failure)
        call.close()
        if task := self._tasks.pop(call, None):
            task.cancel()

    async def _answer(self, call: Call, stream_id: int) -> None:
        self.http.send_headers(stream_id, [(b":status", b"200"), CONTENT_TYPE])
        method = call.headers.get(b":path", b"").decode(errors="replace")
        try:
            if method not in self._handlers:
                raise RpcError(rpc_code.UNIMPLEMENTED, f"there is no method {method}")
            await self._handlers[method](call)
            call.finish([(b"grpc-status", b"0")])
        except RpcError as error:
            call.finish(_trailers(error))
        except DecodeError as error:
            call.finish(_trailers(RpcError(rpc_code.INTERNAL, str(error))))
        except Exception as error:
            log.exception("%s failed", method)
            call.finish(_trailers(RpcError(rpc_code.INTERNAL, repr(error))))
        self._tasks.pop(call, None)


def _trailers(error: RpcError) -> Headers:
    cause = quote(str(error)[:_MAX_CAUSE_CHARACTERS], safe=" ,:;'()")
    trailers = [(b"grpc-status", b"%d" % error.code), (b"grpc-message", cause.encode())]
    if error.status:
        encoded = base64.b64encode(error.status).rstrip(b"=")
        trailers.append(hpack.NeverIndexedHeaderTuple(b"grpc-status-details-bin", encoded))
    return trailers


async def only_request(call: Call) -> bytes:
    requests = await call.receive()
    if len(requests) != 1:
        raise RpcError(rpc_code.UNIMPLEMENTED, "this method takes one request")
    return requests[0]


def unary(kind: type[Request], method: Callable[[Request], Awaitable[Message]]) -> Handler:
    async def handle(call: Call) -> None:
        response = await method(kind.FromString(await only_request(call)))
        call.send(response.SerializeToString())

    return handle


def _bind(path: Path) -> socket.socket:
    if path.is_socket():  # an earlier server's
        path.unlink()
    with socket.socket(socket.AF_UNIX) as listener, short_address(path) as address:
        listener.bind(address)
        path.chmod(0o660)  # nobody can connect before it listens
        return listener.dup()


@asynccontextmanager
async def serving(handlers: Mapping[str, Handler], host: str, port: int) -> AsyncIterator[int]:
    """Serves handlers keyed by "/package.Service/Method", and yields the port it listens on.

    A host of "unix:PATH" is a Unix socket, which only our user and group can use.
    """
    connections: WeakSet[_Answering] = WeakSet()

    def accept() -> _Answering:
        connections.add(connection := _Answering(handlers))
        return connection

    loop = asyncio.get_running_loop()
    try:
        if host.startswith(UNIX):
            server = await loop.create_server(accept, sock=_bind(Path(host.removeprefix(UNIX))))
        else:
            server = await loop.create_server(accept, host, port)
            port = server.sockets[0].getsockname()[1]
    except OSError as error:
        place = host if host.startswith(UNIX) else f"{host} port {port}"
        raise FanwallError(f"cannot listen on {place}: {error.strerror}") from error
    try:
        yield port
    finally:
        server.close()
        for connection in connections:
            connection.close()
