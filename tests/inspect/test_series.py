"""What fanwall assumes of the installed Suricata, whichever series that is."""

import random
import re
import subprocess
from types import SimpleNamespace

import pytest

from fanwall.errors import FanwallError
from fanwall.system import Account
from fanwall_inspect.rules import keywords
from fanwall_inspect.suricata import program, roles
from fanwall_inspect.suricata.encryption import ssh_ends_reassembly
from fanwall_inspect.suricata.program import UNMET_REQUIREMENT, series, suricata
from fanwall_inspect.suricata.settings import read_settings
from tests.equivalence import protocols
from tests.inspect.offline import Session, load, matches
from tests.support.traffic import write_capture

needs_8 = pytest.mark.skipif(series() < 8, reason="Suricata 7 has no such thing")


def ask(*arguments):
    return subprocess.check_output([suricata()[0], *arguments], text=True)


def test_every_keyword_that_suricata_lists_is_classified():
    listed = set(re.findall(r"^- (\S+)", ask("--list-keywords"), re.MULTILINE))

    assert "content" in listed
    assert listed - keywords.KNOWN == set()


@pytest.mark.parametrize(
    ("version", "accepted"),
    [
        *((version, True) for version in ("7.0.10", "8.0.8", "8.0.10-dev", "8.1.0")),
        *((version, False) for version in ("6.0.20", "8.0.7", "9.0.0", "none")),
    ],
)
def test_only_a_release_whose_behaviour_is_known_is_run(tmp_path, monkeypatch, version, accepted):
    (stand_in := tmp_path / "suricata").write_text(f"#!/bin/sh\necho Suricata version {version}\n")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    if accepted:
        assert program.suricata.__wrapped__() == (str(stand_in), version)
    else:
        with pytest.raises(FanwallError, match=r"install 8\.0\.8 or a later Suricata 8"):
            program.suricata.__wrapped__()


def test_a_rule_for_the_other_series_is_skipped_by_name(tmp_path):
    ruleset = load(
        tmp_path,
        'alert tcp any any -> any any (requires:version >= 7 < 8; content:"evil"; sid:7;)',
        "alert tcp any any -> any any (requires:version >= 8; entropy:value >7; sid:8;)",
    )
    ruleset = ruleset.checked(ruleset.rules, Account.unprivileged())

    assert [rule.sid for rule in ruleset.rules] == [str(series())]
    assert [rejection.cause for rejection in ruleset.rejected] == [UNMET_REQUIREMENT]


def test_ssh_has_a_head_after_its_key_exchange_only_where_fanwall_expects_one(tmp_path):
    rules = [
        'alert tcp any any -> any any (pcre:"/ONE-TWO/"; sid:1;)',
        'alert tcp any any -> any any (content:"SSH-2.0"; sid:2;)',
    ]
    packets = []
    session = Session(0, packets, "10.0.0.1", "192.0.2.1", 22)
    session.open()
    story = SimpleNamespace(rng=random.Random(1), bulk=lambda share=1: b"." * 99)
    for side, data in [*protocols.ssh(story), (0, b"ONE-"), (0, b"TWO")]:
        session.tcp(side, data)
        session.tcp(1 - side, b"")
    capture = write_capture(tmp_path / "ssh.pcap", [packet.frame for packet in packets])

    found, _ = matches(
        tmp_path / "home", roles.home_settings(read_settings(None)), rules, {}, capture
    )

    assert set().union(*found.values()) == ({2} if ssh_ends_reassembly() else {1, 2})


def test_firewall_mode_is_refused(tmp_path):
    with pytest.raises(FanwallError, match=r"firewall\.enabled is on.*turn it off"):
        load(tmp_path, "alert ip any any -> any any (sid:1;)", settings=["firewall.enabled=yes"])


@needs_8
def test_a_transforms_script_is_found_beside_its_rule(tmp_path):
    (tmp_path / "same.lua").write_text("function transform(input, args) return input, #input end")
    text = 'alert http any any -> any any (http.uri; luaxform:same.lua, 1; content:"a"; sid:1;)'
    ruleset = load(tmp_path, text)

    assert ruleset.checked(ruleset.rules, Account.unprivileged()).rejected == []
