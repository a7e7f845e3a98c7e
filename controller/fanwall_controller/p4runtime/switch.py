"""One P4Runtime connection to the switch."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import lru_cache
from itertools import islice

from finsy.proto import U128, p4r, rpc_code, rpc_status

from fanwall.errors import FanwallError
from fanwall.program.entries import Entry
from fanwall.program.pipeline import DELETE, Pipeline
from fanwall.rpc.client import Channel, connect, receive
from fanwall.rpc.connection import Call, RpcError
from fanwall_controller.p4runtime.endpoint import Endpoint
from fanwall_controller.p4runtime.traits import traits_of

_SERVICE = "/p4.v1.P4Runtime/"
_BATCH = 2560  # updates in one request, which keeps it far below gRPC's default of 4 MB
_CALL_SECONDS = 120
_GNMI_SECONDS = 10
_MAX_UNSENT_BYTES = 16 << 20
_QUANTUM = 4096  # punts to read before other tasks run; most may only be queued
_TRANSIENT = (
    rpc_code.UNAVAILABLE,
    rpc_code.CANCELLED,
    rpc_code.DEADLINE_EXCEEDED,
    rpc_code.PERMISSION_DENIED,  # we are no longer primary
)
# An election id is a term and a random number. Term 0 only watches.
_TERM = 1 << 64


class SwitchLost(FanwallError):
    """The connection broke, or another controller took over."""


class Refused(FanwallError):
    """The switch refused a request, or some updates of a batch."""

    def __init__(
        self, message: str, updates: Sequence[int] = (), code: int = rpc_code.UNKNOWN
    ) -> None:
        super().__init__(f"the switch refused: {message}")
        self.code = code
        self.updates = updates


@lru_cache(maxsize=2048)
def _before_payload(length: int) -> bytes:
    """A serialised packet-out, less the frame of that length that ends it."""
    request = p4r.StreamMessageRequest(packet=p4r.PacketOut(payload=bytes(length)))
    return request.SerializeToString()[:-length]


class Switch:
    def __init__(self, endpoint: Endpoint, pipeline: Pipeline, *, embedded: bool = False) -> None:
        self.pipeline = pipeline
        self.traits = traits_of(pipeline.server, embedded)
        self._endpoint = endpoint
        self._channel: Channel | None = None
        self._stream: Call  # become_primary opens it
        self._unread: deque[bytes] = deque()
        self._election_id = 1 + secrets.randbits(63)
        self._write_header = b""

    async def close(self) -> None:
        if self._channel:
            self._channel.close()

    @property
    def term(self) -> int:
        """The upper half of our election id. A client with a higher term would displace us."""
        return self._election_id // _TERM

    def _connected(self) -> Channel:
        if self._channel is None:
            raise self._lost("not connected")
        return self._channel

    async def become_primary(self, on_standby: Callable[[], None], delay: float = 0) -> None:
        """Connects, waits `delay` seconds, and becomes primary once no other controller is."""
        try:
            self._channel = await connect(self._endpoint.address, self._endpoint.credentials)
            self._stream = self._channel.open(_SERVICE + "StreamChannel")
        except RpcError as error:
            raise self._failure(error) from None
        await asyncio.sleep(delay)
        self._bid()
        while True:
            await self._wait_for_messages()
            answer = p4r.StreamMessageResponse.FromString(self._unread.popleft()).arbitration
            code, highest = answer.status.code, U128.decode(answer.election_id)
            if code == rpc_code.ALREADY_EXISTS:
                on_standby()
            elif code == rpc_code.OK and highest == self._election_id >= _TERM:
                break
            elif answer.HasField("status") and not highest < self._election_id >= _TERM:
                self._election_id = (highest // _TERM + 1) * _TERM + self._election_id % _TERM
                self._bid()
        self._write_header = p4r.WriteRequest(
            device_id=self._endpoint.device_id, election_id=U128.encode(self._election_id)
        ).SerializeToString()

    def _bid(self) -> None:
        bid = p4r.MasterArbitrationUpdate(
            device_id=self._endpoint.device_id, election_id=U128.encode(self._election_id)
        )
        self._stream.send(p4r.StreamMessageRequest(arbitration=bid).SerializeToString())

    async def runs_our_program(self) -> bool:
        request = p4r.GetForwardingPipelineConfigRequest(
            device_id=self._endpoint.device_id,
            response_type=p4r.GetForwardingPipelineConfigRequest.COOKIE_ONLY,
        )
        try:
            answer = await self._call("GetForwardingPipelineConfig", request.SerializeToString())
        except Refused as refusal:
            if refusal.code == rpc_code.INTERNAL:  # the switch may be working, so do not wipe it
                raise
            return False  # the switch has no program
        config = p4r.GetForwardingPipelineConfigResponse.FromString(answer).config
        return config.cookie.cookie == self.pipeline.cookie

    async def load_program(self) -> None:
        """Loads the P4 program, which empties all the switch's tables."""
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
            return await self._connected().call(_SERVICE + method, request, _CALL_SECONDS)
        except RpcError as error:
            raise self._failure(error) from None

    async def gnmi(self, method: str, request: bytes) -> bytes:
        try:
            return await self._connected().call(f"/gnmi.gNMI/{method}", request, _GNMI_SECONDS)
        except RpcError as error:
            if self._connected().failure:
                raise self._lost(str(error)) from None
            raise Refused(str(error), code=error.code) from None

    async def write(self, updates: Iterable[bytes]) -> None:
        """Tries every update, in no promised order. Deleting what is not there is no error."""
        remaining = iter(updates)
        refused: list[int] = []
        cause = ""
        done = 0
        while batch := list(islice(remaining, _BATCH)):
            request = self._write_header + b"".join(batch)
            try:
                await self._connected().call(_SERVICE + "Write", request, _CALL_SECONDS)
            except RpcError as error:
                details = rpc_status.Status.FromString(error.status).details
                if not details:
                    raise self._failure(error) from None
                for index, packed in enumerate(details):
                    detail = p4r.Error.FromString(packed.value)
                    if detail.canonical_code == rpc_code.OK:
                        continue
                    update = p4r.WriteRequest.FromString(batch[index]).updates[0]
                    if update.type != DELETE or detail.canonical_code != rpc_code.NOT_FOUND:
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
        async for answer in self.read_encoded(entities):
            yield p4r.ReadResponse.FromString(answer).entities

    def read_encoded(self, entities: Iterable[p4r.Entity]) -> AsyncIterator[bytes]:
        return self.read_serialised(p4r.ReadRequest(entities=entities).SerializeToString())

    async def read_serialised(self, body: bytes) -> AsyncIterator[bytes]:
        encoded = p4r.ReadRequest(device_id=self._endpoint.device_id).SerializeToString() + body
        try:
            async for answer in self._connected().stream(_SERVICE + "Read", encoded, _CALL_SECONDS):
                yield answer
        except RpcError as error:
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
        if self._stream.backlog >= _MAX_UNSENT_BYTES:
            return False
        self._stream.send(_before_payload(len(frame)) + frame)
        return True

    async def keep_receiving(self, handle: Callable[[bytes], None]) -> None:
        unread, parse = self._unread, p4r.StreamMessageResponse.FromString
        starts: dict[int, bytes] = {}  # what precedes the frame in a packet-in, by its whole length
        while True:
            await self._wait_for_messages()
            for _ in range(min(len(unread), _QUANTUM)):
                encoded = unread.popleft()
                if (start := starts.get(len(encoded))) and encoded.startswith(start):
                    handle(encoded[len(start) :])
                    continue
                message = parse(encoded)
                if frame := message.packet.payload:
                    if not message.packet.metadata and encoded.endswith(frame):
                        starts[len(encoded)] = encoded[: -len(frame)]
                    handle(frame)
                elif message.arbitration.status.code != rpc_code.OK:
                    raise SwitchLost("another controller has taken over the switch")
            if unread:
                await asyncio.sleep(0)  # a flood of packets must not starve the other tasks

    async def _wait_for_messages(self) -> None:
        if not self._unread:
            try:
                self._unread.extend(await receive(self._stream))
            except RpcError as error:
                raise self._failure(error) from None
            if not self._unread:
                raise self._lost("it closed the connection")

    def _failure(self, error: RpcError) -> FanwallError:
        if error.code in _TRANSIENT:
            return self._lost(str(error))
        return Refused(str(error), code=error.code)

    def _lost(self, cause: str) -> SwitchLost:
        return SwitchLost(f"cannot reach the switch at {self._endpoint.address}: {cause}")
