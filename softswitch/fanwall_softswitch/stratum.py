"""Refuses what Stratum on Tofino lacks, so that a controller tested here keeps to the subset.

The limits are those of Stratum's bfrt table, counter and replication managers. A request that
exceeds one is refused whole. Stratum's limits on clone sessions are not applied, since only the
v1model build of the program uses clone sessions.
"""

from collections.abc import Iterable, Iterator

from finsy.proto import p4r

from .status import unimplemented

MAX_PRIORITY = 2**24 - 1


def check_write(request: p4r.WriteRequest) -> None:
    _refuse(each for update in request.updates for each in _unsupported_in_write(update))


def check_read(request: p4r.ReadRequest) -> None:
    _refuse(each for entity in request.entities for each in _unsupported_in_read(entity))


def _refuse(features: Iterable[str]) -> None:
    for feature in features:
        raise unimplemented(f"Stratum does not support {feature}")


def _unsupported_in_write(update: p4r.Update) -> Iterator[str]:
    entity = update.entity
    entry = entity.table_entry
    yield from _unsupported(entity)
    if entry.idle_timeout_ns or entry.metadata or entry.controller_metadata:
        yield "an idle timeout or metadata on an entry"
    if entry.HasField("meter_config"):
        yield "direct meters"
    if entry.priority > MAX_PRIORITY:
        yield f"priorities above {MAX_PRIORITY}"
    if "counter" in str(entity.WhichOneof("entity")) and update.type != p4r.Update.MODIFY:
        yield "any update of a counter but MODIFY"

    replication = entity.packet_replication_engine_entry
    session = replication.clone_session_entry
    if any(
        replica.port for replica in (*session.replicas, *replication.multicast_group_entry.replicas)
    ):
        yield "a replica's `port`; use `egress_port`"


def _unsupported_in_read(entity: p4r.Entity) -> Iterator[str]:
    yield from _unsupported(entity)
    entry = entity.table_entry
    if not entry.match and (entry.priority or entry.HasField("action") or entry.metadata):
        yield "filters on a read of all entries"
    if (
        entity.HasField("direct_counter_entry")
        and not entity.direct_counter_entry.table_entry.match
    ):
        yield "a read of all direct counters; read the entries with counter_data"
    if entity.HasField("counter_entry") and not entity.counter_entry.counter_id:
        yield "a read of counters with no id"
    if entity.HasField("meter_entry") and not entity.meter_entry.meter_id:
        yield "a read of meters with no id"


def _unsupported(entity: p4r.Entity) -> Iterator[str]:
    if entity.HasField("direct_meter_entry"):
        yield "direct meters"
    if any(match.HasField("optional") for match in entity.table_entry.match):
        yield "optional matches"
