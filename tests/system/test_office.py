"""The example office, with real hosts."""

import pytest
from scapy.layers.inet import IP, UDP, Ether

from fanwall.headers import Kind, add_shim
from fanwall_lab.arrivals import checking_order, recording
from fanwall_lab.streams import Tally, stream
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, start_origin
from tests.support.labs import (
    DROP_MARK,
    DROP_SID,
    DROPPED,
    MB,
    OFFICE,
    WATCH_SID,
    WATCHED,
    WEBSITE,
    alerts,
    counted,
    lab_for,
    live_servers,
)


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    with lab_for(OFFICE, switch_kind, tmp_path_factory, spread="always") as lab:
        start_origin(lab.hosts["wan"])
        start_origin(lab.hosts["dmz"], 8080)
        start_origin(lab.hosts["dmz"], 22)
        yield lab


@pytest.fixture
def lan(lab):
    return lab.hosts["lan"]


@pytest.mark.parametrize("size", [10 * MB, pytest.param(1000 * MB, marks=pytest.mark.long)])
def test_a_spread_download_through_nat_arrives_intact_and_in_order(lab, lan, size):
    page, tally = Page(WEBSITE, size), Tally(lab)
    with checking_order(lan) as order:
        got = download(lan, page)
    assert (got.sha256, got.seen_from) == (page.sha256(), "198.51.100.1")
    assert order.packets > size / 1500 * 0.9
    assert order.out_of_order == 0
    assert tally.total("spread") > size / 1500 / 2
    assert all(tally.by_server("helped").values())


def test_a_spread_upload_arrives_in_order(lab):
    tally = Tally(lab)
    with checking_order(lab.hosts["wan"]) as order:
        stream(lab.hosts["lan"], lab.hosts["wan"], 2)
    assert order.packets > 0
    assert order.out_of_order == 0
    assert tally.total("spread") > 0


@pytest.mark.parametrize("address", [WEBSITE, "2001:db8:e::10"])
def test_a_payload_planted_in_a_spread_tail_never_arrives(lab, lan, address, tmp_path):
    before, tally = len(alerts(lab, DROP_SID)), Tally(lab)
    with recording(lan, tmp_path / "lan.pcap"):
        got = download(lan, Page(address, 6 * MB, {5 * MB: DROPPED}), stalls_near=5 * MB)
    assert 4 * MB < got.size < 5 * MB + len(DROPPED)
    arrived = (tmp_path / "lan.pcap").read_bytes()
    assert len(arrived) > got.size
    assert DROP_MARK not in arrived
    assert tally.total("spread") > 1000
    wait_until(lambda: len(alerts(lab, DROP_SID)) > before)


def test_every_watched_payload_in_head_and_tail_raises_its_alert(lab, lan):
    page = Page(WEBSITE, 8 * MB, dict.fromkeys(range(MB // 2, 8 * MB, MB // 4), WATCHED))
    assert download(lan, page).sha256 == page.sha256()
    wait_until(lambda: len(alerts(lab, WATCH_SID)) >= len(page.plants))
    assert {event["dest_ip"] for event in alerts(lab, WATCH_SID)} == {"10.0.1.2"}


def test_a_request_that_a_rule_drops_gets_no_answer(lab, lan):
    got = download(lan, Page(WEBSITE, path="/etc/passwd"), stalls_near=0)
    assert got.error
    assert not got.seen_from
    [event] = wait_until(lambda: alerts(lab, 9000001))
    assert (event["alert"]["action"], event["src_ip"]) == ("blocked", "10.0.1.2")


@pytest.mark.parametrize("client", ["wan", "lan"])
def test_the_published_server_answers_at_the_outside_address(lab, client):
    page = Page("198.51.100.1", 100_000)
    assert download(lab.hosts[client], page).sha256 == page.sha256()


def test_a_port_that_no_rule_permits_is_denied_and_counted(lab):
    before = counted(lab, "policy")
    got = download(lab.hosts["wan"], Page("10.0.2.2", port=22), stalls_near=0)
    assert "(28)" in got.error  # timed out
    assert counted(lab, "policy") > before


def test_a_rejected_port_is_refused_at_once(lab, lan):
    start_origin(lab.hosts["wan"], 23)
    assert "(7)" in download(lan, Page(WEBSITE, port=23)).error


def test_an_allowed_transfer_stays_in_the_switch(lab, lan):
    page, before = Page("10.0.2.2", 2 * MB, {MB: DROPPED}, port=22), counted(lab, "express")
    assert download(lan, page).sha256 == page.sha256()
    assert counted(lab, "express") > before + 1000


@pytest.mark.parametrize("kind", list(Kind), ids=lambda kind: kind.name)
def test_a_shim_from_a_data_port_is_dropped_and_counted(lab, lan, kind):
    inner = lab.network.settings.policy.interfaces["lan"]
    packet = Ether(dst=inner.mac.to_bytes(6), src="02:00:00:00:00:02")
    packet /= IP(src="10.0.1.2", dst=WEBSITE) / UDP() / b"forged"
    before = counted(lab, "forged_shim")
    with (
        lan.namespace.packet_socket("eth0") as near,
        lab.hosts["wan"].namespace.packet_socket("eth0") as far,
    ):
        near.send(add_shim(bytes(packet), kind=kind, slot=1, epoch=1, home=1, interface=inner.id))
        wait_until(lambda: counted(lab, "forged_shim") == before + 1)
        far.setblocking(False)
        with pytest.raises(BlockingIOError):
            while True:
                assert b"forged" not in far.recv(2000)


def test_with_no_live_server_inspected_traffic_stops_and_allowed_traffic_goes_on(lab, lan):
    firewall = lab.firewall
    for name in list(firewall.servers):
        firewall.stop_server(name)
    wait_until(lambda: not live_servers(lab))
    before = counted(lab, "no_server")

    assert "(28)" in download(lan, Page(WEBSITE, 1), stalls_near=0).error
    assert counted(lab, "no_server") > before
    allowed = Page("10.0.2.2", MB, port=22)
    assert download(lan, allowed).sha256 == allowed.sha256()
    assert "1 received" in lan.run("ping", "-c1", WEBSITE)

    firewall.start_server("ids3")
    firewall.wait_ready()
    assert download(lan, Page(WEBSITE, 1)).size == 1
