"""Copies dnsmasq's leases to a pair's standby, whose own dnsmasq reads them at a takeover."""

import asyncio
import json
import time

from pydantic import TypeAdapter

from fanwall.errors import FanwallError
from fanwall_controller.config.feeds import stamp
from fanwall_controller.config.uplink_leases import replace_file
from fanwall_controller.daemon import Daemon
from fanwall_controller.dhcp.dnsmasq_config import LEASE_FILE
from fanwall_controller.dhcp.lease_file import read_settled, shifted
from fanwall_controller.pair.copier import decode
from fanwall_controller.pair.policy_copies import UnixTime, clock_offset

_OFFER = TypeAdapter(tuple[UnixTime, str])


class LeasesPart:
    name = "leases"

    def __init__(self, daemon: Daemon) -> None:
        self._file = daemon.in_force.leases.directory / LEASE_FILE

    def version(self) -> object:
        return stamp(self._file)

    async def offer(self) -> bytes:
        text = await asyncio.to_thread(read_settled, self._file)
        return json.dumps([time.time(), text]).encode()

    async def take(self, offer: bytes) -> bytes:
        now, text = decode(_OFFER, offer)
        await asyncio.to_thread(self._write, text, clock_offset(time.time(), now))
        return b""

    def _write(self, text: str, offset: int) -> None:
        if (text := shifted(text, offset)) != read_settled(self._file):
            try:
                replace_file(self._file, text)
            except OSError as error:
                raise FanwallError(f"cannot write {self._file}: {error.strerror}") from None

    async def merge(self, news: bytes) -> None:
        """A standby has no news: an authoritative dnsmasq renews a lease that it does not know."""
