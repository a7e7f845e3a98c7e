"""`fanwall replay` holds sessions to their profiles."""

import json

from fanwall_replay.run import replay, settings_for
from tests.support.traffic import CLIENT, Connection, read_frames, write_capture

POLICY = """
interfaces:
  a: {port: 1, zone: a, wire_to: b}
  b: {port: 2, zone: b, wire_to: a}
profiles: {trial: {block_domains: {file: hosts}, signatures: alert}}
rules: [{action: inspect, profile: trial}]
inspection: {servers: {ids1: {port: 11}}}
"""


def test_a_refusal_is_an_alert_and_a_trial_drops_nothing_else(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(POLICY)
    (tmp_path / "hosts").write_text("0.0.0.0 games.example\n")
    (rules := tmp_path / "rules").write_text(
        'drop http any any -> any any (msg:"harm"; http.uri; content:"harm"; sid:1;)'
    )
    frames = []
    for port, (path, host) in enumerate([("harm", "a.example"), ("", "games.example")], 40000):
        request = f"GET /{path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()
        talk = Connection(("10.0.0.2", port), ("192.0.2.2", 80))
        frames += talk.open().send(CLIENT, request).close().frames
    capture, out = write_capture(tmp_path / "in.pcap", frames), tmp_path / "out"
    replay(settings_for(policy, [rules]), capture, out)

    forwarded = b"".join(read_frames(out / "forwarded.pcap"))
    assert b"/harm" in forwarded and b"games" not in forwarded
    events = map(json.loads, (out / "eve.json").read_text().splitlines())
    alerts = [each["alert"] for each in events if "alert" in each]
    assert {(alert["signature"], alert["action"]) for alert in alerts} == {
        ("harm", "allowed"),
        ("profile trial refuses the domain games.example", "blocked"),
    }
