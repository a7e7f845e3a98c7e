"""Files that rules and settings name: datasets, scripts, hash lists, thresholds."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.signatures.files import Signature
from fanwall.signatures.syntax import Option, Rule
from fanwall.transfer import MAX_FILE_BYTES

# Each pattern's second group is the name of a file.
_FILE_NAMES = {
    **dict.fromkeys(
        ("filemd5", "filesha1", "filesha256", "lua", "luajit"), re.compile(r'^([!"\s]*)([^"]+)')
    ),
    **dict.fromkeys(("dataset", "datarep"), re.compile(r"(,\s*load\s+)([^,]*[^,\s])")),
    "luaxform": re.compile(r'^(["\s]*)([^",]*[^",\s])'),
}
MAY_NAME_FILE = ("filemd5", "filesha", "lua", "dataset", "datarep")  # how those keywords start
_SAVES = re.compile(r",\s*save\s")


def file_names(rule: Rule) -> Iterator[tuple[str, bool]]:
    """The files that a rule loads, and whether Suricata saves each too, and so can do without."""
    for option in rule.all(*_FILE_NAMES):
        for match in _FILE_NAMES[option.name].finditer(option.value):
            yield match[2], bool(_SAVES.search(option.value))


def read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FanwallError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise FanwallError(f"{path}: {error.strerror}") from error


@dataclass
class SideFiles:
    """Copies named after their content.

    Suricata then needs no access to the originals, a restart loads what was running before,
    and the text that names a copy stands for its content in the digest.
    """

    rule_path: Path
    fetched: Mapping[Path, Path] | None = None  # for rules from the controller: all that they name
    contents: dict[str, bytes] = field(default_factory=dict)

    def add(self, name: str, directories: Sequence[Path]) -> str:
        """The copy's name. A missing file keeps its own, for Suricata to report."""
        path = next(filter(Path.is_file, (directory / name for directory in directories)), None)
        return name if path is None else self._copy(path)

    def _copy(self, path: Path) -> str:
        content = read_file(path)
        copy = f"file-{hashlib.sha256(content).hexdigest()[:32]}"
        self.contents[copy] = content
        return copy

    def text_of(self, signature: Signature) -> str:
        """The rule, naming copies in place of its files."""
        rule = signature.rule
        if rule is None or not rule.all(*_FILE_NAMES):
            return signature.text

        def copied(match: re.Match[str]) -> str:
            name, beside = match[2], signature.path.parent
            if self.fetched is None:
                return match[1] + self.add(name, (beside, self.rule_path))
            path = self.fetched.get(beside / name)
            return match[1] + (self._copy(path) if path else name)

        def relocated(option: Option) -> Option:
            if pattern := _FILE_NAMES.get(option.name):
                return Option(option.name, pattern.sub(copied, option.value))
            return option

        return str(rule.with_options(map(relocated, rule.options)))
