"""Operations that only look."""

import time
from typing import Any

from fanwall.daemon import Daemon


class Watching:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    async def status(self) -> dict[str, Any]:
        daemon = self._daemon
        from_switch = await daemon.controller.status() if daemon.ready else {}
        revision = daemon.current.revision
        return {
            "ready": bool(from_switch),
            "state": daemon.state,
            "switch": daemon.endpoint.address,
            "uptime": time.time() - daemon.started,
            "policy": str(revision.path),
            "revision": revision.number,
            "confirm_by": revision.confirm_by,
            "controller": dict(daemon.events),
            **from_switch,
        }

    async def sync(self) -> dict[str, Any]:
        """The status, once every packet punted so far has been dealt with."""
        await self._daemon.controller.settle()
        return await self.status()
