"""Signatures that a server is getting ready, to give a verdict on them or to run them."""

import asyncio
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.signatures.index import Index
from fanwall.signatures.side_files import read_file
from fanwall.site import Progress, Verdict
from fanwall.system import Account
from fanwall_inspect.fetching import Fetcher
from fanwall_inspect.reload import Running, first_few, judge
from fanwall_inspect.ruleset import RuleSet, Sources, load_ruleset

log = logging.getLogger(__name__)

OWN = ""  # in place of a hash: the files of --signatures


@dataclass
class Candidate:
    name: str
    sources: Sources
    progress: Progress = "fetching"
    files: set[str] = field(default_factory=set)  # the fetched files that it needs
    ruleset: RuleSet | None = None  # once it is fit to load
    verdict: Verdict | None = None

    @property
    def error(self) -> str | None:
        return self.verdict.error if self.verdict else None


class Candidates:
    def __init__(
        self, sources: Sources, account: Account, fetcher: Fetcher, on_change: Callable[[], None]
    ) -> None:
        self.running: Running | None = None
        self.trusted: Collection[str] = ()  # those that need no test before the first load
        self._sources = sources
        self._account = account
        self._fetcher = fetcher
        self._on_change = on_change
        self._work: dict[str, tuple[Candidate, asyncio.Task[None]]] = {}

    def __getitem__(self, name: str) -> Candidate:
        return self._work[name][0]

    def get(self, name: str) -> Candidate | None:
        return self[name] if name in self._work else None

    @property
    def files(self) -> set[str] | None:
        """The fetched files that they need. None while that is not known."""
        every = [candidate for candidate, _ in self._work.values()]
        if any(candidate.progress == "fetching" for candidate in every):
            return None
        return {name for candidate in every for name in candidate.files}

    def keep_only(self, names: Collection[str]) -> None:
        """Starts on those of the names that are new, and gives up all others."""
        for name in self._work.keys() - names:
            self._work.pop(name)[1].cancel()
        for name in set(names) - self._work.keys():
            candidate = Candidate(name, self._sources)
            self._work[name] = candidate, asyncio.create_task(self._prepare(candidate))

    def distrust(self, name: str) -> None:
        """Makes sure that these signatures of the policy get a verdict."""
        if name != OWN and name in self.trusted:
            self.trusted = {*self.trusted} - {name}
            self.keep_only(self._work.keys() - {name})

    def forget_finished(self) -> None:
        self.keep_only([name for name, (_, task) in self._work.items() if not task.done()])

    async def _prepare(self, candidate: Candidate) -> None:
        try:
            if candidate.name != OWN:
                await self._fetch(candidate)
            elif not self._sources.signatures:
                raise FanwallError(
                    "there are no signatures; name them in the policy's inspection.signatures,"
                    " or give `serve` --signatures"
                )
            candidate.progress = "checking"
            self._on_change()
            candidate.ruleset, candidate.verdict = await asyncio.to_thread(self._test, candidate)
            candidate.progress = "waiting"
        except Exception as error:  # whatever the files hold, the rules in force must go on
            if not isinstance(error, FanwallError | OSError):
                log.exception("a fault in fanwall stopped the reading of signatures")
            candidate.verdict = Verdict(candidate.name, first_few([error])[0] or repr(error))
            candidate.progress = "failed"
        self._on_change()

    async def _fetch(self, candidate: Candidate) -> None:
        directory = self._fetcher.directory
        await self._fetcher.fetch([candidate.name])
        index = Index.decode(read_file(directory / candidate.name))
        names = index.names
        await self._fetcher.fetch(names.values())
        candidate.files = {candidate.name, *names.values()}
        candidate.sources = replace(
            self._sources,
            signatures=[Path(file.path) for file in index.rule_files],
            copies={path: directory / name for path, name in names.items()},
        )

    def _test(self, candidate: Candidate) -> tuple[RuleSet, Verdict | None]:
        running = self.running
        fresh = load_ruleset(candidate.sources, self._account)
        if not running and candidate.name in self.trusted:
            return fresh, None
        return judge(candidate.name, fresh, running, self._account)
