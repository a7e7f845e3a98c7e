"""One plain Suricata with a server's rules and settings, to compare fanwall with."""

from collections.abc import Sequence
from pathlib import Path

from fanwall.system import Account, find_program
from fanwall_inspect.ruleset import Sources, load_ruleset
from fanwall_inspect.suricata.check import encode_lines
from fanwall_inspect.suricata.program import suricata
from fanwall_inspect.suricata.roles import home_settings


def reference_command(
    signatures: Sequence[Path],
    log_dir: Path,
    *,
    config: Path | None = None,
    settings: Sequence[str] = (),
) -> list[str]:
    """Append `-r` and a capture's absolute path. The alerts go to eve.json in `log_dir`.

    It runs the user's rules as written, with nothing that fanwall derives from them or adds.
    """
    ruleset = load_ruleset(Sources(signatures, config, settings), Account.unprivileged())
    directory = log_dir.absolute() / "reference"
    directory.mkdir(parents=True, exist_ok=True)
    plain = home_settings(ruleset.settings).updated({"default-data-dir": "."})
    files = {
        **ruleset.files,
        "suricata.yaml": plain.to_yaml().encode(),
        "user.rules": encode_lines(rule.text for rule in ruleset.rules),
    }
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return [
        *(find_program("env", "coreutils"), f"--chdir={directory}", suricata()[0]),
        *("-c", "suricata.yaml", "-S", "user.rules", "-l", str(directory.parent)),
        *("--simulate-ips", "--runmode", "single", "-k", "all"),
    ]
