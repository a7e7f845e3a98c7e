"""Suricata's settings that follow the site and the machine."""

import json
import subprocess
from ipaddress import ip_network

import pytest

from fanwall.policy import load_policy, parse_policy
from fanwall.policy.home_networks import MOST_NETWORKS
from fanwall.site import HomeNet, Site
from fanwall_controller.inspection.site_sync import describe_site
from fanwall_inspect.bundle import Bundle
from fanwall_inspect.suricata.program import suricata
from fanwall_inspect.suricata.settings import Settings, read_settings
from fanwall_inspect.suricata.site_settings import (
    HOME_NET,
    STOCK_HOME_NET,
    SiteSettings,
    machine_memory,
)
from tests.inspect.offline import load, matches
from tests.support.labs import OFFICE, WIRE
from tests.support.traffic import CLIENT, SYN, Connection, Datagrams, write_capture

GIB, MILLION = 1 << 30, 1 << 20
LARGE = describe_site(load_policy(OFFICE), MILLION)
RULE = 'alert udp $HOME_NET any -> $EXTERNAL_NET any (content:"evil"; sid:1;)'
INTERFACES = """
interfaces:
  lan: {port: 1, zone: inside, addresses: [192.0.2.1/25]}
  wan: {port: 2, zone: outside, addresses: [192.168.0.2/24]}
"""


@pytest.fixture(scope="module")
def stock():
    return read_settings(None)


def site_of(text):
    return describe_site(parse_policy(text), MILLION)


def routes(by_gateway):
    listed = [f"{{to: {to}, via: {via}}}" for via, nets in by_gateway.items() for to in nets]
    return f"{INTERFACES}routes: [{', '.join(listed)}]\n"


def test_an_office_is_its_lan_and_dmz_and_a_wire_does_not_say():
    assert LARGE.home_networks == ("10.0.1.0/24", "10.0.2.0/24", "2001:db8:1::/64")
    assert describe_site(load_policy(WIRE), MILLION).home_networks == ()


@pytest.mark.parametrize(
    ("text", "networks"),
    [
        (routes({"192.168.0.1": ["0.0.0.0/0"]}), ["192.0.2.0/25"]),
        (routes({"192.168.0.1": ["0.0.0.0/1", "128.0.0.0/1"]}), ["192.0.2.0/25"]),
        (f"{INTERFACES}nat: [{{from: inside, to: outside, masquerade: true}}]", ["192.0.2.0/25"]),
        (INTERFACES, ["192.0.2.0/25", "192.168.0.0/24"]),
        (
            routes({"192.168.0.1": ["0.0.0.0/0", "10.0.0.0/9"], "192.0.2.2": ["10.0.0.0/8"]}),
            ["10.128.0.0/9", "192.0.2.0/25"],
        ),
        (f"{INTERFACES}home_networks: [10.0.0.2-10.0.0.4]", ["10.0.0.2/31", "10.0.0.4/32"]),
    ],
    ids=("default route", "two halves", "masquerade", "no way out", "a partner's part", "named"),
)
def test_home_is_what_is_not_behind_a_way_out(text, networks):
    assert list(site_of(text).home_networks) == networks


def test_many_routes_become_few_networks_that_cover_them_and_that_suricata_takes(tmp_path):
    branches = [f"10.{n // 40}.{n % 40 * 4}.0/24" for n in range(1000)]
    branches += [f"2001:db8:{n * 2:x}:aaaa::/64" for n in range(1, MOST_NETWORKS + 1)]
    site = site_of(f"{INTERFACES}home_networks: {json.dumps(branches)}")
    networks = list(map(ip_network, site.home_networks))

    assert len(networks) <= 2 * MOST_NETWORKS
    for branch in map(ip_network, branches):
        assert any(each.version == branch.version and each.supernet_of(branch) for each in networks)

    ends = [("10.24.156.9", "10.200.0.1"), ("10.200.0.1", "192.0.2.1")]
    frames = [Datagrams((a, 1), (b, 2)).send(CLIENT, b"evil").frames[0] for a, b in ends]
    ruleset = load(tmp_path, RULE)
    settings = ruleset.settings.updated(SiteSettings(ruleset.settings, (), site, GIB).variables)
    capture = write_capture(tmp_path / "two.pcap", frames)
    assert matches(tmp_path / "run", settings, [RULE], ruleset.files, capture) == ({0: {1}}, {})


@pytest.mark.parametrize(
    ("value", "assigned", "source"),
    [
        (STOCK_HOME_NET, (), "policy"),
        ("[10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]", (), "policy"),
        (STOCK_HOME_NET, (HOME_NET,), "user"),
        ("[10.0.0.0/8]", (), "user"),
    ],
)
def test_a_home_net_that_the_user_set_wins(value, assigned, source):
    chosen = SiteSettings(Settings({HOME_NET: value}), assigned, LARGE, GIB).home_net

    assert chosen.source == source
    assert (chosen.value == value) == (source == "user")


def test_a_site_that_names_no_networks_keeps_the_stock_value(stock):
    assert SiteSettings(stock, (), Site(), GIB).home_net == HomeNet(STOCK_HOME_NET, "stock")


def test_timeouts_cover_the_longest_of_any_service_and_are_never_lowered(stock):
    site = site_of(f"{INTERFACES}timeouts: {{services: {{tcp/22: 1d, udp/500: 1h, udp/53: 5s}}}}")
    settings = stock.updated({"flow-timeouts.icmp.established": "99999"})

    timeouts = SiteSettings(settings, (), site, GIB).flow_timeouts

    assert 1.25 * 86400 < timeouts["tcp"] < 2 * 86400
    assert 1.25 * 3600 < timeouts["udp"] < 2 * 3600
    assert timeouts["default"] > 1.25 * 600
    assert timeouts["icmp"] == 99999


def test_tcp_is_kept_as_long_in_an_emergency(stock):
    limits = SiteSettings(stock, (), LARGE, GIB).limits

    usual, urgent = (limits[f"flow-timeouts.tcp.{kind}established"] for kind in ("", "emergency-"))
    assert urgent == usual


def test_memcaps_follow_the_capacity_as_far_as_half_the_memory_allows(stock):
    roomy, small = (SiteSettings(stock, (), LARGE, memory) for memory in (64 * GIB, 2 * GIB))

    assert roomy.sessions == MILLION
    assert 220_752 < small.sessions < MILLION
    assert sum(small.memcaps.values()) < 0.51 * 2 * GIB


@pytest.mark.parametrize(
    ("value", "assigned", "kept"),
    [
        ("64mb", (), False),
        ("64 MiB", (), False),
        ("64mb", ["stream.memcap"], True),
        ("1gb", (), True),
    ],
)
def test_a_memcap_that_the_user_set_wins(value, assigned, kept):
    limits = SiteSettings(Settings({"stream.memcap": value}), assigned, LARGE, 64 * GIB).limits

    assert ("stream.memcap" not in limits) == kept


def test_a_hash_table_fits_the_users_memcap():
    limits = SiteSettings(Settings({"flow.memcap": "16mb"}), (), LARGE, 64 * GIB).limits

    assert "flow.hash-size" not in limits


def test_the_digest_follows_the_sites_networks_and_not_the_machines_memory(tmp_path, monkeypatch):
    ruleset = load(tmp_path, RULE)

    def bundle_on(memory, site):
        monkeypatch.setattr("fanwall_inspect.bundle.machine_memory", lambda: memory)
        bundle = Bundle(ruleset, bytes(14), 1500, site=site)
        return bundle.digest, bundle.files(".")["home.yaml"]

    small, large = bundle_on(2 * GIB, LARGE), bundle_on(64 * GIB, LARGE)
    assert small[0] == large[0] != bundle_on(2 * GIB, Site())[0]
    assert small[1] != large[1]


@pytest.mark.long
@pytest.mark.skipif(machine_memory() < 4 * GIB, reason="this machine has too little memory")
@pytest.mark.parametrize(("site", "fits"), [(Site(), False), (LARGE, True)], ids=("stock", "large"))
def test_a_home_suricata_holds_a_million_connections(tmp_path, site, fits):
    ruleset = load(tmp_path, RULE)
    bundle = Bundle(ruleset, bytes(14), 1500, site=site)
    for name, content in bundle.files(".").items():
        (tmp_path / name).write_bytes(content)
    (syn,) = Connection(("10.0.0.0", 1), ("192.0.2.1", 80)).segment(CLIENT, flags=SYN).frames
    frames = (syn[:27] + n.to_bytes(3) + syn[30:] for n in range(MILLION))
    write_capture(tmp_path / "syns.pcap", frames)
    counting = {"stats.enabled": "yes", "outputs.0.stats.enabled": "yes"}
    settings = read_settings(tmp_path / "home.yaml").without("outputs", "af-packet")
    unchecked = settings.updated(counting | {"stream.checksum-validation": "no"})
    (tmp_path / "home.yaml").write_text(unchecked.to_yaml())

    command = [suricata()[0], "-c", "home.yaml", "-l", ".", "-k", "none", "--simulate-ips"]
    command += ["--runmode", "single", "-r", "syns.pcap"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)

    rows = [line.split("|") for line in (tmp_path / "stats.log").read_text().splitlines()]
    counters = {row[0].strip(): row[2].strip() for row in rows if len(row) == 3}
    assert (int(counters["tcp.sessions"]) == MILLION) == fits, counters
    assert ("ips.blocked" not in counters) == fits
