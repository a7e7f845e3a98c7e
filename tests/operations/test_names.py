"""A session's application, domain and profile, in listings, the log, alerts and metrics."""

import json

from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import UDP

from fanwall_controller.telemetry.describing import escaped
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C, S, Talk, policy, tcp
from tests.operations.test_alert_context import raising
from tests.operations.test_metrics import value

POLICY = policy(
    "{name: plain, service: udp/7, action: allow}",
    "{name: names, service: udp/53, action: inspect, profile: staff}",
    "{name: lenient, service: tcp/81, action: inspect, profile: trial}",
    "{name: harsh, service: tcp/82, action: inspect, profile: strict}",
    action="inspect",
    more="""profiles:
  staff: {block_domains: games.example}
  trial: {signatures: alert}
  strict: {signatures: {drop_severity: 3}}
""",
)


def query(name):
    return UDP() / bytes(DNS(id=1, qd=DNSQR(qname=name)))


def test_names_are_listed_filtered_logged_and_counted(wall, fanwall):
    wall.commit(POLICY)
    before = value(wall, "fanwall_application_sessions_total", application="dns")
    Talk(wall, port=7).exchange_datagrams()
    for name in (b"WWW.example.org", b"notexample.org", b"a [red]<b>.example.org"):
        Talk(wall, port=53).client_says(query(name))
    web = Talk(wall, port=80).open()
    request = b"GET / HTTP/1.1\r\nHost: example.org:80\r\n\r\n"
    web.client_says(tcp("PA", 1001, 5001) / request)
    web.server_says(tcp("A", 5001, 1001 + len(request)))
    wait_until(lambda: sum("domain" in each for each in wall.sessions()) == 4)

    def listed(*filters):
        return [line.split()[-3:] for line in fanwall("sessions", *filters).splitlines()[1:]]

    odd = "a%20%5Bred%5D%3Cb%3E.example.org"
    rows = [["staff", "dns", name] for name in ("www.example.org", "notexample.org", odd)]
    rows.append(["-", "http", "example.org"])
    assert listed() == [["-", "-", "-"], *rows]
    assert listed("--domain", "Example.ORG.") == [rows[0], *rows[2:]]
    assert listed("--profile", "staff") == listed("--application", "dns") == rows[:3]
    assert "DOMAIN" not in fanwall("sessions", "--rule", "plain")
    assert '"tls"' in fanwall.failure("sessions", "--application", "tsl")
    assert '"staff"' in fanwall.failure("sessions", "--profile", "staf")

    assert listed("--kill", "--domain", "example.org", "--application", "dns") == [rows[0], rows[2]]
    assert len(wall.sessions()) == 3
    assert listed("--ended", "--domain", "www.example.org")[-1] == rows[0]
    log = wall.firewall.logs / "eve.json"
    line = wait_until(lambda: [each for each in log.read_text().split("\n")[:-1] if odd in each])
    names = json.loads(line[-1])["fanwall"]
    assert [names[key] for key in ("profile", "application", "domain")] == rows[2]
    assert value(wall, "fanwall_application_sessions_total", application="dns") == before + 2
    assert value(wall, "fanwall_profile_bytes_total", profile="staff") > 0


def test_a_refusal_is_an_alert_and_why_names_its_profile(wall):
    wall.commit(POLICY)
    talk, labels = Talk(wall, port=53), {"profile": "staff", "cause": "domain"}
    before = value(wall, "fanwall_profile_refusals_total", **labels)
    alert = raising(wall, lambda: wall.send("lan", talk.from_client(query(b"a<.games.example"))))
    assert alert["alert"]["signature"] == "profile staff refuses the domain a%3C.games.example"
    assert (alert["alert"]["action"], alert["src_port"]) == ("blocked", talk.client_port)
    assert (alert["fanwall"]["rule"], alert["host"]) == ("names", "ids1")
    assert value(wall, "fanwall_profile_refusals_total", **labels) == before + 1
    report = wall.call("why", protocol="udp", source=C, destination=f"{S}:53")
    assert "Profile staff refused the domain a%3C.games.example." in report["findings"]
    assert report["causes"] == ["domain"]
    wall.drain()


def test_an_alert_has_the_action_that_its_profile_took(wall):
    wall.commit(POLICY)
    lenient, harsh = Talk(wall, port=81).open(), Talk(wall, port=82).open()
    passed = raising(wall, lambda: lenient.client_says(tcp("PA", 1001, 5001) / b"FORBIDDEN"))
    assert (passed["alert"]["action"], passed["fanwall"]["would_drop"]) == ("allowed", True)
    assert wall.call("why", protocol="tcp", source=C, destination=f"{S}:81")["causes"] == []
    packet = harsh.from_client(tcp("PA", 1001, 5001) / b"NOTED")
    assert raising(wall, lambda: wall.send("lan", packet))["alert"]["action"] == "blocked"
    assert not any(b"NOTED" in frame for _, frame in wall.drain())


@given(st.binary())
def test_any_domain_is_shown_as_one_plain_word(domain):
    shown = escaped(domain.decode("ascii", "replace"))
    assert shown.isascii() and all(char.isalnum() or char in ".-_~:%" for char in shown)
