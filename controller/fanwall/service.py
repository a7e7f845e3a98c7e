"""The controller's process: its log, its signals, its control socket and its tasks."""

import asyncio
import gc
import inspect
import logging
import signal
import sys
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

from fanwall.api_server import Operation, serving
from fanwall.context import Options
from fanwall.daemon import Daemon
from fanwall.endpoint import Endpoint
from fanwall.observing.journal import Journal
from fanwall.observing.log_file import LogFile
from fanwall.observing.metrics import serving_metrics
from fanwall.observing.outputs import Outputs
from fanwall.operations.blocking import Blocking
from fanwall.operations.committing import Committing
from fanwall.operations.diagnosing import Diagnosing
from fanwall.operations.draining import Draining
from fanwall.operations.listing import Listing
from fanwall.operations.watching import Watching
from fanwall.paths import control_socket, state_dir
from fanwall.pipeline import Pipeline
from fanwall.store import Store


def serve(
    policy_file: Path, endpoint: Endpoint, pipeline: Pipeline, options: Options, outputs: Outputs
) -> None:
    """Until SIGTERM or Ctrl-C. The switch keeps its entries, so open sessions go on."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    daemon = Daemon(policy_file, endpoint, pipeline, options, Store(state_dir()))
    # Sessions hold no cycles, and rescanning a million of them stalls new ones for a second.
    gc.set_threshold(100_000, 50, 1000)
    # A first packet takes a dozen turns of the loop, each of which waits for a compiling thread.
    sys.setswitchinterval(0.0005)
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(daemon, outputs))


def _operations(*groups: object) -> dict[str, Operation]:
    return {
        name: method
        for group in groups
        for name, method in inspect.getmembers(group)
        if (inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method))
        and not name.startswith(("_", "keep_"))
    }


async def _serve(daemon: Daemon, outputs: Outputs) -> None:
    main = asyncio.current_task()
    assert main
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, main.cancel)
    async with AsyncExitStack() as stack:
        log = None
        if outputs.log:
            log = stack.enter_context(closing(LogFile(outputs.log, outputs.rotate_at)))
        journal = Journal(daemon, log, outputs.all_sessions)
        watching, committing = Watching(daemon, journal), Committing(daemon)
        operations = _operations(
            *(watching, Listing(daemon, journal), Diagnosing(daemon, journal)),
            *(committing, Draining(daemon), Blocking(daemon)),
        )
        await stack.enter_async_context(serving(control_socket(), operations))
        if outputs.metrics:
            url = stack.enter_context(serving_metrics(outputs.metrics, watching.status))
            watching.metrics_url = url
        async with asyncio.TaskGroup() as tasks:
            for job in (
                *(daemon.keep_connected, daemon.keep_time, daemon.keep_saving),
                committing.keep_deadline,
                *(journal.keep_logging, journal.gathering.keep_gathering),
            ):
                tasks.create_task(job())
