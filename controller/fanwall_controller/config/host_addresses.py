"""What the host names of address groups resolve to, kept in a file to outlast a restart."""

import asyncio
import json
import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple
from math import inf
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.policy.members import Host, Listed
from fanwall.policy.model import Policy
from fanwall.policy.resolving import NO_ANSWER, Answer, as_listed, look_up
from fanwall_controller.config.uplink_leases import replace_file

log = logging.getLogger(__name__)

MOST_ADDRESSES = 1024  # of one name; those that left its answers longest ago give way

_SHORTEST_TTL, _LONGEST_TTL = 5, 3600
_RETRY_SECONDS = 10
_AT_ONCE = 32
_PATIENCE_SECONDS, _MORE_FOR_EACH = 2, 0.01  # of a command that waits for answers

Addresses = dict[str, float | None]  # when each left the answers, as Unix time; None if it has not


def hosts_of(policy: Policy) -> list[Host]:
    return [source for source in policy.sources if isinstance(source, Host)]


def after_answer(before: Addresses, answer: Answer, keep: float, now: float) -> Addresses:
    """Only an answer removes an address, so a resolver's outage changes nothing."""
    after: Addresses = dict.fromkeys(answer.every)
    for address, left in before.items():
        if (6 if ":" in address else 4) not in answer.addresses or (
            address not in after and now - (left := min(left or now, now)) < keep
        ):
            after[address] = left
    latest_first = sorted(after, key=lambda address: (-(after[address] or inf), address))
    return {address: after[address] for address in latest_first[:MOST_ADDRESSES]}


class HostAddresses:
    def __init__(self, state_directory: Path) -> None:
        self.file = state_directory / "hosts.json"
        self.contents: dict[Host, Listed] = {}  # replaced and never changed: threads read it
        self.failures: dict[Host, str] = {}
        self._held: dict[Host, Addresses] = {}
        self._saved: dict[Host, Addresses] = {}
        self._due: dict[Host, float] = {}
        self._asking = asyncio.Semaphore(_AT_ONCE)
        self._unwritable: str | None = None
        self.load()

    def load(self) -> None:
        try:
            held = {
                Host(name, tuple(map(tuple, resolvers)), keep): {
                    address: left and float(left) for address, left in addresses.items()
                }
                for name, resolvers, keep, addresses in json.loads(self.file.read_text())
            }
            self.contents = {host: as_listed(list(each)) for host, each in held.items()}
            self._held, self._saved = held, dict(held)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, AttributeError, FanwallError) as error:
            log.error("cannot read %s (%s), so its names are looked up afresh", self.file, error)

    async def save(self) -> None:
        if (held := dict(self._held)) == self._saved:
            return
        text = json.dumps([[*astuple(host), each] for host, each in held.items()])
        try:
            await asyncio.to_thread(replace_file, self.file, text)
            self._saved, self._unwritable = held, None
        except OSError as error:
            self._unwritable = (
                f"cannot write {self.file}: {error.strerror}; a restart now would forget what"
                " host names resolve to"
            )

    def held(self) -> dict[Host, Addresses]:
        return dict(self._held)

    def take(self, held: Mapping[Host, Addresses], clock_offset: float) -> None:
        """Takes the answers of a pair's active member, since its sessions go by those."""
        self.contents = self.contents | {
            host: as_listed(list(addresses))
            for host, addresses in held.items()
            if host not in self._held or self._held[host].keys() != addresses.keys()
        }
        self._held |= {
            host: {address: left and left + clock_offset for address, left in addresses.items()}
            for host, addresses in held.items()
        }
        self.failures.clear()

    def keep_only(self, hosts: Collection[Host]) -> None:
        for host in (self._held.keys() | self.failures.keys()) - set(hosts):
            for by_host in (self._held, self._due, self.failures):
                by_host.pop(host, None)
            self.contents = {each: its for each, its in self.contents.items() if each != host}

    def start_due(self, hosts: Collection[Host], tasks: asyncio.TaskGroup) -> None:
        for host in hosts:
            if self._due.get(host, 0) <= time.monotonic():
                self._due[host] = inf
                tasks.create_task(self._look_up(host, self._asking))

    async def look_up_now(self, hosts: Collection[Host]) -> None:
        """Waits only briefly. A name that is not answered in that time counts as failed."""
        waiting, asking = set(hosts), asyncio.Semaphore(_AT_ONCE)

        async def look_up_one(host: Host) -> None:
            await self._look_up(host, asking)
            waiting.remove(host)

        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS + _MORE_FOR_EACH * len(hosts)):
                await asyncio.gather(*map(look_up_one, hosts))
        for host in waiting:
            self._take(host, Answer({}, None, NO_ANSWER))

    async def _look_up(self, host: Host, asking: asyncio.Semaphore) -> None:
        async with asking:
            self._take(host, await look_up(host))

    def _take(self, host: Host, answer: Answer) -> None:
        wait = min(max(answer.ttl or 0, _SHORTEST_TTL), _LONGEST_TTL)
        is_good = answer.ttl is not None and not answer.failure
        self._due[host] = time.monotonic() + (wait if is_good else _RETRY_SECONDS)
        if is_good:
            self.failures.pop(host, None)
        else:
            if host not in self.failures:
                log.error("cannot look up %s: %s", host, answer.failure or "it has no address")
            self.failures[host] = answer.failure or "it has no address"
        before = self._held.get(host)
        if before is None and answer.failure and not answer.every:
            return
        after = self._held[host] = after_answer(before or {}, answer, host.keep, time.time())
        if before is None or before.keys() != after.keys():
            self.contents = self.contents | {host: as_listed(list(after))}

    def warnings(self, policy: Policy) -> Iterator[str]:
        for host in hosts_of(policy):
            if cause := self.failures.get(host):
                has_some = bool(self._held.get(host))
                effect = "Its last addresses stay in force" if has_some else "It counts as empty"
                yield f"cannot look up {host}: {cause}. {effect}; check the name and the resolver."
        if self._unwritable:
            yield self._unwritable
