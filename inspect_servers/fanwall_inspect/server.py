"""`fanwall serve`: keeps the agent and its Suricata running, on the user's latest rules."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.headers import CONSTANTS
from fanwall.log_file import rotate
from fanwall.site import Progress, Report, Site
from fanwall.system import Account
from fanwall_inspect.agent import probes
from fanwall_inspect.agent.header import PREFILTER_FILE
from fanwall_inspect.bundle import Bundle
from fanwall_inspect.candidates import OWN, Candidate, Candidates
from fanwall_inspect.fetching import Fetcher
from fanwall_inspect.network import Namespace, prepare_interface
from fanwall_inspect.outbox import AlertPipe, Outbox
from fanwall_inspect.profile_follower import ProfileFollower
from fanwall_inspect.reload import Running, first_few, reloaded_ruleset
from fanwall_inspect.ruleset import RuleSet, Sources
from fanwall_inspect.supervisor import Setup, Supervisor
from fanwall_inspect.suricata import roles
from fanwall_inspect.suricata.program import suricata
from fanwall_inspect.uplink import Uplink
from fanwall_inspect.workspace import Workspace

log = logging.getLogger(__name__)
ROTATE_AT_BYTES = 1 << 30
_DISK_CHECK_SECONDS = 5
_CONTROLLER_WAIT_SECONDS = 10  # wait for the site's settings, to avoid loading rules twice
_ANSWER_SECONDS = 1  # wait to hear that the policy has signatures, if --signatures are unusable
_MAX_WORKERS = CONSTANTS["MAX_WORKERS"]


@dataclass(frozen=True)
class Options:
    interface: str
    sources: Sources
    log_dir: Path
    mtu: int = 1500
    workers: int = 1
    user: str | None = None
    cgroup: Path | None = None
    memory: int | None = None  # bytes


def serve(options: Options) -> None:
    """Returns on SIGTERM or SIGINT."""
    if os.geteuid() != 0:
        raise FanwallError("a server needs root to open its interface; run this with sudo")
    if not 1 <= options.workers <= _MAX_WORKERS:
        raise FanwallError(f"cannot have {options.workers} workers; use 1 to {_MAX_WORKERS}")
    if options.cgroup and not (options.cgroup / "cgroup.procs").exists():
        raise FanwallError(f"{options.cgroup} is not a control group's directory")
    account = Account.unprivileged(options.user)
    # While a thread reads rules, each piece of a file from the controller waits for the GIL.
    sys.setswitchinterval(0.0005)
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_serve(options, account))


async def _serve(options: Options, account: Account) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, lambda: None)  # ignored until there are rules to reload
    if task := asyncio.current_task():
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())

    prepare_interface(options.interface, options.mtu)
    with (
        contextlib.closing(Workspace(options.log_dir, account)) as workspace,
        contextlib.closing(Outbox(workspace.directory)) as outbox,
        contextlib.closing(AlertPipe(workspace.alert_pipe, outbox)),
        contextlib.closing(Uplink(options.interface, outbox)) as uplink,
        contextlib.closing(Namespace(options.mtu, options.workers)) as namespace,
    ):
        mtu, workers = options.mtu, options.workers
        setup = Setup(
            options.interface, mtu, workers, account, workspace, namespace, options.cgroup
        )
        server = _Server(options, setup, outbox, uplink)
        loop.add_signal_handler(signal.SIGHUP, server.ask_reload)
        await server.run()


class _Server:
    def __init__(self, options: Options, setup: Setup, outbox: Outbox, uplink: Uplink) -> None:
        self._has_own_signatures = bool(options.sources.signatures)
        self._memory = options.memory
        self._setup = setup
        self._workspace = setup.workspace
        self._outbox = outbox
        self._uplink = uplink
        self._secret = probes.new_secret()
        self._supervisor = Supervisor(setup, self._secret, self._wake, uplink.say_not_ready)
        self._bundle: Bundle  # what is installed, once the rules have been read
        self._source: Candidate | None = None  # where the bundle's signatures came from
        self._install_error: str | None = None
        self._kept_files: set[str] | None = None
        self._compiling: asyncio.Task[bytes] | None = None  # the prefilter, until it is in force
        self._is_enforced = False  # Suricata has loaded the bundle, and it is in force
        self._has_failures = False  # for which the rules in force have no digest
        self._may_have_sessions = False  # the controller may have sent it sessions
        self._report = Report(suricata()[1])
        self._reload_asked = False
        self._reloads = 0
        self._reload_error: str | None = None
        self._disk_error: str | None = None
        self._woken = asyncio.Event()
        self._fetcher = Fetcher(
            setup.workspace.fetched, setup.account.gid, setup.mtu, uplink.ask_for_pieces, self._wake
        )
        self._profiles = ProfileFollower(self._fetcher, self._supervisor, self._wake)
        self._candidates = Candidates(options.sources, setup.account, self._fetcher, self._wake)
        uplink.on_site, uplink.on_piece = self._on_site, self._fetcher.on_piece

    def _on_site(self) -> None:
        if site := self._uplink.site:
            self._profiles.follow(site)
            self._choose_candidates(site)
        self._wake()

    def ask_reload(self) -> None:
        self._reload_asked = True
        self._candidates.forget_finished()  # they may have failed for settings that are now mended
        if site := self._uplink.site:
            self._choose_candidates(site)
        self._wake()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._uplink.run())
            tasks.create_task(self._profiles.run())
            self._publish()  # the controller answers a report with the site
            self._install(*await self._first_bundle())
            self._compile()
            log.info("loading %d rules", len(self._bundle.ruleset.rules))
            tasks.create_task(self._supervisor.run())
            tasks.create_task(self._keep_watching_disk())
            while True:
                self._woken.clear()
                is_loaded = self._supervisor.is_loaded
                if change := self._next_bundle():
                    await self._apply_site(*change)
                elif is_loaded and self._compiling and self._compiling.done():
                    self._enforce(self._compiling)
                elif is_loaded and self._is_enforced and self._reload_asked:
                    await self._reload()
                else:
                    self._remove_unused_files()
                    self._publish()
                    await self._woken.wait()

    async def _first_bundle(self) -> tuple[Bundle, Candidate]:
        setup, remembered = self._setup, self._workspace.last_site()
        self._candidates.trusted = {OWN, remembered.signatures if remembered else OWN}
        loop, said = asyncio.get_running_loop(), None
        started = loop.time()
        while True:
            self._woken.clear()
            waited, site = loop.time() - started, self._uplink.site or remembered
            wanted = site or Site()
            self._choose_candidates(wanted)
            source = self._candidates[wanted.signatures]
            if source.ruleset and (site or waited >= _CONTROLLER_WAIT_SECONDS):
                if not site:
                    log.info("no controller has answered yet")
                shape = self._secret, setup.mtu, setup.workers, wanted, self._memory
                return Bundle(source.ruleset, *shape), source
            if source.error and (self._uplink.site or waited >= _ANSWER_SECONDS):
                if source.name == OWN and self._has_own_signatures:
                    raise FanwallError(source.error)
                if said != (said := source.error):
                    log.error("waiting for the controller to send usable rules: %s", said)
            self._publish()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await self._woken.wait()

    def _choose_candidates(self, site: Site) -> None:
        names = {site.trial} if site.trial else set()
        self._candidates.distrust(site.trial)
        if not self._source or self._source.name != site.signatures:
            names.add(site.signatures)
        self._candidates.keep_only(names)

    def _next_bundle(self) -> tuple[Bundle, Candidate] | None:
        """What the site asks for, if that is not installed and its time has come."""
        site, source, ruleset = self._uplink.site, self._source, self._bundle.ruleset
        if not site or not source:
            return None
        self._choose_candidates(site)
        if site.signatures != source.name:
            candidate = self._candidates[site.signatures]
            if candidate.ruleset and site.has_turn:
                source, ruleset = candidate, candidate.ruleset
            elif candidate.error:
                site = replace(site, signatures=source.name)
            else:  # new networks wait too, so that one reload does for both
                return None
        if site == self._bundle.site:
            self._install_error = None
            return None
        return replace(self._bundle, site=site, ruleset=ruleset), source

    def _remove_unused_files(self) -> None:
        needed = self._candidates.files
        if self._uplink.site and self._source and needed is not None:
            needed |= self._source.files | self._profiles.files
            if needed != self._kept_files:
                self._fetcher.keep_only(needed)
                self._kept_files = needed

    def _install(self, bundle: Bundle, source: Candidate) -> None:
        self._workspace.install(bundle.files(self._workspace.output_path))
        # The source's own rule set would outlive a SIGHUP, in hundreds of megabytes.
        self._bundle, self._source = bundle, replace(source, ruleset=None)
        self._install_error = None
        self._supervisor.installed = bundle.site_settings
        if bundle.site == self._uplink.site:
            self._workspace.remember(bundle.site)

    def _compile(self) -> None:
        """Compiles the installed bundle's prefilter, while Suricata loads its rules."""
        self._is_enforced = False
        if self._compiling:
            self._compiling.cancel()
        self._compiling = asyncio.create_task(asyncio.to_thread(self._bundle.prefilter))
        self._compiling.add_done_callback(lambda _: self._woken.set())

    async def _apply_site(self, new: Bundle, source: Candidate) -> None:
        """Applies a new site. New limits need a restart, so they wait if sessions may be open."""
        old, before = self._bundle.site_settings, self._bundle
        # The capacity changes only with the switch's program, which ends every session anyway.
        may_restart = not self._may_have_sessions or new.site.capacity != before.site.capacity
        has_new_rules = not _loads_alike(new.ruleset, before.ruleset)
        must_load = has_new_rules or new.site_settings.variables != old.variables
        try:
            if may_restart and (must_load or new.site_settings.limits != old.limits):
                log.info("loading the rules again, with the site's settings")
                self._install(new, source)
                self._compile()
                self._supervisor.restart()
            elif has_new_rules:
                log.info("loading %d rules, as the policy has changed", len(new.ruleset.rules))
                await self._load(new, source)
            elif must_load:
                log.info("loading the rules again, for the site's new networks")
                await self._load(new, source)
            else:
                self._install(new, source)
                if self._is_enforced:
                    self._note_rejections()  # their lines may have moved
        except FanwallError as error:
            if self._disk_error is None:
                log.error("cannot take the site's settings: %s", error)
            self._disk_error = self._install_error = str(error)
            self._publish()
            await asyncio.sleep(_DISK_CHECK_SECONDS)

    async def _load(self, bundle: Bundle, source: Candidate) -> None:
        def install() -> None:
            self._install(bundle, source)
            self._compile()

        await self._supervisor.reload(install)

    def _note_rejections(self) -> None:
        ruleset = self._bundle.ruleset
        rejections = self._bundle.rejections(self._supervisor.rejected)
        running = len(ruleset.rules) + len(ruleset.rejected) - len(rejections)
        if rejections and not running:
            raise FanwallError(f"Suricata accepts none of the rules. {rejections[0]}")
        self._candidates.running = Running(ruleset, rejections)
        self._report = replace(
            self._report,
            rules=running,
            skipped=len(rejections),
            skipped_rules=first_few(rejections),
        )

    def _enforce(self, compiled: asyncio.Task[bytes]) -> None:
        """Reports on the rules that Suricata has just loaded, and puts them in force."""
        bundle, ruleset = self._bundle, self._bundle.ruleset
        self._note_rejections()
        failures = bundle.failed_probes(self._supervisor.rejected)
        try:
            self._workspace.write({PREFILTER_FILE: compiled.result()})
        except FanwallError as error:
            failures.append(f"there is no prefilter: {error}")
        self._has_failures = bool(failures)
        self._report = report = replace(
            self._report,
            home_net=bundle.site_settings.home_net,
            no_spreading=first_few([*ruleset.no_spreading, *map(_no_spreading, failures)]),
        )
        for rejection in report.skipped_rules:
            log.warning("%s (rule skipped)", rejection)
        log.info("%d rules loaded, %d skipped", report.rules, report.skipped)
        log.info("HOME_NET is %s", bundle.site_settings.home_net.value)
        for note in (*roles.overridden(ruleset.settings), *report.no_spreading):
            log.warning("%s", note)
        if homebound := sum(bool(rule.placement.stay_home) for rule in ruleset.rules):
            log.info("%d rules keep sessions at home; see `fanwall signatures audit`", homebound)
        self._is_enforced, self._compiling = True, None
        self._supervisor.enforce(0 if failures else bundle.digest, ruleset.affinity[0])

    async def _reload(self) -> None:
        """Reads the server's own files again. The policy's signatures change only by a commit."""
        assert self._source
        source, account = self._source, self._setup.account
        self._reload_asked, self._reload_error = False, None
        try:
            self._reopen_logs()  # logrotate may have moved the log files
            skipped = self._bundle.rejections(self._supervisor.rejected)
            ruleset = await asyncio.to_thread(
                reloaded_ruleset, self._bundle.ruleset, skipped, source.sources, account
            )
            bundle, data_dir = replace(self._bundle, ruleset=ruleset), self._workspace.output_path
            is_sound = not self._has_failures and not self._supervisor.prefilter_error
            if is_sound and bundle.files(data_dir) == self._bundle.files(data_dir):
                hint = "" if source.name == OWN else "; the policy's change by `fanwall commit`"
                log.info("the rules have not changed%s", hint)
            else:
                await self._load(bundle, source)
        except FanwallError as error:
            self._reload_error = str(error)
            log.error("the old rules stay in force: %s", error)
        self._reloads += 1

    async def _keep_watching_disk(self) -> None:
        path = self._workspace.alert_log
        while True:
            await asyncio.sleep(_DISK_CHECK_SECONDS)
            with contextlib.suppress(OSError, FanwallError):  # a full disk stops no traffic
                if path.exists() and path.stat().st_size >= ROTATE_AT_BYTES:
                    rotate(path)
                if not path.exists():
                    self._reopen_logs()
            self._outbox.retry()
            self._disk_error = self._workspace.disk_error()

    def _reopen_logs(self) -> None:
        self._workspace.share_alert_log()
        self._supervisor.reopen_logs()

    def _wake(self) -> None:
        self._woken.set()
        self._publish()

    def _progress(self, site: Site) -> tuple[Progress, str | None]:
        """How far it has come with the site's signatures, and why it has failed."""
        if self._source and self._source.name == site.signatures:
            return "in_force" if self._is_enforced else "loading", None
        candidate = self._candidates.get(site.signatures)
        if not candidate:
            return "fetching", None
        stuck = self._fetcher.error if candidate.progress == "fetching" else self._install_error
        if error := candidate.error or stuck:
            return "failed", error
        is_due = candidate.ruleset and (site.has_turn or not self._source)
        is_reloading = self._may_have_sessions and not self._is_enforced
        return "loading" if is_due or is_reloading else candidate.progress, None

    def _publish(self) -> None:
        in_force = self._is_enforced and self._bundle.site == self._uplink.site
        in_force = in_force and self._profiles.is_current
        self._may_have_sessions |= in_force
        report = replace(
            self._report,
            site=self._uplink.site_number,
            site_in_force=in_force,
            reload_error=self._reload_error and first_few([self._reload_error])[0],
            log_error=self._outbox.error or self._disk_error,
            alerts_lost=self._outbox.lost,
            profiles=self._profiles.in_force,
            profiles_error=self._supervisor.profiles_error,
            files_error=self._fetcher.error,
        )
        if site := self._uplink.site:
            progress, why = self._progress(site)
            trial = self._candidates.get(site.trial) if site.trial else None
            report = replace(
                report,
                signatures=self._source.name if self._source else OWN,
                progress=progress,
                signatures_error=why,
                verdict=trial.verdict if trial else None,
            )
        if error := self._supervisor.prefilter_error:
            report = replace(report, no_spreading=(_no_spreading(error),))
        if limits := self._supervisor.started_with:
            report = replace(
                report,
                memcaps=limits.memcaps,
                sessions=limits.sessions,
                capacity=limits.site.capacity,
                flow_timeouts=limits.flow_timeouts,
                outdated_timeouts=limits.forgets_sooner_than(self._bundle.site_settings),
            )
        self._uplink.report(report)
        state = {
            "pid": os.getpid(),
            **self._supervisor.state(),
            "reloads": self._reloads,
            "reload_error": self._reload_error,
        }
        with contextlib.suppress(OSError):  # a full disk stops no traffic
            self._workspace.publish(state)


def _no_spreading(cause: str) -> str:
    return f"no session spreads: {cause}"


def _loads_alike(one: RuleSet, other: RuleSet) -> bool:
    """Whether they differ at most in comments, or in the names of their files."""
    texts = ([rule.text for rule in ruleset.rules] for ruleset in (one, other))
    return (one.settings, one.files, next(texts)) == (other.settings, other.files, next(texts))
