"""Signatures under commit, on real servers. The tests share one lab, and each commits its own."""

import gzip
import hashlib
import json
import lzma
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fanwall.errors import FanwallError
from fanwall_lab.firewall import FANWALL, SERVER_INTERFACE
from fanwall_lab.origin import content, mark
from fanwall_lab.streams import Tally
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, once_past, start_origin
from tests.support.labs import MB, OFFICE, WEBSITE, lab_for, live_servers

PLANTS, SERVERS = 120, {"ids1", "ids2", "ids3"}
PLANTED = "".join(
    f'alert tcp any any -> any any (content:"{mark(n)}"; flow:established; sid:{n + 1};)\n'
    for n in range(PLANTS)
)
TYPO = 'alert tcp any any -> any any (contnet:"x"; sid:8000;)\n'


def dropping(word):
    return f'drop tcp any any -> any any (content:"<{word}>"; flow:established; sid:7000;)\n'


class Site:
    def __init__(self, lab, directory):
        self.lab, self.firewall, self.directory = lab, lab.firewall, directory
        self.policy, self.local = directory / "policy.yaml", directory / "local.rules"

    def fanwall(self, *words, status=0):
        env = os.environ | {"FANWALL_RUN_DIR": str(self.firewall.run_directory)}
        done = subprocess.run(
            [*FANWALL, *map(str, words)], env=env, text=True, capture_output=True, check=False
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def commit(self, local=None, text=None, **options):
        if local is not None:
            self.local.write_text(local)
        text = text or self.policy.read_text()
        return self.firewall.call("commit", path=str(self.policy), text=text, wait=True, **options)

    def servers(self):
        return self.firewall.status()["servers"]

    def digests(self):
        return {server["digest"] for server in self.servers().values() if server["live"]}

    def settle(self):
        """Returns the one digest, once every running server is live on the signatures in force."""

        def is_settled():
            status = self.firewall.status()
            return len(
                {status["servers"][name]["digest"] for name in self.firewall.servers}
            ) == 1 and all(
                server["live"]
                and server["digest"]
                and server["report"]
                and server["report"]["site_in_force"]
                for name, server in status["servers"].items()
                if name in self.firewall.servers
            )

        wait_until(is_settled, 120)
        (digest,) = self.digests()
        return digest

    def start_without_rules(self, name):
        directory = self.firewall.server_directory(name)
        command = [*FANWALL, "serve", "--interface", SERVER_INTERFACE, "--log-dir", directory]
        self.firewall.servers[name] = self.firewall.server_namespaces[name].start(
            f"server {name}", command, directory / "server.log"
        )

    def loads(self):
        logs = (self.firewall.server_directory(name) / "server.log" for name in SERVERS)
        return sum(log.read_text().count("rules loaded") for log in logs)

    def drops(self, word):
        page = Page(WEBSITE, 20_000, {10_000: f"<{word}>".encode() * 2})
        return download(self.lab.hosts["lan"], page, stalls_near=10_000).size < page.size


def naming(files):
    return OFFICE.read_text().replace("inspection:\n", f"inspection:\n  signatures: {files}\n")


@pytest.fixture(scope="module")
def site(switch_kind, tmp_path_factory):
    directory = tmp_path_factory.mktemp("policy")
    (directory / "planted.rules.gz").write_bytes(gzip.compress(PLANTED.encode()))
    (directory / "local.rules").write_text(dropping("first"))
    policy = directory / "policy.yaml"
    policy.write_text(naming("[planted.rules.gz, local.rules]"))
    with lab_for(policy, switch_kind, tmp_path_factory, servers=3, spread="always") as lab:
        start_origin(lab.hosts["wan"])
        # A window that no queue overflows with, so that any loss is the handover's doing.
        lab.hosts["lan"].namespace.sysctl("ipv4/tcp_rmem", "4096 65536 65536")
        yield Site(lab, directory)


def test_servers_start_on_the_policys_signatures_and_not_their_own(site):
    site.settle()
    assert {server["report"]["rules"] for server in site.servers().values()} == {PLANTS + 1}
    assert "in force on 3 of 3 servers" in site.fanwall("status")


def test_a_spread_download_stays_whole_and_inspected_across_a_commit_and_a_rollback(site):
    """The download goes on while each change is handed over, and waits only at a later mark."""
    site.commit(dropping("old"))
    old, tally, lan = site.settle(), Tally(site.lab), site.lab.hosts["lan"]
    before, reloading, changes = site.firewall.alerts(), [], []

    def watch(change):
        while not change.done():
            reloading.append(sum(not server["digest"] for server in site.servers().values()))
            time.sleep(0.01)
        assert {each["progress"] for each in change.result()["signatures"]["servers"].values()} == {
            "in_force"
        }
        return site.settle()

    def commit():
        wait_until(lambda: tally.total("spread") > 100)
        changes.append(pool.submit(watch, pool.submit(site.commit, dropping("new"))))

    def roll_back():
        assert changes[0].result() != old
        site.local.unlink()  # a rollback needs no file
        changes.append(pool.submit(watch, pool.submit(site.firewall.call, "rollback", wait=True)))

    def trickle(size):
        for step in steps:
            step(size)
        if changes and not changes[-1].done():
            time.sleep(0.02)

    steps = (
        once_past(2 * MB, commit),
        once_past(4 * MB, lambda: changes[0].result()),
        once_past(5 * MB, roll_back),
        once_past(7 * MB, lambda: changes[1].result()),
        once_past(7 * MB, lambda: spread.append(tally.total("spread"))),
    )
    size, spread = 10 * MB, []
    last = size - 10_000
    plants = {9 * MB // 2 + 77: b"<old>" * 2, 8 * MB + 77: b"<new>" * 2, last: b"<old>" * 2}
    with ThreadPoolExecutor() as pool:
        got = download(lan, Page(WEBSITE, size, plants, PLANTS), trickle, stalls_near=last)

    assert last - 2000 < got.size < last + 10
    sent = b"".join(content(size, plants, PLANTS))[: got.size]
    assert got.sha256 == hashlib.sha256(sent).hexdigest()
    assert changes[1].result() == old
    assert max(reloading) == 1
    assert tally.total("spread") > spread[0]
    wait_until(
        lambda: (
            {
                event["alert"]["signature_id"]
                for event in site.firewall.alerts()
                if event not in before
            }
            >= {*range(1, PLANTS + 1), 7000}
        )
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (dropping("x") + TYPO, r"local\.rules:2: .*contnet.*\n.*--force"),
        (dropping("x") + dropping("y"), r"local\.rules:\d: another rule has the same sid"),
        (TYPO[:-9], r"local\.rules:1: the file is cut off"),
    ],
    ids=["keyword", "sid", "cut"],
)
def test_a_broken_file_fails_its_commit_and_changes_nothing(site, text, cause):
    def state():
        status = site.firewall.status()
        return site.settle(), site.loads(), status["revision"], status["signatures"]

    before = state()
    with pytest.raises(FanwallError, match=cause):
        site.commit(text, site.policy.read_text().replace("action: inspect", "action: allow"))
    assert state() == before


def test_only_changed_rules_are_loaded_whatever_restarts_or_is_signalled(site):
    site.local.write_text(dropping("kept"))
    said = site.fanwall("signatures", "reload")
    assert "to check the signatures" in said
    assert all(f"{name} runs the signatures in force" in said for name in SERVERS)
    digest, loads = site.settle(), site.loads()

    assert site.commit()["signatures"] is None
    assert site.commit("# a remark\n" + dropping("kept"))["signatures"]
    site.local.write_text(TYPO)
    site.firewall.start_controller()
    state = site.firewall.server_directory("ids1") / "serve.json"
    os.kill(json.loads(state.read_text())["pid"], signal.SIGHUP)
    wait_until(lambda: json.loads(state.read_text())["reloads"], 60)
    site.firewall.wait_ready()

    assert (site.settle(), site.loads()) == (digest, loads)
    assert site.drops("kept")


def test_a_late_server_with_no_rules_of_its_own_gets_those_in_force_with_their_dataset(site):
    firewall, directory = site.firewall, site.firewall.server_directory("ids3")
    firewall.stop_server("ids3")
    wait_until(lambda: "ids3" not in live_servers(site.lab))
    before = set((directory / "config/fetched").iterdir())
    (site.directory / "paths.lst").write_text("L2xpc3RlZA==\n")
    site.commit(
        'drop http any any -> any any (http.uri; content:"/listed"; startswith; sid:7001;)\n'
        "alert http any any -> any any (http.uri; dataset:isset,paths,type string,load paths.lst;"
        " sid:7002;)\n"
    )
    wanted = firewall.status()["signatures"]

    def joins_only_on_the_rules_in_force():
        server = site.servers()["ids3"]
        assert not server["live"] or server["report"]["signatures"] == wanted
        return server["live"]

    site.start_without_rules("ids3")
    wait_until(joins_only_on_the_rules_in_force, 120)
    site.settle()
    assert site.servers()["ids3"]["report"]["rules"] == PLANTS + 2
    kept = set((directory / "config/fetched").iterdir())
    assert (len(kept), len(kept & before)) == (4, 1)


@pytest.mark.long
def test_an_unconfirmed_commit_takes_its_signatures_back(site):
    site.commit(dropping("confirmed"))
    confirmed = site.settle()
    site.commit(dropping("unconfirmed"), confirm=600)
    assert site.drops("unconfirmed")
    with pytest.raises(FanwallError, match="awaits `fanwall confirm`"):
        site.firewall.call("reload_signatures")
    site.firewall.call("rollback", wait=True)

    revision = site.commit(confirm=5)["revision"]
    wait_until(lambda: site.firewall.status()["revision"] > revision, 60)
    wait_until(lambda: site.settle() == confirmed, 60)
    assert not site.drops("unconfirmed")


@pytest.mark.long
def test_a_published_set_may_start_with_a_few_rejected_rules_but_gains_none_unasked(site):
    feed, text = site.directory / "feed.rules.xz", naming("feed.rules.xz")
    feed.write_bytes(lzma.compress((PLANTED + TYPO).encode()))
    (warning,) = (each for each in site.commit(text=text)["warnings"] if "Suricata" in each)
    assert f"feed.rules.xz:{PLANTS + 1}: " in warning

    feed.write_bytes(lzma.compress((PLANTED + TYPO + dropping("more")).encode()))
    site.commit(text=text)
    assert site.drops("more")

    feed.write_bytes(lzma.compress((PLANTED + TYPO + TYPO.replace("8000", "8001")).encode()))
    with pytest.raises(FanwallError, match=rf"feed\.rules\.xz:{PLANTS + 2}: "):
        site.commit(text=text)
    site.commit(text=text, force=True)
    assert {server["report"]["skipped"] for server in site.servers().values()} == {2}


@pytest.mark.long
def test_without_the_policys_signatures_a_server_runs_its_own_or_says_that_it_has_none(site):
    site.commit(dropping("policy"))
    site.firewall.stop_server("ids3")
    site.start_without_rules("ids3")
    site.firewall.restart_server("ids1")
    bare = site.directory / "bare.yaml"
    bare.write_text(OFFICE.read_text())
    said = site.fanwall("commit", bare, status=1)
    assert "ids3 cannot load its signatures: there are no signatures" in said
    assert "PROBLEM     ids3 cannot load the signatures in force" in site.fanwall("status")
    assert site.servers()["ids1"]["report"]["signatures"] == ""

    site.fanwall("rollback")
    site.settle()
    assert not site.firewall.status()["problems"]


@pytest.mark.long
def test_with_no_server_to_check_them_new_signatures_wait_but_the_policy_can_change(site):
    site.commit(dropping("checked"))
    checked = site.firewall.status()["signatures"]
    for name in SERVERS:
        site.firewall.stop_server(name)
    with pytest.raises(FanwallError, match="no server is there to check"):
        site.commit(dropping("unchecked"))
    report = site.commit(text=site.policy.read_text() + "# an edit\n")
    assert "those in force stay" in report["warnings"][-1]
    assert site.firewall.status()["signatures"] == checked

    site.commit(force=True)
    site.firewall.start_server("ids1")
    site.settle()
    assert site.drops("unchecked")
