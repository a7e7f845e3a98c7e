"""Runs dnsmasq with the configuration that the policy in force calls for."""

import asyncio
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from math import inf
from pathlib import Path

from fanwall.policy.model import DhcpServer, Policy
from fanwall_controller.config.uplink_leases import replace_file
from fanwall_controller.dhcp.dnsmasq_config import LEASE_FILE
from fanwall_controller.dhcp.needs import PACKAGES
from fanwall_controller.stack.program import Program, account
from fanwall_controller.stack.stack import Stack

_CONFIG_FILE = "dnsmasq.conf"
_COMMAND = ("dnsmasq", "--keep-in-foreground", f"--conf-file={_CONFIG_FILE}")
_FULL = re.compile(r"DHCPDISCOVER\((\S+)\) \S+ (no address available|no leases left)")
_FULL_SECONDS = 120  # a client without a lease asks again within this time


class Dnsmasq:
    def __init__(self, stack: Stack, events: Counter[str], directory: Path) -> None:
        self._stack, self._events = stack, events
        self._directory = directory
        self._text: str | None = None
        self._program: Program | None = None
        self._full_at: dict[str, float] = {}  # by device

    async def become(self, text: str | None, tasks: asyncio.TaskGroup) -> None:
        """dnsmasq reads its ranges only as it starts, so a change restarts it."""
        if text == self._text:
            return
        if self._program:
            await self._program.stop()
        self._text, self._program, self._full_at = text, None, {}
        if text:
            self._program = Program(
                self._stack,
                self._events,
                name="dnsmasq",
                package=PACKAGES["dnsmasq"],
                restart_event="dhcp_restarts",
                command=lambda: _COMMAND,
                capabilities=("net_admin", "net_raw", "net_bind_service"),
                directory=self._directory,
                prepare=partial(self._write_files, text),
                on_line=self._hear,
            )
            self._program.start(tasks)

    async def _write_files(self, text: str) -> None:
        config, leases = self._directory / _CONFIG_FILE, self._directory / LEASE_FILE
        if not config.exists() or config.read_bytes() != text.encode():  # the disk may be full
            replace_file(config, text)
        leases.touch()
        owner = account()
        os.chown(leases, owner.uid, owner.gid)

    def _hear(self, line: str) -> bool:
        if full := _FULL.search(line):
            self._full_at[full[1]] = time.monotonic()
            self._events["dhcp_range_full"] += 1
        return "compile time options" in line

    def problems(self, policy: Policy) -> Iterator[str]:
        if self._program and self._program.problem:
            yield self._program.problem
        for name, interface in policy.interfaces.items():
            has_range = isinstance(interface.dhcp, DhcpServer) and interface.dhcp.ranges
            full_at = self._full_at.get(self._stack.device(interface), -inf)
            if has_range and time.monotonic() < full_at + _FULL_SECONDS:
                yield (
                    f"a DHCP client on {name} got no address, as none is free; widen the range,"
                    " or see `fanwall leases`"
                )
