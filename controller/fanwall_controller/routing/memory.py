"""What the next controller on this machine needs to know of the routes, beside the ledger."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from fanwall.policy.routes import Hop, Watched

log = logging.getLogger(__name__)


class Memory:
    """Only hints: without them ids are found in the switch, and probes start as answered."""

    def __init__(self, ledger: Path | None) -> None:
        self._path = ledger and ledger.with_name(f"{ledger.name}.routes")
        self.gateways: dict[Hop, int] = {}
        self.failed: set[Watched] = set()
        if self._path:
            with suppress(OSError, ValueError, TypeError):
                gateways, failed = json.loads(self._path.read_text())
                self.gateways = {(a, b, c): int(number) for (a, b, c), number in gateways}
                self.failed = {((a, b, c), target) for (a, b, c), target in failed}

    def save(self) -> None:
        if self._path:
            new = self._path.with_name(f"{self._path.name}.new")
            try:
                new.write_text(json.dumps([list(self.gateways.items()), list(self.failed)]))
                new.replace(self._path)
            except OSError as error:
                log.warning("cannot write %s: %s", self._path, error.strerror)
