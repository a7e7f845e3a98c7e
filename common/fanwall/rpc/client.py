"""The gRPC client."""

import asyncio
import base64
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

from finsy.proto import rpc_code
from h2.exceptions import H2Error

from fanwall.paths import short_address
from fanwall.rpc.connection import CONTENT_TYPE, UNIX, Call, Connection, RpcError

_CALLS_AT_ONCE = 64  # below the 100 that HTTP/2 asks servers to allow
_CONNECT_SECONDS = 20
SILENT_SECONDS = 10  # without a TCP acknowledgement, after which the server counts as gone


class Channel(Connection):
    """One connection. Once it is lost, every call fails as UNAVAILABLE."""

    def __init__(self, address: str, scheme: bytes) -> None:
        super().__init__(client_side=True)
        self._target = ((b":scheme", scheme), (b":authority", address.encode()))
        self._call_limit = asyncio.Semaphore(_CALLS_AT_ONCE)

    def open(self, method: str) -> Call:
        """Starts a call that streams both ways. The caller closes it."""
        if self.failure:
            raise self.failure
        headers = [(b":method", b"POST"), (b":path", method.encode()), *self._target]
        try:
            stream_id = self.http.get_next_available_stream_id()
            self.http.send_headers(stream_id, [*headers, CONTENT_TYPE, (b"te", b"trailers")])
        except H2Error as error:
            raise RpcError(rpc_code.UNAVAILABLE, f"cannot start a call: {error}") from error
        self.flush_soon()
        call = self.calls[stream_id] = Call(self, stream_id)
        return call

    async def stream(self, method: str, request: bytes, timeout: float) -> AsyncIterator[bytes]:
        """The answers to one request, each of which must come within `timeout`."""
        with closing(self._ask(method, request)) as call:
            while answers := await receive(call, timeout):
                for answer in answers:
                    yield answer

    async def call(self, method: str, request: bytes, timeout: float) -> bytes:
        answers: list[bytes] = []
        async with self._call_limit:
            with closing(self._ask(method, request)) as call:
                while more := await receive(call, timeout):
                    answers += more
        return b"".join(answers)

    def _ask(self, method: str, request: bytes) -> Call:
        call = self.open(method)
        call.send(request)
        call.finish()
        return call


async def connect(address: str, tls: ssl.SSLContext | None = None) -> Channel:
    if tls:
        tls.set_alpn_protocols(["h2"])
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            if address.startswith(UNIX):
                return await _connect_locally(Path(address.removeprefix(UNIX)))
            target = urlsplit(f"//{address}")
            transport, channel = await asyncio.get_running_loop().create_connection(
                lambda: Channel(address, b"https" if tls else b"http"),
                target.hostname or "",
                target.port or 0,
                ssl=tls,
            )
        _notice_silence(transport.get_extra_info("socket"))
    except OSError as error:
        raise RpcError(rpc_code.UNAVAILABLE, str(error) or "it does not answer") from error
    return channel


async def _connect_locally(path: Path) -> Channel:
    with short_address(path) as address:
        _, channel = await asyncio.get_running_loop().create_unix_connection(
            lambda: Channel("localhost", b"http"), address
        )
    return channel


def _notice_silence(connection: socket.socket) -> None:
    """Sets TCP keepalives, to notice a server that lost power and so never closed its end."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENT_SECONDS)


async def receive(call: Call, timeout: float | None = None) -> list[bytes]:
    """The call's next messages, or none once it has succeeded. Raises RpcError if it failed."""
    if timeout is None or call.has_ended:
        answers = await call.receive()
    else:
        late = asyncio.get_running_loop().call_later(timeout, _give_up, call, timeout)
        try:
            answers = await call.receive()
        finally:
            late.cancel()
    return answers or _check_status(call)


def _give_up(call: Call, timeout: float) -> None:
    call.fail(RpcError(rpc_code.DEADLINE_EXCEEDED, f"no answer in {timeout} s"))


def _check_status(call: Call) -> list[bytes]:
    code = call.headers.get(b"grpc-status", b"")
    if code == b"0":
        return []
    if not code.isdigit():
        raise RpcError(rpc_code.UNAVAILABLE, "the answer has no gRPC status")
    message = unquote(call.headers.get(b"grpc-message", b"")) or f"status {int(code)}"
    status = base64.b64decode(call.headers.get(b"grpc-status-details-bin", b"") + b"==")
    raise RpcError(int(code), message, status)
