"""What the active member copies of its configuration, between two real controllers."""

import shutil
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from ipaddress import ip_address

import pytest
from scapy.layers.dhcp import BOOTP, DHCP
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from fanwall.errors import FanwallError
from fanwall_lab.waiting import wait_until
from tests.controller.harness import Talk
from tests.pair.harness import MEMBERS, policy
from tests.support import clocks

NO_DNS = "{name: no-dns, service: udp/53, action: deny}"
NO_NTP = "{name: no-ntp, service: udp/123, action: deny}"
X, Y, Z = "198.51.100.1", "198.51.100.3", "198.51.100.5"


def ranges(address):
    return [[int(ip_address(address))] * 2]


def blocked(member):
    return [each.removesuffix("/32") for each in member.call("block_list", files=True)["networks"]]


def text_of(member):
    return member.call("history", revision=member.status()["revision"])[0]["text"]


def problems(member):
    return "\n".join(each["message"] for each in member.status()["problems"])


def in_step(pair):
    pair.wait_settled()
    wait_until(lambda: pair["a"].call("history") == pair["b"].call("history"), 60, "one history")
    pair.wait_settled()
    pair.wall.text = text_of(pair["a"])
    pair.follow().drain()
    return pair[pair.active], pair[pair.standby]


def is_dropped(pair, reason, **talk):
    pair.wall.drops(reason, "lan", Talk(pair.wall, **talk).from_client(UDP() / b"x"))


@contextmanager
def cut(pair, *paths):
    for path in paths:
        pair.cut(path)
    try:
        wait_until(lambda: not any(pair.state(name)["linked"] for name in MEMBERS), 60)
        yield
    finally:
        for path in paths:
            pair.mend(path)


@pytest.fixture
def members(pair):
    """The active one, and the standby."""
    yield pair[pair.active], pair[pair.standby]
    active = pair[pair.active]
    if active.call("block_list")["networks"]:
        active.call("block_remove", v4=[[0, 2**32 - 1]])


def test_commits_blocks_and_lists_hold_after_a_failover(pair, members, tmp_path):
    active, standby = members
    (feed := tmp_path / "feed.txt").write_text(f"{Z}\n")
    (group := tmp_path / "group.txt").write_text("203.0.113.0/24\n")
    more = f"block_lists: [{feed}]\naddresses: {{bad: [{{file: {group}}}]}}\n"
    text = policy(NO_DNS, "{name: no-bad, destination: bad, action: deny}", more=more)
    assert pair.commit(text, comment="né")["warnings"] == []
    assert standby.call("history") == active.call("history")
    assert active.call("block_add", v4=ranges(X))["warning"] is None
    expires = active.call("block_add", v4=ranges(Y), seconds=600)["expires"]
    assert blocked(standby) == [X, Y, Z]
    assert standby.call("block_list")["expires"] == {f"{Y}/32": pytest.approx(expires, abs=30)}
    active.call("block_remove", v4=ranges(Y))

    pair.failover()
    is_dropped(pair, "policy", port=53)
    is_dropped(pair, "policy", server="203.0.113.9")
    is_dropped(pair, "block_list", server=X)
    is_dropped(pair, "block_list", server=Z)
    Talk(pair.wall, server=Y).exchange_datagrams()

    standby.call("rollback")
    assert text_of(active) == text_of(standby) == policy()
    assert blocked(active) == [X]
    assert problems(active) == problems(standby) == ""


def test_the_standby_refuses_changes_and_names_the_active_member(pair, members):
    _, standby = members
    commit = {"path": "/policy.yaml", "text": policy(NO_DNS)}
    advice = f"run this on the active member, {pair.active} at {MEMBERS[pair.active]}"
    for operation, arguments in {
        "commit": commit,
        "rollback": {},
        "confirm": {},
        "reload_signatures": {},
        "block_add": {"v4": ranges(X)},
        "block_remove": {"v4": ranges(X)},
        "block_reload": {},
        "sessions": {"kill": True},
    }.items():
        with pytest.raises(FanwallError, match=advice):
            standby.call(operation, **arguments)
    assert "no-dns" in standby.call("commit", **commit, dry_run=True)["difference"]


def test_a_commit_can_be_confirmed_on_the_other_member(pair, members):
    active, standby = members
    due = pair.commit(policy(NO_DNS), confirm=600)["confirm_by"]
    assert standby.status()["confirm_by"] == pytest.approx(due, abs=30)
    pair.failover().call("confirm")
    assert active.status()["confirm_by"] is standby.status()["confirm_by"] is None


@pytest.mark.long
def test_an_unconfirmed_commit_is_rolled_back_by_the_member_that_takes_over(pair, members):
    _, standby = members
    pair.commit(policy(NO_DNS), confirm=3)
    pair.kill(pair.active)
    wait_until(lambda: standby.status()["confirm_by"] is None, 60)
    assert (standby.call("history")[0]["cause"], text_of(standby)) == ("unconfirmed", policy())


@pytest.mark.long
def test_a_standby_with_no_link_does_not_undo_a_confirmed_commit(pair, members):
    active, standby = members
    pair.commit(policy(NO_DNS), confirm=4)
    pair.cut("link")
    try:
        assert "does not have this change yet" in active.call("confirm")["warnings"][0]
        wait_until(lambda: standby.status()["confirm_by"] < time.time() - 1, 60)
    finally:
        pair.mend("link")
    in_step(pair)
    assert (text_of(standby), standby.status()["confirm_by"]) == (policy(NO_DNS), None)


@pytest.mark.long
def test_a_restarted_member_catches_up_whatever_its_own_file_says(pair, members):
    active, standby = members
    name, file = pair.standby, standby.settings.policy_file
    active.call("block_add", v4=ranges(X))
    pair.kill(name, controller_only=True)
    wait_until(lambda: not pair.state(pair.active)["linked"])
    assert "there is no link" in pair.commit(policy(NO_DNS))["warnings"][0]
    active.call("block_remove", v4=ranges(X))
    active.call("block_add", v4=ranges(Y))
    history = active.call("history")
    file.write_text(policy(NO_NTP) + "# edited\n")
    try:
        pair.start(name)
    finally:
        file.write_text(policy())
    in_step(pair)
    assert (standby.call("history"), blocked(standby)) == (history, [Y])


@pytest.mark.long
def test_a_stale_member_that_starts_alone_takes_what_it_missed(pair, members):
    active, standby = members
    first, second = pair.active, pair.standby
    active.call("block_add", v4=ranges(X))
    pair.kill(second)
    pair.commit(policy(NO_DNS))
    active.call("block_remove", v4=ranges(X))
    active.call("block_add", v4=ranges(Y))
    history = active.call("history")
    pair.kill(first)
    standby.settings.policy_file.touch()
    pair.start(second)
    assert pair.active == second
    standby.call("block_add", v4=ranges(Z))
    pair.start(first)
    assert in_step(pair) == (standby, active)
    assert standby.call("history") == history
    assert blocked(active) == blocked(standby) == [Y, Z]
    is_dropped(pair, "policy", port=53)


@pytest.mark.long
def test_two_active_members_merge_their_blocks_and_keep_the_commits_that_lose(pair, members):
    texts = {"a": policy(NO_DNS), "b": policy(NO_NTP)}
    with cut(pair, "link", "vrrp"):
        wait_until(lambda: set(pair.roles().values()) == {"active"}, 60)
        for name, address in (("a", X), ("b", Y)):
            pair[name].call("commit", path="/policy.yaml", text=texts[name])
            pair[name].call("block_add", v4=ranges(address), seconds=600)
    winner, loser = in_step(pair)
    assert text_of(loser) == texts[pair.active]
    assert blocked(winner) == blocked(loser) == [X, Y]
    folder = loser.directory / "state/unmerged"
    assert [file.read_text() for file in folder.iterdir()] == [texts[pair.standby]]
    wait_until(lambda: str(folder) in problems(winner) and str(folder) in problems(loser))
    shutil.rmtree(folder)
    wait_until(lambda: not problems(winner) and not problems(loser))


@pytest.mark.long
def test_a_member_that_lost_its_state_and_starts_alone_loses_nothing_silently(pair, members):
    active, standby = members
    first, second = pair.active, pair.standby
    pair.commit(policy(NO_DNS))
    active.call("block_add", v4=ranges(X))
    pair.kill(second)
    pair.kill(first)
    shutil.rmtree(standby.directory / "state")
    pair.start(second)
    assert pair.active == second
    pair.start(first)
    in_step(pair)
    assert blocked(active) == blocked(standby) == [X]
    folder = active.directory / "state/unmerged"
    assert policy(NO_DNS) in [file.read_text() for file in folder.iterdir()]
    shutil.rmtree(folder)
    wait_until(lambda: not problems(active) and not problems(standby))


@pytest.mark.long
def test_a_new_member_that_numbers_its_zones_otherwise_gets_the_sessions(pair, members):
    _, standby = members
    name, file, talk = pair.standby, standby.settings.policy_file, Talk(pair.wall)
    lan, wan = (line for line in policy().splitlines(keepends=True) if "port: " in line)
    pair.kill(name)
    talk.exchange_datagrams()
    shutil.rmtree(standby.directory / "state")
    file.write_text(policy().replace(lan + wan, wan + lan))
    try:
        pair.start(name)
    finally:
        file.write_text(policy())
    in_step(pair)
    pair.failover()
    talk.server_says(UDP() / b"still open")


ALONE = "\n".join(line for line in policy().splitlines() if not line.startswith("pair:"))


def test_no_commit_leaves_two_firewalls_that_cannot_meet(pair):
    with pytest.raises(FanwallError, match="stop the standby first"):
        pair.commit(ALONE)
    with pytest.raises(FanwallError, match=r"other\.pem is missing"):
        pair.commit(policy().replace("pair.pem", "other.pem"))


def test_no_rollback_returns_to_a_key_that_is_gone(pair, members):
    keys = [member.settings.policy_file.with_name("pair.pem") for member in members]
    copies = [shutil.copy(key, key.with_name("copy.pem")) for key in keys]
    pair.commit(policy().replace("pair.pem", "copy.pem"))
    pair.commit(policy())
    for copy in copies:
        copy.unlink()
    with pytest.raises(FanwallError, match=r"copy\.pem is missing"):
        members[0].call("rollback")


@pytest.mark.long
def test_a_commit_that_adds_the_pair_takes_no_deadline(pair, members):
    active, _ = members
    pair.kill(pair.standby)
    wait_until(lambda: not active.status()["pair"]["linked"], 60)
    active.call("commit", path="/policy.yaml", text=ALONE)
    with pytest.raises(FanwallError, match="leave out --confirm"):
        active.call("commit", path="/policy.yaml", text=policy(), confirm=60)
    active.call("commit", path="/policy.yaml", text=policy())


def rule(sid):
    return f'alert tcp any any -> any any (msg:"rule"; content:"x"; sid:{sid};)\n'


@pytest.mark.long
def test_a_members_own_files_count_only_once_they_change(pair, members, tmp_path):
    """The members share a disk here, so the files are spoilt before the standby gets its copies."""
    active, standby = members
    stale, missing, rules = (tmp_path / name for name in ("stale", "missing", "local.rules"))
    text = policy(more=f"block_lists: [{stale}, {missing}]\ninspection: {{signatures: [{rules}]}}")
    commit = {"path": str(tmp_path / "policy.yaml"), "text": text}
    stale.write_text(f"{X}\n")
    missing.write_text(f"{Y}\n")
    roots = []
    with cut(pair, "link"):
        for sid in (1, 2):
            rules.write_text(rule(sid))
            active.call("commit", **commit)
            roots.append(active.status()["signatures"])
        stale.write_text(f"{Z}\n")
        missing.unlink()
        rules.unlink()
    in_step(pair)
    pair.failover()
    standby.start_controller()
    standby.wait_ready()
    if in_step(pair)[0] is not standby:
        pair.failover()
    assert standby.call("commit", **commit)["warnings"] == []
    standby.call("block_reload")
    assert (blocked(standby), standby.status()["signatures"]) == ([X, Y], roots[1])

    standby.call("rollback", revision=standby.status()["revision"] - 2)
    assert active.status()["signatures"] == standby.status()["signatures"] == roots[0]
    stale.touch()
    rules.write_text(rule(3))
    standby.call("block_reload")
    standby.call("reload_signatures")
    assert blocked(active) == blocked(standby) == [Y, Z]
    assert active.status()["signatures"] == standby.status()["signatures"] not in roots


@pytest.mark.long
def test_a_standby_that_cannot_apply_a_revision_says_so_on_both(pair, members, tmp_path):
    small, large = members
    settings, large.settings = large.settings, replace(large.settings, profile="large")
    try:
        large.start_controller()
        large.wait_ready()
        pair.failover()
        addresses = (ip_address(0x0B000000 + 2 * n) for n in range(5000))
        (feed := tmp_path / "feed.txt").write_text("".join(f"{each}\n" for each in addresses))
        [warning] = pair.commit(policy(NO_DNS, more=f"block_lists: [{feed}]"))["warnings"]
        assert "has room for 4,096" in warning
        for member in members:
            wait_until(lambda member=member: "has room for 4,096" in problems(member))
        assert text_of(small) == policy()
        wait_until(lambda: not large.status()["pair"]["caught_up"])
        with pytest.raises(FanwallError, match="has yet to copy the policy"):
            large.call("failover")
        large.call("rollback")
        in_step(pair)
        wait_until(lambda: not problems(small) and not problems(large))
    finally:
        large.settings = settings
        large.start_controller()
        large.wait_ready()


def answer_to_request(pair, mac, address):
    options = [("message-type", "request"), ("requested_addr", address), "end"]
    packet = IP(src="0.0.0.0", dst="255.255.255.255") / UDP(sport=68, dport=67)
    packet /= BOOTP(chaddr=bytes.fromhex(mac.replace(":", "")), flags="B") / DHCP(options=options)

    def answered():
        pair.wall.send("lan", bytes(Ether(src=mac, dst="ff:ff:ff:ff:ff:ff") / packet))
        frames = (Ether(frame) for _, frame in pair.wall.drain())
        return [each for each in frames if DHCP in each and each[BOOTP].op == 2]

    pair.wall.drain()
    return {5: "ack", 6: "nak"}[wait_until(answered, 60)[0][DHCP].options[0][1]]


DHCP_SERVER = policy().replace("port: 1,", "port: 1, dhcp: {range: 10.0.0.100-10.0.0.109},")


def test_the_other_member_gives_no_leased_address_away(pair):
    pair.commit(DHCP_SERVER)
    assert answer_to_request(pair, "02:00:00:00:00:01", "10.0.0.100") == "ack"
    pair.failover()
    assert answer_to_request(pair, "02:00:00:00:00:02", "10.0.0.100") == "nak"


@pytest.mark.long
def test_blocks_leases_and_deadlines_keep_their_time_left_under_another_clock(
    pair, members, tmp_path, monkeypatch
):
    active, standby = members
    (step := tmp_path / "step").write_text(str(ahead := 10**6))
    with monkeypatch.context() as patch:
        patch.setattr("fanwall_lab.firewall.FANWALL", (sys.executable, clocks.__file__, step))
        standby.start_controller()
    try:
        standby.wait_ready()
        in_step(pair)
        due = pair.commit(DHCP_SERVER, confirm=600)["confirm_by"]
        expires = active.call("block_add", v4=ranges(X), seconds=600)["expires"]
        assert answer_to_request(pair, "02:00:00:00:00:01", "10.0.0.100") == "ack"
        [lease] = wait_until(lambda: standby.call("leases")["clients"])
        assert [
            standby.status()["confirm_by"] - due,
            standby.call("block_list")["expires"][f"{X}/32"] - expires,
            lease["expires"] - active.call("leases")["clients"][0]["expires"],
        ] == pytest.approx([ahead] * 3, abs=60)
        active.call("block_add", v4=ranges(Y), seconds=2)
        wait_until(lambda: standby.status()["blocked"] == 1, 60)
        active.call("confirm")
    finally:
        standby.start_controller()
        standby.wait_ready()


@pytest.mark.long
def test_a_host_name_that_only_the_active_can_look_up_works_after_a_failover(
    pair, members, tmp_path
):
    command = [
        *("dnsmasq", "-d", "-C/dev/null", "--no-resolv", "--no-hosts", "--local=/test/"),
        *("--listen-address=127.0.0.1", "--port=5353", "--bind-interfaces"),
        f"--host-record=bad.test,{X}",
    ]
    with members[0].namespace.start("dnsmasq", command, tmp_path / "dnsmasq.log") as resolver:
        resolver.wait_for_output("started")
        more = 'addresses: {bad: {host: bad.test, resolver: "127.0.0.1:5353"}}'
        pair.commit(policy("{name: no-bad, destination: bad, action: deny}", more=more))
        assert problems(members[1]) == ""
    pair.failover()
    is_dropped(pair, "policy", server=X)
