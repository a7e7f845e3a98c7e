"""Rule files, as people and suricata-update save them."""

import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fanwall.errors import FanwallError
from fanwall.signatures.syntax import Option, Rule, parse_rule

MAX_FILE_CHARACTERS = 512 << 20
_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".xz": lzma.open}
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_PROSE = ("msg", "metadata", "reference")


@dataclass(frozen=True)
class Signature:
    """A rule as the user wrote it. `rule` is None if the text does not have the shape of one."""

    path: Path
    line: int
    text: str
    rule: Rule | None

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"


def read_signatures(
    paths: Iterable[Path], copies: Mapping[Path, Path] | None = None
) -> list[Signature]:
    """With `copies`, the paths are another machine's files, and their copies are read."""
    return [
        _signature(file, line, text)
        for file in (rule_files(paths) if copies is None else paths)
        for line, text in logical_lines(read_rules(file if copies is None else copies[file]))
    ]


def rule_files(paths: Iterable[Path]) -> list[Path]:
    """A directory stands for the *.rules files in it."""
    return [file for path in paths for file in _files(path)]


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises if it may not look
        return [path]
    if files := sorted(path.glob("*.rules")):
        return files
    raise FanwallError(f"{path}: this directory holds no .rules file")


def read_rules(path: Path) -> str:
    opener = _OPENERS.get(path.suffix, open)
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            text: str = file.read(MAX_FILE_CHARACTERS + 1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise FanwallError(f"{path}: cannot read the rules: {cause}") from error
    if len(text) > MAX_FILE_CHARACTERS:
        raise FanwallError(f"{path}: larger than the limit of {MAX_FILE_CHARACTERS >> 20} MiB")
    if "\0" in text:
        raise FanwallError(f"{path}: not UTF-8 text; unpack it, or save it again as UTF-8")
    return text


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each rule with its first line's number. A backslash continues a rule, but not a comment."""
    pending = ""
    first = 0
    # The extra line ends a continuation that the file leaves open.
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if not pending:
            first = number
            line = line.lstrip().lstrip("\ufeff")  # joined files keep their byte-order marks
            if line.startswith("#"):
                continue
        pending += line.rstrip()
        if pending.endswith("\\") and line.strip():
            pending = pending[:-1]
        elif pending:
            yield first, pending
            pending = ""


def _signature(path: Path, line: int, text: str) -> Signature:
    rule = parse_rule(text)
    if rule and not text.isascii() and _NOT_UTF8.search(text):
        # Suricata rejects invalid UTF-8. Replace it in descriptions, but never in a pattern.
        rule = rule.with_options(map(_mend_prose, rule.options))
        text = str(rule)
    return Signature(path, line, text, rule)


def _mend_prose(option: Option) -> Option:
    if option.name not in _PROSE:
        return option
    return Option(option.name, _NOT_UTF8.sub("\ufffd", option.value))
