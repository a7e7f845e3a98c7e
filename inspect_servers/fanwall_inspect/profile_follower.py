"""Keeps the agents on the site's profiles. That never waits for Suricata to load rules."""

import asyncio
from collections.abc import Callable

from fanwall.site import Site
from fanwall_inspect.fetching import Fetcher
from fanwall_inspect.supervisor import Supervisor


class ProfileFollower:
    def __init__(
        self, fetcher: Fetcher, supervisor: Supervisor, on_change: Callable[[], None]
    ) -> None:
        self._fetcher = fetcher
        self._supervisor = supervisor
        self._on_change = on_change
        self._wanted = self._enforced = Site()
        self._changed = asyncio.Event()

    @property
    def in_force(self) -> str:
        return "" if self._supervisor.profiles_error else self._enforced.profiles

    @property
    def is_current(self) -> bool:
        return self.in_force == self._wanted.profiles

    @property
    def files(self) -> set[str]:
        """Those that must stay on the disk."""
        return {*self._wanted.profile_files, *self._enforced.profile_files}

    def follow(self, site: Site) -> None:
        if site.profiles != self._wanted.profiles:
            self._wanted = site
            self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while await self._changed.wait():
                self._changed.clear()
                site = self._wanted
                fetching = tasks.create_task(self._fetcher.fetch(site.profile_files))
                outdated = tasks.create_task(self._changed.wait())
                await asyncio.wait((fetching, outdated), return_when=asyncio.FIRST_COMPLETED)
                fetching.cancel()
                outdated.cancel()
                if not self._changed.is_set():
                    await self._supervisor.set_profiles(site.profiles)
                    self._enforced = site
                    self._on_change()
