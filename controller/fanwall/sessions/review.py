"""Judges existing sessions again: after a change of policy, and on finding them in the switch."""

import time
from collections import defaultdict
from collections.abc import Iterable

from fanwall.entries import Entry
from fanwall.policy import decide, spoofed
from fanwall.policy.model import TCP, Flow, Interface, Policy, Rule
from fanwall.sessions import nat
from fanwall.sessions.opening import inside_flow
from fanwall.sessions.rows import SESSION_TABLES, entries_of
from fanwall.sessions.session import Session, State, Views

TABLES = (*SESSION_TABLES.values(), "exits", "destination_nat")
_VERSIONS = {table: version for version, table in SESSION_TABLES.items()}


def judge(
    policy: Policy, ingress: Interface, client: Views, egress_zone: int, now: float
) -> tuple[Rule, Interface] | None:
    """The rule and the way out, if the policy would open this very session."""
    rule, action, path = decide(policy, ingress, client.arrives, now)
    if (
        rule
        and action.permits
        and not rule.stateless
        and path.egress
        and path.egress.zone.id == egress_zone
        and inside_flow(client.arrives, path) == client.inside
        and nat.permits(client.inside, client.leaves, path.source)
        and not spoofed(policy, ingress, client.arrives.version, client.arrives.source)
    ):
        return rule, path.egress
    return None


def judge_again(
    policy: Policy, session: Session, now: float
) -> tuple[Rule, Interface, Interface] | None:
    """The rule and both interfaces, if the session may go on under `policy`."""
    ingress = policy.interfaces.get(session.ingress.name)
    if ingress is None or ingress.zone.id != session.ingress.zone.id:
        return None
    found = judge(policy, ingress, session.client, session.egress.zone.id, now)
    return found and (found[0], ingress, found[1])


def recover(policy: Policy, entries: Iterable[Entry]) -> tuple[list[Session], list[Entry]]:
    """The whole and permitted sessions among a switch's entries, and the entries left over."""
    by_slot: defaultdict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_slot[(entry.params if entry.table in _VERSIONS else entry.match)[0]].append(entry)
    sessions, strays = [], []
    for group in by_slot.values():
        session = _session_of(policy, group)
        if session:
            sessions.append(session)
        else:
            strays += group
    return sessions, strays


def _session_of(policy: Policy, entries: list[Entry]) -> Session | None:
    matches = {dict(entry.params)["reply"]: entry for entry in entries if entry.table in _VERSIONS}
    exits = [entry for entry in entries if entry.table == "exits"]
    if len(matches) < 2 or not exits:
        return None
    (zone, vlan, arrives), (egress_zone, _, answers) = _key_of(matches[0]), _key_of(matches[1])
    client, params, now = Views.between(arrives, answers), dict(matches[0].params), time.time()
    for ingress in _ways_in(policy, zone, arrives):
        if found := judge(policy, ingress, client, egress_zone, now):
            session = Session(
                ingress,
                found[1],
                vlan,
                client,
                found[0],
                now,
                time.monotonic(),
                State.OPENING if arrives.protocol == TCP else State.ESTABLISHED,
                slot=params["slot"],
                epoch=params["epoch"],
                lane=params["lane"] if params["inspect"] else None,
                monitored=bool(params["monitor"]),
                limit=dict(exits[0].params)["limit"],
            )
            return session if set(entries_of(session)) == set(entries) else None
    return None


def _key_of(entry: Entry) -> tuple[int, int, Flow]:
    key = {name: value for name, value in entry.match if isinstance(value, int)}
    fields = (key[name] for name in ("protocol", "src", "dst", "src_port", "dst_port"))
    return key["zone"], key["vlan"], Flow(_VERSIONS[entry.table], *fields)


def _ways_in(policy: Policy, zone: int, flow: Flow) -> list[Interface]:
    """The switch keeps only the zone. The interface that the source routes by is the likeliest."""
    route = policy.route(flow.version, flow.source)
    in_zone = (interface for interface in policy.interfaces.values() if interface.zone.id == zone)
    return sorted(in_zone, key=lambda interface: not route or interface is not route.interface)
