"""Spoilt files, a full disk, a clock that steps and Ctrl-C, on a running firewall."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from ipaddress import ip_address
from pathlib import Path

import pytest
from scapy.layers.inet import UDP

import fanwall_lab.firewall
from fanwall.api import call
from fanwall.errors import FanwallError
from fanwall_cli import shell
from fanwall_controller.config.store import Store
from fanwall_lab.firewall import FANWALL, LAB_RULES, Settings
from fanwall_lab.rig import rig
from fanwall_lab.waiting import wait_until
from tests.controller.harness import D, Harness, Talk, policy, tcp
from tests.controller.test_changes import DENY_HTTPS, block
from tests.controller.test_nat_cases import ROOMY
from tests.controller.test_restarts import restart_controller
from tests.support import clocks
from tests.support.disks import SmallDisk

LISTED, HOUR = "198.51.100.99", 3600
ERROR_PAGE = "<html><body>503 Service Unavailable</body></html>\n"


class Site(Harness):
    """Its state is on a small disk, and its controller's clock can be stepped."""

    def __init__(self, running, directory, disk):
        super().__init__(running)
        self.directory, self.disk = directory, disk
        self.file, self.feed = directory / "policy.yaml", directory / "feed.txt"

    def step_clock(self, seconds):
        (new := self.directory / "step.new").write_text(str(seconds))
        new.replace(self.directory / "step")

    def problems(self):
        return {each["kind"]: each["message"] for each in self.call("status")["problems"]}

    def blocks(self, address):
        self.drops("block_list", "lan", Talk(self, server=address).from_client(UDP()))

    def denies_https(self):
        self.drops("policy", "lan", Talk(self).from_client(tcp("S")))

    def wait_for_rollback(self):
        wait_until(lambda: not self.call("status")["confirm_by"])
        Talk(self).open()


def with_feed(*rules):
    return policy(*rules, more=f"{ROOMY}\nblock_lists: feed.txt\n")


@pytest.fixture(scope="module")
def running_site(switch_kind, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    (directory / "policy.yaml").write_text(with_feed())
    (directory / "feed.txt").write_text(f"{LISTED}\n")
    (directory / "step").write_text("0")
    settings = Settings(
        policy_file=directory / "policy.yaml", switch=switch_kind, profile="standard"
    )
    with pytest.MonkeyPatch.context() as patch, SmallDisk(directory / "state") as disk:
        command = (sys.executable, clocks.__file__, directory / "step")
        patch.setattr(fanwall_lab.firewall, "FANWALL", command)
        with rig(settings, directory) as running, closing(Site(running, directory, disk)) as site:
            yield site


@pytest.fixture
def site(running_site):
    site = running_site
    site.step_clock(0)
    site.file.write_text(with_feed())
    site.feed.unlink(missing_ok=True)
    site.feed.write_text(f"{LISTED}\n")
    if site.firewall.controller.exit_code is not None:
        restart_controller(site)
    site.commit(with_feed())
    site.call("sessions", kill=True)
    return site


def test_a_restart_runs_what_was_last_in_force_until_the_files_are_mended(site):
    revision = site.commit(with_feed("{service: tcp/22, action: deny}"))["revision"]
    site.file.write_text(with_feed("{from: insid, action: deny}"))
    site.feed.write_text(ERROR_PAGE)
    site.firewall.controller.stop()
    site.firewall.start_switch()  # so that only the store knows
    restart_controller(site)
    Talk(site).open()
    site.drops("policy", "lan", Talk(site, port=22).from_client(tcp("S")))
    site.blocks(LISTED)
    problems = site.problems()
    assert 'unknown zone "insid"' in problems["policy"]
    assert f"revision {revision} stays in force" in problems["policy"]
    assert "feed.txt:1: " in problems["block_list"]

    site.file.write_text(with_feed(DENY_HTTPS))
    site.feed.unlink()
    restart_controller(site)
    site.denies_https()
    site.blocks(LISTED)
    assert list(site.problems()) == ["block_list"]
    site.feed.write_text("198.51.100.98\n")
    site.call("block_reload")
    assert site.problems() == {}
    Talk(site, server=LISTED, port=80).open()


@pytest.mark.long
def test_a_restart_after_an_upgrade_keeps_what_the_switch_blocks(site):
    site.firewall.controller.stop()
    with closing(sqlite3.connect(site.directory / "state/state.sqlite3")) as database, database:
        database.execute("DELETE FROM feeds")  # as format 1 has none
    site.feed.write_text(ERROR_PAGE)
    restart_controller(site)
    site.blocks(LISTED)
    assert "1 network, stay in force" in site.problems()["block_list"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is now empty"),
        ("# 0 entries\n", "is now empty"),
        ("10.9.0.1\n", "has shrunk to 1 network"),
        ("".join(f"10.9.{n}.1\n" for n in range(100)) + "10.9.1", "not an IP address"),
        ("".join(f"10.9.{n}.1\n" for n in range(120)) + LISTED[:-1], "cut off"),
        (ERROR_PAGE, "feed.txt:1: "),
        (
            "".join(f"10.{n >> 8}.{n & 255}.1\n" for n in range(5000)),
            "room for",
        ),
    ],
    ids=["emptied", "comments", "shrunk", "cut", "cut-and-valid", "html", "too-long"],
)
def test_a_spoilt_feed_is_refused_and_stops_no_commit_or_rollback(site, text, cause):
    site.feed.write_text("".join(f"10.9.{n}.1\n" for n in range(120)) + f"{LISTED}\n")
    site.call("block_reload")
    site.feed.write_text(text)
    try:
        with pytest.raises(FanwallError, match=f"{cause}.*121 networks, stay in force"):
            site.call("block_reload")
        assert cause in site.problems()["block_list"]
        assert cause in site.commit(with_feed(DENY_HTTPS))["warnings"][-1]
        site.commit(policy())
        assert site.call("status")["blocked"] == 0
        site.call("rollback")
        site.blocks(LISTED)
    finally:
        site.feed.write_text("")
        assert site.call("block_reload", force=True)["blocked"] == 0


def test_a_commit_warns_of_a_new_feed_that_is_empty(site):
    (site.directory / "new.txt").write_text("")
    warnings = site.commit(policy(more="block_lists: new.txt"))["warnings"]
    assert warnings[-1].endswith("new.txt: is empty; did its download fail?")


def test_a_block_can_be_removed_though_a_feed_lists_it_too(site):
    block(site, "add", LISTED)
    assert "blocked by a list file" in block(site, "remove", LISTED)["warning"]
    assert site.call("block_list")["networks"] == []
    site.blocks(LISTED)


def test_one_spoilt_feed_holds_up_no_other(site):
    (other := site.directory / "other.txt").write_text("192.0.2.77\n")
    site.commit(policy(more="block_lists: [feed.txt, other.txt]"))
    site.feed.write_text("")
    other.write_text("192.0.2.78\n")
    with pytest.raises(FanwallError, match="other lists were reloaded"):
        site.call("block_reload")
    assert site.call("block_list", files=True)["networks"] == ["192.0.2.78/32", f"{LISTED}/32"]


@pytest.mark.long
@pytest.mark.parametrize("switch_restarts", [False, True])
def test_a_standby_takes_over_the_feeds_and_confirmations_that_it_missed(site, switch_restarts):
    site.commit(with_feed(DENY_HTTPS), confirm=HOUR)
    if switch_restarts:  # confirm first, or the changed revision would reload the feeds anyway
        site.call("confirm")
    firewall, socket = site.firewall, site.directory / "standby/control.sock"
    command = [*FANWALL, "run", site.file, "--p4runtime", firewall.switch.address]
    places = {
        "FANWALL_RUN_DIR": str(socket.parent),
        "FANWALL_STATE_DIR": str(site.directory / "state"),
    }
    with firewall.namespace.start("standby", command, site.directory / "2.log", places) as standby:
        standby.wait_for_output("standing by")
        if not switch_restarts:
            site.call("confirm")
        site.feed.write_text("198.51.100.98\n")
        site.call("block_reload")
        site.feed.write_text(ERROR_PAGE)
        if switch_restarts:  # the standby becomes primary on a connection where it never waited
            firewall.switch.stop()
        firewall.controller.stop()
        if switch_restarts:
            firewall.start_switch()
        standby.wait_for_output("running")
        assert call("status", socket=socket)["confirm_by"] is None
        assert call("block_list", socket=socket, files=True)["networks"] == ["198.51.100.98/32"]


@contextmanager
def full(site):
    wait_until(lambda: (site.directory / "state/backup.sqlite3").exists())
    site.disk.fill()
    try:
        yield
    finally:
        site.disk.make_room()


def test_a_full_disk_refuses_changes_but_stops_no_rollback_and_no_restart(site):
    revision = site.commit(with_feed(DENY_HTTPS), confirm=1.5)["revision"]
    with full(site):
        site.wait_for_rollback()
        for change in (lambda: site.commit(policy()), lambda: block(site, "add", D)):
            with pytest.raises(FanwallError, match=r"state\.sqlite3: database or disk is full"):
                change()
        site.file.write_text(with_feed("{service: tcp/21, action: deny}"))
        restart_controller(site)
        site.drops("policy", "lan", Talk(site, port=21).from_client(tcp("S")))
        assert "disk is full" in site.problems()["state"]
    wait_until(lambda: not site.problems())
    assert site.call("history", revision=revision + 1)[0]["text"] == site.file.read_text()


def test_the_clock_going_back_does_not_delay_a_rollback(site):
    site.commit(with_feed(DENY_HTTPS), confirm=1)
    site.step_clock(-HOUR)
    site.wait_for_rollback()


def test_the_clock_going_forward_ages_nothing(site):
    Talk(site, port=22).open()
    site.commit(with_feed(DENY_HTTPS), confirm=HOUR / 2)
    site.step_clock(HOUR)
    assert site.call("status")["uptime"] < HOUR
    assert [each["age"] < 600 for each in site.sessions()] == [True]
    site.call("sessions", kill=True)
    ended = site.call("sessions", ended=True)[-1]
    assert ended["age"] < 600 and abs(ended["ended_at"] - (time.time() + HOUR)) < 600
    restart_controller(site)
    time.sleep(0.5)  # two looks at the deadline
    assert 0 < site.call("status")["confirm_by"] - (time.time() + HOUR) <= HOUR / 2
    site.denies_https()


def test_timed_blocks_follow_no_clock_step_and_expire_across_a_restart(site):
    brief, lasting = "192.0.2.7", "192.0.2.9"
    site.call("block_add", v4=[(int(ip_address(lasting)),) * 2], seconds=HOUR / 2)
    site.step_clock(HOUR)
    site.call("block_add", v4=[(int(ip_address(brief)),) * 2], seconds=1)
    site.firewall.controller.stop()
    site.step_clock(-HOUR)
    restart_controller(site)
    wait_until(lambda: site.call("status")["blocked"] == 2)  # the other is the feed's
    site.call("block_reload")  # waits until the switch has been written to
    site.blocks(lasting)
    Talk(site, server=brief).open()
    (end,) = site.call("block_list")["expires"].values()
    assert 0 < end - (time.time() - HOUR) <= HOUR / 2

    def due_after_a_reboot():
        return Store(site.directory / "state")._rows("SELECT due FROM timed_blocks")

    wait_until(lambda: due_after_a_reboot() == [(pytest.approx(end, abs=60),)])
    site.call("block_remove", v4=[(int(ip_address(lasting)),) * 2])


def test_a_block_expires_on_a_full_disk(site):
    site.call("block_add", v4=[(int(ip_address("192.0.2.7")),) * 2], seconds=1)
    site.disk.fill()
    try:
        wait_until(lambda: site.call("status")["blocked"] == 1)
        site.call("block_reload")
        Talk(site, server="192.0.2.7").open()
    finally:
        site.disk.make_room()


def test_a_shell_that_writes_outbids_the_controller_after_the_clock_went_back(site, monkeypatch):
    monkeypatch.setattr(shell, "environment", Path)
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    term = site.call("status")["term"]
    bid = shell.shell_command("127.0.0.1:1", 1, (None,), True, term)[-1]
    assert int(bid.split(",")[0]) > term > 0


def test_a_restart_orders_commits_and_edits_whatever_the_clock_did(site):
    site.step_clock(-HOUR)
    site.commit(with_feed(DENY_HTTPS))
    restart_controller(site)  # the file seems newer than the commit, and is not
    site.denies_https()
    site.step_clock(HOUR)
    site.commit(with_feed(DENY_HTTPS))
    site.file.write_text(with_feed())
    site.step_clock(0)
    restart_controller(site)  # the file seems older than the commit, and is not
    Talk(site).open()


@pytest.mark.parametrize("number", [100, pytest.param(1500, marks=pytest.mark.long)])
def test_state_filters_go_by_the_switch(site, number):
    site.commit(with_feed().replace("timeouts:", "timeouts:\n  tcp_opening: 1h"))
    talks = [Talk(site).open() for _ in range(number)]
    silent = Talk(site, D)
    silent.client_says(tcp("S"))
    killed = site.call("sessions", where={"state": "opening"}, kill=True)
    assert [each["source"] for each in killed] == [D]
    talks.append(Talk(site).open())
    assert len(site.call("sessions", where={"state": "established"})) == len(talks)
    talks[0].exchange_data()


def start(wall, *words):
    env = os.environ | {"FANWALL_RUN_DIR": str(wall.firewall.run_directory)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*FANWALL, *words], env=env, text=True, **pipes)


@contextmanager
def waiting_on_a_feed(site, *words):
    """Yields a command whose request the controller has begun, and cannot yet finish."""
    site.feed.unlink()
    os.mkfifo(site.feed)
    with start(site, *words) as command:
        with site.feed.open("w") as download:
            download.write("198.51.100.98\n")
            yield command
        command.wait(30)
        command.said = command.stderr.read()


@pytest.mark.parametrize("words", ["commit", "rollback", "block reload"])
def test_ctrl_c_stops_a_change_and_says_what_is_in_force(site, words):
    revision = site.call("status")["revision"]
    site.file.write_text(with_feed(DENY_HTTPS))
    arguments = ["commit", site.file] if words == "commit" else words.split()
    with waiting_on_a_feed(site, *arguments) as command:
        command.send_signal(signal.SIGINT)
        assert command.stderr.readline().startswith("Stopping it")
        site.call("status")  # by now the controller has heard
    expected = "No block was changed" if "block" in words else f"revision {revision} is in force"
    assert expected in command.said
    assert command.returncode == 130
    assert site.call("status")["revision"] == revision
    site.blocks(LISTED)


def test_a_commit_goes_through_when_its_terminal_is_lost(site):
    revision = site.call("status")["revision"]
    site.file.write_text(with_feed(DENY_HTTPS))
    with waiting_on_a_feed(site, "commit", site.file) as command:
        command.send_signal(signal.SIGHUP)
        command.wait(30)
    wait_until(lambda: site.call("status")["revision"] == revision + 1)
    site.denies_https()
    site.firewall.controller.wait_for_output(f"revision {revision + 1} is in force")


@pytest.mark.long
def test_ctrl_c_ends_the_wait_of_a_drain_and_puts_the_server_back(switch_kind, tmp_path):
    text = policy(action="inspect").replace("  servers:", "  servers:\n    ids2: {port: 12}")
    (tmp_path / "policy.yaml").write_text(text)
    settings = Settings(
        policy_file=tmp_path / "policy.yaml", switch=switch_kind, signatures=LAB_RULES
    )
    with rig(settings, tmp_path) as running, closing(Harness(running)) as wall:
        Talk(wall).open()
        home = wall.sessions()[0]["home"]
        with start(wall, "drain", home, "--wait", "1h") as command:
            wait_until(lambda: wall.call("status")["servers"][home]["draining"])
            command.send_signal(signal.SIGINT)
            assert f"{home} takes work as before" in command.communicate(timeout=30)[1]
        assert not wall.call("status")["servers"][home]["draining"]
        assert wall.sessions()[0]["home"] == home
