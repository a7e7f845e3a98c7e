"""Commits, rollbacks and block lists, on a firewall that is carrying traffic."""

import pytest
from scapy.layers.inet import UDP

from fanwall.errors import FanwallError
from fanwall.policy.block_list import parse_block
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, D, N, S, Talk, policy, tcp
from tests.controller.test_nat_cases import INBOUND, forward
from tests.controller.test_tcp_cases import wait_for_alert

DENY_HTTPS = "{name: no-https, service: tcp/443, action: deny}"


def block(wall, operation, text):
    version, run = parse_block(text)
    return wall.call(f"block_{operation}", **{f"v{version}": [run]})


def test_a_dry_run_shows_the_change_and_makes_none(wall):
    talk = Talk(wall).open()
    report = wall.commit(policy(DENY_HTTPS), dry_run=True)
    assert "+rules: [{name: no-https" in report["difference"]
    assert report["sessions_ended"] == 1
    talk.exchange_data()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (policy("{from: insid, action: deny}"), r'policy.yaml:\d+: unknown zone "insid"'),
        (policy(DENY_HTTPS, more="block_lists: absent.txt"), "absent.txt.*cannot read"),
        (policy().replace("zone: right", "zone: outside"), "both a wire and a routed interface"),
    ],
    ids=["mistake", "missing-list", "mixed-zone"],
)
def test_a_failed_commit_changes_nothing(wall, text, cause):
    talk, history = Talk(wall).open(), wall.call("history")
    with pytest.raises(FanwallError, match=cause):
        wall.commit(text)
    assert wall.call("history") == history
    talk.exchange_data()


def test_sessions_outlive_a_commit_that_adds_a_zone_and_a_route_ahead_of_theirs(wall):
    talk = Talk(wall).open()
    extra = "interfaces:\n  new: {port: 4, vlan: 40, zone: aaa, addresses: [10.0.40.1/24]}"
    changed = policy().replace("interfaces:", extra)
    wall.commit(changed.replace("routes:", "routes:\n  - {to: 10.9.0.0/16, via: 10.0.40.9}"))
    talk.exchange_data()
    wall.drops("policy", "new", Talk(wall, "10.9.0.1", D).from_client(tcp("S")))


def test_a_session_ends_when_its_route_moves_to_another_zone(wall):
    talk = Talk(wall).exchange_datagrams()
    report = wall.commit(
        policy().replace("routes:", f"routes:\n  - {{to: {S}/32, via: 10.0.20.9}}")
    )
    assert report["sessions_ended"] == 1
    Talk(wall, client_port=talk.client_port, far="twenty", seen_as=None).exchange_datagrams()


def test_a_session_that_is_now_to_be_inspected_is_inspected(wall):
    talk = Talk(wall).open()
    talk.exchange_data()
    wall.commit(policy(action="inspect"))
    talk.exchange_data(1005, 5005)
    wall.send("lan", talk.from_client(tcp("PA", 1009, 5009) / b"FORBIDDEN"))
    assert wait_for_alert(wall, talk, 1)["alert"]["action"] == "blocked"


def test_rollback_and_history(wall):
    start = wall.call("status")["revision"]
    wall.commit(policy(DENY_HTTPS))
    wall.drops("policy", "lan", Talk(wall).from_client(tcp("S")))
    wall.call("rollback")
    Talk(wall).open()
    assert [(each["revision"], each["cause"]) for each in wall.call("history")[:2]] == [
        (start + 2, "rollback"),
        (start + 1, "commit"),
    ]
    assert wall.call("history", revision=start + 1)[0]["text"] == policy(DENY_HTTPS)


def test_an_unconfirmed_commit_undoes_itself_and_a_confirmed_one_stays(wall):
    wall.commit(policy(DENY_HTTPS), confirm=0.5)
    wait_until(lambda: wall.call("history")[0]["cause"] == "unconfirmed")
    wait_until(lambda: not wall.call("status")["confirm_by"])
    Talk(wall).open()
    wall.commit(policy(DENY_HTTPS), confirm=3600)
    wall.call("confirm")
    assert wall.call("status")["confirm_by"] is None
    wall.drops("policy", "lan", Talk(wall).from_client(tcp("S")))


def test_a_rule_keeps_its_hits_across_commits(wall):
    before = wall.call("status")["rules"]["no-telnet"]
    for rules in ((), (DENY_HTTPS,), ()):
        wall.commit(policy(*rules))
        wall.drops("policy", "lan", Talk(wall, port=23).from_client(tcp("S")))
    assert wall.call("status")["rules"]["no-telnet"] == before + 3


def test_a_schedule_that_has_ended_no_longer_applies(wall):
    rule = "{service: tcp/443, action: deny, schedule: when}"
    wall.commit(policy(rule, more="schedules: {when: {end: 2001-01-01}}"))
    Talk(wall).open()
    wall.commit(policy(rule, more="schedules: {when: {start: 2001-01-01}}"))
    assert wall.sessions() == []


@pytest.mark.parametrize(
    ("place", "network"),
    [({}, "198.51.100.0/24"), ({"client": C6, "server": S6, "seen_as": None}, S6)],
)
def test_a_block_cuts_live_sessions_both_ways(wall, place, network):
    talk, spared = Talk(wall, **place).open(), Talk(wall, server="192.0.2.77").open()
    assert block(wall, "add", network)["sessions_ended"] == 1
    wall.drops("block_list", "lan", talk.from_client(tcp("A", 1001, 5001)))
    wall.drops("block_list", "wan", talk.from_server(tcp("A", 5001, 1001)))
    spared.exchange_data()
    block(wall, "remove", network)
    Talk(wall, **place).open()


def test_a_blocked_server_is_not_reached_through_its_port_forward(wall):
    wall.commit(policy(INBOUND, nat=[forward("udp/53", D)]))
    block(wall, "add", D)
    wall.drops("block_list", "wan", Talk(wall, S, N, 53).from_client(UDP()))
    block(wall, "remove", D)


def test_part_of_a_block_can_be_lifted(wall):
    block(wall, "add", "198.51.100.8-198.51.100.11")
    block(wall, "remove", S)
    assert wall.call("block_list")["networks"] == ["198.51.100.8/31", "198.51.100.11/32"]
    Talk(wall).open()
    block(wall, "remove", "198.51.100.0/24")
    with pytest.raises(FanwallError, match="none of those addresses is blocked"):
        block(wall, "remove", S)


def test_list_files_are_read_again_without_a_commit(wall, tmp_path):
    listing = tmp_path / "bad.txt"
    listing.write_bytes(b"\xef\xbb\xbf# feed\r\n203.0.113.9\r\n")
    wall.commit(policy(more=f"block_lists: {listing}"))
    talk = Talk(wall).open()
    listing.write_text(f"{S}\n")
    assert wall.call("block_reload") == {"blocked": 1, "sessions_ended": 1}
    wall.drops("block_list", "lan", talk.from_client(tcp("S")))
    with pytest.raises(FanwallError, match=r"blocked by a list file .*bad\.txt"):
        block(wall, "remove", S)


def test_more_blocks_than_the_switch_holds_are_refused_whole(wall):
    with pytest.raises(FanwallError, match="has room for"):
        wall.call("block_add", v4=[(n, n) for n in range(1 << 24, (1 << 24) + 200_000, 2)])
    assert wall.call("block_list")["networks"] == []


def test_monitor_forwards_what_inspect_would_block_and_still_alerts(wall):
    wall.commit(policy(action="monitor"))
    talk = Talk(wall).open()
    talk.client_says(tcp("PA", 1001, 5001) / b"FORBIDDEN")
    wait_for_alert(wall, talk, 1)
    talk.exchange_data(client_seq=1010)
    talk.close(1014, 5005)


def test_a_session_goes_express_after_its_rules_bytes(wall):
    wall.commit(policy(action="inspect, express_after: 10000"))
    small, large = Talk(wall).open(), Talk(wall).open()
    with wall.counting("handed_over"):
        for seq in (1001, 7001):
            large.client_says(tcp("A", seq, 5001) / bytes(6000))
    wall.commit(policy(DENY_HTTPS.replace("443", "444"), action="inspect, express_after: 10000"))
    large.client_says(tcp("PA", 13001, 5001) / b"FORBIDDEN")
    wall.send("lan", small.from_client(tcp("PA", 1001, 5001) / b"FORBIDDEN"))
    wait_for_alert(wall, small, 1)
