"""The commands that look at a running firewall and change it."""

import json
import pwd
import re
import socket
import struct
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
from scapy.layers.inet import UDP

from fanwall.headers import ENUMS
from fanwall_cli.views.status import status_lines
from fanwall_cli.views.top import Sample, screen
from fanwall_controller.api.callers import Caller
from fanwall_controller.telemetry.drops import MEANINGS
from fanwall_lab.waiting import wait_until
from tests.controller.harness import (
    C6,
    S6,
    SHORT_PORT,
    SHORT_SECONDS,
    C,
    D,
    N,
    R,
    S,
    Talk,
    ip,
    policy,
    tcp,
)
from tests.controller.test_uplinks import two_uplinks
from tests.support.shared import ROOT

PUBLISH = f'{{destination: {N}, service: tcp/80, forward_to: "{D}:8080"}}'
INBOUND = "{name: inbound, from: outside, service: tcp/8080, action: inspect}"


def row(text, first_word):
    return next(line.split() for line in text.splitlines() if line.split()[:1] == [first_word])


def published(wall):
    return Talk(wall, S, D, 8080, near="wan", far="lan", seen_as=None, dialled=(N, 80))


def test_every_reason_for_a_drop_has_a_meaning():
    in_switch = {name.lower() for name, value in ENUMS["reason_t"].items() if value >= 32}
    source = "".join(file.read_text() for file in (ROOT / "controller").rglob("*.py"))
    in_controller = set(re.findall(r'Drop\("(\w+)"', source))
    assert "table_full" in in_controller
    assert (in_switch | in_controller) - set(MEANINGS) == set()


def test_status_shows_servers_and_counts_drops_by_zone_and_hits_by_rule(wall, fanwall):
    before = fanwall.json("status")
    wall.drops("policy", "lan", *[Talk(wall, port=23).from_client(tcp("S"))] * 3)
    text = fanwall("status")
    assert row(text, "ids1")[1] == "live"
    assert row(text, "no-telnet")[1] == str(before["rules"]["no-telnet"] + 3)
    inside = before["zones"]["inside"]["packets"].get("policy", 0) + 3
    assert re.search(rf"^policy +\d+ +inside {inside}\b.* denied by a rule", text, re.MULTILINE)


def test_status_and_top_show_a_helpers_work_and_that_it_is_fenced(wall, fanwall):
    status = fanwall.json("status")
    assert not status["servers"]["ids1"]["fenced"]
    before = Sample(deepcopy(status), [], time=0)
    carried = status["servers"]["ids1"]["carried"] + 40
    status["servers"]["ids1"] |= {"fenced": True, "offloaded": 7, "carried": carried, "carrying": 5}

    def columns(lines):
        text = "\n".join(lines)
        return dict(zip(row(text, "SERVER"), row(text, "ids1"), strict=True))

    shown = columns(status_lines(status))
    assert (shown["STATE"], shown["OFFLOADED"], shown["CARRYING"]) == ("FENCED", "7", "5")
    assert shown["CARRIED"] == f"{carried:,}"
    shown = columns(screen(before, Sample(status, [], time=2), 40))
    assert (shown["STATE"], shown["CARRY/s"], shown["CARRYING"]) == ("FENCED", "20", "5")


def test_commit_shows_the_difference_and_the_sessions_that_it_ends(wall, fanwall, tmp_path):
    talk = Talk(wall).open()
    text = policy("{name: no-https, service: tcp/443, action: deny}")
    (new := tmp_path / "new [b].yaml").write_bytes(b"\xef\xbb\xbf" + text.encode())
    rehearsal = fanwall("commit", new, "--dry-run")
    assert "+rules: [{name: no-https" in rehearsal
    assert re.search(rf"would end 1 session:\n.*\n.* {C}:{talk.client_port} +{S}:443", rehearsal)
    talk.exchange_data()

    first = fanwall.json("history")[0]["revision"]
    assert f"Revision {first + 1} is in force" in fanwall("commit", new, "--confirm", "5m")
    assert "rolls back in" in fanwall("status")
    assert wall.sessions() == []
    fanwall("confirm")
    assert "rolls back in" not in fanwall("status")
    assert fanwall("history", first + 1) == text
    assert "-rules: [{name: no-https" in fanwall("rollback")
    assert row(fanwall("history"), str(first + 2))[3] == "rollback"
    Talk(wall).open()


def test_history_and_the_log_say_who_committed_and_why(wall, fanwall, tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "ada")
    near, far = socket.socketpair()
    with near, far:
        user = Caller.of(near, "ada").name()  # "ada", unless somebody logged in to run this
    (new := tmp_path / "new.yaml").write_text(policy())
    fanwall("commit", new, "-m", comment := "ticket 7\n\x1b[2J'é")
    revision = fanwall.json("rollback", "--comment", "oops")["revision"]
    assert [(each["user"], each["comment"]) for each in fanwall.json("history")[:2]] == [
        *[(user, "oops"), (user, comment)]
    ]
    assert row(fanwall("history"), str(revision - 1))[5:] == [user, "ticket", r"7\n\x1b[2J'é"]

    log = Path(fanwall.json("status")["log"]["path"])
    wait_until(lambda: b'"comment":"oops"}}\n' in log.read_bytes())
    records = [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]]
    commits = [each["fanwall"] for each in records if each["event_type"] == "commit"]
    assert commits[-2] == {
        **{"revision": revision - 1, "cause": "commit", "path": str(new)},
        **{"user": user, "comment": comment},
    }
    assert "shorten it" in fanwall.failure("commit", new, "-m", "x" * 1001)


def test_only_root_is_believed_about_sudo_and_the_login_comes_first(monkeypatch):
    def caller(uid, login):
        monkeypatch.setattr(Path, "read_text", lambda _: str(login))
        connection = SimpleNamespace(getsockopt=lambda *_: struct.pack("iII", 1, uid, 0))
        return Caller.of(connection, "ada").name()

    nobody, no_login = pwd.getpwnam("nobody").pw_uid, 2**32 - 1
    assert caller(0, no_login) == caller(0, 0) == "ada"
    assert caller(nobody, no_login) == caller(0, nobody) == "nobody"
    assert caller(1234567, no_login) == "1234567"


def test_a_block_expires_and_leaves_a_longer_one_inside_it(wall, fanwall, tmp_path):
    assert "expires at" in fanwall("block", "add", "192.0.2.7", "--for", "1h")
    report = fanwall.json("block", "add", S, "192.0.2.6/31", "--for", "1s")
    assert report["warning"].startswith("192.0.2.7/32 is already blocked for longer")
    wait_until(lambda: fanwall.json("status")["blocked"] == 1)
    fanwall("block", "reload")  # waits until the switch has been written to
    Talk(wall).open()
    wall.drops("block_list", "lan", Talk(wall, server="192.0.2.7").from_client(UDP()))
    listed = fanwall("block", "list")
    assert re.fullmatch(r"192\.0\.2\.7/32  # expires in (59m..s|1h00m), at [-\d :]+\n", listed)
    (file := tmp_path / "listed").write_text(listed)
    assert fanwall.json("block", "remove", "--file", file)["blocked"] == 0


def test_commit_warns_of_a_rule_that_can_never_match(fanwall, tmp_path):
    (new := tmp_path / "new.yaml").write_text(policy("{name: nothing, action: deny}"))
    assert "outbound" in " ".join(fanwall.json("commit", new, "--dry-run")["warnings"])


def test_block_takes_addresses_networks_ranges_and_files(wall, fanwall, tmp_path):
    talk = Talk(wall).open()
    (feed := tmp_path / "feed.txt").write_bytes(b"\xef\xbb\xbf# bad\r\n2001:db8:9::/48 ; x\r\n")
    report = fanwall("block", "add", f"{S},", "192.0.2.8-192.0.2.9", "10.9.0.1/16", "--file", feed)
    assert report == "4 networks blocked; 1 session ended.\n"
    wall.drops("block_list", "lan", talk.from_client(tcp("A", 1001, 5001)))
    assert f"{S} is blocked" in fanwall("why", "tcp", C, f"{S}:443")
    listed = fanwall("block", "list")
    assert listed.split() == ["10.9.0.0/16", "192.0.2.8/31", f"{S}/32", "2001:db8:9::/48"]
    feed.write_text(listed)
    assert fanwall.json("block", "remove", "--file", feed)["blocked"] == 0
    Talk(wall).open()


def test_sessions_shows_counters_translation_and_home(wall, fanwall):
    wall.commit(policy(INBOUND, nat=(PUBLISH,)))
    talk = published(wall).open()
    talk.exchange_data()
    (session,) = fanwall.json("sessions")
    assert (session["packets"], session["reply_packets"], session["state"]) == (3, 2, "established")
    assert row(fanwall("sessions"), str(session["id"]))[1:10] == [
        *("tcp", f"{S}:{talk.client_port}", f"{N}:80", f"dst={D}:8080", "outside>inside"),
        *("inbound", "established", "ids1", "3/2"),
    ]


def test_sessions_filters_by_either_side_of_a_translation(wall, fanwall):
    wall.commit(policy(INBOUND, nat=(PUBLISH, "{from: inside, to: outside, masquerade: true}")))
    talks = {
        "out": Talk(wall).open(),
        "in": published(wall).open(),
        "six": Talk(wall, C6, S6, 53, seen_as=None).exchange_datagrams(),
    }
    names = {talk.client_port: name for name, talk in talks.items()}
    for words, expected in {
        f"--source {C}": "out",
        f"--source {N}": "out",
        f"--destination {N}": "in",
        f"--destination {D}:8080": "in",
        f"--destination {D}:80": "",
        f"--address {S}": "in out",
        "--address 10.0.0.0/8": "in out",
        "--address 0.0.0.0/0": "in out",
        f"--address [{S6}]:53": "six",
        "--port 50-100": "in six",
        "--protocol udp": "six",
        "--rule outbound --protocol TCP": "out",
        "--zone guests": "",
        "--server ids1": "in",
        "--path express": "out six",
        "--state opening": "",
    }.items():
        found = sorted(
            names[each["source_port"]] for each in fanwall.json("sessions", *words.split())
        )
        assert found == expected.split(), words


def test_sessions_shows_which_spread(wall, fanwall):
    wall.commit(policy(action="inspect"))
    Talk(wall).open()
    stream = Talk(wall, port=40000)

    def spreading():
        for _ in range(20):
            stream.client_says(UDP() / bytes(range(200)))
        return fanwall.json("sessions", "--path", "spread")

    assert [each["source_port"] for each in wait_until(spreading)] == [stream.client_port]
    assert fanwall("sessions").count("ids1+spread") == 1
    assert "ids1" in fanwall("top", "--once", "--interval", 0.2)


def test_kill_ends_only_what_matches(wall, fanwall):
    doomed, spared = Talk(wall, D).open(), Talk(wall).open()
    assert "add a filter, or --all" in fanwall.failure("sessions", "--kill")
    assert '"" is not' in fanwall.failure("sessions", "--kill", "--source", "")
    assert [each["source"] for each in fanwall.json("sessions", "--kill", "-s", D)] == [D]
    wall.drops("no_session", "lan", doomed.from_client(tcp("A", 1001, 5001)))
    spared.exchange_data()
    ended = fanwall.json("sessions", "--ended", "-s", f"{D}:{doomed.client_port}")
    assert [each["ended"] for each in ended] == ["killed"]


def test_reading_counters_does_not_hide_activity_from_expiry(wall, fanwall):
    talk = Talk(wall, port=SHORT_PORT).exchange_datagrams()

    def outlived_its_timeout():
        talk.server_says(UDP() / b"still here")
        return fanwall.json("sessions")[0]["age"] > SHORT_SECONDS

    wait_until(outlived_its_timeout)


def test_why_tells_a_silent_server_from_a_limit(wall, fanwall):
    wall.commit(policy(more="zones: {inside: {sessions_per_source: 1}}"))
    assert "No try has opened a session" in fanwall("why", "tcp", C, f"{S}:444")
    Talk(wall, port=444).client_says(tcp("S"))
    assert "the server did not answer" in fanwall("why", "tcp", C, f"{S}:444")
    wall.drops("source_sessions", "lan", ip(C, S) / tcp("S", sport=999, dport=80))
    assert "as many sessions as its zone's limits allow" in fanwall("why", "tcp", C, f"{S}:80")
    assert fanwall.json("why", "tcp", C, f"{S}:23")["rule"] == "no-telnet"


def test_why_and_status_follow_the_live_routes(wall, fanwall, tmp_path):
    (feed := tmp_path / "feed.txt").write_text("198.51.100.99\n")
    text = two_uplinks(more=f"block_lists: {feed}")
    wall.commit(text.replace("metric: 0}", "metric: 0, probe: 198.51.100.77}"))
    try:
        wait_until(lambda: fanwall.json("why", "tcp", C, f"{S}:443")["withdrawn"])
        said = fanwall("why", "tcp", C, f"{S}:443")
        assert "-> outside (narrow)" in said
        assert re.search(rf"withdrawn: +0.0.0.0/0 via {R} on wan .*its probe gets no answer", said)
        assert re.search(rf"PROBLEM .*{R}", fanwall("status"))
    finally:
        wall.commit(policy())
        wall.strays()  # the probes


def test_a_session_with_the_stack_is_listed_and_explained(wall, fanwall):
    own = str(wall.policy.interfaces["lan"].addresses[0].ip)
    assert fanwall.json("why", "tcp", C, f"{own}:22")["reason"] == "closed"
    wall.commit(policy("{name: admin, to: self, service: ssh, action: allow}"))
    wall.send("lan", ip(C, own) / tcp("S", sport=999, dport=22))
    assert wall.receive("lan").payload.flags == "RA"
    (session,) = fanwall.json("sessions")
    shown = row(fanwall("sessions"), str(session["id"]))
    assert (shown[5], shown[6], shown[8]) == ("inside>self", "admin", "stack")
    assert "Probably nothing listens" in fanwall("why", "tcp", C, f"{own}:22")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("sessions --rule outbund", 'use "outbound"'),
        ("sessions --zone lan", "see `fanwall status`"),
        ("sessions --server ids9", 'use "ids1"'),
        ("sessions --port http", '"http" is not a port'),
        ("sessions --json --source 10.0.0.256", "not an IP address"),
        ("sessions --community-id 12345", "copy one from `fanwall alerts`"),
        (f"why tcp {C} {S}", "needs a port"),
        (f"why tcp {C} {S}:1 --from insde", 'use "inside"'),
        ("block add", "name an address"),
        ("block add 192.0.2.1 --for 0", "1s or more"),
        ("block add 192.0.2.1 --for 1week", "write 90s"),
        ("block add 0.0.0.0/0", "use a deny rule"),
        ("block add --file missing.txt", "missing.txt: cannot read it"),
        ("block remove 10.1.1.1", "see `fanwall block list`"),
        ("commit missing.yaml", "missing.yaml: cannot read it"),
        ("commit missing.yaml --confirm soon", "write 90s"),
        ("commit missing.yaml --confirm 0", "1s or more"),
        ("confirm", "no commit is waiting"),
        ("rollback 9999", "`fanwall history` lists"),
        ("drain ids2", "there are ids1"),
        ("drain ids1", "start another first"),
    ],
)
def test_a_mistake_gets_its_cause_and_a_fix(fanwall, words, advice):
    assert advice in fanwall.failure(*words.split())


@pytest.mark.parametrize(
    "words", ["status", "sessions --json", "alerts -f", "top", "history", "block list", "shell"]
)
def test_with_no_firewall_running_a_command_says_how_to_start_one(offline, words):
    assert "start one with `fanwall run` or `fanwall lab up`" in offline.failure(*words.split())
