"""Imitates a Tofino's P4Runtime server, where it differs from BMv2 in ways a controller can see.

Each difference comes from that server's source. BMv2's JSON takes the place of the chip's binary.
"""

import asyncio
from typing import Any

from finsy.proto import p4i, p4r, rpc_code
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from fanwall.errors import FanwallError
from fanwall.program.pipeline import STRATUM, SWITCHD, TOFINO_CPU_FRAME

from . import stratum
from .library import MAX_FRAME_BYTES

_SYNC_SECONDS = 0.005  # to copy a table's counters from the chip; a guess, not a measurement


class Plain:
    """The default behaviour, which is BMv2's."""

    failed_load: int = rpc_code.UNKNOWN
    longest_packet_in = longest_packet_out = MAX_FRAME_BYTES
    has_gnmi = True
    counter_syncs = 0  # how often a read would have copied a table's counters from the chip

    def program_in(self, device_config: bytes) -> bytes:
        return device_config

    async def before_write(self, request: p4r.WriteRequest, p4info: p4i.P4Info) -> None:
        """A hook that may refuse, change or delay the request. So may before_read."""

    async def before_read(self, request: p4r.ReadRequest) -> None:
        pass


class StratumSubset(Plain):
    """Refuses what Stratum lacks, and otherwise behaves as BMv2 does."""

    async def before_write(self, request: p4r.WriteRequest, p4info: p4i.P4Info) -> None:
        stratum.check_write(request)

    async def before_read(self, request: p4r.ReadRequest) -> None:
        stratum.check_read(request)


class Stratum(StratumSubset):
    failed_load = rpc_code.INTERNAL
    longest_packet_in = longest_packet_out = TOFINO_CPU_FRAME

    def __init__(self) -> None:
        self._chip = asyncio.Lock()

    def program_in(self, device_config: bytes) -> bytes:
        """The binary of a BfPipelineConfig's one profile."""
        try:
            return _field(_field(device_config, 3), 3)
        except (DecodeError, KeyError):
            raise FanwallError("the device config is not a BfPipelineConfig") from None

    async def before_write(self, request: p4r.WriteRequest, p4info: p4i.P4Info) -> None:
        await super().before_write(request, p4info)
        counted = {counter.direct_table_id for counter in p4info.direct_counters}
        for update in request.updates:
            entry = update.entity.table_entry
            if update.type == p4r.Update.MODIFY and entry.table_id in counted:
                entry.counter_data.SetInParent()  # Stratum zeroes counts that are omitted
        async with self._chip:
            pass

    async def before_read(self, request: p4r.ReadRequest) -> None:
        await super().before_read(request)
        syncs = sum(
            entity.WhichOneof("entity") in ("counter_entry", "direct_counter_entry")
            or entity.table_entry.HasField("counter_data")
            for entity in request.entities
        )
        self.counter_syncs += syncs
        async with self._chip:
            await asyncio.sleep(syncs * _SYNC_SECONDS)


class Switchd(Plain):
    has_gnmi = False
    longest_packet_out = TOFINO_CPU_FRAME

    def program_in(self, device_config: bytes) -> bytes:
        """Extracts the binary: the second of four length-prefixed strings."""
        parts, end = [], 0
        for _ in range(4):
            start = end + 4
            end = start + int.from_bytes(device_config[end:start], "little")
            parts.append(device_config[start:end])
        if end > len(device_config):
            raise FanwallError("the device config ends before its fourth string does")
        return parts[1]

    async def before_read(self, request: p4r.ReadRequest) -> None:
        for entity in request.entities:
            if entity.HasField("table_entry"):
                entity.table_entry.ClearField("counter_data")


def _field(message: bytes, number: int) -> bytes:
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    found: dict[int, bytes] = {f.field_number: f.data for f in fields if isinstance(f.data, bytes)}
    return found[number]


SERVERS: dict[str, type[Plain]] = {STRATUM: Stratum, SWITCHD: Switchd}
