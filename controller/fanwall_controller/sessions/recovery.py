"""Rebuilds sessions from the entries of a switch that ran on while the controller was away."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from finsy.proto import p4r

from fanwall.clock import steady
from fanwall.flows import TCP, Flow
from fanwall.packets.parsing import VLAN_BITS
from fanwall.policy.model import SELF, Interface, Policy
from fanwall.policy.own_stack import STACK
from fanwall.program.entries import Entry, Row
from fanwall_controller.p4runtime.switch import Switch
from fanwall_controller.sessions.columns import rows_in
from fanwall_controller.sessions.keys import flow_in, make_key
from fanwall_controller.sessions.review import judge
from fanwall_controller.sessions.rows import PINNED, SESSION_TABLES, rows_of
from fanwall_controller.sessions.session import ESTABLISHED, OPENING, Record, Session

_VERSIONS = {table: version for version, table in SESSION_TABLES.items()}
_KEY_LENGTH = 8  # key fields in a sessions4 or sessions6 row; slot, epoch and reply follow


async def recover(switch: Switch, policy: Policy) -> tuple[list[Session], list[Row]]:
    """The complete sessions in the switch that the policy permits, and the entries left over."""
    recovery = Recovery(policy)
    for table in ("egress_sessions", "destination_nat", "session_routes", *_VERSIONS):
        every = p4r.Entity(table_entry=switch.pipeline.encode(Entry(table, (), "")))
        async for response in switch.read_encoded([every]):
            recovery.add(rows_in(switch.pipeline, table, response))
            await asyncio.sleep(0)
    return recovery.sessions, recovery.strays


class Recovery:
    """Groups rows by slot. Add the match rows last: a session's second one completes it."""

    def __init__(self, policy: Policy) -> None:
        self.sessions: list[Session] = []
        self._policy = policy
        self._by_slot: defaultdict[int, list[Row]] = defaultdict(list)
        self._began, self._now = steady(), time.monotonic()

    @property
    def strays(self) -> list[Row]:
        return [row for rows in self._by_slot.values() for row in rows]

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            shape, values = row
            is_match = shape.table in _VERSIONS
            slot = values[_KEY_LENGTH if is_match else 0]
            group = self._by_slot[slot]
            group.append(row)
            is_second = is_match and len(group) > 2 and group[-2][0] is shape
            if is_second and (session := self._session_of(group)):
                self.sessions.append(session)
                del self._by_slot[slot]

    def _session_of(self, rows: list[Row]) -> Session | None:
        (shape, client), (_, server) = rows[-2:]
        if client[_KEY_LENGTH + 2]:
            client, server = server, client
        version, (zone, outer, inner) = _VERSIONS[shape.table], client[:3]
        vlan = inner << VLAN_BITS | outer
        arrives, answers = (Flow(version, *match[3:_KEY_LENGTH]) for match in (client, server))
        slot, epoch, _, inspect, monitor, home_bucket, profile = client[_KEY_LENGTH:]
        record = Record(
            *(make_key(zone, vlan, arrives), make_key(server[0], vlan, answers), slot, epoch),
            *(home_bucket if inspect else None, profile << 1 | monitor, rows[0][1][-1]),
            sum(values[3] << 8 * values[2] for kind, values in rows if kind.table == PINNED.table),
        )
        if set(chain(*rows_of(record))) != set(rows):
            return None
        return permitted(self._policy, record, self._began, self._now)


def permitted(policy: Policy, record: Record, began: float, now: float) -> Session | None:
    """The session that the switch carries by a record, unless the policy forbids it."""
    arrives = flow_in(record.client_key)
    for ingress in _ingress_candidates(policy, record.client_key[0], arrives):
        if found := judge(policy, ingress, record, time.time()):
            rule, egress = found
            state = OPENING if arrives.protocol == TCP else ESTABLISHED
            session = Session(
                *((record.client_key, record.server_key), ingress, egress, rule, began, now, state),
                *(record.slot, record.epoch, record.home_bucket, record.mode, record.limit),
                record.gateways,
            )
            session.installed = True
            return session
    return None


def _ingress_candidates(policy: Policy, zone: int, flow: Flow) -> list[Interface]:
    """A session's possible ingress interfaces, likeliest first. Entries name only the zone."""
    if zone == SELF.id:
        return [STACK]
    in_zone = [interface for interface in policy.interfaces.values() if interface.zone.id == zone]
    if len(in_zone) > 1 and (routes := policy.routing_table.ranked(flow.version, flow.source)):
        # Even a withdrawn one: replies are not pinned to that meanwhile, but must return to it.
        in_zone.sort(key=lambda interface: interface is not routes[0].interface)
    return in_zone
