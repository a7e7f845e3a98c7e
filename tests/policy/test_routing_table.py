"""The routing table against a naive oracle, and the classes that follow it against a fresh plan."""

import random
from ipaddress import ip_address, ip_network

import pytest

from fanwall.policy import PolicyError, make_plan, parse_policy
from fanwall.policy.live_classes import CLASS_TABLES, LiveClasses, Stage, zoned_forwards
from fanwall.policy.plan_rules import RuleCompiler
from fanwall.policy.prefix_map import PrefixMap
from fanwall.policy.routes import Blackhole, Origin, Route
from fanwall.policy.routing_table import Fault

NETWORK = """
interfaces:
  a: {port: 1, zone: out, addresses: [192.0.2.1/24, "2001:db8:a::1/64"]}
  b: {port: 2, zone: out, addresses: 198.51.100.1/32}
  c: {port: 3, zone: core, addresses: 10.0.0.33/28}
  d: {port: 4, zone: lab, addresses: 172.16.0.1/24}
"""
RULES = """
rules:
  - {to: [core, lab], destination: 10.0.0.8-10.0.0.100, action: allow}
  - {to: [self, out], source: 10.0.0.64/27, action: allow}
  - {to: lab, action: allow}
nat:
  - {to: out, one_to_one: {inside: 10.0.0.0/25, outside: 203.0.113.128/25}}
"""
ROUTERS = {"a": "192.0.2.2", "b": "198.51.100.2", "c": "10.0.0.34", "d": "172.16.0.2"}
BASE = int(ip_address("10.0.0.0"))
ADDRESSES = range(BASE - 1, BASE + 257)
SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(8, 150))]


def random_key(rng):
    length = rng.choice((0, 8, *range(24, 33)))
    return 4, BASE + rng.randrange(256) >> 32 - length << 32 - length, length


def random_policy(rng):
    lines = []
    while len(lines) < 12:
        name, to = rng.choice([*ROUTERS, None]), ip_network(random_key(rng)[1:])
        way = f"via: {ROUTERS[name]}, interface: {name}" if name else "blackhole: true"
        probe = ", probe: 203.0.113.10" if name and rng.random() < 0.5 else ""
        line = f"  - {{to: {to}, {way}, metric: {rng.choice((0, 0, 20, 30))}{probe}}}\n"
        try:
            parse_policy(f"{NETWORK}routes:\n{''.join(lines)}{line}")
        except PolicyError:
            continue
        lines.append(line)
    return parse_policy(f"{NETWORK}routes:\n{''.join(lines)}{RULES}")


def random_update(rng, policy, table):
    def learned(key):
        names = rng.sample([*ROUTERS, None], rng.choice((0, 1, 1, 2)))
        return tuple(
            Route(*key, policy.interfaces[name], int(ip_address(ROUTERS[name])), 20, None, "bgp")
            if name
            else Blackhole(*key, 20, "bgp")
            for name in names
        )

    keys = [random_key(rng) for _ in range(rng.randrange(5))]
    update = {key: learned(key) for key in keys}
    update |= dict.fromkeys(rng.sample(list(table.learned), min(len(table.learned), 2)), ())
    down = [route for route in policy.routes if rng.random() < 0.4]
    return update, rng.choice((None, {route.watched: rng.choice(list(Fault)) for route in down}))


def oracle(policy, learned, faults, address):
    """The best routes to an address, as docs/routing.md words it."""
    if address in (*policy.own_addresses[4], int(ip_address("10.0.0.47"))):
        return ()
    every = [*policy.routes, *policy.blackholes, *(r for each in learned.values() for r in each)]
    covering = [r for r in every if r.version == 4 and r.range[0] <= address <= r.range[1]]
    covering.sort(key=lambda route: (-route.length, route.metric))

    def fault(route):
        is_watched = isinstance(route, Route) and route.origin is Origin.STATIC
        return faults.get(route.watched) if is_watched else None

    for length in sorted({route.length for route in covering}, reverse=True):
        own = [route for route in covering if route.length == length]
        if live := [route for route in own if not fault(route)]:
            first = live[0]
            return tuple(
                route
                for route in live[: [*map(type, live), Blackhole].index(Blackhole)]
                if (route.metric, route.origin) == (first.metric, first.origin)
                and route.interface.zone == first.interface.zone
            )
        last = min(own, key=fault)
        heir = next((r for r in covering if r.length < length and not fault(r)), None)
        if not isinstance(heir, Route) or not (
            last.probe or heir.interface.zone == last.interface.zone
        ):
            return (last,)
    return ()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_table_chooses_as_a_search_of_every_route_does(seed):
    rng = random.Random(seed)
    policy = random_policy(rng)
    table, learned, faults = policy.with_own_table().routing_table, {}, {}
    for _ in range(15):
        update, new_faults = random_update(rng, policy, table)
        table.update(update, new_faults)
        learned, faults = learned | update, faults if new_faults is None else new_faults
        for address in ADDRESSES:
            best = oracle(policy, learned, faults, address)
            assert table.best(4, address) == best
            assert table.find(4, address) == next(iter(best), None)
            live = table.live(4, address)
            assert live[:1] == list(best[:1]) and table.standing(4, address)[: len(live)] == live
    assert not policy.routing_table.learned and not policy.routing_table.faults


@pytest.mark.parametrize("seed", SEEDS)
def test_classes_that_follow_routes_equal_a_fresh_plans_and_never_waver(seed):
    rng = random.Random(seed)
    policy = random_policy(rng)
    plan, live = make_plan(policy), policy.with_own_table()
    table = live.routing_table
    followers = {
        name: LiveClasses(name, plan.policy_entries, plan.zone_codes) for name in CLASS_TABLES[::2]
    }
    for _ in range(15):
        changes = table.update(*random_update(rng, policy, table))
        fresh = list(RuleCompiler(live, 0).class_entries())
        for name, classes in followers.items():
            in_switch = PrefixMap(32, classes.entries.items())
            wanted = PrefixMap(32, (each.by_prefix() for each in fresh if each.table == name))
            allowed = {a: {in_switch.around(a, 32), wanted.around(a, 32)} for a in ADDRESSES}
            writes = [
                write for write in classes.follow(classes.moved(changes, table), table) if write
            ]
            rng.shuffle(writes)  # a switch may apply one request's updates in any order
            for _, prefix, call in sorted(writes, key=lambda write: Stage(write[0])):
                in_switch.put(prefix, call)
                steady = (a for a in ADDRESSES if len(allowed[a]) == 1)
                assert all(in_switch.around(a, 32) in allowed[a] for a in steady)
            assert dict(in_switch.items()) == dict(classes.entries.items())
            assert all(in_switch.around(a, 32) == wanted.around(a, 32) for a in ADDRESSES)
        forwards = list(zoned_forwards(plan.forwards, table, plan.zone_codes))
        for inside in range(BASE, BASE + 128):
            outside = inside - BASE + int(ip_address("203.0.113.128"))
            (class_id,) = {
                each.params[0][1]
                for each in forwards
                if outside & dict(each.match)["address"][1] == dict(each.match)["address"][0]
            }
            assert class_id == dict(wanted.around(inside, 32)[1])["class_id"]


def routes_of(*lines, network=NETWORK):
    policy = parse_policy(network + "routes:\n" + "".join(f"  - {line}\n" for line in lines))
    return [route for route in policy.routes if route.origin is Origin.STATIC]


@pytest.mark.parametrize(
    "way", ["interface: b", "onlink: true", "interface: b, onlink: true"], ids=str
)
def test_a_router_may_lie_outside_an_interface_that_has_no_network(way):
    (route,) = routes_of(f"{{to: 0.0.0.0/0, via: 100.64.0.1, {way}}}")
    assert (route.interface.name, route.gateway) == ("b", int(ip_address("100.64.0.1")))


def test_a_disabled_route_is_not_used_and_clashes_with_none():
    line = "{to: 0.0.0.0/0, via: 192.0.2.2%s}"
    (route,) = routes_of(line % ", disabled: true, metric: 5", line % "")
    assert route.metric == 0


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("via: 192.0.2.2, metric: 5", "same next hop; keep only one"),
        ("via: 172.16.0.2", "same metric on line 8.*give one a higher metric"),
        ("blackhole: true", "same metric on line 8"),
        ("blackhole: true, via: 192.0.2.3", 'leads nowhere; remove "via"'),
        ("via: 100.64.0.1, interface: a", 'not on the network of "a".*add "onlink: true"'),
        ("via: 172.16.0.2, interface: b, metric: 1", 'not on the network of "b"'),
        ("via: 224.0.0.5, interface: a, onlink: true", "not a router's address"),
        ("interface: a, onlink: true", 'name it with "via"'),
        ("interface: a, probe: 203.0.113.10", "a probe tests a router"),
        ('via: 192.0.2.3, probe: "2001:db8::1"', "needs an IPv4 probe"),
        ("via: 192.0.2.3, probe: 172.16.0.1", "firewall's own address"),
        ("via: 192.0.2.3, probe: 127.0.0.1", "never routed"),
        ("via: 192.0.2.3, metric: -1", "a metric"),
        ("via: dhcp", "no interface takes its address by DHCP"),
    ],
)
def test_a_bad_route_is_refused_with_its_line_and_a_fix(way, message):
    with pytest.raises(PolicyError, match=f"policy:9: .*{message}"):
        routes_of("{to: 0.0.0.0/0, via: 192.0.2.2}", f"{{to: 0.0.0.0/0, {way}}}")
