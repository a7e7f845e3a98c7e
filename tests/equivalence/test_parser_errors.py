"""A TCP parser error ends a session in fanwall as it does in one Suricata."""

from dataclasses import replace

from tests.equivalence import compare
from tests.support.traffic import CLIENT, Connection

RULE = 'alert tcp-pkt any any -> any any (msg:"marked"; content:"MARK"; sid:1;)'
BAD_CHUNK = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n\r\n"


def test_only_the_packets_behind_a_parser_error_may_add_alerts(tmp_path):
    tcp = Connection(("10.0.0.2", 40000), ("198.51.100.7", 80)).open()
    tcp.send(CLIENT, b"GET /MARK HTTP/1.1\r\nHost: a\r\n\r\n").send(CLIENT, BAD_CHUNK)
    frames = tcp.send(CLIENT, b"MARK").close().frames
    rules = tmp_path / "mark.rules"
    rules.write_text(RULE)
    expected = compare.one_suricata(frames, [rules], tmp_path / "one")
    found, _ = compare.fanwall(frames, [rules], tmp_path / "fanwall", servers=2)

    compare.assert_same(frames, expected, found)
    assert (expected.alerts.total(), expected.in_flight.total()) == (1, 2)
    one_too_many = replace(found, alerts=expected.in_flight + expected.alerts)
    assert [line[:9] for line in compare.differences(frames, expected, one_too_many)] == [
        "added 1 x"
    ]
