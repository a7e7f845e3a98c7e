"""Files that rules and settings name: datasets, scripts, hash lists, thresholds."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.signatures.files import Signature
from fanwall.signatures.syntax import Option

# Each pattern's second group is the name of a file.
_FILE_NAMES = {
    **dict.fromkeys(
        ("filemd5", "filesha1", "filesha256", "lua", "luajit"), re.compile(r'^([!"\s]*)([^"]+)')
    ),
    **dict.fromkeys(("dataset", "datarep"), re.compile(r"(,\s*load\s+)([^,]*[^,\s])")),
    "luaxform": re.compile(r'^(["\s]*)([^",]*[^",\s])'),
}


@dataclass
class SideFiles:
    """Copies named after their content.

    Suricata then needs no access to the originals, a restart loads what was running before,
    and the text that names a copy stands for its content in the digest.
    """

    rule_path: Path
    contents: dict[str, bytes] = field(default_factory=dict)

    def add(self, name: str, directories: Sequence[Path]) -> str:
        """The copy's name. A missing file keeps its own, for Suricata to report."""
        path = next(filter(Path.is_file, (directory / name for directory in directories)), None)
        if path is None:
            return name
        try:
            content = path.read_bytes()
        except OSError as error:
            raise FanwallError(f"{path}: {error.strerror}") from error
        copy = f"file-{hashlib.sha256(content).hexdigest()[:32]}"
        self.contents[copy] = content
        return copy

    def text_of(self, signature: Signature) -> str:
        """The rule, naming copies in place of its files."""
        rule = signature.rule
        if rule is None or not rule.all(*_FILE_NAMES):
            return signature.text

        def copied(match: re.Match[str]) -> str:
            return match[1] + self.add(match[2], (signature.path.parent, self.rule_path))

        def relocated(option: Option) -> Option:
            if pattern := _FILE_NAMES.get(option.name):
                return Option(option.name, pattern.sub(copied, option.value))
            return option

        return str(rule.with_options(map(relocated, rule.options)))
