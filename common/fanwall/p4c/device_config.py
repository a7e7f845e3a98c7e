"""The Tofino compiler's output, packed as each P4Runtime server wants it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from google.protobuf.wrappers_pb2 import BytesValue

from fanwall.errors import FanwallError
from fanwall.program.pipeline import STRATUM, SWITCHD, Pipeline

PROGRAM = "fanwall"
PIPELINE = "pipe"  # as tna.p4 names it
P4INFO = "p4info.txtpb"
ASSEMBLY = "tna.bfa"

_ALL_PIPES = bytes(range(4))
_PARSER = re.compile(r"^parser ingress:\n(?:(?: .*)?\n)*", re.MULTILINE)


class _Output(NamedTuple):
    binary: bytes
    context: bytes
    bfrt: bytes


def _field(number: int, value: bytes) -> bytes:
    """Encodes a length-delimited protobuf field, so that we need not ship Stratum's schema."""
    return bytes([number << 3 | 2]) + BytesValue(value=value).SerializeToString()[1:]


def _for_stratum(output: _Output) -> bytes:
    """A stratum.hal.barefoot.BfPipelineConfig with one profile."""
    parts = (PIPELINE.encode(), output.context, output.binary, _ALL_PIPES)
    profile = b"".join(_field(number, part) for number, part in enumerate(parts, 1))
    return _field(1, PROGRAM.encode()) + _field(2, output.bfrt) + _field(3, profile)


def _for_switchd(output: _Output) -> bytes:
    """Four strings, each after its length. The last is unused, but the server reads its length."""
    parts = (PROGRAM.encode(), output.binary, output.context, b"")
    return b"".join(len(part).to_bytes(4, "little") + part for part in parts)


SERVERS: dict[str, Callable[[_Output], bytes]] = {STRATUM: _for_stratum, SWITCHD: _for_switchd}


def for_imitation(pipeline: Pipeline, server: str) -> Pipeline:
    """Packs a v1model program as `server` expects, for an embedded switch that imitates it."""
    output = _Output(pipeline.device_config, b"{}", b"{}")
    return Pipeline(pipeline.p4info, SERVERS[server](output), server)


def parser_fault(directory: Path) -> str | None:
    """Says so if the compiler left out the parser's selects, which p4c 1.2.5.16 does silently."""
    assembly = directory / PIPELINE / ASSEMBLY
    parser = _PARSER.search(assembly.read_text()) if assembly.is_file() else None
    if parser is None or " match: " in parser[0]:
        return None
    return (
        f"the compiler left every select out of the parser in {assembly}, so the chip would "
        'misread all packets; see "The compiler" in docs/tofino.md'
    )


def load_tofino(directory: Path, server: str) -> Pipeline:
    """Reads the program from a directory that `make tofino` wrote, and packs it for `server`."""
    if server not in SERVERS:
        raise FanwallError(f'unknown P4Runtime server "{server}"; use {" or ".join(SERVERS)}')
    pipe = directory / PIPELINE
    binary = next(pipe.glob("tofino*.bin"), pipe / "tofino.bin")
    paths = (binary, pipe / "context.json", directory / "bfrt.json")
    for path in (*paths, directory / P4INFO):
        if not path.is_file() or path.stat().st_size == 0:
            raise FanwallError(f"{path} is missing or empty; `make tofino` writes it")
    if fault := parser_fault(directory):
        raise FanwallError(fault)
    output = _Output(*(path.read_bytes() for path in paths))
    return Pipeline.from_files(directory / P4INFO, SERVERS[server](output), server)
