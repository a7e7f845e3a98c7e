"""Which of two uplinks a session leaves by, and with which address."""

import pytest
from scapy.layers.inet import ICMP, IP, UDP, IPOption_NOP

from tests.controller.harness import MASQUERADE, C, N, R, S, Talk, policy, tcp

N2, R2 = "203.0.113.1", "203.0.113.254"  # on `narrow`, the second uplink
FIRST = f"  - {{to: 0.0.0.0/0, via: {R}}}\n"
MAPPED = "192.0.2.50"


def two_uplinks(*rules, metrics=(0, 20), **more):
    routes = "".join(
        f"  - {{to: 0.0.0.0/0, via: {via}, metric: {metric}}}\n"
        for via, metric in zip((R, R2), metrics, strict=True)
    )
    return policy(*rules, **more).replace(FIRST, routes)


def by_second(wall, **more):
    return Talk(wall, far="narrow", seen_as=N2, **more)


def test_sessions_keep_their_uplink_when_the_best_route_changes(wall, action):
    wall.commit(two_uplinks(action=action))
    old = Talk(wall).open()
    wall.commit(two_uplinks(metrics=(20, 0), action=action))
    new = by_second(wall).open()
    old.exchange_data()
    wall.commit(two_uplinks(action=action))
    new.exchange_data()
    Talk(wall).open()


def test_a_session_from_before_the_second_uplink_keeps_the_first(wall):
    talk = Talk(wall).open()
    wall.commit(two_uplinks(metrics=(20, 0)))
    talk.exchange_data()


def test_a_session_ends_with_its_uplinks_route(wall):
    wall.commit(two_uplinks(metrics=(20, 0)))
    talk = by_second(wall).open()
    wall.commit(policy())
    wall.drops("no_session", "lan", talk.from_client(tcp("PA", 1001, 5001)))


def test_a_session_without_nat_follows_the_routes(wall):
    wall.commit(two_uplinks(nat=()))
    talk = Talk(wall, seen_as=None).open()
    wall.commit(two_uplinks(nat=(), metrics=(20, 0)))
    talk.far = "narrow"
    talk.exchange_data()


def test_equal_routes_share_the_sessions_and_keep_a_socket_on_one(wall):
    wall.commit(two_uplinks(metrics=(0, 0)))
    ways = {}
    for port in range(5000, 5040):
        for server in (S, "198.51.100.11"):
            wall.send("lan", IP(src=C, dst=server) / UDP(sport=port, dport=9))
            [(name, frame)] = wall.collect(1)
            ways.setdefault(port, set()).add((name, IP(frame[14:]).src))
    shares = [list(ways.values()).count({way}) for way in (("wan", N), ("narrow", N2))]
    assert sum(shares) == 40
    assert min(shares) >= 10


def test_a_rule_chooses_the_uplink_even_on_the_slow_path(wall, action):
    rule = f"{{service: udp/443, via: narrow, action: {action}}}"
    wall.commit(two_uplinks(rule))
    talk = by_second(wall).exchange_datagrams()
    talk.client_says(UDP() / b"options", options=[IPOption_NOP()] * 4)
    wall.send("lan", talk.from_client(UDP() / bytes(1300), flags="DF"))
    assert wall.receive("lan")[ICMP].nexthopmtu == 1280
    Talk(wall, port=444).exchange_datagrams()


@pytest.mark.parametrize(("uplink", "address"), [("wan", N), ("narrow", N2)])
def test_a_published_server_answers_by_the_uplink_that_was_dialled(wall, action, uplink, address):
    forward = f"{{destination: [{N}, {N2}], service: tcp/80, forward_to: {C}}}"
    rules = f"{{destination: {C}, action: {action}}}"
    wall.commit(two_uplinks(rules, nat=(forward, MASQUERADE)))
    talk = Talk(wall, S, C, 80, near=uplink, far="lan", seen_as=None, dialled=(address, 80)).open()
    wall.commit(two_uplinks(rules, nat=(forward, MASQUERADE), metrics=(20, 0)))
    talk.exchange_data()


def test_a_reject_goes_back_by_the_uplink_that_it_answers(wall):
    wall.commit(two_uplinks("{from: outside, action: reject}"))
    wall.send("narrow", IP(src=S, dst=C) / tcp("S"))
    assert wall.receive("narrow").payload.flags == "RA"


def test_each_uplink_uses_its_own_part_of_a_pool(wall):
    nat = (f"{{to: outside, pool: [{MAPPED}, 203.0.113.50]}}",)
    wall.commit(two_uplinks(nat=nat))
    for client in (C, "10.0.0.3"):
        Talk(wall, client, seen_as=MAPPED).exchange_datagrams()
    wall.commit(two_uplinks(nat=nat, metrics=(20, 0)))
    for client in (C, "10.0.0.3"):
        Talk(wall, client, far="narrow", seen_as="203.0.113.50").exchange_datagrams()


def test_a_mapped_host_prefers_its_own_uplink_and_is_masqueraded_on_another(wall):
    nat = (f"{{one_to_one: {{inside: {C}, outside: {MAPPED}}}}}", MASQUERADE)
    rule = "{service: udp/444, via: narrow, action: allow}"
    wall.commit(two_uplinks(rule, nat=nat, metrics=(20, 0)))
    Talk(wall, seen_as=MAPPED).exchange_datagrams()
    by_second(wall, port=444).exchange_datagrams()


def test_a_session_with_no_address_for_its_uplink_is_dropped_by_name(wall):
    wall.commit(two_uplinks(nat=(f"{{to: outside, pool: {MAPPED}}}",)))
    wall.drops("nat_uplink", "lan", IP(src=C, dst=R2) / UDP())
