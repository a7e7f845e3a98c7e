"""The switch under test, as ptf's --test-params describe it."""

import asyncio
import atexit
import queue
import threading
from functools import cache
from pathlib import Path

from finsy.proto import p4r
from ptf.testutils import test_params_get

from fanwall.p4c.device_config import load_tofino
from fanwall.program.pipeline import Pipeline
from fanwall_controller.p4runtime.endpoint import make_endpoint
from fanwall_controller.p4runtime.meters import read_counter
from fanwall_controller.p4runtime.switch import Switch

DEFAULTS = {
    "target": "v1model",  # or the server on a Tofino: stratum or switchd
    "program": "standard",  # a profile; for Tofino, a directory that `make tofino` wrote
    "address": "127.0.0.1:9559",
    "device_id": 1,
    "cpu_port": 510,
    "tls_ca": None,
    "tls_cert": None,
    "tls_key": None,
    "clear_text": False,
    "patience": 20,  # seconds to wait for anything that should happen
}


class Target:
    """The controller's own P4Runtime client, made blocking."""

    def __init__(self, given):
        if unknown := given.keys() - DEFAULTS.keys():
            raise ValueError(f"unknown test parameters {sorted(unknown)}; use {list(DEFAULTS)}")
        params = DEFAULTS | given
        self.cpu_port = params["cpu_port"]
        self.patience = params["patience"]
        self.punts = queue.Queue()
        if params["target"] == "v1model":
            self.pipeline = Pipeline.load(params["program"])
        else:
            self.pipeline = load_tofino(Path(params["program"]), params["target"])
        tls = (params[name] for name in ("tls_ca", "tls_cert", "tls_key"))
        endpoint = make_endpoint(
            params["address"],
            params["device_id"],
            tuple(path and Path(path) for path in tls),
            params["clear_text"],
        )
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.run(self._connect(endpoint))
        atexit.register(lambda: self.run(self.switch.close()))

    async def _connect(self, endpoint):
        def refuse():
            raise RuntimeError("a controller is using this switch, and the tests would wipe it")

        self.switch = Switch(endpoint, self.pipeline)
        await self.switch.become_primary(refuse)
        await self.switch.load_program()
        receiving = self.switch.keep_receiving(self.punts.put)
        self._receiver = asyncio.gather(receiving, return_exceptions=True)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def write(self, kind, entries):
        self.run(self.switch.write(self.pipeline.update(kind, entry) for entry in entries))

    def send(self, frame):
        self._loop.call_soon_threadsafe(self.switch.send, frame)

    def counts(self, counter, indexes):
        return self.run(read_counter(self.switch, counter, indexes))

    def count(self, counter, index):
        return self.counts(counter, [index])[index]

    def direct_count(self, entry):
        key = self.pipeline.encode(entry._replace(action=""))
        key.counter_data.SetInParent()

        async def read():
            wanted = p4r.Entity(table_entry=key)
            return [found async for batch in self.switch.read([wanted]) for found in batch]

        (found,) = self.run(read())
        return found.table_entry.counter_data


@cache
def connect():
    """Loads the program, once for all tests."""
    return Target(test_params_get())
