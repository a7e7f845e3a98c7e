"""Suricata's settings as it reads them itself: flat, dotted keys, with includes resolved."""

import json
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_inspect.suricata.program import suricata

_DUMPED = re.compile(r"^(\S+) = ", re.MULTILINE)
_ASSIGNMENT = re.compile(r"\s*([\w-]+(?:\.[\w-]+)*)\s*=\s*(.*)", re.DOTALL)
_Tree = str | None | list["_Tree"] | dict[str, "_Tree"]


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, str | None]

    def get(self, key: str, default: str = "") -> str:
        return self.values.get(key) or default

    def is_on(self, key: str, *, default: bool = False) -> bool:
        value = self.get(key).lower()
        return value in ("1", "yes", "true", "on") if value else default

    def under(self, prefix: str) -> dict[str, str]:
        """The values below a key, by the rest of their names."""
        return {
            key.removeprefix(f"{prefix}."): value
            for key, value in self.values.items()
            if value is not None and key.startswith(f"{prefix}.")
        }

    def only(self, *prefixes: str) -> "Settings":
        return Settings({key: value for key, value in self.values.items() if _is_in(key, prefixes)})

    def without(self, *prefixes: str) -> "Settings":
        return Settings(
            {key: value for key, value in self.values.items() if not _is_in(key, prefixes)}
        )

    def updated(self, changes: Mapping[str, str | None]) -> "Settings":
        return Settings({**self.values, **changes})

    def to_yaml(self) -> str:
        """Writes JSON, which is valid YAML and has simpler quoting."""
        return f"%YAML 1.1\n---\n{json.dumps(_tree(self.values), indent=1, ensure_ascii=False)}\n"


def read_settings(config: Path | None) -> Settings:
    """Reads `config`, or else the suricata.yaml that came with Suricata."""
    command = [suricata()[0], "--dump-config", *(["-c", str(config.absolute())] if config else [])]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    _, *fields = _DUMPED.split(result.stdout)
    if result.returncode != 0 or not fields:
        causes = [line.rpartition("yaml-loader: ")[2] for line in result.stderr.splitlines()]
        raise FanwallError(f"{config or 'suricata.yaml'}: {' '.join(causes) or 'it is empty'}")
    values = (value.rstrip("\n") for value in fields[1::2])
    pairs = zip(fields[::2], values, strict=True)
    return Settings({key: None if value == "(null)" else value for key, value in pairs})


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    changes = {}
    for assignment in assignments:
        match = _ASSIGNMENT.fullmatch(assignment)
        if match is None:
            raise FanwallError(
                f'--set "{assignment}": write KEY=VALUE, such as stream.reassembly.depth=2mb'
            )
        changes[match[1]] = match[2]
    return changes


def _is_in(key: str, prefixes: Iterable[str]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def _tree(values: Mapping[str, str | None]) -> _Tree:
    children: dict[str, dict[str, str | None]] = {}
    for key, value in values.items():
        if key:
            name, _, rest = key.partition(".")
            children.setdefault(name, {})[rest] = value
    if not children:
        return values.get("")
    if all(name.isdecimal() for name in children):
        return [_tree(children[name]) for name in sorted(children, key=int)]
    return {name: _tree(child) for name, child in children.items()}
