"""Writes headers.h, the C view of the formats that the P4 source defines and of the probes."""

from collections.abc import Iterator, Mapping

from fanwall import headers
from fanwall.applications import APPLICATIONS
from fanwall_inspect.agent import probes, sightings
from fanwall_inspect.workspace import FETCHED_DIRECTORY

PREFILTER_FILE = "prefilter"  # in the directory that the agent gets as --config


def c_header() -> str:
    return "\n".join(_lines()) + "\n"


def _lines() -> Iterator[str]:
    yield "/* Generated from headers.p4, messages.p4 and probes.py. */"
    yield from ("#ifndef FANWALL_HEADERS_H", "#define FANWALL_HEADERS_H", '#include "bytes.h"')
    counts = {"SECRET_BYTES": probes.SECRET_BYTES, "CAUSES": len(headers.ENUMS["cause_t"])}
    yield from _enum("", {**headers.CONSTANTS, **counts})
    yield f"#define EPOCH_EXPECTED {headers.EPOCH_EXPECTED}"
    yield f"#define FIRST_PROBE_SID {probes.FIRST_SID}U"
    yield f'#define PREFILTER_FILE "{PREFILTER_FILE}"'
    yield f'#define FETCHED_PREFIX "{FETCHED_DIRECTORY}/"'
    yield f'#define SIGHTING_PREFIX "{sightings.PREFIX}"'
    names = (f'[{number}] = "{name}"' for name, number in APPLICATIONS.items())
    yield f"#define APPLICATION_NAMES {{{', '.join(names)}}}"
    yield from _enum("probe", {probe.name: probe.value for probe in probes.Probe})
    for name, members in headers.ENUMS.items():
        yield from _enum(name.removesuffix("_t"), members)
    extensions = " || ".join(
        f"protocol == EXTENSION_{name}" for name in headers.ENUMS["extension_t"]
    )
    yield f"static inline bool is_extension(uint8_t protocol) {{ return {extensions}; }}"
    for header in headers.HEADERS.values():
        yield from _accessors(header)
    yield "#endif"


def _enum(name: str, members: Mapping[str, int]) -> Iterator[str]:
    prefix = f"{name.upper()}_" if name else ""
    yield f"enum {name} {{"
    yield from (f"    {prefix}{member} = {value}," for member, value in members.items())
    yield "};"


def _accessors(header: headers.Header) -> Iterator[str]:
    """For shim_h: SHIM_BYTES, and SHIM_TAG_AT, shim_tag() and set_shim_tag() for each field."""
    name = header.name.removesuffix("_h")
    yield f"enum {{ {name.upper()}_BYTES = {header.size} }};"
    for field in header.fields:
        full_name = f"{name}_{field.name}"
        yield f"enum {{ {full_name.upper()}_AT = {field.offset // 8} }};"
        if field.width > 64:
            continue
        integer = f"uint{next(bits for bits in (8, 16, 32, 64) if bits >= field.width)}_t"
        place = f"at, {field.offset}, {field.width}"
        yield f"static inline {integer} {full_name}(const uint8_t *at)"
        yield f"{{ return ({integer})load_bits({place}); }}"
        yield f"static inline void set_{full_name}(uint8_t *at, {integer} value)"
        yield f"{{ store_bits({place}, value); }}"
