"""The P4Runtime service."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Any

import grpc
from finsy.proto import U128, p4r, p4r_grpc, rpc_code

from fanwall.errors import FanwallError

from . import stratum
from .arbitration import Arbitration, Controller
from .library import MAX_FRAME_BYTES
from .packet_io import ControllerHeader
from .pipeline import CompiledPipeline
from .ports import Ports
from .status import Refused, WriteFailed, invalid, unimplemented

API_VERSION = "1.3.0"
ENTITIES_PER_RESPONSE = 256
QUEUED_PACKET_INS = 256  # beyond these, frames wait in the CPU port, which counts what it drops
MAX_MESSAGE_BYTES = 256 << 20
STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}

Context = grpc.aio.ServicerContext[Any, Any]
SetConfig = p4r.SetForwardingPipelineConfigRequest
GetConfig = p4r.GetForwardingPipelineConfigRequest

log = logging.getLogger(__name__)


@asynccontextmanager
async def answering(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except WriteFailed as failure:
        details = (("grpc-status-details-bin", failure.status().SerializeToString()),)
        await context.abort(STATUS_CODES[failure.code], str(failure), details)
    except Refused as refusal:
        await context.abort(STATUS_CODES[refusal.code], str(refusal))


class Service:
    def __init__(self, ports: Ports, device_id: int, *, stratum_subset: bool) -> None:
        self._ports = ports
        self._device_id = device_id
        self._stratum_subset = stratum_subset
        self._arbitration = Arbitration(device_id)
        self._queues: dict[Controller, asyncio.Queue[p4r.StreamMessageResponse]] = {}
        self._room = asyncio.Event()
        self._pipeline: CompiledPipeline | None = None  # the one that is written and read
        self._uncommitted = False
        self._config = p4r.ForwardingPipelineConfig()
        self._packet_in = self._packet_out = ControllerHeader(self._config.p4info, "")

    async def Capabilities(self, request: object, context: Context) -> p4r.CapabilitiesResponse:
        return p4r.CapabilitiesResponse(p4runtime_api_version=API_VERSION)

    async def SetForwardingPipelineConfig(
        self, request: SetConfig, context: Context
    ) -> p4r.SetForwardingPipelineConfigResponse:
        async with answering(context):
            self._require_device(request.device_id)
            self._arbitration.require_primary(request)
            if request.action == SetConfig.RECONCILE_AND_COMMIT:
                raise unimplemented("state is not carried over to a new program")
            if request.action not in SetConfig.Action.values() or not request.action:
                raise invalid("the request has no valid action")
            if request.action != SetConfig.COMMIT:
                pipeline = await self._compile(request.config)
                self._arbitration.require_primary(request)  # compiling takes a while
                if request.action != SetConfig.VERIFY:
                    self._pipeline, self._config, self._uncommitted = pipeline, request.config, True
            if request.action in (SetConfig.COMMIT, SetConfig.VERIFY_AND_COMMIT):
                self._commit()
        return p4r.SetForwardingPipelineConfigResponse()

    async def GetForwardingPipelineConfig(
        self, request: GetConfig, context: Context
    ) -> p4r.GetForwardingPipelineConfigResponse:
        async with answering(context):
            self._require_pipeline(request.device_id)
            if request.response_type not in GetConfig.ResponseType.values():
                raise invalid("the request has no valid response type")
        response = p4r.GetForwardingPipelineConfigResponse(config=self._config)
        if request.response_type in (GetConfig.COOKIE_ONLY, GetConfig.P4INFO_AND_COOKIE):
            response.config.ClearField("p4_device_config")
        if request.response_type in (GetConfig.COOKIE_ONLY, GetConfig.DEVICE_CONFIG_AND_COOKIE):
            response.config.ClearField("p4info")
        return response

    async def Write(self, request: p4r.WriteRequest, context: Context) -> p4r.WriteResponse:
        async with answering(context):
            self._require_device(request.device_id)
            self._arbitration.require_primary(request)
            pipeline = self._require_pipeline(request.device_id)
            if request.atomicity != p4r.WriteRequest.CONTINUE_ON_ERROR:
                raise unimplemented("batches are not atomic")
            if self._stratum_subset:
                stratum.check_write(request)
            pipeline.write_request(request)
        return p4r.WriteResponse()

    async def Read(self, request: p4r.ReadRequest, context: Context) -> None:
        async with answering(context):
            entities = self._read(self._require_pipeline(request.device_id), request)
            while True:
                response = p4r.ReadResponse(entities=islice(entities, ENTITIES_PER_RESPONSE))
                await context.write(response)
                if len(response.entities) < ENTITIES_PER_RESPONSE:
                    return

    async def StreamChannel(self, requests: object, context: Context) -> None:
        queue: asyncio.Queue[p4r.StreamMessageResponse] = asyncio.Queue()
        controller = Controller(queue.put_nowait)
        self._queues[controller] = queue
        sending = asyncio.create_task(self._send(queue, context))
        async with answering(context):
            try:
                while (request := await context.read()) is not grpc.aio.EOF:
                    await self._receive(controller, request)
            finally:
                sending.cancel()
                self._arbitration.leave(controller)
                del self._queues[controller]
                self._room.set()

    async def relay_packet_ins(self) -> None:
        loop = asyncio.get_running_loop()
        buffer = memoryview(bytearray(MAX_FRAME_BYTES))
        while True:
            length = await loop.sock_recv_into(self._ports.cpu, buffer)
            response = self._packet_in.packet_in(bytes(buffer[:length]))
            if response and self._arbitration.primary:
                self._arbitration.primary.send(response)
            while (primary := self._arbitration.primary) and self._is_behind(primary):
                self._room.clear()
                await self._room.wait()
            if primary is None:
                await asyncio.sleep(0)  # a flood must not keep a controller from connecting

    def _is_behind(self, controller: Controller) -> bool:
        return self._queues[controller].qsize() >= QUEUED_PACKET_INS

    async def _send(
        self, queue: asyncio.Queue[p4r.StreamMessageResponse], context: Context
    ) -> None:
        with suppress(grpc.aio.BaseError):  # the reader sees the stream end too, and cleans up
            while True:
                await context.write(await queue.get())
                if queue.qsize() < QUEUED_PACKET_INS // 2:
                    self._room.set()

    async def _receive(self, controller: Controller, request: p4r.StreamMessageRequest) -> None:
        if request.HasField("arbitration"):
            self._require_device(request.arbitration.device_id)
            self._arbitration.bid(controller, U128.decode(request.arbitration.election_id))
            self._room.set()
        elif request.HasField("packet") and controller is self._arbitration.primary:
            try:
                frame = self._packet_out.frame(request.packet)
                if not 0 < len(frame) <= MAX_FRAME_BYTES:
                    raise invalid(f"it has {len(frame)} bytes")
            except Refused as refusal:
                log.warning("dropped a packet-out: %s", refusal)
            else:
                await asyncio.get_running_loop().sock_sendall(self._ports.cpu, frame)

    def _read(self, pipeline: CompiledPipeline, request: p4r.ReadRequest) -> Iterator[p4r.Entity]:
        for entity in request.entities:
            if self._stratum_subset:
                stratum.check_read(entity)
            yield from pipeline.read(entity)

    async def _compile(self, config: p4r.ForwardingPipelineConfig) -> CompiledPipeline:
        if self._stratum_subset:
            stratum.check_program(config.p4info)
        try:
            return await asyncio.to_thread(CompiledPipeline, config.p4_device_config, config.p4info)
        except FanwallError as error:
            log.error("%s", error)
            raise Refused(rpc_code.UNKNOWN, str(error)[:2000]) from error

    def _commit(self) -> None:
        if self._pipeline is None or not self._uncommitted:
            raise Refused(rpc_code.UNKNOWN, "no program is saved and waiting to be committed")
        self._packet_in = ControllerHeader(self._pipeline.p4info, "packet_in")
        self._packet_out = ControllerHeader(self._pipeline.p4info, "packet_out")
        self._ports.attach(self._pipeline)
        self._uncommitted = False

    def _require_device(self, device_id: int) -> None:
        if device_id != self._device_id:
            raise Refused(rpc_code.NOT_FOUND, f"this is device {self._device_id}, not {device_id}")

    def _require_pipeline(self, device_id: int) -> CompiledPipeline:
        self._require_device(device_id)
        if self._pipeline is None:
            raise Refused(  # clients look for these words
                rpc_code.FAILED_PRECONDITION, "No forwarding pipeline config set for this device"
            )
        return self._pipeline


@asynccontextmanager
async def serving(service: Service, address: str) -> AsyncIterator[None]:
    server = grpc.aio.server(
        options=[("grpc.max_receive_message_length", MAX_MESSAGE_BYTES), ("grpc.so_reuseport", 0)]
    )
    p4r_grpc.add_P4RuntimeServicer_to_server(service, server)  # type: ignore[arg-type]
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise FanwallError(f"cannot listen on {address}; is the port in use?") from error
    await server.start()
    relay = asyncio.create_task(service.relay_packet_ins())
    try:
        yield
    finally:
        relay.cancel()
        await server.stop(grace=None)
