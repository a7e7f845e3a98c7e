"""SYN floods at a published server, over IPv4 and IPv6 at once, and its real Linux clients."""

import json
import socket
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

import pytest
from scapy.layers.inet import TCP
from scapy.layers.l2 import Ether

from fanwall_bench.flood.forging import FORGED, arrivals, flooding, forged_arrivals, syn_from
from fanwall_lab import origin
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.nodes import HOST_INTERFACE
from fanwall_lab.processes import threads
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, start_origin
from tests.support.labs import DROPPED, MB, WEBSITE, counted, lab_for

SITE = Path(__file__).with_name("site.yaml")
PUBLISHED = {4: ("198.51.100.1", 8080), 6: ("2001:db8:1::2", 8080)}  # the first is a forwarded port
RATE = 1000  # of each flood
PAGE_BYTES = 20_000
SILENT = {4: "192.0.2.7", 6: "2001:db8:dead::7"}  # addresses that never answer

# For the outside host, as the router of a client's site. It never answers in its client's place.
STRICT_ROUTER = """
table inet router {
    chain input {
        type filter hook input priority 0;
        meta l4proto tcp ct state invalid drop
    }
    chain forward {
        type filter hook forward priority 0; policy drop;
        ct state established,related accept
        iif site ct state new accept
    }
    chain translate {
        type nat hook postrouting priority 100;
        iif site %s
    }
}
"""

# Sends the site's own clients back to its published server, as if from another site with fanwall.
TURN_BACK = f"""
table ip back {{
    chain arriving {{
        type nat hook prerouting priority -100;
        ip daddr {WEBSITE} tcp dport 8080 dnat to {PUBLISHED[4][0]}
    }}
    chain leaving {{
        type nat hook postrouting priority 100;
        ct status dnat snat to 198.19.1.1
    }}
}}
"""

_sites = count(1)


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    options = ("--session-rate", "200")
    with lab_for(SITE, switch_kind, tmp_path_factory, controller_options=options) as running:
        wan = running.hosts["wan"]
        for version, network in FORGED.items():
            wan.run("ip", "route", "add", "blackhole", str(network))
            wan.run("ip", "route", "add", "blackhole", SILENT[version])
            wan.namespace.sysctl(f"ipv{version}/conf/all/forwarding", 1)
        start_origin(wan)
        start_origin(running.hosts["staff"], 8080)
        yield running


def floods(lab):
    return {(f["destination"], f["port"]): f["state"] for f in lab.firewall.status()["floods"]}


def wait_for_protection(lab):
    wanted = dict.fromkeys(PUBLISHED.values(), "challenging")
    wait_until(lambda: wanted.items() <= floods(lab).items(), what="the protection")


@contextmanager
def under_flood(lab):
    with ExitStack() as stack:
        for target in PUBLISHED.values():
            stack.enter_context(flooding(lab.hosts["wan"], target, RATE, 600))
        wait_for_protection(lab)
        yield


def total(lab, counter):
    return sum(server[counter] for server in lab.firewall.status()["servers"].values())


@contextmanager
def client_site(lab, translation=None):
    """Yields a host at a new address behind the outside host, and the sources that it appears as.

    With a `translation`, the outside host is also its firewall.
    """
    router, number = lab.hosts["wan"].namespace, next(_sites)
    own = {4: f"10.99.{number}.2", 6: f"2001:db8:99:{number}::2"}
    public = {4: f"198.19.0.{number}", 6: f"2001:db8:98::{number}"}
    gateway = {version: f"{address[:-1]}1" for version, address in own.items()}
    with Namespace.create() as client, ExitStack() as undo:
        client.sysctl("ipv6/conf/default/disable_ipv6", 0)
        client.sysctl("ipv6/conf/default/accept_dad", 0)
        add_veth(router, "site", client, HOST_INTERFACE)
        undo.callback(router.run, "ip", "link", "delete", "site")
        for version, length in ((4, 24), (6, 64)):
            router.run("ip", "address", "add", f"{gateway[version]}/{length}", "dev", "site")
            client.run("ip", "address", "add", f"{own[version]}/{length}", "dev", HOST_INTERFACE)
            client.run("ip", "route", "add", "default", "via", gateway[version])
        if translation is not None:
            nat = f"snat ip to {public[4]} {{0}}; iif site snat ip6 to {public[6]} {{0}}"
            rules = "accept" if translation == "none" else nat.format(translation)
            router.run("nft", "-f", "-", stdin=STRICT_ROUTER % rules)
            undo.callback(router.run, "nft", "flush", "ruleset")
        yield client, own if translation in (None, "none") else public


def fetch(client, version):
    """Returns the address that the published server saw."""
    with client.entered(), closing(HTTPConnection(*PUBLISHED[version], timeout=30)) as web:
        web.request("GET", f"/?size={PAGE_BYTES}")
        response = web.getresponse()
        assert response.read() == b"".join(origin.content(PAGE_BYTES, {}))
        return response.headers["X-Client"]


def cable_of(lab, name):
    return lab.hosts[name].namespace.packet_socket(HOST_INTERFACE)


def frames_to_silent(cable, version):
    address = socket.inet_pton(socket.AF_INET if version == 4 else socket.AF_INET6, SILENT[version])
    return [frame for frame in arrivals(cable) if address in frame]


def cookie(lab, version=4):
    """The numbers in the answer to a SYN that is always the same."""
    with cable_of(lab, "wan") as cable:
        syn = syn_from(lab.hosts["wan"], SILENT[version], PUBLISHED[version])
        frame, *_ = wait_until(lambda: cable.send(syn) and frames_to_silent(cable, version))
    return Ether(frame)[TCP].seq, Ether(frame)[TCP].ack


@pytest.fixture(scope="class")
def at_server(lab):
    """Floods, and receives what the published server does from the moment that it is protected."""
    with under_flood(lab), cable_of(lab, "staff") as cable:
        yield cable


@pytest.mark.usefixtures("at_server")
class TestDuringAFlood:
    @pytest.mark.parametrize(
        "translation",
        [None, "none", "persistent", "fully-random"],
        ids=["direct", "stateful firewall", "NAT", "NAT with random ports"],
    )
    def test_a_real_client_proves_its_address_and_is_served(self, lab, translation):
        with client_site(lab, translation) as (client, sources):
            for version, source in sources.items():
                before = total(lab, "proofs")
                assert fetch(client, version) == source
                wait_until(lambda before=before: total(lab, "proofs") > before, what="its proof")

    def test_a_client_whose_own_firewall_inspects_it_is_served(self, lab):
        """Its Suricata drops the cookie, so the agent there must answer in its place."""
        wan, page = lab.hosts["wan"], Page(WEBSITE, PAGE_BYTES, port=8080)
        wan.run("nft", "-f", "-", stdin=TURN_BACK)
        result = download(lab.hosts["guests"], page)
        wan.run("nft", "flush", "ruleset")
        assert (result.sha256, result.seen_from) == (page.sha256(), "198.19.1.1")

    def test_a_proven_client_is_still_inspected(self, lab):
        page = Page(PUBLISHED[4][0], 50_000, {9000: DROPPED}, port=8080)
        result = download(lab.hosts["wan"], page, stalls_near=9000)
        assert result.error
        assert 0 < result.size < 9000 + len(DROPPED)

    def test_another_zone_is_served_unchallenged(self, lab):
        page = Page(WEBSITE, MB)
        with cable_of(lab, "guests") as cable:
            assert download(lab.hosts["guests"], page).sha256 == page.sha256()
            segments = (Ether(frame).getlayer(TCP) for frame in list(arrivals(cable))[:20])
            assert len({each.ack for each in segments if each and each.flags.S}) == 1

    @pytest.mark.parametrize("version", PUBLISHED)
    def test_a_forged_source_gets_one_answer_no_longer_than_its_syn(self, lab, version):
        syn, answers = syn_from(lab.hosts["wan"], SILENT[version], PUBLISHED[version]), []
        with cable_of(lab, "wan") as cable:
            for _ in range(10):
                cable.send(syn)
            wait_until(lambda: answers.extend(frames_to_silent(cable, version)) or answers)
            before = total(lab, "challenged")
            wait_until(lambda: total(lab, "challenged") > before + RATE)
            answers += frames_to_silent(cable, version)
        assert len(answers) <= 10
        assert {str(Ether(frame)[TCP].flags) for frame in answers} == {"SA"}
        assert max(map(len, answers)) <= max(len(syn), 60)

    def test_no_forged_syn_reaches_the_server_or_the_controller(self, lab, at_server):
        before, challenged = counted(lab, "rationed"), counted(lab, "challenged")
        wait_until(lambda: counted(lab, "challenged") > challenged + RATE)
        assert counted(lab, "rationed") == before
        assert forged_arrivals(at_server) == 0

    @pytest.mark.long
    def test_the_key_changes_by_itself(self, lab):
        first = cookie(lab)
        wait_until(lambda: cookie(lab) != first, 90, "another key")

    @pytest.mark.long
    def test_each_server_draws_its_own_key_and_can_stand_in_for_another(self, lab):
        cookies = []
        for name in ("ids1", "ids2", "ids1"):
            lab.firewall.stop_server(name)
            wait_until(lambda name=name: not lab.firewall.status()["servers"][name]["live"])
            cookies.append(cookie(lab))
            with client_site(lab) as (client, sources):
                assert fetch(client, 4) == sources[4]
            lab.firewall.start_server(name)
            lab.firewall.wait_ready()
        assert len(set(cookies)) == 3


def test_a_switch_that_falls_behind_challenges_fewer_until_it_has_time_again(lab, switch_kind):
    if switch_kind is not SwitchKind.EMBEDDED:
        pytest.skip("BMv2 does not count the frames that it loses")

    def limit():
        return max(each["challenge_limit"] or 0 for each in lab.firewall.status()["floods"])

    (forwarding,) = [
        thread for thread, name in threads(lab.firewall.switch.pid).items() if name == "forwarding"
    ]
    with under_flood(lab):
        assert not limit()
        with flooding(lab.hosts["wan"], PUBLISHED[4], 0, 60), ExitStack() as undo:
            undo.callback(lab.caps.lift)
            lab.caps.set("switch", 0.25)
            lab.caps.add_thread("switch", forwarding)
            wait_until(limit, what="a limit")
            before = counted(lab, "punt_rate")
            wait_until(lambda: counted(lab, "punt_rate") > before + 20_000, what="drops by it")
        wait_until(lambda: not limit(), what="the limit to go")


def test_the_protection_turns_itself_on_and_off_and_the_log_says_so(lab):
    with under_flood(lab):
        pass
    wait_until(lambda: not floods(lab), 60, "the floods to be over")

    before = counted(lab, "challenged")
    with client_site(lab) as (client, sources):
        assert {version: fetch(client, version) for version in sources} == sources
    assert counted(lab, "challenged") == before

    def logged(target):
        lines = (lab.firewall.logs / "eve.json").read_text().split("\n")[:-1]
        told = [e["fanwall"] for e in map(json.loads, lines) if e["event_type"] == "flood"]
        return [each["state"] for each in told if (each["destination"], each["port"]) == target]

    for target in PUBLISHED.values():
        wait_until(lambda target=target: logged(target)[-1:] == ["over"], what="the log")
        assert logged(target)[0] == "challenging"
