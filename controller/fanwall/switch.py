"""One P4Runtime connection to the switch."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from itertools import islice

import grpc
from finsy.p4client import P4RpcStatus
from finsy.proto import U128, p4r, rpc_code

from fanwall.endpoint import Endpoint
from fanwall.entries import Entry
from fanwall.errors import FanwallError
from fanwall.pipeline import DELETE, Pipeline

_SERVICE = "/p4.v1.P4Runtime/"
_BATCH = 1024  # updates in one request, which keeps it far below gRPC's default of 4 MB
_CALL_SECONDS = 120
_MAX_UNSENT = 32768
_CHANNEL_OPTIONS = [
    # BMv2 answers a read in one message, and a failed batch has a status for each update.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_metadata_size", 1 << 22),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
# An election id is a term and a random number. Term 0 only watches.
_TERM = 1 << 64


class SwitchLost(FanwallError):
    """The connection broke, or another controller took over."""


class Refused(FanwallError):
    """The switch refused a request, or some updates of a batch."""

    def __init__(self, message: str, updates: Sequence[int] = ()) -> None:
        super().__init__(f"the switch refused: {message}")
        self.updates = updates


class Switch:
    def __init__(self, endpoint: Endpoint, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._endpoint = endpoint
        self._channel = (
            grpc.aio.secure_channel(endpoint.address, endpoint.credentials, _CHANNEL_OPTIONS)
            if endpoint.credentials
            else grpc.aio.insecure_channel(endpoint.address, _CHANNEL_OPTIONS)
        )
        self._write = self._method("Write")
        self._stream = self._channel.stream_stream(
            _SERVICE + "StreamChannel",
            p4r.StreamMessageRequest.SerializeToString,
            p4r.StreamMessageResponse.FromString,
        )()
        self._election_id = 1 + secrets.randbits(63)
        self._write_header = b""
        self._unsent: deque[bytes] = deque()
        self._has_unsent = asyncio.Event()

    def _method(self, name: str) -> "grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]":
        return self._channel.unary_unary(_SERVICE + name)

    async def close(self) -> None:
        await self._channel.close()

    async def become_primary(self, on_standby: Callable[[], None]) -> None:
        """Returns once no other controller is primary. It never displaces one."""
        await self._bid()
        while True:
            answer = (await self._next_message()).arbitration
            code, highest = answer.status.code, U128.decode(answer.election_id)
            if code == rpc_code.ALREADY_EXISTS:
                on_standby()
            elif code == rpc_code.OK and highest == self._election_id >= _TERM:
                break
            elif answer.HasField("status") and not highest < self._election_id >= _TERM:
                self._election_id = (highest // _TERM + 1) * _TERM + self._election_id % _TERM
                await self._bid()
        self._write_header = p4r.WriteRequest(
            device_id=self._endpoint.device_id, election_id=U128.encode(self._election_id)
        ).SerializeToString()

    async def _bid(self) -> None:
        bid = p4r.MasterArbitrationUpdate(
            device_id=self._endpoint.device_id, election_id=U128.encode(self._election_id)
        )
        await self._to_stream(p4r.StreamMessageRequest(arbitration=bid))

    async def runs_our_program(self) -> bool:
        request = p4r.GetForwardingPipelineConfigRequest(
            device_id=self._endpoint.device_id,
            response_type=p4r.GetForwardingPipelineConfigRequest.COOKIE_ONLY,
        )
        try:
            answer = await self._call("GetForwardingPipelineConfig", request.SerializeToString())
        except Refused:  # it has no program
            return False
        config = p4r.GetForwardingPipelineConfigResponse.FromString(answer).config
        return config.cookie.cookie == self.pipeline.cookie

    async def load_program(self) -> None:
        """Wipes the switch."""
        request = p4r.SetForwardingPipelineConfigRequest(
            device_id=self._endpoint.device_id,
            election_id=U128.encode(self._election_id),
            action=p4r.SetForwardingPipelineConfigRequest.VERIFY_AND_COMMIT,
            config=p4r.ForwardingPipelineConfig(
                p4info=self.pipeline.p4info,
                p4_device_config=self.pipeline.device_config,
                cookie=p4r.ForwardingPipelineConfig.Cookie(cookie=self.pipeline.cookie),
            ),
        )
        await self._call("SetForwardingPipelineConfig", request.SerializeToString())

    async def _call(self, method: str, request: bytes) -> bytes:
        try:
            answer: bytes = await self._method(method)(request, timeout=_CALL_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        return answer

    async def write(self, updates: Iterable[bytes]) -> None:
        """Tries every update, in no promised order. Deleting what is not there is no error."""
        remaining = iter(updates)
        refused: list[int] = []
        cause = ""
        done = 0
        while batch := list(islice(remaining, _BATCH)):
            try:
                await self._write(self._write_header + b"".join(batch), timeout=_CALL_SECONDS)
            except grpc.aio.AioRpcError as error:
                details = P4RpcStatus.from_rpc_error(error).details
                if not details:
                    raise self._failure(error) from None
                for index, detail in details.items():
                    update = p4r.WriteRequest.FromString(batch[index]).updates[0]
                    if update.type != DELETE or detail.canonical_code.name != "NOT_FOUND":
                        refused.append(done + index)
                        cause = cause or self._describe(update, detail.message)
            done += len(batch)
        if refused:
            raise Refused(cause, refused)

    def _describe(self, update: p4r.Update, message: str) -> str:
        if update.entity.HasField("table_entry"):
            return f"{message} (table {self.pipeline.decode(update.entity.table_entry).table})"
        return f"{message} ({update.entity.WhichOneof('entity')})"

    async def read(self, entities: Iterable[p4r.Entity]) -> AsyncIterator[Sequence[p4r.Entity]]:
        request = p4r.ReadRequest(device_id=self._endpoint.device_id, entities=entities)
        call = self._channel.unary_stream(
            _SERVICE + "Read", p4r.ReadRequest.SerializeToString, p4r.ReadResponse.FromString
        )
        try:
            async for answer in call(request, timeout=_CALL_SECONDS):
                yield answer.entities
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None

    async def read_tables(self, tables: Iterable[str]) -> list[Entry]:
        wanted = [p4r.Entity(table_entry=self.pipeline.encode(Entry(t, (), ""))) for t in tables]
        return [
            self.pipeline.decode(entity.table_entry)
            async for entities in self.read(wanted)
            for entity in entities
        ]

    def send(self, frame: bytes) -> bool:
        """Queues a frame for the CPU port, unless too many are waiting."""
        if len(self._unsent) >= _MAX_UNSENT:
            return False
        self._unsent.append(frame)
        self._has_unsent.set()
        return True

    async def keep_sending(self) -> None:
        while await self._has_unsent.wait():
            while self._unsent:
                request = p4r.StreamMessageRequest()
                request.packet.payload = self._unsent.popleft()
                await self._to_stream(request)
            self._has_unsent.clear()

    async def keep_receiving(self, handle: Callable[[bytes], None]) -> None:
        while True:
            message = await self._next_message()
            if frame := message.packet.payload:
                handle(frame)
            elif message.arbitration.status.code != rpc_code.OK:
                raise SwitchLost("another controller has taken over the switch")

    async def _to_stream(self, request: p4r.StreamMessageRequest) -> None:
        try:
            await self._stream.write(request)
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        except asyncio.InvalidStateError:
            raise self._lost(await self._stream.details()) from None

    async def _next_message(self) -> p4r.StreamMessageResponse:
        try:
            message = await self._stream.read()
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        if not isinstance(message, p4r.StreamMessageResponse):
            raise self._lost("it closed the connection")
        return message

    def _failure(self, error: grpc.aio.AioRpcError) -> FanwallError:
        code = error.code()
        passing = (
            grpc.StatusCode.UNAVAILABLE,
            grpc.StatusCode.CANCELLED,
            grpc.StatusCode.DEADLINE_EXCEEDED,
            grpc.StatusCode.PERMISSION_DENIED,  # we are no longer primary
            grpc.StatusCode.INTERNAL,  # the transport failed mid-call
        )
        cause = error.details() or code.name
        return self._lost(cause) if code in passing else Refused(cause)

    def _lost(self, cause: str) -> SwitchLost:
        return SwitchLost(f"cannot reach the switch at {self._endpoint.address}: {cause}")
