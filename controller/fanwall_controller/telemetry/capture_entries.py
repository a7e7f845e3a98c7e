"""The entries of the switch's `captures` table that choose one session's or one host's packets."""

from itertools import product

from fanwall.flows import ADDRESS_BITS, WITH_PORTS, Flow
from fanwall.policy import values
from fanwall.program.entries import Entry, Match, entry
from fanwall.program.pipeline import Pipeline
from fanwall_controller.sessions.session import Session

TABLE = "captures"

_Keys = dict[str, Match]
_PRESENT = (1, 1)  # on BMv2 the fields of an absent header are stale, so validity is matched too


def _entries(matches: list[_Keys]) -> list[Entry]:
    return [entry(TABLE, match, "capture", 1) for match in matches]


def _all_of(value: int, bits: int) -> Match:
    return value, (1 << bits) - 1


def host_entries(host: str, protocols: tuple[int, ...], port: int | None) -> list[Entry]:
    """`host` is an address or a network. With no `protocols`, all match."""
    version, address, length = values.address_and_length(host)
    mask = (1 << length) - 1 << ADDRESS_BITS[version] - length
    places = ("src4", "dst4", "original_dst4") if version == 4 else ("src6", "dst6")
    ends: list[_Keys] = [{place: (address & mask, mask)} for place in places] if mask else [{}]
    kinds: list[_Keys] = [{"protocol": _all_of(protocol, 8)} for protocol in protocols] or [{}]
    ports: list[_Keys] = [{}]
    if port is not None:
        ports = [{"ports": _PRESENT, end: _all_of(port, 16)} for end in ("src_port", "dst_port")]
    family: _Keys = {f"ipv{version}": _PRESENT}
    return _entries([family | a | b | c for a, b, c in product(ends, kinds, ports)])


def session_entries(pipeline: Pipeline, session: Session) -> list[Entry]:
    widths = {key.name: key.bitwidth for key in pipeline.tables[TABLE].match_fields}
    place = {"slot": session.slot, "epoch": session.epoch}
    matches = [{name: _all_of(value, widths[name]) for name, value in place.items()}]
    if session.is_own:  # what the firewall's own stack sends names no session
        matches += [_of_flow(session.views(reply).inside) for reply in (False, True)]
    return _entries(matches)


def _of_flow(flow: Flow) -> _Keys:
    version, bits = flow.version, ADDRESS_BITS[flow.version]
    keys = {
        f"ipv{version}": _PRESENT,
        f"src{version}": _all_of(flow.source, bits),
        f"dst{version}": _all_of(flow.destination, bits),
        "protocol": _all_of(flow.protocol, 8),
    }
    if flow.protocol in WITH_PORTS:
        keys["ports"] = _PRESENT
        keys["src_port"] = _all_of(flow.source_port, 16)
        keys["dst_port"] = _all_of(flow.destination_port, 16)
    return keys
