"""Address groups from files and host names, with a real resolver and real connections."""

import json
import signal
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import pytest

from fanwall.errors import FanwallError
from fanwall_lab.firewall import FANWALL
from fanwall_lab.lab import Lab
from fanwall_lab.waiting import wait_until
from tests.support.labs import lab_for

A, B, C, D6 = "203.0.113.21", "203.0.113.22", "203.0.113.23", "2001:db8:e::21"
BY_NAME, BY_FILE, BY_NAME_ALONE = 7001, 7002, 7003
RESOLVER = "127.0.0.1:5353"  # in the controller's namespace
POLICY = f"""
interfaces:
  lan: {{port: 1, zone: inside, addresses: [10.0.1.1/24, "2001:db8:1::1/64"]}}
  wan: {{port: 2, zone: outside, addresses: [198.51.100.1/24, "2001:db8:f::1/64"]}}
routes:
  - {{to: 0.0.0.0/0, via: 198.51.100.2}}
  - {{to: "::/0", via: "2001:db8:f::2"}}
addresses:
  feed: {{file: feed.txt}}
  mirror: {{host: mirror.test, resolver: "{RESOLVER}", keep: 0}}
  steady: {{host: mirror.test, resolver: "{RESOLVER}"}}
nat:
  - {{to: outside, masquerade: true}}
rules:
  - {{name: listed, destination: feed, service: tcp/{BY_FILE}, action: deny}}
  - {{name: others, service: tcp/{BY_FILE}, action: allow}}
  - {{name: mirror, destination: mirror, service: tcp/{BY_NAME}, action: allow}}
  - {{name: steady, destination: steady, service: tcp/{BY_NAME_ALONE}, action: allow}}
"""
BULK = [str(ip_address(0x0B000000 + 2 * n)) for n in range(20_000)]


@dataclass
class Site:
    lab: Lab
    folder: Path
    resolver: object = None

    def call(self, operation, **arguments):
        return self.lab.firewall.call(operation, **arguments)

    def commit(self, text):
        return self.call("commit", path=str(self.folder / "policy.yaml"), text=text)

    def write_feed(self, *lines):
        (self.folder / "feed.new").write_text("".join(f"{line}\n" for line in lines))
        (self.folder / "feed.new").rename(self.folder / "feed.txt")

    def serve_name(self, *addresses):
        self.stop_resolver()
        command = [
            *("dnsmasq", "-d", "-C/dev/null", "--no-resolv", "--no-hosts", "--local=/test/"),
            *("--listen-address=127.0.0.1", "--port=5353", "--bind-interfaces"),
            "--cname=mirror.test,pool.test",
            *(f"--host-record=pool.test,{each}" for each in addresses),
        ]
        log = self.folder / "dnsmasq.log"
        log.unlink(missing_ok=True)
        self.resolver = self.lab.firewall.namespace.start("dnsmasq", command, log)
        self.resolver.wait_for_output("started")

    def stop_resolver(self):
        if self.resolver:
            self.resolver.stop()

    def connect(self, address, port, seconds=10):
        with self.lab.hosts["lan"].namespace.entered():
            return socket.create_connection((address, port), seconds)

    def reaches(self, address, port):
        with self.connect(address, port):
            return True

    def is_denied(self, address, port, rule="default"):
        """Whether a connection fails, and is counted as that rule's drop."""

        def counts():
            status = self.call("sync")
            dropped = status["packets"]["policy"] + status["controller"].get("policy", 0)
            return dropped, status["rules"][rule]

        before = counts()
        with suppress(TimeoutError), self.connect(address, port, 0.2):
            return False
        return all(now > then for now, then in zip(counts(), before, strict=True))

    def has_session(self, connection):
        return f":{connection.getsockname()[1]}" in str(self.call("sessions")).replace("': ", "':")

    def problems(self):
        return " ".join(each["message"] for each in self.call("status")["problems"])

    def judge(self, group):
        return self.call("status")["groups"][group]["judged_by"]


@pytest.fixture(scope="module")
def running(switch_kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    (folder / "policy.yaml").write_text(POLICY)
    (folder / "feed.txt").write_text(f"{A}\n")
    with (
        lab_for(folder / "policy.yaml", switch_kind, tmp_path_factory, profile="standard") as lab,
        ExitStack() as stack,
    ):
        wan, site = lab.hosts["wan"], Site(lab, folder)
        for address in (A, B, C, D6):
            wan.run("ip", "address", "add", address, "dev", "lo")
        for port in (BY_NAME, BY_FILE, BY_NAME_ALONE):
            with wan.namespace.entered():
                stack.enter_context(
                    socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
                )
        stack.callback(site.stop_resolver)
        yield site
        assert "fault" not in lab.firewall.status()["controller"]


@pytest.fixture
def site(running):
    running.serve_name(A, D6)
    running.write_feed(A)
    running.call("block_reload", force=True)
    assert not running.problems()
    return running


def test_a_changed_file_is_noticed_and_ends_sessions_without_a_revision(site):
    revision = site.call("status")["revision"]
    assert site.is_denied(A, BY_FILE, "listed")
    with site.connect(B, BY_FILE) as doomed, site.connect(C, BY_FILE) as spared:
        assert site.has_session(doomed)
        site.write_feed(B)
        wait_until(lambda: not site.has_session(doomed))
        assert site.has_session(spared)
    assert site.is_denied(B, BY_FILE, "listed") and site.reaches(A, BY_FILE)
    assert site.call("status")["revision"] == revision
    logged = "feed.txt has 1 network; 1 session ended"
    site.lab.firewall.controller.wait_for_output(logged)


def test_a_feed_that_outgrows_the_switch_is_judged_alike_by_the_controller(site):
    assert site.judge("feed") == "switch"
    site.write_feed(*BULK, B)
    assert site.call("block_reload")["groups"]["feed"]["networks"] == len(BULK) + 1
    assert (site.judge("feed"), site.judge("mirror")) == ("controller", "switch")
    hits = site.call("sync")["rules"]
    assert site.is_denied(B, BY_FILE, "listed") and site.reaches(A, BY_FILE)
    assert site.call("sync")["rules"]["others"] == hits["others"] + 1
    why = site.call("why", protocol="tcp", source="10.0.1.2", destination=f"{B}:{BY_FILE}")
    assert why["rule"] == "listed" and why["listed"][0]["in"].endswith("feed.txt")

    site.write_feed(*BULK[:100])
    with pytest.raises(FanwallError, match="shrunk to 100 networks"):
        site.call("block_reload")
    assert site.is_denied(B, BY_FILE, "listed") and "last good contents" in site.problems()


def test_a_name_is_followed_and_an_old_address_stays_for_a_while(site):
    assert site.reaches(D6, BY_NAME) and site.is_denied(B, BY_NAME)
    with site.connect(A, BY_NAME) as doomed, site.connect(A, BY_NAME_ALONE) as spared:
        site.serve_name(B)
        wait_until(lambda: not site.has_session(doomed))
        assert site.has_session(spared)
    assert site.reaches(B, BY_NAME) and site.is_denied(D6, BY_NAME)


def test_explain_asks_the_resolver_only_on_request(site):
    def explained(*options):
        words = "explain", site.folder / "policy.yaml", "tcp", "10.0.1.2", f"{A}:{BY_NAME}"
        return json.loads(site.lab.firewall.namespace.run(*FANWALL, *words, "--json", *options))

    assert explained().items() >= {"rule": None, "unknown": ["mirror.test"]}.items()
    assert explained("--resolve").items() >= {"rule": "mirror", "unknown": []}.items()


def test_a_feed_above_a_stateless_rule_never_leaves_the_switch(site):
    report = site.commit(POLICY + f"  - {{destination: '{D6}', action: allow, stateless: true}}\n")
    assert report["warnings"] == []
    site.write_feed(*(ip_address(0x0B000000 + 2 * n) for n in range(280_000)))
    with pytest.raises(FanwallError, match=r"stateless rule .* 1 network, stay in force"):
        site.call("block_reload")
    assert site.judge("feed") == "switch" and site.is_denied(A, BY_FILE, "listed")
    site.call("rollback")
    assert site.judge("feed") == "controller" and site.reaches(A, BY_FILE)


def test_contents_outlast_a_restart_with_no_resolver_and_no_file(site):
    state = site.lab.firewall.directory / "state"
    site.write_feed(C)
    site.serve_name(C)
    site.call("block_reload")
    wait_until(lambda: C in (state / "hosts.json").read_text())
    site.resolver.signal_all(signal.SIGSTOP)
    (site.folder / "feed.txt").unlink()
    site.lab.firewall.start_controller()
    site.lab.firewall.wait_ready()
    assert site.reaches(C, BY_NAME) and site.is_denied(C, BY_FILE, "listed")
    assert "feed.txt: cannot read it" in site.problems()

    with pytest.raises(FanwallError, match=r'other\.test: the resolver does not answer\. Rule "x"'):
        site.commit(
            POLICY.replace(
                "addresses:\n", f"addresses:\n  x: {{host: other.test, resolver: '{RESOLVER}'}}\n"
            )
            + "  - {name: x, destination: x, action: deny}\n"
        )
    wait_until(lambda: "Its last addresses stay in force" in site.problems())
    assert site.reaches(C, BY_NAME)
    site.resolver.signal_all(signal.SIGCONT)
