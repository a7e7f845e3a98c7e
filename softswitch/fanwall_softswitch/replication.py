"""Multicast groups and clone sessions."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from finsy.proto import p4r, rpc_code

from .library import PORT_COUNT
from .status import Refused, invalid, unimplemented

ID_LIMIT = 1 << 15  # multicast groups from here up stand for clone sessions
MULTICAST = "multicast_group_entry"
CLONE = "clone_session_entry"


@dataclass(frozen=True)
class ReplicaList:
    entry: p4r.PacketReplicationEngineEntry
    memory: ctypes.Array[ctypes.c_uint32]  # a struct replicas, kept alive since C points to it


class Replication:
    def __init__(self, library: ctypes.CDLL, handle: int) -> None:
        self._library = library
        self._handle = handle
        self._lists: dict[tuple[str, int], ReplicaList] = {}

    def write(self, update: int, entry: p4r.PacketReplicationEngineEntry) -> None:
        kind, number = key = _key(entry)
        if number == 0:
            raise invalid("ids start at 1")
        if update not in (p4r.Update.INSERT, p4r.Update.MODIFY, p4r.Update.DELETE):
            raise invalid("the update has no valid type")
        if update == p4r.Update.INSERT and key in self._lists:
            raise Refused(rpc_code.ALREADY_EXISTS, f"{kind} {number} exists already")
        if update != p4r.Update.INSERT and key not in self._lists:
            raise Refused(rpc_code.NOT_FOUND, f"{kind} {number} does not exist")

        group = ID_LIMIT + number if kind == CLONE else number
        if update == p4r.Update.DELETE:
            self._library.pipeline_set_replicas(self._handle, group, None)
            del self._lists[key]
            return
        session = entry.clone_session_entry
        if session.class_of_service or session.packet_length_bytes:
            raise unimplemented("clone sessions have no class of service and do not truncate")
        memory = _encode(getattr(entry, kind).replicas)
        self._library.pipeline_set_replicas(self._handle, group, memory)
        # A copy, or the entry would keep its whole request alive.
        kept = p4r.PacketReplicationEngineEntry.FromString(entry.SerializeToString())
        self._lists[key] = ReplicaList(kept, memory)

    def read(self, wanted: p4r.PacketReplicationEngineEntry) -> Iterator[p4r.Entity]:
        kind, number = key = _key(wanted)
        if number and key not in self._lists:
            raise Refused(rpc_code.NOT_FOUND, f"{kind} {number} does not exist")
        for (listed_kind, listed_number), listed in list(self._lists.items()):
            if listed_kind == kind and number in (0, listed_number):
                yield p4r.Entity(packet_replication_engine_entry=listed.entry)


def _key(entry: p4r.PacketReplicationEngineEntry) -> tuple[str, int]:
    kind = entry.WhichOneof("type")
    if kind is None:
        raise invalid("the entry is neither a multicast group nor a clone session")
    number = entry.multicast_group_entry.multicast_group_id or entry.clone_session_entry.session_id
    if number >= ID_LIMIT:
        code = rpc_code.OUT_OF_RANGE if kind == MULTICAST else rpc_code.INVALID_ARGUMENT
        raise Refused(code, f"ids are below {ID_LIMIT}")
    return kind, number


def _encode(replicas: Sequence[p4r.Replica]) -> ctypes.Array[ctypes.c_uint32]:
    pairs = sorted((replica.instance, _port(replica)) for replica in replicas)
    if len(set(pairs)) < len(pairs):
        raise invalid("a replica is listed twice")
    words = [len(pairs), *(word for instance, port in pairs for word in (port, instance % 2**16))]
    return (ctypes.c_uint32 * len(words))(*words)


def _port(replica: p4r.Replica) -> int:
    if not replica.HasField("egress_port") and not any(replica.port):
        raise invalid("a replica has no port")
    port = replica.egress_port or int.from_bytes(replica.port)
    if port >= PORT_COUNT:
        raise Refused(rpc_code.UNKNOWN, f"ports are below {PORT_COUNT}")
    return port
