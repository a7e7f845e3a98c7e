"""Keeps the commits that a member made on its own, when it must take its peer's history instead."""

from collections.abc import Iterable
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_controller.config.store import Revision
from fanwall_controller.config.uplink_leases import replace_file


class Unmerged:
    def __init__(self, state_directory: Path) -> None:
        self._directory = state_directory / "unmerged"

    def keep(self, revisions: Iterable[Revision]) -> None:
        for revision in revisions:
            file = self._directory / f"revision-{revision.number}-at-{revision.time:.0f}.yaml"
            try:
                replace_file(file, revision.text)
            except OSError as error:
                raise FanwallError(f"cannot write {file}: {error.strerror}") from None

    def problems(self, member: str) -> list[str]:
        if not any(self._directory.glob("*.yaml")):
            return []
        return [
            f"both members took commits while they were apart, and those of {member} are no longer"
            f" in force. {member} keeps them in {self._directory}; commit again what you need,"
            " and then empty that folder"
        ]
