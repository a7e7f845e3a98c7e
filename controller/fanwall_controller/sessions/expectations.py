"""The data connections that FTP and TFTP have announced, which the switch sends up unjudged."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from fanwall.flows import TCP, Flow
from fanwall.packets.parsing import Drop
from fanwall.policy.decision import Decision, Path, SourceChoice, translate
from fanwall.policy.model import ANY_SERVICE, Forward, Policy, SourceNatKind
from fanwall.policy.ranges import Range
from fanwall.program.entries import Entry, entry
from fanwall_controller.counting import count_down
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.switch import Refused
from fanwall_controller.sessions.keys import Key, vlan_in
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.session_files import SessionFiles
from fanwall_controller.sessions.table import SessionTable

LIFETIME_SECONDS = 30
_MOST_FOR_A_CLIENT = 64
_HIGH_PORTS = range(49152, 65536)
_ANY_PORT = 1, 0xFFFF  # so that a server keeps port 20

_Key = tuple[int, Flow]  # the zone, and the flow as it will arrive, with source port 0


class Expectation(NamedTuple):
    control: Session
    reply: bool  # the direction of `control` in which the data connection will open
    port: int  # its destination port after NAT
    ends: float

    def decision(self, policy: Policy, flow: Flow) -> Decision:
        """It has the control connection's rule, and the same addresses on each side."""
        control, reply, port, _ = self
        _, inside, leaves = control.views(reply)
        forward = source = None
        if (inside.destination, port) != (flow.destination, flow.destination_port):
            dialled = flow.destination, flow.destination
            forward = Forward(None, dialled, ANY_SERVICE, inside.destination, port)
        if leaves.source != inside.source:
            ports = _ANY_PORT if reply else _ports_of(policy, control)
            source = SourceChoice(SourceNatKind.POOL, ((leaves.source, leaves.source),), ports, 0)
        egress = control.ingress if reply else control.egress
        path = Path(egress, False, inside.destination, port, forward, source)
        return Decision(control.rule, control.rule.action, path)


def _ports_of(policy: Policy, control: Session) -> Range | None:
    """The outside ports that NAT may give the control connection's client."""
    choice = translate(policy, control.ingress, control.client.arrives).source
    return choice.ports if choice else None


class Expectations:
    """A control connection has one at a time, for one connection between its own two hosts."""

    def __init__(self, context: Context, table: SessionTable) -> None:
        self._context = context
        self._installed = Installed(context.switch, ("expected4", "expected6"))
        self._capacity = context.switch.pipeline.size("expected6")
        self._waiting: dict[_Key, Expectation] = {}  # the oldest first
        self._by_control: dict[Session, _Key] = {}
        self._by_client: Counter[int] = Counter()
        self._held: list[Callable[[], None]] = []
        self._has_news = asyncio.Event()
        self._controls: dict[Session, Session] = {}  # by open data connection
        self.transferring: Counter[Session] = Counter()  # those control connections
        self._table = table
        # For a restart. Each is kept until its data connection is in the switch.
        self._files = SessionFiles(context.options.ledger, "expected")
        self._unwritten: dict[Session, Session] = {}  # control connections, by data connection
        table.on_end.append(self._on_end)
        table.on_installed.append(self._on_installed)

    def _on_installed(self, sessions: list[Session]) -> None:
        for data in sessions if self._unwritten else ():
            self._forget_fulfilled(data)

    def _forget_fulfilled(self, data: Session) -> None:
        control = self._unwritten.pop(data, None)
        if control and control not in self._by_control:
            self._files.forget(control)

    def _on_end(self, session: Session, _: str) -> None:
        self.cancel(session)
        if self._unwritten:
            self._forget_fulfilled(session)
        if control := self._controls.pop(session, None):
            count_down(self.transferring, control)
            control.last_active = max(control.last_active, session.last_active)

    def fulfil(self, expected: Expectation, data: Session) -> None:
        self._remove(expected.control)
        self._unwritten[data] = expected.control
        if data.client_key[1] == TCP:
            self._controls[data] = expected.control
            self.transferring[expected.control] += 1

    def _has_room_for(self, control: Session) -> bool:
        return control in self._by_control or (
            len(self._waiting) < self._capacity
            and self._by_client[control.client.arrives.source] < _MOST_FOR_A_CLIENT
        )

    def add(self, control: Session, reply: bool, port: int, dialled: int | None) -> int:
        """Expects a connection to `dialled`, or else to a port that this picks and returns."""
        if not self._has_room_for(control):
            raise Drop("too_many_expected")
        ends = time.monotonic() + LIFETIME_SECONDS
        dialled = self._expect(Expectation(control, reply, port, ends), dialled)
        self._files.save(control, ends, reply, port, dialled)
        return dialled

    def _expect(self, expected: Expectation, dialled: int | None) -> int:
        control, reply = expected.control, expected.reply
        self._remove(control)
        zone = (control.server_key if reply else control.client_key)[0]
        arrives = control.views(reply).arrives._replace(source_port=0)
        while True:
            key = zone, arrives._replace(destination_port=dialled or secrets.choice(_HIGH_PORTS))
            if key not in self._waiting:
                break
            if dialled:
                self.cancel(self._waiting[key].control)
        self._waiting[key] = expected
        self._by_control[control] = key
        self._by_client[control.client.arrives.source] += 1
        self._has_news.set()
        return key[1].destination_port

    def find(self, key: Key, flow: Flow) -> Expectation | None:
        """`key` is that of the flow's session."""
        found = self._waiting.get((key[0], flow._replace(source_port=0))) if self._waiting else None
        is_due = found and found.control.vlan == vlan_in(key) and is_named(found.control)
        return found if is_due else None

    def cancel(self, control: Session) -> None:
        if control in self._by_control:
            self._files.forget(control)
            self._remove(control)

    def _remove(self, control: Session) -> None:
        if key := self._by_control.pop(control, None):
            del self._waiting[key]
            count_down(self._by_client, control.client.arrives.source)
            self._has_news.set()

    def when_written(self, send: Callable[[], None]) -> None:
        """Holds the announcing packet, since the connection may follow it at once."""
        self._held.append(send)
        self._has_news.set()

    def _restore(self) -> None:
        saved = []
        for control, values in self._files.load_all(self._table):
            with suppress(ValueError, TypeError):
                ends, reply, port, dialled = values
                expected = Expectation(control, bool(reply), int(port), float(ends))
                saved.append((expected, int(dialled)))
        for expected, dialled in sorted(saved, key=lambda each: each[0].ends):
            self._expect(expected, dialled)

    async def keep_writing(self) -> None:
        self._restore()
        await self._installed.load()
        while True:
            self._has_news.clear()
            now = time.monotonic()
            for expired in [each for each in self._waiting.values() if each.ends <= now]:
                self.cancel(expired.control)
            held, self._held = self._held, []
            await self._write([_entry(*key) for key in self._waiting])
            for send in held:
                try:
                    send()
                except Drop as drop:
                    self._context.events[str(drop)] += 1
            oldest = next(iter(self._waiting.values()), None)
            try:
                async with asyncio.timeout(oldest.ends - now if oldest else None):
                    await self._has_news.wait()
            except TimeoutError:
                pass

    async def _write(self, entries: list[Entry]) -> None:
        try:
            await self._installed.become(entries)
        except Refused:  # a hash table can refuse an entry before it is full
            self._context.events["too_many_expected"] += 1
            await self._installed.load()


def is_named(control: Session) -> bool:
    """Whether its rule names the service, which a commit may have changed."""
    return control.rule.selector.has_alg(*control.service)


def _entry(zone: int, flow: Flow) -> Entry:
    match = {"zone": zone, "protocol": flow.protocol, "dst_port": flow.destination_port}
    addresses = {"src": flow.source, "dst": flow.destination}
    return entry(f"expected{flow.version}", {**match, **addresses}, "expect")
