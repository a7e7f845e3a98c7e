"""Pins each direction of a session to one router, where several routes lead its way.

A translated session must keep to the uplink whose address it has, and replies must leave by the
uplink that the session came in on. Every other session follows the switch's routes.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from fanwall.flows import TCP, Flow
from fanwall.policy.decision import Path, has_rival, is_on, translate
from fanwall.policy.model import Interface, Policy, Route
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions import nat
from fanwall_controller.sessions.expiry import Expiry
from fanwall_controller.sessions.session import OPENING, Session, Views
from fanwall_controller.sessions.table import SessionTable


def pinned_hop(context: Context, session: Session, reply: bool) -> tuple[int, int, int] | None:
    if gateway := session.gateway(reply):
        return next((hop for hop, known in context.gateways.items() if known == gateway), None)
    return None


class Uplinks:
    def __init__(self, context: Context, table: SessionTable, expiry: Expiry) -> None:
        self._context, self._table, self._expiry = context, table, expiry
        self._stranded: list[Session] = []  # their only way out is withdrawn
        self._interfaces: object = None
        self._forks: frozenset[int] = frozenset()

    @property
    def _forked(self) -> frozenset[int]:
        """The zones with several interfaces, where a route may move to another at any time."""
        interfaces = self._context.policy.interfaces
        if interfaces is not self._interfaces:
            zones = Counter(each.zone.id for each in interfaces.values() if not each.wire_to)
            self._forks = frozenset(zone for zone, count in zones.items() if count > 1)
            self._interfaces = interfaces
        return self._forks

    def choose(self, ingress: Interface, flow: Flow, path: Path) -> int:
        """A new session's `gateways`."""
        route, forked, gateways = path.route, self._forked, 0
        if route and (path.has_choice or (path.source and route.interface.zone.id in forked)):
            gateways = self._id(route)
        if route and (ingress.zone.id in forked or not ingress.zone.check_source):
            routes = self._context.policy.routing_table.standing(flow.version, flow.source)
            if (path.forward and ingress.zone.id in forked) or _has_other_way(ingress, routes):
                gateways |= self._id(_first_by(ingress, routes)) << 8
        return gateways

    def _id(self, route: Route | None) -> int:
        return self._context.gateways.get(route.hop, 0) if route and route.gateway else 0

    def follow(self, session: Session) -> None:
        """Renews the pins of a session that the policy permits, after the routes have changed."""
        if session.is_own or session.ingress.wire_to:
            return
        if session.is_expected:
            self._follow_data(session)
        elif session.gateways or self._forked or len(self._context.gateways) > 1:
            policy, client = self._context.policy, session.client
            back = self._follow_back(policy, session, client)
            self._table.pin(session, back << 8 | self._follow_out(policy, session, client))

    def _follow_out(self, policy: Policy, session: Session, client: Views) -> int:
        (arrives, inside, leaves), table = client, policy.routing_table
        standing = table.standing(inside.version, inside.destination)
        live = table.live(inside.version, inside.destination)
        zone, pinned, named = session.egress.zone.id, session.gateway(False), session.rule.via
        has_source_nat = inside != leaves
        has_choice = bool(standing) and has_rival(standing[0], standing)
        if not has_choice and not (has_source_nat and zone in self._forked):
            return 0

        def fits(route: Route) -> bool:
            return route.interface.zone.id == zone and nat.permits(
                inside, leaves, translate(policy, session.ingress, arrives, route).source
            )

        if live and not live[0].gateway and fits(live[0]):
            return 0
        # Without NAT or `via`, nothing holds a session on a route that is no longer the best.
        best = table.best(inside.version, inside.destination)
        may_stay = live if named or has_source_nat else best
        choices = (
            *(route for route in may_stay if self._id(route) == pinned),
            *(route for name in named for route in live if route.interface.name == name),
            *standing,
        )
        route = next((route for route in choices if route.gateway and fits(route)), None)
        if route is None:
            self._table.end(session, "no_route")
            return pinned
        session.egress = route.interface
        if route not in live:
            self._stranded.append(session)
        return self._id(route)

    def _follow_back(self, policy: Policy, session: Session, client: Views) -> int:
        (arrives, inside, _), table = client, policy.routing_table
        pinned, zone = session.gateway(True), session.ingress.zone.id
        is_forked = zone in self._forked
        if not is_forked and session.ingress.zone.check_source:
            return 0
        standing = table.standing(arrives.version, arrives.source)
        for route in standing:  # the switch's entries name only the zone that a session came from
            if pinned and self._id(route) == pinned and route.interface.zone.id == zone:
                session.ingress = route.interface
        if arrives != inside and (is_forked or _has_other_way(session.ingress, standing)):
            return self._id(_first_by(session.ingress, standing))
        # A reply that is not translated may take another route while its own is withdrawn.
        live = table.live(arrives.version, arrives.source)
        return (
            self._id(_first_by(session.ingress, live))
            if _has_other_way(session.ingress, live)
            else 0
        )

    def _follow_data(self, session: Session) -> None:
        """A data connection's NAT comes from no rule, and its control connection may be gone."""
        out, back = (self._data_route(session, reply) for reply in (False, True))
        if out and back:
            session.egress, session.ingress = out.interface, back.interface
            pins = self._data_pin(session, True, back) << 8 | self._data_pin(session, False, out)
            self._table.pin(session, pins)
        else:
            self._table.end(session, "no_route")

    def _data_pin(self, session: Session, reply: bool, own: Route) -> int:
        """A direction that is not translated may take another route while its own is withdrawn."""
        _, inside, leaves = session.views(reply)
        live = self._context.policy.routing_table.live(inside.version, inside.destination)
        has_detour = any(route.interface.zone.id == own.interface.zone.id for route in live)
        is_diverted = inside.source == leaves.source and own not in live and has_detour
        return 0 if is_diverted else self._id(own)

    def _data_route(self, session: Session, reply: bool) -> Route | None:
        policy, (_, inside, leaves) = self._context.policy, session.views(reply)
        zone, source = (session.client_key if reply else session.server_key)[0], leaves.source
        standing = policy.routing_table.standing(inside.version, inside.destination)
        routes = [route for route in standing if route.interface.zone.id == zone]
        if not routes or routes[0].length < standing[0].length:  # the host is in another zone now
            return None
        if inside.source == source:
            own = session.ingress if reply else session.egress
            routes.sort(key=lambda route: route.interface.id != own.id)
        elif source not in policy.own_addresses[4] and not policy.nat_addresses.holds(4, source):
            return None
        pinned = session.gateway(reply)
        kept = [route for route in routes if pinned and self._id(route) == pinned]
        in_zone = (each for each in policy.interfaces.values() if each.zone.id == zone)
        if inside.source != source and (owners := {i.id for i in in_zone if is_on(i, source)}):
            routes = [route for route in routes if route.interface.id in owners]
        return next(iter(kept + routes), None)

    async def end_stranded(self) -> None:
        """Ends sessions whose uplink is withdrawn, so that their next packet takes another.

        A TCP connection cannot change its address, so it waits for the uplink to return. Its client
        may count it as open from the SYN-ACK on, and would then never send another SYN.
        """
        stranded, self._stranded = self._stranded, []
        for session in stranded:
            if session.client_key[1] != TCP:
                self._table.end(session, "no_route")
        opening = [each for each in stranded if each.state is OPENING]
        if unanswered := await self._expiry.lacking_syn_ack(opening):
            async with self._table.replies_stopped(unanswered):  # or one could come just too late
                for session in await self._expiry.lacking_syn_ack(unanswered):
                    self._table.end(session, "no_route")


def _has_other_way(ingress: Interface, routes: Sequence[Route]) -> bool:
    """By another interface of its zone, or by one of any zone to the very same prefix."""
    own = _first_by(ingress, routes)
    return any(
        route.interface.zone.id == ingress.zone.id or (own and route.length == own.length)
        for route in routes
        if route.interface.id != ingress.id
    )


def _first_by(interface: Interface, routes: Iterable[Route]) -> Route | None:
    return next((route for route in routes if route.interface.id == interface.id), None)
