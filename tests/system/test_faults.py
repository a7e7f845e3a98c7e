"""Servers that fail, leave and join in the middle of a spread download."""

import os
import signal

import pytest

from fanwall_controller.inspection.ejection import LEAST_OF_MEDIAN
from fanwall_lab.arrivals import checking_order, recording
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.origin import mark
from fanwall_lab.streams import Tally
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, once_past, start_origin
from tests.support.labs import (
    DROP_MARK,
    DROPPED,
    MB,
    OFFICE,
    WEBSITE,
    counted,
    lab_for,
    live_servers,
)

SIZE = 7 * MB
FAULT_AT = 3 * MB
PLANTS = 300
LOSSY = {f"ids{number}": 0.01 for number in range(1, 5)}


# Each has a rule of its own, so that a retransmission's alert cannot stand in for a missed one.
PLANTED = Page(WEBSITE, SIZE, marks=PLANTS)


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "planted.rules"
    path.write_text(
        LAB_RULES.read_text()
        + "".join(
            f'alert tcp any any -> any any (content:"{mark(n)}"; flow:established; sid:{n + 1};)\n'
            for n in range(PLANTS)
        )
    )
    return path


def office(switch_kind, tmp_path_factory, rules, policy=OFFICE, **options):
    return lab_for(
        policy, switch_kind, tmp_path_factory, signatures=rules, spread="always", **options
    )


@pytest.fixture(scope="module")
def shared_lab(switch_kind, tmp_path_factory, rules):
    with office(switch_kind, tmp_path_factory, rules) as lab:
        start_origin(lab.hosts["wan"])
        # A window that no queue overflows with, so that any loss is the fault's doing.
        lab.hosts["lan"].namespace.sysctl("ipv4/tcp_rmem", "4096 65536 65536")
        yield lab


@pytest.fixture
def lab(shared_lab):
    """All four servers are live, whatever the last test did to them."""
    firewall = shared_lab.firewall
    for name in firewall.server_namespaces:
        if name not in firewall.servers or firewall.servers[name].exit_code is not None:
            firewall.restart_server(name)
        firewall.servers[name].signal_all(signal.SIGCONT)
        firewall.call("undrain", server=name)
    firewall.wait_ready()
    return shared_lab


def download_with(lab, fault, page=PLANTED, stalls_near=None):
    """Calls `fault` with the session's home and a helper, well into the tail."""
    tally = Tally(lab)

    def strike():
        wait_until(lambda: tally.total("spread") > 500)
        home = tally.home()
        fault(home, next(name for name in lab.firewall.servers if name != home))

    got = download(lab.hosts["lan"], page, once_past(FAULT_AT, strike), stalls_near=stalls_near)
    assert got.size > FAULT_AT
    return got


def watch_plants(lab):
    """A function that gives the plants for which no alert has come since."""

    def events():
        return [
            (event["flow_id"], event["alert"]["signature_id"]) for event in lab.firewall.alerts()
        ]

    old = set(events())
    return lambda: set(range(PLANTS)) - {sid - 1 for _, sid in set(events()) - old}


def assert_none_missed(missed):
    try:
        wait_until(lambda: not missed(), timeout=5)
    finally:
        assert missed() == set()


def send(lab, server, number):
    lab.firewall.servers[server].signal_all(number)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_failed_helper_reorders_no_packet_and_misses_no_payload(lab, number):
    """The packets that the helper held are lost with it, and TCP sends them again."""
    missed = watch_plants(lab)
    with checking_order(lab.hosts["lan"]) as order:
        got = download_with(lab, lambda home, helper: send(lab, helper, number))
    assert got.sha256 == PLANTED.sha256()
    assert order.out_of_order == 0
    wait_until(lambda: len(live_servers(lab)) == 3)
    assert_none_missed(missed)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_failed_homes_transfer_goes_on_and_stays_inspected(lab, number, tmp_path):
    page, tally = Page(WEBSITE, SIZE, {SIZE - MB: DROPPED}), Tally(lab)
    with recording(lab.hosts["lan"], tmp_path / "lan.pcap"):
        got = download_with(lab, lambda home, helper: send(lab, home, number), page, SIZE - MB)
    assert SIZE - 2 * MB < got.size < SIZE - MB + len(DROPPED)
    assert DROP_MARK not in (tmp_path / "lan.pcap").read_bytes()
    assert tally.total("adopted") >= 1


def test_draining_the_home_leaves_the_transfer_intact(lab):
    missed, drained = watch_plants(lab), []

    def drain(home, helper):
        drained.append(lab.firewall.call("drain", server=home)["server"])

    assert download_with(lab, drain).sha256 == PLANTED.sha256()
    assert_none_missed(missed)
    tally = Tally(lab)
    download(lab.hosts["lan"], Page(WEBSITE, 4 * MB))
    wait_until(lambda: tally.total("spread") > 1000)
    assert tally.judged()[drained[0]] == 0


def test_a_server_that_joins_takes_a_share_of_a_running_transfer(lab):
    lab.firewall.stop_server("ids4")
    wait_until(lambda: "ids4" not in live_servers(lab))
    missed, tally = watch_plants(lab), Tally(lab)
    got = download_with(lab, lambda home, helper: lab.firewall.restart_server("ids4"))
    assert got.sha256 == PLANTED.sha256()
    # The download stood still during the restart. No helper at work has less than this share.
    least = (SIZE - FAULT_AT) / 1500 * LEAST_OF_MEDIAN / len(lab.firewall.servers)
    wait_until(lambda: tally.by_server("helped")["ids4"] > least)
    assert_none_missed(missed)


def test_a_reload_takes_effect_in_a_running_transfer_with_no_gap(lab, rules):
    def digests():
        return {server["digest"] for server in lab.firewall.status()["servers"].values()}

    def reload():
        with rules.open("a") as file:
            print('drop tcp any any -> any any (content:"<newly bad>"; sid:7000;)', file=file)
        for server in lab.firewall.servers.values():
            os.kill(server.pid, signal.SIGHUP)

    def reloaded():
        return len(digests()) == 1 and not digests() & {0, *old}

    missed, old, last = watch_plants(lab), digests(), SIZE - 10_000
    reload_done = once_past(SIZE - 2 * MB, lambda: wait_until(reloaded, timeout=120))
    start_reload = once_past(FAULT_AT, reload)
    page = Page(WEBSITE, SIZE, {last: b"<newly bad>" * 2}, PLANTS)
    got = download(
        lab.hosts["lan"],
        page,
        lambda size: (start_reload(size), reload_done(size)),
        stalls_near=last,
    )
    assert last - 2000 < got.size < last + 22
    assert_none_missed(missed)


def test_on_failure_pass_lets_traffic_by_only_while_no_server_is_live(
    switch_kind, tmp_path_factory, rules, tmp_path
):
    policy = tmp_path / "open.yaml"
    policy.write_text(OFFICE.read_text().replace("on_failure: drop", "on_failure: pass"))
    page = Page(WEBSITE, 100_000, {50_000: DROPPED})
    with office(switch_kind, tmp_path_factory, rules, policy, servers=1) as lab:
        start_origin(lab.hosts["wan"])
        assert 0 < download(lab.hosts["lan"], page, stalls_near=50_000).size < 50_030
        assert counted(lab, "bypassed") == 0

        send(lab, "ids1", signal.SIGKILL)
        wait_until(lambda: not live_servers(lab))
        assert download(lab.hosts["lan"], page).sha256 == page.sha256()
        assert counted(lab, "bypassed") > 50

        lab.firewall.restart_server("ids1")
        assert 0 < download(lab.hosts["lan"], page, stalls_near=50_000).size < 50_030


@pytest.mark.parametrize("rounds", [1, pytest.param(15, marks=pytest.mark.long)])
def test_loss_on_the_server_links_hides_no_payload(switch_kind, tmp_path_factory, rules, rounds):
    with office(switch_kind, tmp_path_factory, rules, losses=LOSSY) as lab:
        start_origin(lab.hosts["wan"])
        lan, tally, pcap = lab.hosts["lan"], Tally(lab), lab.network.directory / "lan.pcap"
        for number in range(rounds):
            missed = watch_plants(lab)
            with checking_order(lan) as order:
                assert download(lan, PLANTED).sha256 == PLANTED.sha256()
            assert order.missing > 50
            assert order.out_of_order == 0
            assert_none_missed(missed)

            depth = 3 * MB + number * 100_003
            with recording(lan, pcap):
                got = download(lan, Page(WEBSITE, 2 * depth, {depth: DROPPED}), stalls_near=depth)
            assert 2 * MB < got.size < depth + len(DROPPED)
            assert DROP_MARK not in pcap.read_bytes()
        assert tally.total("spread") > tally.total("inspected")


@pytest.mark.long
def test_payloads_are_found_beyond_four_gibibytes(switch_kind, tmp_path_factory, rules):
    size = 4500 * MB
    with office(switch_kind, tmp_path_factory, rules) as lab:
        start_origin(lab.hosts["wan"])
        missed, tally = watch_plants(lab), Tally(lab)
        page = Page(WEBSITE, size + 2 * MB, {size + MB: DROPPED}, PLANTS)
        assert (
            size
            < download(lab.hosts["lan"], page, stalls_near=size + MB).size
            < size + MB + len(DROPPED)
        )
        assert_none_missed(missed)
        assert tally.total("spread") > size / 1500 / 2
