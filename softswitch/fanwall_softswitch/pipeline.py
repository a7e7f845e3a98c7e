"""One compiled program with its tables. It needs no interfaces: frames can come from memory."""

import ctypes
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from finsy.proto import p4i, p4r, rpc_code
from google.protobuf import text_format

from fanwall.errors import FanwallError

from . import library
from .cells import Cells
from .replication import Replication
from .status import Refused, WriteFailed, invalid, unimplemented
from .translate import translate

Frame = tuple[int, bytes]  # a port and a frame


@dataclass(frozen=True)
class Timing:
    packets: int
    seconds: float  # this thread's CPU time
    sent: dict[int, int]  # frames by port

    @property
    def packets_per_second(self) -> float:
        return self.packets / self.seconds


class CompiledPipeline:
    """Only one Python thread may use this at a time. The C forwarding thread may run as well."""

    def __init__(self, device_config: bytes, p4info: p4i.P4Info) -> None:
        translation = translate(device_config, p4info)
        self.p4info = p4info
        self._table_ids = translation.table_ids
        self.library = library.load_program(translation.source)
        self.handle: int = self.library.pipeline_create()
        if not self.handle:
            raise FanwallError("there is not enough memory for the program's tables")
        # Do not free the pipeline at exit, when the forwarding thread may still be running it.
        weakref.finalize(self, self.library.pipeline_destroy, self.handle).atexit = False
        try:
            self._cells = Cells(self.library, self.handle, translation, p4info)
        except KeyError as error:
            raise FanwallError(f"P4Info has {error}, which the program lacks") from error
        self._replication = Replication(self.library, self.handle)

    @classmethod
    def load(cls, json_file: Path, p4info_file: Path) -> Self:
        return cls(json_file.read_bytes(), text_format.Parse(p4info_file.read_text(), p4i.P4Info()))

    def write(self, updates: Iterable[p4r.Update]) -> None:
        """Applies what it can, in order, and raises WriteFailed for the rest."""
        self.write_request(p4r.WriteRequest(updates=updates))

    def write_request(self, request: p4r.WriteRequest) -> None:
        failures: dict[int, Refused] = {}

        def listen(position: int, problem: Any) -> None:
            try:
                library.check(problem)
                self._write_other(request.updates[position])
            except Refused as refusal:
                failures[position] = refusal
            except Exception as error:  # ctypes would swallow it, and the update look applied
                failures[position] = Refused(rpc_code.INTERNAL, repr(error))

        encoded = request.SerializeToString()
        listener = library.UpdateListener(listen)
        self.library.pipeline_write(self.handle, encoded, len(encoded), listener)
        if failures:
            raise WriteFailed(failures, len(request.updates))

    def read(self, entity: p4r.Entity) -> Iterator[p4r.Entity]:
        for response in self.read_request(p4r.ReadRequest(entities=[entity])):
            yield from p4r.ReadResponse.FromString(response).entities

    def read_request(self, request: p4r.ReadRequest) -> Iterator[bytes]:
        """Gives encoded ReadResponses, which may be joined. Writes may come between them."""
        encoded = request.SerializeToString()
        reading = library.Reading(encoded, len(encoded))
        while reading.position < len(request.entities):
            response = library.Writer()
            problem = self.library.pipeline_read(self.handle, reading, response)
            yield response.written()
            library.check(problem)
            if reading.deferred:
                yield from self._read_other(request.entities[reading.position - 1])

    def process(self, port: int, frame: bytes) -> list[Frame]:
        """Runs one frame and returns the frames that leave, including any for the CPU port."""
        return self.process_all([(port, frame)])

    def process_all(self, frames: Sequence[Frame]) -> list[Frame]:
        leaving: list[Frame] = []
        listener = library.FrameListener(
            lambda out, data, length: leaving.append((out, ctypes.string_at(data, length)))
        )
        self._feed(frames, 1, listener)
        return leaving

    def time(self, frames: Sequence[Frame], rounds: int = 1) -> Timing:
        """Runs the frames again and again, all in C, and counts what leaves."""
        return self._feed(frames, rounds, None)

    def _feed(self, frames: Sequence[Frame], rounds: int, listener: object) -> Timing:
        if not all(0 <= port < library.PORT_COUNT for port, _ in frames):
            raise FanwallError(f"ports are numbered from 0 to {library.PORT_COUNT - 1}")
        if any(len(data) > library.MAX_FRAME_BYTES for _, data in frames):
            raise FanwallError(f"a frame has at most {library.MAX_FRAME_BYTES} bytes")
        numbers = ctypes.c_uint32 * len(frames)
        workload = library.Workload(
            len(frames),
            numbers(*(port for port, _ in frames)),
            numbers(*(len(data) for _, data in frames)),
            b"".join(data for _, data in frames),
        )
        sent = (ctypes.c_uint64 * library.PORT_COUNT)()
        start = time.thread_time()
        self.library.pipeline_feed(self.handle, workload, rounds, sent, listener)
        seconds = time.thread_time() - start
        by_port = {} if listener else {port: count for port, count in enumerate(sent) if count}
        return Timing(len(frames) * rounds, seconds, by_port)

    def _read_other(self, entity: p4r.Entity) -> Iterable[bytes]:
        match kind := entity.WhichOneof("entity"):
            case "table_entry":
                request = p4r.ReadRequest(entities=[entity] * len(self._table_ids))
                for each, table_id in zip(request.entities, self._table_ids, strict=True):
                    each.table_entry.table_id = table_id
                return self.read_request(request)
            case "direct_counter_entry" | "direct_meter_entry":
                refuse = unimplemented if getattr(entity, kind).HasField("table_entry") else invalid
                raise refuse("name the table whose counters or meters to read")
            case "counter_entry":
                return self._cells.read_counters(entity.counter_entry)
            case "meter_entry":
                return self._cells.read_meters(entity.meter_entry)
            case "packet_replication_engine_entry":
                entities = self._replication.read(entity.packet_replication_engine_entry)
                return [p4r.ReadResponse(entities=entities).SerializeToString()]
            case "action_profile_member" | "action_profile_group" | "digest_entry":
                return ()  # the translator refuses programs that have these
            case _:
                raise _unknown_entity(kind)

    def _write_other(self, update: p4r.Update) -> None:
        entity = update.entity
        match entity.WhichOneof("entity"):
            case "direct_counter_entry":
                self._cells.write_counter(update.type, entity.direct_counter_entry)
            case "direct_meter_entry":
                self._cells.write_meter(update.type, entity.direct_meter_entry)
            case "counter_entry":
                self._cells.write_counter(update.type, entity.counter_entry)
            case "meter_entry":
                self._cells.write_meter(update.type, entity.meter_entry)
            case "packet_replication_engine_entry":
                self._replication.write(update.type, entity.packet_replication_engine_entry)
            case kind:
                raise _unknown_entity(kind)


def _unknown_entity(kind: str | None) -> Refused:
    if kind is None:
        return Refused(rpc_code.UNKNOWN, "the entity is empty")
    return unimplemented(f"{kind} is not implemented")
