"""Profiles, with real clients and servers."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from fanwall.errors import FanwallError
from fanwall.system import run
from fanwall_lab.entering import inside
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, start_origin
from tests.support.labs import DROP_SID, DROPPED, MB, WEBSITE, lab_for

POLICY = Path(__file__).with_name("profiles.yaml")
WEBSITE6 = "2001:db8:e::10"
CURL_IS_RESET = {35, 55, 56}
# This key share is as long as a post-quantum one, so the hello takes two packets.
LONG_HELLO = "--groups=-GROUP-ALL:+GROUP-FFDHE8192:+GROUP-X25519"


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    policy = shutil.copy(POLICY, tmp_path_factory.mktemp("policy"))
    with lab_for(Path(policy), switch_kind, tmp_path_factory, spread="always") as lab:
        yield lab


@pytest.fixture(scope="module", autouse=True)
def servers(lab, tmp_path_factory):
    """By name, each with a log of what reached it."""
    host, files = lab.hosts["isp1"], tmp_path_factory.mktemp("servers")
    key, certificate = files / "key", files / "certificate"
    curve = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
    run("openssl", "req", "-x509", *curve, "-keyout", key, "-out", certificate, "-subj", "/CN=a")
    run("dropbearkey", "-t", "ed25519", "-f", files / "host", timeout=120)
    (files / "page").write_text("the page\n")
    tls = ("openssl", "s_server", "-www", "-key", key, "-cert", certificate, "-port")
    dns = ("dnsmasq", "--no-daemon", "--conf-file=", "--no-resolv", "--log-queries")
    commands = {
        ("tls", "t", 443): (*tls, 443),
        ("other tls", "t", 7000): (*tls, 7000),
        ("quic", "u", 443): ("gtlsserver", "-q", "-d", files, WEBSITE, 443, key, certificate),
        ("dns", "u", 53): (*dns, "--address=/#/192.0.2.99"),
        ("ssh", "t", 8080): (
            "dropbear",
            "-FEs",
            "-p",
            8080,
            "-r",
            files / "host",
            "-P",
            files / "p",
        ),
    }
    started = {name: host.spawn(name[:3], command) for (name, _, _), command in commands.items()}
    for name, kind, port in commands:
        listens = ("ss", f"-Hln{kind}", f"sport = {port}")
        wait_until(lambda name=name, listens=listens: started[name].check() or host.run(*listens))
    return started | {"http": start_origin(host)}


def attempt(host, *command):
    words = inside(host.pid, command)
    return subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=120)


def curl(host, *words, server=WEBSITE):
    """Whether it got its last page. If not, it must have been reset."""
    options = (
        "--disable",
        "-sSk",
        "--noproxy",
        "",
        "--max-time",
        60,
        "--connect-to",
        f"::{server}:",
    )
    done = attempt(host, "curl", *options, "--output", "/dev/null", *words)
    assert done.returncode in {0, *CURL_IS_RESET}, done.stderr
    return done.returncode == 0


def dig(host, name, *options, answers):
    patience = ("+time=5", "+tries=6") if answers else ("+time=1", "+tries=1")
    said = attempt(host, "dig", "+short", *patience, *options, f"@{WEBSITE}", name).stdout
    assert ("192.0.2.99" in said) == answers, said


def quic(host, name, *options, answers):
    # The client takes its server name from the host that it looks up.
    hosts = host.logs.with_name("quic-hosts")
    hosts.write_text(f"{WEBSITE} {name}\n")
    private = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts)
    patience = f"--handshake-timeout={'30s' if answers else '500ms'}"
    client = ("gtlsclient", "--exit-on-all-streams-close", "--no-quic-dump", patience, *options)
    said = attempt(host, *private, *client, name, 443, f"https://{name}/page").stderr
    assert "Sent packet" in said, said
    assert ("[:status: 200]" in said, "type=Handshake" in said) == (answers, answers), said[-3000:]


def alerts(lab, text):
    return [each["alert"] for each in lab.firewall.call("alerts") if text in str(each["alert"])]


def ssh_reaches_login(host):
    options = ("-Fnone", "-oBatchMode=yes", "-oStrictHostKeyChecking=no")
    done = attempt(host, "ssh", *options, "-oUserKnownHostsFile=/dev/null", "-p8080", WEBSITE)
    assert "Permission denied" in done.stderr or "reset" in done.stderr, done.stderr
    return "Permission denied" in done.stderr


@contextmanager
def policy_with(lab, old, new):
    path = lab.firewall.settings.policy_file
    assert old in path.read_text()
    report = lab.firewall.call("commit", path=str(path), text=path.read_text().replace(old, new))
    try:
        yield report
    finally:
        lab.firewall.call("rollback")


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    ("client", "name", "permitted"),
    [
        ("staff", "example.net", True),
        ("staff", "games.example", False),
        ("staff", "WWW.Tracker.Example.NET.", False),
        ("guests", "tracker.example.net", True),
        ("guests", "b\u00fccher.games.example", False),
        ("dmz", "eu.mirror.example.org", True),
        ("dmz", "example.org", False),
        ("dmz", WEBSITE, False),
    ],
)
def test_curl(lab, servers, scheme, client, name, permitted):
    path = f"/{client}-{permitted}"
    host = lab.hosts[client]
    assert curl(host, f"{scheme}://{name.encode('idna').decode()}{path}") == permitted
    assert "False" not in servers["http"].output()


def test_curl_over_ipv6_on_another_port_by_proxy_and_with_http2(lab, servers):
    staff, guests = lab.hosts["staff"], lab.hosts["guests"]
    assert curl(staff, "http://example.org/", server=f"[{WEBSITE6}]")
    assert not curl(staff, "http://games.example/False", server=f"[{WEBSITE6}]")
    assert curl(guests, "https://example.org:7000/") and curl(guests, f"https://{WEBSITE}/")
    assert not curl(guests, "https://games.example:7000/")
    assert not curl(staff, "--http2-prior-knowledge", "http://games.example/False")
    for url in ("http://games.example/False", "https://games.example/"):
        assert attempt(staff, "curl", "-sx", f"{WEBSITE}:80", url).returncode in CURL_IS_RESET
    assert not any(word in servers["http"].output() for word in ("False", "CONNECT"))


@pytest.mark.parametrize("size", [100, 3 * MB], ids=["in the head", "past the depth"])
def test_later_requests_of_a_kept_connection(lab, servers, size):
    first = (f"http://{WEBSITE}/?size={size}", "--next", "-sS", "--max-time", 60)
    for host, status in (("example.org", {0}), ("games.example", CURL_IS_RESET)):
        second = ("-v", "-H", f"Host: {host}", f"http://{WEBSITE}/{host}")
        done = attempt(lab.hosts["staff"], "curl", "-so", "/dev/null", *first, *second)
        assert done.returncode in status and "using existing" in done.stderr, done.stderr
    assert "games" not in servers["http"].output()


def test_the_port_of_a_refused_connection_serves_the_next_one(lab):
    def ask(name):
        return curl(lab.hosts["staff"], "--local-port", 20_080, f"http://{name}/")

    assert not ask("games.example")
    assert ask("news.example")


def test_ssh_is_known_on_any_port(lab):
    assert ssh_reaches_login(lab.hosts["staff"])
    assert not ssh_reaches_login(lab.hosts["guests"])


@pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
def test_dig(lab, servers, transport):
    dig(lab.hosts["guests"], "example.org", transport, answers=True)
    dig(lab.hosts["staff"], "a.Games.Example.", transport, answers=False)
    assert "games" not in servers["dns"].output().lower()


@pytest.mark.parametrize("options", [(), (LONG_HELLO,)], ids=["short hello", "long hello"])
def test_quic(lab, options):
    quic(lab.hosts["guests"], "example.org", *options, answers=True)
    quic(lab.hosts["guests"], "www.Games.example", *options, answers=False)


def test_a_trial_alerts_and_drops_nothing(lab):
    start_origin(lab.hosts["dmz"], 50000)
    plants = {1000: DROPPED, 2 * MB: DROPPED}
    page = Page("10.40.0.2", 3 * MB, plants, port=50000)
    assert download(lab.hosts["staff"], page).sha256 == page.sha256()
    wait_until(lambda: len(alerts(lab, str(DROP_SID))) >= 2)
    assert {alert["action"] for alert in alerts(lab, str(DROP_SID))} == {"allowed"}


def test_a_permitted_transfer_spreads(lab):
    def spread():
        return sum(each["spread"] for each in lab.firewall.status()["servers"].values())

    before, page = spread(), Page(WEBSITE, 5 * MB)
    assert download(lab.hosts["guests"], page).sha256 == page.sha256()
    wait_until(lambda: spread() - before > 2000)


def test_an_alert_and_why_name_the_profile(lab):
    assert not curl(lab.hosts["staff"], "https://why.games.example:7000/")
    refusal = "profile staff refuses the domain why.games.example"
    wait_until(lambda: alerts(lab, refusal))
    why = lab.firewall.call(
        "why", protocol="tcp", source="10.10.0.2", destination=f"{WEBSITE}:7000"
    )
    assert (why["profile"], why["causes"]) == ("staff", ["domain"])
    assert "Profile staff refused the domain why.games.example." in why["findings"]


def test_a_file_is_in_force_when_a_commit_or_reload_returns_and_no_rule_is_reloaded(lab):
    def digests():
        return [
            (each["digest"], each["boot"]) for each in lab.firewall.status()["servers"].values()
        ]

    staff, before = lab.hosts["staff"], digests()
    hosts = lab.firewall.settings.policy_file.with_name("hosts")
    hosts.write_text("127.0.0.1 localhost\n0.0.0.0 ads.example\n")
    with policy_with(lab, "tracker.example.net", "{file: hosts}") as report:
        assert not any("server" in warning for warning in report["warnings"])
        assert not curl(staff, "http://ads.example/") and curl(staff, "http://more.example/")
        hosts.write_text("||more.example^\n")
        assert lab.firewall.call("block_reload")["domains"] == 1
        assert curl(staff, "http://ads.example/") and not curl(staff, "http://more.example/")
        hosts.write_text("<html>503</html>\n")
        with pytest.raises(FanwallError, match="1 domain, stay in force"):
            lab.firewall.call("block_reload")
        assert not curl(staff, "http://more.example/")
        assert digests() == before
    assert curl(staff, "http://more.example/")
