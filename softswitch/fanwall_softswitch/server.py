"""The P4Runtime service."""

import asyncio
import logging
from itertools import groupby

from finsy.proto import U128, p4r, rpc_code

from fanwall.errors import FanwallError
from fanwall.rpc.connection import Call
from fanwall.rpc.server import Handler, only_request, unary

from .arbitration import Arbitration, Controller
from .imitation import Plain
from .library import RESPONSE_BYTES
from .packet_io import CpuPort
from .pipeline import CompiledPipeline
from .ports import Ports
from .status import Refused, invalid, unimplemented

API_VERSION = "1.3.0"

SetConfig = p4r.SetForwardingPipelineConfigRequest
GetConfig = p4r.GetForwardingPipelineConfigRequest

log = logging.getLogger(__name__)


class Service:
    def __init__(self, ports: Ports, device_id: int, imitation: Plain) -> None:
        self._ports = ports
        self._device_id = device_id
        self._imitation = imitation
        self._arbitration = Arbitration(device_id)
        self.cpu_port = CpuPort(ports.cpu, self._arbitration, imitation)
        self._pipeline: CompiledPipeline | None = None  # the program that writes and reads use
        self._uncommitted = False
        self._config = p4r.ForwardingPipelineConfig()

    def handlers(self) -> dict[str, Handler]:
        methods = {
            "Capabilities": unary(p4r.CapabilitiesRequest, self._capabilities),
            "SetForwardingPipelineConfig": unary(SetConfig, self._set_config),
            "GetForwardingPipelineConfig": unary(GetConfig, self._get_config),
            "Write": unary(p4r.WriteRequest, self._write),
            "Read": self._read,
            "StreamChannel": self._stream,
        }
        return {f"/p4.v1.P4Runtime/{name}": method for name, method in methods.items()}

    async def _capabilities(self, request: p4r.CapabilitiesRequest) -> p4r.CapabilitiesResponse:
        return p4r.CapabilitiesResponse(p4runtime_api_version=API_VERSION)

    async def _set_config(self, request: SetConfig) -> p4r.SetForwardingPipelineConfigResponse:
        self._require_device(request.device_id)
        self._arbitration.require_primary(request)
        if request.action == SetConfig.RECONCILE_AND_COMMIT:
            raise unimplemented("state is not carried over to a new program")
        if request.action not in SetConfig.Action.values() or not request.action:
            raise invalid("the request has no valid action")
        if request.action != SetConfig.COMMIT:
            pipeline = await self._compile(request.config)
            self._arbitration.require_primary(request)  # it may have changed while compiling
            if request.action != SetConfig.VERIFY:
                self._pipeline, self._config, self._uncommitted = pipeline, request.config, True
        if request.action in (SetConfig.COMMIT, SetConfig.VERIFY_AND_COMMIT):
            self._commit()
        return p4r.SetForwardingPipelineConfigResponse()

    async def _get_config(self, request: GetConfig) -> p4r.GetForwardingPipelineConfigResponse:
        self._require_pipeline(request.device_id)
        if request.response_type not in GetConfig.ResponseType.values():
            raise invalid("the request has no valid response type")
        response = p4r.GetForwardingPipelineConfigResponse(config=self._config)
        if request.response_type in (GetConfig.COOKIE_ONLY, GetConfig.P4INFO_AND_COOKIE):
            response.config.ClearField("p4_device_config")
        if request.response_type in (GetConfig.COOKIE_ONLY, GetConfig.DEVICE_CONFIG_AND_COOKIE):
            response.config.ClearField("p4info")
        return response

    async def _write(self, request: p4r.WriteRequest) -> p4r.WriteResponse:
        self._require_device(request.device_id)
        self._arbitration.require_primary(request)
        pipeline = self._require_pipeline(request.device_id)
        if request.atomicity != p4r.WriteRequest.CONTINUE_ON_ERROR:
            raise unimplemented("batches are not atomic")
        await self._imitation.before_write(request, pipeline.p4info)
        pipeline.write_request(request)
        return p4r.WriteResponse()

    async def _read(self, call: Call) -> None:
        request = p4r.ReadRequest.FromString(await only_request(call))
        pipeline = self._require_pipeline(request.device_id)
        await self._imitation.before_read(request)
        response = bytearray()
        for part in pipeline.read_request(request):
            response += part
            if len(response) >= RESPONSE_BYTES:
                call.send(bytes(response))
                response.clear()
                await call.drain()
                await asyncio.sleep(0)  # writes and packets go on during a long read
        call.send(bytes(response))

    async def _stream(self, call: Call) -> None:
        controller = Controller(call)
        try:
            while messages := await call.receive():
                requests = map(p4r.StreamMessageRequest.FromString, messages)
                for kind, run in groupby(requests, lambda request: request.WhichOneof("update")):
                    if kind == "arbitration":
                        for bid in (request.arbitration for request in run):
                            self._require_device(bid.device_id)
                            self._arbitration.bid(controller, U128.decode(bid.election_id))
                    elif kind == "packet" and controller is self._arbitration.primary:
                        await self.cpu_port.packets_out(request.packet for request in run)
        finally:
            self._arbitration.leave(controller)

    async def _compile(self, config: p4r.ForwardingPipelineConfig) -> CompiledPipeline:
        try:
            program = self._imitation.program_in(config.p4_device_config)
            return await asyncio.to_thread(CompiledPipeline, program, config.p4info)
        except FanwallError as error:
            log.error("%s", error)
            raise Refused(self._imitation.failed_load, str(error)) from error

    def _commit(self) -> None:
        if self._pipeline is None or not self._uncommitted:
            raise Refused(rpc_code.UNKNOWN, "no program is saved and waiting to be committed")
        self.cpu_port.follow(self._pipeline.p4info)
        self._ports.attach(self._pipeline)
        self._uncommitted = False

    def _require_device(self, device_id: int) -> None:
        if device_id != self._device_id:
            raise Refused(rpc_code.NOT_FOUND, f"this is device {self._device_id}, not {device_id}")

    def _require_pipeline(self, device_id: int) -> CompiledPipeline:
        self._require_device(device_id)
        if self._pipeline is None:
            raise Refused(  # BMv2's text, which clients match
                rpc_code.FAILED_PRECONDITION, "No forwarding pipeline config set for this device"
            )
        return self._pipeline
