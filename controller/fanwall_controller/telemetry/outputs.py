"""Where a controller's log and metrics go."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fanwall.log_file import LogFile
from fanwall.paths import state_dir
from fanwall_controller.telemetry.syslog import Collector, Syslog


@dataclass(frozen=True)
class Outputs:
    log: Path | None = None
    rotate_at: int = 0  # bytes
    all_sessions: bool = True
    metrics: str | None = None  # HOST:PORT
    syslog: Collector | None = None

    @classmethod
    def chosen(
        cls,
        log_dir: Path | None,
        rotate_at: int,
        all_sessions: bool,
        metrics: str | None,
        syslog: str | None = None,
    ) -> Self:
        """A firewall with a run directory of its own shares no file or port with another."""
        alone = "FANWALL_RUN_DIR" not in os.environ
        log_dir = log_dir or (Path("/var/log/fanwall") if alone else state_dir())
        if metrics is None:
            metrics = "127.0.0.1:9464" if alone else "127.0.0.1:0"
        return cls(
            log_dir / "eve.json",
            rotate_at,
            all_sessions,
            None if metrics == "off" else metrics,
            None if syslog is None else Collector.parse(syslog),
        )


class Log:
    """The log file, and the syslog collector that gets the same records."""

    def __init__(self, path: Path, outputs: Outputs) -> None:
        self._file = LogFile(path, outputs.rotate_at)
        self._syslog = Syslog(outputs.syslog) if outputs.syslog else None

    def add(self, *lines: bytes) -> None:
        self._file.add(*lines)
        if self._syslog:
            self._syslog.add(*lines)

    def status(self) -> dict[str, Any]:
        return self._file.status() | {"syslog": self._syslog.status() if self._syslog else None}

    def close(self) -> None:
        self._file.close()
        if self._syslog:
            self._syslog.close()
