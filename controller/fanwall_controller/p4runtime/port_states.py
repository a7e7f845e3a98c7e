"""Reads the state and the losses of the switch's ports by gNMI, which BMv2 and bf_switchd lack."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from finsy.proto import gnmi, rpc_code

from fanwall.policy.model import Interface, Policy, Server
from fanwall.policy.problems import PolicyError, Problem, quote
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.switch import Refused

LOSSES = {
    "overflowed": "arrived faster than the switch could take them",
    "merged": "arrived merged by an offload; turn off TSO and GSO at the link's far end",
    "unfinished_checksum": "arrived with no checksum; turn off that offload at the link's far end",
    "receive_errors": "arrived damaged or longer than the MTU, or the driver had no room",
    "too_long": "were too long to leave, for the port's MTU",
    "unsent": "could not leave: the link was down or full, or its far end has a smaller MTU",
}
_COUNTERS = {
    "in-discards": "overflowed",
    "in-merged": "merged",
    "in-unfinished-checksum": "unfinished_checksum",
    "in-errors": "receive_errors",
    "out-too-long": "too_long",
    "out-errors": "unsent",
}
_STATES = {"UP": "up", "DOWN": "down", "LOWER_LAYER_DOWN": "down", "NOT_PRESENT": "missing"}
_POLL_SECONDS = 1
_LATELY_SECONDS = 60
_TWO_TAGS = 8  # Linux counts a wire's stacked VLAN tags against the MTU

log = logging.getLogger(__name__)


@dataclass
class _Port:
    state: str
    name: str | None = None
    mtu: int | None = None
    losses: dict[str, int] | None = None
    lost_at: dict[str, float] = field(default_factory=dict)  # monotonic time of last loss


def _path(interface: str, *below: str) -> gnmi.Path:
    start = [
        gnmi.PathElem(name="interfaces"),
        gnmi.PathElem(name="interface", key={"name": interface}),
    ]
    return gnmi.Path(elem=[*start, *(gnmi.PathElem(name=name) for name in below)])


def _users(policy: Policy, port: int) -> list[Interface | Server]:
    every: list[Interface | Server] = [*policy.interfaces.values(), *policy.servers]
    return [user for user in every if user.port == port]


class PortStates:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._ports: dict[int, _Port] = {}
        self._has_gnmi = True
        self._refused_mtus: set[tuple[str, int]] = set()
        self._logged: dict[int, list[str]] = {}
        self._reading = asyncio.Lock()
        self._down: frozenset[int] = frozenset()
        self.on_links: list[Callable[[frozenset[int]], None]] = []  # given the ports that are down

    @property
    def down(self) -> frozenset[int]:
        return self._down

    async def _get(self, paths: Iterable[gnmi.Path]) -> dict[str, dict[str, Any]]:
        """Each interface's gNMI leaf values, by leaf name. Empty if the switch refuses."""
        request = gnmi.GetRequest(path=paths, encoding=gnmi.Encoding.PROTO)
        if not self._has_gnmi or not request.path:
            return {}
        try:
            answer = await self._context.switch.gnmi("Get", request.SerializeToString())
        except Refused as refusal:
            self._has_gnmi = refusal.code != rpc_code.UNIMPLEMENTED
            return {}
        found: dict[str, dict[str, Any]] = {}
        for notification in gnmi.GetResponse.FromString(answer).notification:
            for update in notification.update:
                elements = [*notification.prefix.elem, *update.path.elem]
                if len(elements) > 2:
                    leaves = found.setdefault(elements[1].key.get("name", ""), {})
                    leaves[elements[-1].name] = update.val.string_val or update.val.uint_val
        return found

    async def _names(self) -> dict[int, str]:
        """The names of all the switch's ports, by port number."""
        found = await self._get([_path("*", "state", "ifindex")])
        return {leaves["ifindex"]: name for name, leaves in found.items() if "ifindex" in leaves}

    async def read(self) -> None:
        async with self._reading:
            used, names = self._context.policy.port_mtus, await self._names()
            asked = ["oper-status", "counters"]
            if self._context.switch.traits.reports_mtu:
                asked.append("mtu")
            found = await self._get(
                _path(names[port], "state", leaf)
                for port in used
                if port in names
                for leaf in asked
            )
            self._ports = {
                port: self._port_from(port, names[port], found.get(names[port], {}))
                if port in names
                else _Port("missing" if names else "unknown")
                for port in used
            }
            # A port stays as it was while the switch does not say.
            self._down = frozenset(
                number
                for number, port in self._ports.items()
                if port.state != "up" and (port.state != "unknown" or number in self._down)
            )
            for listener in self.on_links:
                listener(self._down)

    def _port_from(self, number: int, name: str, leaves: dict[str, Any]) -> _Port:
        losses = {cause: leaves[leaf] for leaf, cause in _COUNTERS.items() if leaf in leaves}
        state = _STATES.get(leaves.get("oper-status", ""), "unknown")
        port = _Port(state, name, leaves.get("mtu"), losses or None)
        if (before := self._ports.get(number)) and before.losses:
            grown = [cause for cause, n in before.losses.items() if losses.get(cause, 0) > n]
            port.lost_at = before.lost_at | dict.fromkeys(grown, time.monotonic())
        return port

    async def overflowed(self) -> int | None:
        """The frames that all ports have lost because the switch was behind, if it says."""
        await self.read()
        counts = [port.losses.get("overflowed", 0) for port in self._ports.values() if port.losses]
        return sum(counts) if counts else None

    async def check(self, policy: Policy) -> None:
        """Refuses a policy that newly names a port that the switch lacks."""
        names = await self._names()
        lacking = policy.port_mtus.keys() - names.keys() - self._context.policy.port_mtus.keys()
        if names and lacking:
            advice = f"which the switch lacks; it has {', '.join(map(str, sorted(names)))}"
            problems = [
                Problem(policy.name, user.line, f"{quote(user.name)} is on port {port}, {advice}")
                for port in lacking
                for user in _users(policy, port)
            ]
            raise PolicyError(*problems)

    async def follow_policy(self) -> None:
        """Raises each MTU that is too small, where the switch can, and logs what has changed."""
        await self.read()
        policy = self._context.policy
        wired = {interface.port for interface in policy.interfaces.values() if interface.wire_to}
        for number, needed in policy.port_mtus.items():
            if port := self._ports.get(number):
                if number in wired:
                    await self._raise_mtu(port, needed + _TWO_TAGS)
                await self._raise_mtu(port, needed)
                self._log(number, list(self._faults(number, port)))

    async def _raise_mtu(self, port: _Port, mtu: int) -> None:
        if port.name and port.mtu and port.mtu < mtu and (port.name, mtu) not in self._refused_mtus:
            path, value = _path(port.name, "config", "mtu"), gnmi.TypedValue(uint_val=mtu)
            request = gnmi.SetRequest(update=[gnmi.Update(path=path, val=value)])
            try:
                await self._context.switch.gnmi("Set", request.SerializeToString())
            except Refused as refusal:
                self._refused_mtus.add((port.name, mtu))
                log.warning("%s", refusal)
            else:
                port.mtu = mtu

    def _log(self, number: int, faults: list[str]) -> None:
        if faults != self._logged.get(number, []):
            self._logged[number] = faults
            log.warning("%s", "; ".join(faults) or f"port {number} works again")

    async def keep_watching(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.follow_policy()

    def _label(self, number: int, port: _Port) -> str:
        users = ", ".join(user.name for user in _users(self._context.policy, number))
        return f"port {number}{f' ({port.name})' if port.name else ''} of {users}"

    def _faults(self, number: int, port: _Port) -> Iterator[str]:
        needed = self._context.policy.port_mtus.get(number, 0)
        if port.state == "missing":
            yield f"the switch lacks {self._label(number, port)}"
        elif port.state == "down":
            yield f"{self._label(number, port)} is down"
        if port.mtu and port.mtu < needed:
            yield f"{self._label(number, port)} has an MTU of {port.mtu}, and needs {needed}"

    def _problems(self, number: int, port: _Port) -> Iterator[str]:
        yield from self._faults(number, port)
        for cause, when in port.lost_at.items():
            if time.monotonic() - when < _LATELY_SECONDS:
                yield f"{self._label(number, port)} has lately lost frames that {LOSSES[cause]}"

    async def problems(self, numbers: Collection[int]) -> list[str]:
        """What is seen to be wrong with those ports, now or in the last minute."""
        await self.read()
        return [
            problem
            for number, port in self._ports.items()
            if number in numbers
            for problem in self._problems(number, port)
        ]

    async def status(self) -> dict[str, dict[str, Any]]:
        await self.read()
        policy = self._context.policy
        return {
            str(number): {
                "users": [user.name for user in _users(policy, number)],
                "name": port.name,
                "state": port.state,
                "mtu": port.mtu,
                "needed_mtu": needed,
                "losses": port.losses,
                "problems": list(self._problems(number, port)),
            }
            for number, needed in sorted(policy.port_mtus.items())
            if (port := self._ports.get(number))
        }
