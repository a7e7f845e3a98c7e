"""`fanwall serve`: keeps the agent and its two Suricatas running, on the user's latest rules."""

import asyncio
import contextlib
import logging
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.observing.alert_sender import keep_sending_alerts
from fanwall.observing.log_file import rotate
from fanwall.wire import CONSTANTS
from fanwall_inspect.agent import probes
from fanwall_inspect.bundle import Bundle
from fanwall_inspect.network import Namespace, prepare_interface
from fanwall_inspect.reload import successor
from fanwall_inspect.ruleset import Sources, load_ruleset
from fanwall_inspect.supervisor import Site, Supervisor
from fanwall_inspect.suricata import roles
from fanwall_inspect.system import Account
from fanwall_inspect.workspace import Workspace

log = logging.getLogger(__name__)
ROTATE_AT_BYTES = 1 << 30
_ROTATION_CHECK_SECONDS = 5
_LISTED_REJECTIONS = 20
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


def serve(options: Options) -> None:
    """Returns on SIGTERM or SIGINT."""
    if os.geteuid() != 0:
        raise FanwallError("a server needs root to open its interface; run this with sudo")
    if not 1 <= options.workers <= _MAX_WORKERS:
        raise FanwallError(f"cannot have {options.workers} workers; use 1 to {_MAX_WORKERS}")
    if options.cgroup and not (options.cgroup / "cgroup.procs").exists():
        raise FanwallError(f"{options.cgroup} is not a control group's directory")
    account = Account.unprivileged(options.user)
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_serve(options, account))


async def _serve(options: Options, account: Account) -> None:
    loop = asyncio.get_running_loop()
    reload_asked = asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, reload_asked.set)
    if task := asyncio.current_task():
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())

    ruleset = await asyncio.to_thread(load_ruleset, options.sources, account)
    prepare_interface(options.interface, options.mtu)
    with (
        contextlib.closing(Workspace(options.log_dir, account)) as workspace,
        contextlib.closing(Namespace(options.mtu, options.workers)) as namespace,
    ):
        mtu, workers = options.mtu, options.workers
        site = Site(options.interface, mtu, workers, account, workspace, namespace, options.cgroup)
        server = _Server(options.sources, site, Bundle(ruleset, probes.new_secret(), mtu, workers))
        await server.run(reload_asked)


class _Server:
    def __init__(self, sources: Sources, site: Site, bundle: Bundle) -> None:
        self._sources = sources
        self._site = site
        self._bundle = bundle
        self._supervisor = Supervisor(site, bundle.secret, self._publish)
        self._reloads = 0
        self._reload_error: str | None = None

    async def run(self, reload_asked: asyncio.Event) -> None:
        workspace = self._site.workspace
        workspace.install(self._bundle.files(workspace.output_path))
        log.info("loading %d rules", len(self._bundle.ruleset.rules))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._supervisor.run())
            await self._supervisor.loaded()
            self._adopt()
            tasks.create_task(keep_sending_alerts(self._site.interface, workspace.alert_log))
            tasks.create_task(self._keep_rotating())
            while await reload_asked.wait():
                reload_asked.clear()
                await self._reload()

    def _adopt(self) -> None:
        """Reports on the rules that both Suricatas have just loaded, and puts them in force."""
        ruleset = self._bundle.ruleset
        home, filter = self._supervisor.rejected
        rejections = self._bundle.rejections(home)
        running = len(ruleset.rules) + len(ruleset.rejected) - len(rejections)
        if rejections and not running:
            raise FanwallError(f"Suricata accepts none of the rules. {rejections[0]}")
        for rejection in rejections[:_LISTED_REJECTIONS]:
            log.warning("%s (rule skipped)", rejection)
        log.info("%d rules loaded, %d skipped", running, len(rejections))
        for note in roles.overridden(ruleset.settings):
            log.warning("%s", note)

        blind_spots = self._bundle.blind_spots(home, filter)
        for cause in (*ruleset.obstacles, *blind_spots):
            log.warning("no session will spread: %s", cause)
        if homebound := sum(bool(rule.placement.stay_home) for rule in ruleset.rules):
            log.info("%d rules keep sessions at home; see `fanwall signatures audit`", homebound)
        self._supervisor.enforce(0 if blind_spots else ruleset.digest, ruleset.affinity[0])

    async def _reload(self) -> None:
        await self._supervisor.loaded()
        workspace = self._site.workspace
        self._reload_error = None
        try:
            self._reopen_logs()  # logrotate may have moved them
            skipped = self._bundle.rejections(self._supervisor.rejected[0])
            ruleset = await asyncio.to_thread(
                successor, self._bundle.ruleset, skipped, self._sources, self._site.account
            )
            bundle = replace(self._bundle, ruleset=ruleset)
            files = bundle.files(workspace.output_path)
            if files == self._bundle.files(workspace.output_path):
                log.info("the rules have not changed")
            else:
                await self._supervisor.reload(lambda: workspace.install(files))
                self._bundle = bundle
                self._adopt()
        except FanwallError as error:
            self._reload_error = str(error)
            log.error("the old rules stay in force: %s", error)
        self._reloads += 1
        self._publish()

    async def _keep_rotating(self) -> None:
        path = self._site.workspace.alert_log
        while True:
            await asyncio.sleep(_ROTATION_CHECK_SECONDS)
            with contextlib.suppress(OSError, FanwallError):  # a full disk stops no traffic
                if path.exists() and path.stat().st_size >= ROTATE_AT_BYTES:
                    rotate(path)
                if not path.exists():
                    self._reopen_logs()

    def _reopen_logs(self) -> None:
        self._site.workspace.share_alert_log()
        self._supervisor.reopen_logs()

    def _publish(self) -> None:
        state = {
            "pid": os.getpid(),
            **self._supervisor.state(),
            "reloads": self._reloads,
            "reload_error": self._reload_error,
        }
        with contextlib.suppress(OSError):  # a full disk stops no traffic
            self._site.workspace.publish(state)
