"""Where a controller's log and metrics go."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fanwall.paths import state_dir


@dataclass(frozen=True)
class Outputs:
    log: Path | None = None
    rotate_at: int = 0  # bytes
    all_sessions: bool = True
    metrics: str | None = None  # HOST:PORT

    @classmethod
    def chosen(
        cls, log_dir: Path | None, rotate_at: int, all_sessions: bool, metrics: str | None
    ) -> Self:
        """A firewall with a run directory of its own shares no file or port with another."""
        alone = "FANWALL_RUN_DIR" not in os.environ
        log_dir = log_dir or (Path("/var/log/fanwall") if alone else state_dir())
        if metrics is None:
            metrics = "127.0.0.1:9464" if alone else "127.0.0.1:0"
        return cls(
            log_dir / "eve.json", rotate_at, all_sessions, None if metrics == "off" else metrics
        )
