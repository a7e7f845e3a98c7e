"""The controller's process: its log, its signals, its control socket and its tasks."""

import asyncio
import gc
import inspect
import logging
import signal
from contextlib import suppress
from pathlib import Path

from fanwall.api_server import Operation, serving
from fanwall.context import Options
from fanwall.daemon import Daemon
from fanwall.endpoint import Endpoint
from fanwall.errors import FanwallError
from fanwall.operations.blocking import Blocking
from fanwall.operations.committing import Committing
from fanwall.operations.draining import Draining
from fanwall.operations.listing import Listing
from fanwall.operations.watching import Watching
from fanwall.paths import control_socket, state_dir
from fanwall.pipeline import Pipeline
from fanwall.store import Store


def serve(policy_file: Path, endpoint: Endpoint, pipeline: Pipeline, options: Options) -> None:
    """Until SIGTERM or Ctrl-C. The switch keeps its entries, so open sessions go on."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    daemon = Daemon(policy_file, endpoint, pipeline, options, Store(state_dir()))
    # Sessions hold no cycles, and rescanning a million of them stalls new ones for a second.
    gc.set_threshold(100_000, 50, 1000)
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(daemon))


def _operations(*groups: object) -> dict[str, Operation]:
    return {
        name: method
        for group in groups
        for name, method in inspect.getmembers(group, inspect.iscoroutinefunction)
        if not name.startswith(("_", "keep_"))
    }


async def _serve(daemon: Daemon) -> None:
    main = asyncio.current_task()
    assert main
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, main.cancel)
    committing = Committing(daemon)
    operations = _operations(
        Watching(daemon), Listing(daemon), committing, Draining(daemon), Blocking(daemon)
    )
    async with serving(control_socket(), operations):
        try:
            async with asyncio.TaskGroup() as tasks:
                for job in (daemon.keep_connected, daemon.keep_time, committing.keep_deadline):
                    tasks.create_task(job())
        except ExceptionGroup as failures:
            raise _first_cause(failures) from None


def _first_cause(failure: Exception) -> Exception:
    """A message for the user if there is one. Anything else keeps its traceback."""
    while isinstance(failure, ExceptionGroup) and failure.subgroup(FanwallError):
        failure = failure.exceptions[0]
    return failure
