"""`fanwall signatures audit` on the prefilter."""

import json

from tests.inspect.offline import Session
from tests.inspect.test_ruleset import audit
from tests.support.traffic import write_capture

RULES = """
alert tcp any any -> any any (msg:"evil"; content:"evil"; sid:1;)
alert tcp any any -> any any (content:"key="; base64_decode:relative; base64_data; content:"x"; sid:2;)
alert tcp any any -> any any (content:"lead"; byte_test:1,=,010,0; sid:3;)
alert tcp any any -> any 23 (flow:established; sid:4;)
alert ftp any any -> any any (content:"SITE"; sid:5;)
"""  # noqa: E501


def test_it_names_what_the_prefilter_leaves_out_and_counts_a_capture(tmp_path):
    (tmp_path / "local.rules").write_text(RULES)
    packets = []
    for number, port in enumerate((5201, 23)):
        session = Session(number, packets, "10.0.0.1", "192.0.2.1", port)
        session.open()
        for data in [b"." * 1000] * 2 + [b"fine"] * 20 + [b"evil"] * 3:
            session.tcp(1, data)
        session.tcp(0, b"")
    capture = write_capture(tmp_path / "site.pcap", [packet.frame for packet in packets])
    arguments = ("--capture", capture, "--set", "stream.reassembly.depth=1500")

    report = json.loads(audit(tmp_path / "local.rules", *arguments, "--json").stdout)
    text = audit(tmp_path / "local.rules", *arguments).stdout

    assert {each["sid"]: each["why"] for each in report["widened"]} == {
        "2": "takes this to match: base64_decode",
        "3": "takes this to match: byte_test:1,=,010,0",
    }
    assert ([each["sid"] for each in report["stop"]], report["ftp"]) == (["4"], 1)
    assert report["capture"]["ways"] == {
        "head": 3,
        "home": 27,
        "unusual": 4,
        "suspect": 3,
        "cleared": 20,
        "encrypted": 0,
        "empty": 1,
    }
    assert "37 of 58 packets (63.8%) would reach Suricata" in text
    assert "sid 1 evil\n    makes 3 suspects" in text


def test_a_file_that_is_no_capture_is_refused_by_name(tmp_path):
    (tmp_path / "local.rules").write_text(RULES)

    result = audit(tmp_path / "local.rules", "--capture", tmp_path / "local.rules")

    assert result.returncode == 1
    assert "local.rules: cannot read it as pcap or pcapng" in result.stderr
