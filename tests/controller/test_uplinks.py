"""Which of two uplinks a session leaves by, and with which address."""

import pytest
from scapy.layers.inet import ICMP, IP, UDP, IPOption_NOP

from fanwall_lab.waiting import wait_until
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


def test_a_withdrawn_uplink_keeps_each_connection_whose_syn_was_answered(wall):
    wall.commit(two_uplinks())
    answered, unanswered = Talk(wall), Talk(wall)
    for talk in (answered, unanswered):
        talk.client_says(tcp("S", 1000))
    answered.server_says(tcp("SA", 5000, 1001))
    with wall.counting("ended_no_route"):
        wall.commit(two_uplinks().replace("metric: 0}", f"metric: 0, probe: {R}}}"))  # it fails
    wall.commit(two_uplinks())
    wall.call("sync")
    wall.drain()
    answered.client_says(tcp("A", 1001, 5001))
    answered.exchange_data()
    wall.drops("no_session", "lan", unanswered.from_client(tcp("A", 1001, 5001)))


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


def test_a_mapped_host_takes_a_longer_route_by_a_link_that_is_no_uplink(wall):
    text = policy(nat=(f"{{one_to_one: {{inside: {C}, outside: {MAPPED}}}}}", MASQUERADE))
    wall.commit(text.replace(FIRST, f"{FIRST}  - {{to: 198.51.100.0/24, via: {R2}}}\n"))
    Talk(wall, far="narrow", seen_as=MAPPED).exchange_datagrams()


def test_replies_leave_by_a_standby_uplink_in_a_zone_of_its_own(wall):
    forward = f"{{destination: [{N}, {N2}], service: tcp/80, forward_to: {C}}}"
    zones = "zones: {spare: {check_source: false}}\n"
    text = two_uplinks(f"{{destination: {C}, action: allow}}", nat=(forward,), more=zones)
    text = text.replace("port: 3, zone: outside", "port: 3, zone: spare")
    wall.commit(text)
    talk = Talk(wall, S, C, 80, near="narrow", far="lan", seen_as=None, dialled=(N2, 80)).open()
    wall.commit(text.replace("metric: 20", "metric: 30"))
    talk.exchange_data()


def test_errors_about_a_published_server_go_back_by_the_uplink_that_was_dialled(wall):
    forward = f"{{destination: {N2}, service: udp/80, forward_to: {C}}}"
    wall.commit(two_uplinks(f"{{destination: {C}, action: allow}}", nat=(forward, MASQUERADE)))
    talk = Talk(wall, S, C, 80, near="narrow", far="lan", seen_as=None, dialled=(N2, 80))
    for _ in ("without a session", "with one"):
        wall.send("narrow", talk.from_client(UDP(), ttl=1))
        error = wall.receive("narrow")
        assert (error.src, error[ICMP].type, error[ICMP].payload.dst) == (N2, 11, N2)
        sent = talk.client_says(UDP() / b"ping")
    wall.send("lan", IP(src=C, dst=S) / ICMP(type=3, code=3) / bytes(sent))
    assert wall.receive("narrow").src == N2


def data_connection(wall, **way):
    """A passive FTP transfer."""
    control = Talk(wall, port=21, **way).open()
    control.client_says(tcp("PA", 1001, 5001) / b"EPSV\r\n")
    control.server_says(tcp("PA", 5001, 1007) / b"229 ok (|||5000|)\r\n")
    return Talk(wall, port=5000, **way).open()


FTP = "{service: ftp, action: allow}"


def test_a_data_connection_from_before_the_second_uplink_keeps_the_first(wall):
    wall.commit(policy(FTP).replace("port: 3, zone: outside", "port: 3, zone: lab"))
    data = data_connection(wall)
    wall.commit(two_uplinks(FTP, metrics=(20, 0)))
    data.exchange_data()


def test_a_data_connection_keeps_its_uplink_and_ends_with_its_route(wall):
    wall.commit(two_uplinks(FTP, metrics=(20, 0)))
    data = data_connection(wall, far="narrow", seen_as=N2)
    wall.commit(two_uplinks(FTP))
    data.exchange_data()
    wall.commit(policy(FTP))
    assert wall.sessions() == []


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
def test_what_is_not_translated_returns_to_its_uplink_when_that_is_back(wall, restarts):
    inbound = "{from: outside, service: [ftp, tcp/443], action: allow}"
    text = two_uplinks(inbound, FTP, nat=())
    wall.commit(text)
    way = {"client": S, "server": C, "near": "wan", "far": "lan", "seen_as": None}
    served = Talk(wall, **way).open(), data_connection(wall, **way)
    fetching = data_connection(wall, seen_as=None)

    def await_withdrawal():
        wait_until(lambda: "does not answer its probe" in str(wall.call("status")))
        wall.call("sync")
        wall.drain()

    wall.commit(text.replace("metric: 0}", f"metric: 0, probe: {R}}}"))  # it fails
    await_withdrawal()
    if restarts:
        wall.firewall.start_controller()
        wall.firewall.wait_ready()
        await_withdrawal()
    wall.commit(text)
    wall.call("sync")
    wall.drain()
    for talk in (*served, fetching):
        talk.exchange_data()


def test_a_data_connection_ends_with_its_address(wall):
    wall.commit(policy(FTP))
    data_connection(wall)
    wall.commit(policy(FTP).replace(f"{N}/24", "192.0.2.2/24"))
    assert wall.sessions() == []
