"""Runs keepalived in the stack, on a TAP device of its own that stands for every path to the peer.

An instance on each twin would fault both members when a link that both have goes down.
"""

import asyncio
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from math import inf

from fanwall.flows import ip
from fanwall.paths import run_dir
from fanwall.policy.own_stack import VRRP_ADDRESSES
from fanwall_controller.pair.adverts import body_of, frame_of
from fanwall_controller.stack.program import Program, account
from fanwall_controller.stack.stack import Stack

log = logging.getLogger(__name__)

ADVERT_SECONDS = 0.2  # a backup turns master after 3.6 of these without one
STANDBY_PRIORITY = 100

_DEVICE = "vrrp+pair"  # no interface's name has a plus
_MAC = 0x02_00_00_FA_00_01
_LONGEST_FRAME = 2048
_PRIORITY_AT = 2  # in a VRRP message
_HUNG_SECONDS, _STARTING_SECONDS = 3, 20
_MOST_FAILED_STARTS = 3
_PID_FILES = ("parent.pid", "vrrp.pid")
_COMMAND = (
    *("keepalived", "--dont-fork", "--dont-respawn", "--vrrp", "--log-console", "--no-syslog"),
    *("--use-file=keepalived.conf", f"--pid={_PID_FILES[0]}", f"--vrrp_pid={_PID_FILES[1]}"),
)
_CONFIGURATION = """\
global_defs {{
  vrrp_version 3
  max_auto_priority -1
}}
track_file rank {{
  file rank
  weight 1
}}
vrrp_instance pair {{
  interface {device}
  virtual_router_id 1
  priority {priority}
  advert_int {seconds}
  unicast_src_ip {own}
  unicast_peer {{
    {peer}
  }}
  virtual_ipaddress {{
    fe80::fa:0/128
  }}
  track_file {{
    rank
  }}
}}
"""
_STATE = re.compile(r"Entering (\w+) STATE")
_ROUTINE = re.compile(
    r"Start|Running on|Command line|'--|Configuration file|priority|advert from|Stop"
)


class Keepalived:
    def __init__(
        self,
        stack: Stack,
        events: Counter[str],
        own_index: int,
        on_advert: Callable[[bytes], None],
        on_state: Callable[[], None],
    ) -> None:
        self.own_index = own_index
        self._has_started = self._is_up = False  # ever, and since the last restart
        self._failed_starts = 0
        self._stack, self._on_advert, self._on_state = stack, on_advert, on_state
        self._directory = run_dir().absolute() / "keepalived"
        self._tap: int | None = None
        self._is_master, self._spoke_at = False, -inf
        self._quiet_since = inf  # with no reason to be
        self._priority = STANDBY_PRIORITY
        self.program = Program(
            stack,
            events,
            name="keepalived",
            package="keepalived",
            restart_event="keepalived_restarts",
            command=self._command,
            # It opens the file of its priority by the full path. It hears only signed messages.
            capabilities=("net_admin", "net_raw", "dac_read_search"),
            directory=self._directory,
            prepare=self._prepare,
            on_line=self._hear,
        )

    @property
    def is_master(self) -> bool:
        return self._is_master and time.monotonic() < self._spoke_at + 3 * ADVERT_SECONDS

    @property
    def works(self) -> bool:
        """Stays true through a restart that succeeds."""
        return self._has_started and self._failed_starts <= _MOST_FAILED_STARTS

    def replace_if_hung(self, awake_at: float) -> None:
        """A sound keepalived advertises, unless it is given advertisements that outrank it."""
        patience = _HUNG_SECONDS if self._is_up else _STARTING_SECONDS
        if time.monotonic() > max(self._quiet_since, awake_at) + patience:
            log.error("keepalived has not advertised for %d s, and will be replaced", patience)
            self._quiet_since = inf
            self.program.kill()

    def _command(self) -> tuple[str, ...]:
        self._failed_starts += 1  # until it reports a state
        self._is_up = self._is_master = False
        self._quiet_since = time.monotonic()
        return _COMMAND

    async def stop(self) -> None:
        self._close()
        await self.program.stop()

    def _close(self) -> None:
        if self._tap is not None:
            asyncio.get_running_loop().remove_reader(self._tap)
            os.close(self._tap)
        self._tap = None

    async def _prepare(self) -> None:
        self._close()
        own, peer = (ip(6, VRRP_ADDRESSES[n]) for n in (self.own_index, 1 - self.own_index))
        text = _CONFIGURATION.format(
            device=_DEVICE, priority=STANDBY_PRIORITY, seconds=ADVERT_SECONDS, own=own, peer=peer
        )
        (self._directory / "keepalived.conf").write_text(text)
        (self._directory / "keepalived.conf").chmod(0o644)
        self._write_priority(self._priority)
        for name in _PID_FILES:  # a killed keepalived's child takes a second to follow it
            (self._directory / name).unlink(missing_ok=True)
        owner = account()
        os.chown(self._directory, owner.uid, owner.gid)
        self._tap = await self._stack.open_tap(
            _DEVICE,
            f"link set {_DEVICE} address {_MAC.to_bytes(6).hex(':')} arp off up",
            f"address add {own}/64 dev {_DEVICE} nodad",
        )
        asyncio.get_running_loop().add_reader(self._tap, self._read, self._tap)

    def set_priority(self, priority: int) -> None:
        if priority != self._priority:
            with suppress(OSError):  # the next call tries again
                self._write_priority(priority)

    def _write_priority(self, priority: int) -> None:
        # Overwritten in place, which works on a full disk too.
        file = os.open(self._directory / "rank", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        with os.fdopen(file, "w") as rank:
            rank.write(f"{priority - STANDBY_PRIORITY:<3}\n")
        self._priority = priority

    def _hear(self, line: str) -> bool:
        if state := _STATE.search(line):
            self._has_started = self._is_up = True
            self._failed_starts, self._quiet_since = 0, time.monotonic()
            self._is_master, self._spoke_at = state[1] == "MASTER", time.monotonic()
            self._on_state()
            return state[1] != "FAULT"
        return bool(_ROUTINE.search(line))

    def _read(self, tap: int) -> None:
        try:
            while True:
                if message := body_of(os.read(tap, _LONGEST_FRAME), self.own_index):
                    self._spoke_at = self._quiet_since = time.monotonic()
                    self._on_advert(message)
        except BlockingIOError:
            return
        except OSError:  # somebody has deleted the device
            self._close()
            self.program.restart()

    def deliver(self, message: bytes) -> None:
        if message[_PRIORITY_AT] >= self._priority:
            self._quiet_since = time.monotonic()
        if self._tap is not None:
            with suppress(OSError):
                os.write(self._tap, frame_of(message, 1 - self.own_index, _MAC, _MAC))
