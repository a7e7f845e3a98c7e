"""How the supported switches' P4Runtime servers and queues differ, as values for others to use."""

from dataclasses import dataclass, replace
from math import inf

from fanwall.program.pipeline import STRATUM, SWITCHD, TOFINO_CPU_FRAME


@dataclass(frozen=True)
class Traits:
    """The defaults are those of BMv2, which queues only 64 packets for the controller."""

    longest_frame: int | None = None  # on the CPU port; the switch cuts longer punts short
    reports_mtu: bool = True  # Stratum fails a whole gNMI request that asks for a port's MTU
    reads_counter_cells: bool = True  # a Tofino copies a whole counter array for each cell read
    modify_clears_counters: bool = False
    # Sessions' counters are read by key up to this number or this share of the open sessions,
    # whichever is larger. For more, reading the whole table is faster.
    most_read_by_key: float = 256
    share_read_by_key: float = 0.5
    seconds_between_reads: float = 0
    restored_at_once: int = 16  # sessions; restoring one takes up to three packets
    asked_at_once: int = 32  # state queries in a batch
    least_window: int = 32  # a zone's sessions that may always await their entries
    can_fall_behind: bool = False  # and counts the frames that its ports then lose
    writes_in_order: bool = False  # P4Runtime lets a switch reorder the updates of one write
    query_growth: int = 0  # extra state queries in a batch, for each session that opened meanwhile


_TOFINO = Traits(longest_frame=TOFINO_CPU_FRAME, reports_mtu=False, reads_counter_cells=False)
_BY_SERVER = {
    None: Traits(),
    SWITCHD: replace(_TOFINO, most_read_by_key=inf),  # its whole-table reads omit the counters
    STRATUM: replace(
        _TOFINO,
        modify_clears_counters=True,
        most_read_by_key=1,  # Stratum copies the whole table from the chip for each key
        share_read_by_key=0,
        seconds_between_reads=5,  # and it accepts no write during a read
    ),
}


def traits_of(server: str | None, embedded: bool) -> Traits:
    """`server` is a Tofino's P4Runtime server. The `embedded` switch has long packet queues."""
    traits = _BY_SERVER[server]
    if embedded:
        traits = replace(traits, restored_at_once=1024, asked_at_once=1024, query_growth=2)
    if embedded and server is None:
        traits = replace(traits, least_window=256, writes_in_order=True, can_fall_behind=True)
    return traits
