"""Hands changed profiles to the servers, and waits until the live ones enforce them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fanwall.policy.model import Policy
from fanwall.transfer import Parcel
from fanwall_controller.controller import Controller

_PATIENCE_SECONDS = 30
_LOOK_SECONDS = 0.02


async def enforce(controller: Controller, profiles: Parcel) -> list[str]:
    """Returns a warning for each live server that has not taken them in time."""
    _offer(controller, profiles)
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while _behind(controller):
                await asyncio.sleep(_LOOK_SECONDS)
    return [
        f"server {name} does not enforce these profiles yet; see its log, or `fanwall drain` it"
        for name in _behind(controller)
    ]


@asynccontextmanager
async def enforcing(
    controller: Controller, policy: Policy, profiles: Parcel, warnings: list[str]
) -> AsyncIterator[None]:
    """For the time in which `policy` is applied. Adds to `warnings`.

    A server drops packets whose profile it lacks, so new profiles go first, and old ones go last.
    """
    before = controller.context.profiles
    is_first = bool(policy.profiles.keys() - controller.context.policy.profiles.keys())
    try:
        late = await enforce(controller, profiles) if is_first else []
        yield
    except BaseException:
        _offer(controller, before)
        raise
    warnings += late or await enforce(controller, profiles)


def _offer(controller: Controller, profiles: Parcel) -> None:
    controller.context.profiles = profiles
    controller.servers.site_sync.review()


def _behind(controller: Controller) -> list[str]:
    servers, wanted = controller.servers, controller.context.profiles.root
    return [
        health.server.name
        for server_id, health in servers.health.items()
        if health.live and (servers.site_sync.status(server_id) or {}).get("profiles", "") != wanted
    ]
