"""Entries for the cabling: interfaces, routes, links and MTUs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

from fanwall.policy.classes import Ternary, ternaries
from fanwall.policy.ids import IdPool
from fanwall.policy.model import Interface, Policy
from fanwall.policy.ranges import merge, subtract
from fanwall.policy.routes import Hop
from fanwall.policy.routing_table import HOLE, Choice
from fanwall.program.entries import Call, Entry, Match, entry

NO_ROUTE: Call = ("NoAction", ())
MAX_GATEWAYS = 255
PORT_BITS = 9
INTERFACE_BITS = 8

_YES, _NO = (1, 1), (0, 1)
_MULTICAST = (1 << 40, 1 << 40)
_IPV6_HEADER = 40
# Priorities. The port's entry wins, so that a forged shim is counted in the zone it came from.
_BY_SHIM, _BY_SHIM_GOING_BACK, _BY_PORT = 1, 2, 3


def exactly(value: int, width: int) -> Ternary:
    return value, (1 << width) - 1


def cover_ids(wanted: Collection[int], every: Collection[int], width: int) -> list[Ternary]:
    """Ternary matches for the `wanted` ids and no other of `every`. Unused ids may match too."""
    unwanted = merge((number, number) for number in every if number not in wanted)
    return ternaries(subtract(((0, (1 << width) - 1),), unwanted), width, sorted(wanted))


def interface_entries(policy: Policy, generation: int, picks_up: bool) -> Iterator[Entry]:
    for interface in policy.interfaces.values():
        params = {
            "interface": interface.id,
            "zone": interface.zone.id,
            "generation": generation,
            "picks_up": int(picks_up),
        }
        port: dict[str, Match] = {"port": exactly(interface.port, PORT_BITS)}
        shim: dict[str, Match] = {
            "shim": _YES,
            "shim_interface": exactly(interface.id, INTERFACE_BITS),
        }
        if interface.wire_to:
            far = policy.interfaces[interface.wire_to].port
            back = shim | {"shim_back": _YES}
            yield entry("interfaces", port, "wired", _BY_PORT, **params, out_port=far)
            yield entry("interfaces", shim, "wired", _BY_SHIM, **params, out_port=far)
            yield entry(
                "interfaces", back, "wired", _BY_SHIM_GOING_BACK, **params, out_port=interface.port
            )
            continue
        params |= {"checks_source": int(interface.zone.check_source), "port": interface.port}
        yield entry("interfaces", shim, "routed", _BY_SHIM, **params)
        for tag in _tags(interface):
            for mac in (exactly(interface.mac, 48), _MULTICAST):
                yield entry("interfaces", port | tag | {"mac": mac}, "routed", _BY_PORT, **params)


def _tags(interface: Interface) -> list[dict[str, Match]]:
    tagged: dict[str, Match] = {"tagged": _YES, "vlan": exactly(interface.vlan or 0, 12)}
    # VLAN 0 only carries a priority, and so counts as untagged.
    return [tagged] if interface.vlan else [{"tagged": _NO}, tagged]


def network_entries(policy: Policy, gateways: IdPool[Hop]) -> Iterator[Entry]:
    routed = [interface for interface in policy.interfaces.values() if not interface.wire_to]
    for interface in routed:
        key: dict[str, Match] = {"interface": interface.id}
        if interface.vlan:
            yield entry("links", key, "tagged", mac=interface.mac, vlan=interface.vlan)
        else:
            yield entry("links", key, "untagged", mac=interface.mac)
    if routed:
        yield from _mtu_entries(routed)
        yield from _route_entries(policy, gateways)


def _mtu_entries(routed: list[Interface]) -> Iterator[Entry]:
    ids_by_mtu = defaultdict(set)
    for interface in routed:
        ids_by_mtu[interface.mtu].add(interface.id)
    every = [interface.id for interface in routed]
    for mtu, ids in ids_by_mtu.items():
        for interfaces in cover_ids(ids, every, INTERFACE_BITS):
            for ipv6, longest in ((_NO, mtu), (_YES, mtu - _IPV6_HEADER)):
                for length in ternaries(((longest + 1, 0xFFFF),), 16):
                    key: dict[str, Match] = {"interface": interfaces, "ipv6": ipv6}
                    yield entry("mtus", key | {"length": length}, "too_big", 1)


def _route_entries(policy: Policy, gateways: IdPool[Hop]) -> Iterator[Entry]:
    for route in policy.routes:  # standby routers need their ids too
        if route.gateway and route.hop not in gateways.given:
            yield gateway_link(route.interface, gateways.take(route.hop))
    for version, choices in policy.routing_table.choices.items():
        for prefix, choice in choices.items():
            if call := route_call(choice, gateways.given):
                yield Entry(f"routes{version}", (("address", prefix),), *call)


def gateway_link(interface: Interface, gateway: int) -> Entry:
    return Entry(
        "gateway_links", (("gateway", gateway),), *_via(interface.id, interface.port, gateway)
    )


def route_call(choice: Choice | None, gateways: Mapping[Hop, int]) -> Call | None:
    """What a prefix's entry in the route table does, or None if it needs no entry."""
    if choice and choice.best:
        route = choice.best[0]
        gateway = gateways[route.hop] if route.gateway else 0
        return _via(route.interface.id, route.interface.port, gateway)
    if choice and choice.is_final:
        return NO_ROUTE if choice is HOLE else ("blackhole", ())
    return None


@lru_cache(maxsize=1024)  # so that many routes share one
def _via(interface: int, port: int, gateway: int) -> Call:
    return "via", (("interface", interface), ("port", port), ("gateway", gateway))
