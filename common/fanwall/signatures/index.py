"""The policy's signatures as a parcel: read by the controller, and unpacked by a server."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

from fanwall.errors import FanwallError
from fanwall.signatures.files import logical_lines, read_rules, rule_files
from fanwall.signatures.side_files import MAY_NAME_FILE, file_names, read_file
from fanwall.signatures.syntax import parse_rule
from fanwall.transfer import Parcel, file_name, name_of

# Parsing every rule would take the controller seconds, so it parses only those unlike this.
_USUAL = re.compile(r"[a-z]+ [\w-]+ \S+ \S+ (?:->|<>) \S+ \S+ \(.*;\)")
_STARTS_AS_RULE = re.compile(r"[#\s]*(?:alert|drop|pass|reject\w*) ")
_LEAST_TO_SHRINK = 100  # rules, below which an edit may well remove half


class RuleFile(NamedTuple):
    path: str  # on the controller's machine
    name: str
    rules: int


@dataclass(frozen=True)
class Index:
    """The parcel's root."""

    rule_files: Sequence[RuleFile]
    side_files: Mapping[str, str]  # the names of the files that rules name, by their paths

    @property
    def names(self) -> dict[Path, str]:
        pairs = [*((path, name) for path, name, _ in self.rule_files), *self.side_files.items()]
        return {Path(path): name for path, name in pairs}

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            known = json.loads(data)
            return cls(
                [
                    RuleFile(str(path), file_name(name), int(n))
                    for path, name, n in known["rule_files"]
                ],
                {path: file_name(name) for path, name in known["side_files"].items()},
            )
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise FanwallError(f"cannot understand the list of signature files: {error}") from None

    @classmethod
    def of(cls, parcel: Parcel) -> Self:
        return cls.decode(parcel.read(parcel.root)) if parcel.root else cls((), {})


def read_parcel(paths: Sequence[Path], before: Parcel | None = None) -> Parcel:
    """Reads rule files and the files that they name. Raises for what is plainly not whole."""
    if not paths:
        return Parcel()
    listed, contents, side_files = [], [], {}
    for path in dict.fromkeys(rule_files(paths)):
        if os.path.exists(path) and not _is_file(path):  # noqa: PTH110 - Path.exists can raise
            raise FanwallError(f"{path}: not a regular file")  # a pipe would hang the controller
        text = read_rules(path)
        lines = list(logical_lines(text))
        _check_ends(path, text)
        for line, named in _named_files(path, lines):
            if str(named) not in side_files:
                contents.append(_read_named(named, f"{path}:{line}"))
                side_files[str(named)] = name_of(contents[-1])
        contents.append(text.encode(errors="surrogateescape"))
        listed.append(RuleFile(str(path), name_of(contents[-1]), len(lines)))
    if not any(file.rules for file in listed):
        names = ", ".join(map(str, paths))
        raise FanwallError(f"{names}: no rule is enabled, so nothing would be inspected")
    return Parcel.of(json.dumps(asdict(Index(listed, side_files))).encode(), contents, before)


def shrinkage(before: Parcel, after: Parcel, paths: Sequence[Path]) -> str | None:
    """Describes a file that has lost most of its rules, as when it is cut off between lines."""
    now = {file.path: file.rules for file in Index.of(after).rule_files}
    for path, _, rules in Index.of(before).rule_files:
        is_named = Path(path) in paths or Path(path).parent in paths
        if is_named and rules >= _LEAST_TO_SHRINK and 2 * now.get(path, 0) < rules:
            return (
                f"{path}: it has {now.get(path, 0):,} rules, and had {rules:,}; it may be cut off"
            )
    return None


def _check_ends(path: Path, text: str) -> None:
    if not text.strip():
        raise FanwallError(f"{path}: it is empty; if that is meant, put a # comment in it")
    if text.lstrip().startswith("<"):
        raise FanwallError(f"{path}:1: this is a web page and not rules; download it again")
    last = text[text.rfind("\n") + 1 :].rstrip()
    if _STARTS_AS_RULE.match(last) and not re.search(r";\s*\)$", last):
        line = text.count("\n") + 1
        raise FanwallError(f"{path}:{line}: the file is cut off in the middle of a rule")


def _named_files(path: Path, lines: Sequence[tuple[int, str]]) -> Iterator[tuple[int, Path]]:
    for line, text in lines:
        if _USUAL.fullmatch(text) and not any(map(text.lower().__contains__, MAY_NAME_FILE)):
            continue
        if not (rule := parse_rule(text)):
            raise FanwallError(
                f"{path}:{line}: this is not a rule; write a header, and then options in"
                " brackets that each end with a semicolon"
            )
        for name, is_saved in file_names(rule):
            named = path.parent / name
            if not is_saved or _is_file(named):
                yield line, named


def _read_named(path: Path, place: str) -> bytes:
    if not _is_file(path):
        raise FanwallError(f"{place}: the rule names {path}, and there is no such file to read")
    return read_file(path)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False
