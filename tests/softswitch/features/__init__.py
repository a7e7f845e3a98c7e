"""A P4 program that uses every feature of the embedded switch, and probes for it."""

from pathlib import Path

from finsy.proto import p4r

from fanwall.p4c.sources import Profile
from fanwall.program.pipeline import INSERT, Pipeline

DIRECTORY = Path(__file__).parent
PROFILE = Profile("features", "features.p4")

LINK = bytes(12) + b"\x88\xb5"
WIDTHS = {
    "op": 8,
    "small": 3,
    "wide": 128,
    "odd": 13,
    "a": 64,
    "b": 32,
    "s": 16,
    "t": 8,
    "sum": 16,
    "result": 128,
}
PROBE_BYTES = sum(WIDTHS.values()) // 8
OPS = {"short_keys": 0, "exacts": 1, "prefixes": 2, "ternaries": 3, "constants": 4, "policed": 5}
PACE, TALLY, ACCUMULATE, MULTICAST, CLONE = range(6, 11)
OP_COUNT = 28


def load() -> Pipeline:
    return Pipeline.from_files(DIRECTORY / "p4info.txtpb", (DIRECTORY / "bmv2.json").read_bytes())


def probe(op: int, **values: int) -> bytes:
    bits = 0
    for name, width in WIDTHS.items():
        bits = bits << width | (values | {"op": op}).get(name, 0) % 2**width
    return LINK + bits.to_bytes(PROBE_BYTES)


def result(frame: bytes) -> int:
    return int.from_bytes(frame[: len(LINK) + PROBE_BYTES][-16:])


def ask(switch, op: int, **values: int) -> int:
    ((_, frame),) = switch.process(1, probe(op, **values))
    return result(frame)


def update(kind=INSERT, **entity) -> p4r.Update:
    return p4r.Update(type=kind, entity=p4r.Entity(**entity))


def replicas(kind: str, number: int, *pairs: tuple[int, int]) -> dict:
    """A multicast group or clone session, from ports and instances."""
    id_field = "session_id" if kind == "clone_session" else "multicast_group_id"
    listed = [{"egress_port": port, "instance": instance} for port, instance in pairs]
    entry = {f"{kind}_entry": {id_field: number, "replicas": listed}}
    return {"packet_replication_engine_entry": entry}


def random_values(chance) -> dict[str, int]:
    def value(width):
        edges = [0, 1, 2**width - 1, 2 ** (width - 1), chance.randrange(32) % 2**width]
        return chance.choice([*edges, *[chance.getrandbits(width)] * 4])

    return {name: value(width) for name, width in WIDTHS.items() if name != "op"}
