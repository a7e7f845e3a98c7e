"""The switch's multicast groups, by which packets reach servers and the controller."""

from collections.abc import Sequence
from typing import Any

from finsy.proto import p4r

from fanwall.headers import CONSTANTS
from fanwall.policy.model import Server
from fanwall.program.pipeline import DELETE, INSERT, MODIFY, serialise
from fanwall_controller.p4runtime.switch import Switch

_CONTROLLER_GROUP = CONSTANTS["CONTROLLER_GROUP"]
_CONTROLLER_REPLICA = CONSTANTS["CONTROLLER_REPLICA"]
_SERVER_REPLICA = CONSTANTS["SERVER_REPLICA"]

_Replicas = frozenset[tuple[int, int]]  # port and instance
_Key = tuple[str, int]  # the kind of entry, and its id
_GROUP, _CLONE = "multicast_group_entry", "clone_session_entry"
_ID_FIELDS = {_GROUP: "multicast_group_id", _CLONE: "session_id"}


def wanted_groups(
    servers: Sequence[Server], cpu_port: int, clones: bool = True
) -> dict[_Key, _Replicas]:
    """A group for each server, and for v1model a clone session for each too."""
    controller = frozenset({(cpu_port, _CONTROLLER_REPLICA)})
    groups = {_CONTROLLER_GROUP: controller}
    groups |= {server.id << 8: frozenset({(server.port, _SERVER_REPLICA)}) for server in servers}
    wanted = {(_GROUP, number): replicas for number, replicas in groups.items()}
    if clones:
        wanted |= {(_CLONE, number): replicas | controller for number, replicas in groups.items()}
    return wanted


def _entity(key: _Key, replicas: _Replicas = frozenset()) -> p4r.Entity:
    kind, number = key
    group: dict[str, Any] = {
        _ID_FIELDS[kind]: number,
        "replicas": [{"egress_port": port, "instance": n} for port, n in sorted(replicas)],
    }
    fields: dict[str, Any] = {kind: group}
    return p4r.Entity(packet_replication_engine_entry=p4r.PacketReplicationEngineEntry(**fields))


async def write_groups(switch: Switch, servers: Sequence[Server], cpu_port: int) -> None:
    clones = not switch.pipeline.on_tofino
    kinds = (_GROUP, _CLONE) if clones else (_GROUP,)
    present: dict[_Key, _Replicas] = {}
    async for entities in switch.read(_entity((kind, 0)) for kind in kinds):
        for entity in entities:
            ((field, group),) = entity.packet_replication_engine_entry.ListFields()
            present[field.name, getattr(group, _ID_FIELDS[field.name])] = frozenset(
                (replica.egress_port or int.from_bytes(replica.port), replica.instance)
                for replica in group.replicas
            )
    wanted = wanted_groups(servers, cpu_port, clones)
    if clones:
        # BMv2 keeps groups through a new program but no longer lists them, and would add our
        # replicas to the old ones. Only deleting a group empties it.
        new = wanted.keys() - present.keys()
        await switch.write(serialise(INSERT, _entity(key, wanted[key])) for key in new)
        await switch.write(serialise(DELETE, _entity(key)) for key in new)
    updates = [
        serialise(MODIFY if key in present else INSERT, _entity(key, replicas))
        for key, replicas in wanted.items()
        if present.get(key) != replicas
    ]
    updates += [serialise(DELETE, _entity(key)) for key in present.keys() - wanted.keys()]
    await switch.write(updates)
