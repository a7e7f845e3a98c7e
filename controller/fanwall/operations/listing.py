"""Operations on the open sessions."""

from typing import Any

from fanwall.daemon import Daemon
from fanwall.sessions.describing import describe
from fanwall.sessions.table import in_turns


class Listing:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    async def sessions(self, kill: bool = False) -> list[dict[str, Any]]:
        controller = self._daemon.controller
        listed = []
        async for session in in_turns(controller.table):
            listed.append(describe(session, controller))
            if kill:
                controller.table.end(session, "killed")
        await controller.table.flush()
        return listed
