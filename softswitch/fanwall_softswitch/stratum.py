"""Refuses what Stratum on Tofino lacks, so that a controller tested here keeps to the subset."""

from finsy.proto import p4i, p4r

from .status import unimplemented


def check_program(p4info: p4i.P4Info) -> None:
    for table in p4info.tables:
        if any(field.match_type == p4i.MatchField.OPTIONAL for field in table.match_fields):
            raise unimplemented(f"Stratum has no optional match ({table.preamble.name})")


def check_write(request: p4r.WriteRequest) -> None:
    for update in request.updates:
        check_read(update.entity)


def check_read(entity: p4r.Entity) -> None:
    if entity.table_entry.idle_timeout_ns or entity.table_entry.metadata:
        raise unimplemented("Stratum keeps no idle timeout or metadata with an entry")
