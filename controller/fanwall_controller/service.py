"""The controller's process: its log, its signals, its control socket and its tasks."""

import asyncio
import gc
import inspect
import logging
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

from fanwall.paths import control_socket, state_dir
from fanwall.program.pipeline import Pipeline
from fanwall_controller.api.blocking import Blocking
from fanwall_controller.api.capturing import Capturing
from fanwall_controller.api.committing import Committing
from fanwall_controller.api.copying import Copying
from fanwall_controller.api.diagnosing import Diagnosing
from fanwall_controller.api.draining import Draining
from fanwall_controller.api.failing_over import FailingOver
from fanwall_controller.api.leasing import Leasing
from fanwall_controller.api.listing import Listing
from fanwall_controller.api.routes import Routes
from fanwall_controller.api.server import Operation, serving
from fanwall_controller.api.watching import Watching
from fanwall_controller.config.store import Store
from fanwall_controller.daemon import Daemon
from fanwall_controller.p4runtime.context import Options
from fanwall_controller.p4runtime.endpoint import Endpoint
from fanwall_controller.telemetry.journal import Journal
from fanwall_controller.telemetry.metrics import serving_metrics
from fanwall_controller.telemetry.outputs import Log, Outputs


def serve(
    policy_file: Path,
    endpoint: Endpoint,
    pipeline: Pipeline,
    options: Options,
    outputs: Outputs,
    keeper_socket: Path | None,
) -> None:
    """Runs until SIGTERM or Ctrl-C. The switch then keeps its entries, so open sessions go on."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    daemon = Daemon(policy_file, endpoint, pipeline, options, Store(state_dir()))
    # Collect garbage seldom: sessions hold no cycles, and scanning a million takes a second.
    gc.set_threshold(100_000, 50, 1000)
    # While a thread compiles a policy, a first packet waits for the GIL about a dozen times.
    sys.setswitchinterval(0.0005)
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(daemon, outputs, keeper_socket))


def _operations(*groups: object) -> dict[str, Operation]:
    return {
        name: method
        for group in groups
        for name, method in inspect.getmembers(group)
        if (inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method))
        and not name.startswith(("_", "keep_"))
    }


def _jobs(*groups: object) -> list[Callable[[], Coroutine[None, None, None]]]:
    """The groups' background tasks."""
    members = (member for group in groups for member in inspect.getmembers(group))
    return [method for name, method in members if name.startswith("keep_")]


async def _serve(daemon: Daemon, outputs: Outputs, keeper_socket: Path | None) -> None:
    main = asyncio.current_task()
    assert main
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, main.cancel)
    async with AsyncExitStack() as stack:
        log = None
        if outputs.log:
            log = stack.enter_context(closing(Log(outputs.log, outputs)))
        journal = Journal(daemon, log, outputs.all_sessions)
        watching, committing = Watching(daemon, journal), Committing(daemon, journal)
        others = [
            group(daemon, journal)
            for group in (
                Listing,
                Diagnosing,
                Draining,
                Blocking,
                Leasing,
                Routes,
                Capturing,
                FailingOver,
                Copying,
            )
        ]
        operations = _operations(watching, committing, *others)
        await stack.enter_async_context(serving(control_socket(), operations))
        if keeper_socket:  # only now, as the control socket shows that no other controller has it
            daemon.open_stack(keeper_socket)
        if outputs.metrics:
            url = stack.enter_context(serving_metrics(outputs.metrics, watching.status))
            watching.metrics_url = url
        async with asyncio.TaskGroup() as tasks:
            for job in (
                *(daemon.keep_connected, daemon.keep_time, daemon.keep_saving),
                daemon.link.keep_linked,
                *_jobs(committing, *others),
                *([daemon.stack.keep_following] if daemon.stack else []),
                *(journal.keep_logging, journal.gathering.keep_gathering),
            ):
                tasks.create_task(job())
