"""What an alert says of its session, and the filters of `fanwall alerts`."""

import json
import os
import signal
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.l2 import Dot1Q, Ether

from fanwall.api import stream
from fanwall.policy import parse_policy
from fanwall_controller.telemetry.alert_filter import AlertFilter
from fanwall_controller.telemetry.alert_sessions import AlertSessions
from fanwall_controller.telemetry.alert_view import alert_line
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, MASQUERADE, S6, C, D, N, S, Talk, policy, tcp

FORWARD = f'{{destination: {N}, service: tcp/8443, forward_to: "{D}:443"}}'
POLICY = policy(
    f"{{name: publish, destination: {D}, action: inspect, profile: web}}",
    nat=[MASQUERADE, FORWARD],
    action="inspect",
    more="profiles: {web: {}}",
)


def raising(wall, send):
    """The first alert after that."""
    before = wall.call("alerts", last=1)
    send()
    return wait_until(lambda: (now := wall.call("alerts", last=1)) != before and now)[0]


def noted(wall, talk):
    talk.open()
    return raising(wall, lambda: talk.client_says(tcp("PA", 1001, 5001) / b"NOTED"))


def words(alert):
    _destination, *found, last = alert_line(alert).split(" -> ")[1].split()
    assert last == alert["community_id"]
    return found


def test_an_alert_has_its_zones_rule_profile_and_nat_addresses(wall):
    wall.commit(POLICY)
    out = Talk(wall)
    alert = noted(wall, out)
    snat = f"snat={C}:{out.client_port}>{N}:{out.seen_port}"
    assert words(alert) == ["inside>outside", "rule=outbound", snat]
    assert [alert["fanwall"]["id"]] == [session["id"] for session in wall.sessions()]
    log = wall.firewall.logs / "eve.json"
    wait_until(lambda: alert in map(json.loads, log.read_bytes().split(b"\n")[:-1]))
    reply = raising(wall, lambda: out.server_says(tcp("PA", 5001, 1006) / b"NOTED"))
    assert (reply["src_ip"], words(reply)) == (S, words(alert))

    published, dnat = ["rule=publish", "profile=web"], f"dnat={N}:8443>{D}:443"
    inbound = Talk(wall, S, D, near="wan", far="lan", seen_as=None, dialled=(N, 8443))
    assert words(noted(wall, inbound)) == ["outside>inside", *published, dnat]
    hairpin = Talk(wall, C, D, far="lan", dialled=(N, 8443))
    found = words(noted(wall, hairpin))
    snat = f"snat={C}:{hairpin.client_port}>{N}:{hairpin.seen_port}"
    assert found == ["inside>inside", *published, snat, dnat]
    assert words(noted(wall, Talk(wall, C6, S6, seen_as=None))) == [
        "inside>outside",
        "rule=outbound",
    ]

    ping = IP(src=C, dst=S) / ICMP(id=7) / b"FORBIDDEN"
    found = words(raising(wall, lambda: wall.send("lan", ping)))
    assert found == ["inside>outside", "rule=outbound", f"snat={C}>{N}"]
    tagged = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / Dot1Q(vlan=7)
    tagged /= IP(src=C, dst=D) / UDP(sport=9, dport=9) / b"FORBIDDEN"
    assert words(raising(wall, lambda: wall.send("left", bytes(tagged)))) == [
        "left>right",
        *published,
    ]


def test_an_alert_that_comes_after_its_session_has_ended_still_names_it(wall):
    wall.commit(POLICY)
    talk = Talk(wall).open()
    server = wall.firewall.servers["ids1"]

    def say_and_end():
        os.kill(server.pid, signal.SIGSTOP)  # it sends the alerts; its agent and Suricata go on
        try:
            talk.client_says(tcp("PA", 1001, 5001) / b"NOTED")
            assert wall.call("sessions", kill=True)
        finally:
            os.kill(server.pid, signal.SIGCONT)

    assert raising(wall, say_and_end)["fanwall"]["rule"] == "outbound"


def test_filters_choose_among_past_alerts_and_new_ones(wall, fanwall):
    wall.commit(POLICY)
    out = noted(wall, Talk(wall))
    inbound = Talk(wall, S, D, near="wan", far="lan", seen_as=None, dialled=(N, 8443))
    published = noted(wall, inbound)
    datagram = Talk(wall, client="10.0.10.2", port=53).from_client(UDP() / b"FORBIDDEN")
    dropped = raising(wall, lambda: wall.send("ten", datagram))

    def chosen(*filters):
        lines = fanwall("alerts", "--json", "--since", out["timestamp"], *filters)
        return list(map(json.loads, lines.splitlines()))

    everything = chosen()
    assert everything[:2] == [out, published] and dropped in (blocked := everything[2:])
    assert chosen("--address", f"{N}:8443") == chosen("--port", 8443) == [published]
    assert chosen("--rule", "publish") == chosen("--profile", "web") == [published]
    assert chosen("--address", C) == chosen("--community-id", out["community_id"]) == [out]
    assert chosen("--sid", 2) == chosen("--signature", "NOTE") == [out, published]
    assert chosen("--action", "blocked") == chosen("--protocol", "udp") == blocked
    assert chosen("--action", "allowed", "--last", 1) == [published]
    assert chosen("--zone", "inside", "--server", "ids1", "--severity", 3) == everything
    assert chosen("--zone", "lab") == chosen("--severity", 2) == []
    assert out["community_id"] in fanwall("alerts", "--since", "1h")
    assert "is not a date" in fanwall.failure("alerts", "--since", "08:00")
    assert fanwall("alerts", "--since", "2999-01-01") == ""
    assert '"outbound"' in fanwall.failure("alerts", "--rule", "outbond")

    where = {"rule": "publish"}
    pages = stream("alerts", socket=wall.firewall.control_socket, last=1, follow=True, where=where)
    with closing(pages):
        assert json.loads(next(pages)) == [published]
        noted(wall, Talk(wall))
        later = noted(wall, replace(inbound, client_port=inbound.client_port + 9000))
        assert next(filter(None, map(json.loads, pages))) == [later]


VALUES = st.recursive(
    st.sampled_from([None, 1, -1, 1e999, 70000, "TCP", "ICMP", "x", C, C6]),
    lambda inner: st.lists(inner, max_size=3),
)
KEYS = ("src_ip", "dest_ip", "src_port", "dest_port", "proto", "vlan", "timestamp", "tunnel")
PARSED = parse_policy(POLICY)


@given(st.dictionaries(st.sampled_from(KEYS), VALUES))
def test_an_alert_with_odd_fields_has_no_session_and_matches_nothing(odd):
    alert = {"src_ip": C, "dest_ip": S, "proto": "TCP", "alert": {}, "host": "ids1"} | odd
    assert AlertSessions(SimpleNamespace(find={}.get)).find(alert, PARSED) is None
    assert not any(test(alert) for test in AlertFilter(address=D, since=1).tests(PARSED))
