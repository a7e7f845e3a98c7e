"""Servers with several workers each, in a lab."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from fanwall_cli.views.status import status_lines
from fanwall_controller.telemetry.metrics import families
from fanwall_lab.arrivals import checking_order
from fanwall_lab.streams import Tally
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, once_past, start_origin
from tests.support.labs import DROPPED, MB, OFFICE, WATCH_SID, WATCHED, WEBSITE, alerts, lab_for

WORKERS = 3


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    options = {"servers": 2, "spread": "always", "server_options": ("--workers", str(WORKERS))}
    with lab_for(OFFICE, switch_kind, tmp_path_factory, **options) as lab:
        start_origin(lab.hosts["wan"])
        yield lab


def states(lab):
    directories = map(lab.firewall.server_directory, lab.firewall.servers)
    return [json.loads((directory / "serve.json").read_text()) for directory in directories]


def fed(lab):
    """The packets that each worker of each server has given to Suricata."""
    counts = []
    for state in states(lab):
        lines = Path(f"/proc/{state['agents'][0]}/net/dev").read_text().splitlines()
        received = {fields[0]: fields[2] for fields in map(str.split, lines[2:])}
        counts += [int(received[f"home{worker}-in:"]) for worker in range(WORKERS)]
    return counts


def test_one_download_is_spread_over_servers_with_workers_and_raises_every_alert(lab):
    page = Page(WEBSITE, 10 * MB, dict.fromkeys(range(MB // 2, 10 * MB, MB // 2), WATCHED))
    tally = Tally(lab)

    with checking_order(lab.hosts["lan"]) as order:
        assert download(lab.hosts["lan"], page).sha256 == page.sha256()

    assert order.out_of_order == 0
    wait_until(lambda: len(alerts(lab, WATCH_SID)) >= len(page.plants))
    wait_until(lambda: tally.total("spread") > page.size / 1500 / 2)
    assert all(helped > 100 * WORKERS for helped in tally.by_server("helped").values())


def test_a_frozen_helper_is_fenced_and_the_operator_is_told_what_it_cost(lab):
    firewall, client, page = lab.firewall, lab.hosts["lan"], Page(WEBSITE, 8 * MB)
    # Most of the page must still be unsent when the helper stops.
    client.namespace.sysctl("ipv4/tcp_rmem", "4096 524288 524288")
    tally, before, frozen = Tally(lab), firewall.status()["servers"], []

    def freeze():
        wait_until(lambda: tally.total("offloaded"))
        frozen.extend(name for name in firewall.servers if name != tally.home())
        firewall.servers[frozen[0]].signal_all(signal.SIGSTOP)

    def why():
        ends = {"source": client.address(), "destination": f"{WEBSITE}:80"}
        return firewall.call("why", protocol="tcp", **ends)

    try:
        assert download(client, page, once_past(4 * MB, freeze)).sha256 == page.sha256()
        wait_until(lambda: "helper_lost" in why()["causes"])
        assert "the helper that held it died or stalled" in " ".join(why()["findings"])
        wait_until(lambda: firewall.status()["servers"][tally.home()]["drops"]["helper_lost"])
        status = firewall.status()
    finally:
        for name in frozen:
            firewall.servers[name].signal_all(signal.SIGCONT)

    [helper] = frozen
    assert status["servers"][helper]["fences"] > before[helper]["fences"]
    text = "\n".join(status_lines(status))
    assert re.search(rf"^Times fenced as a helper.*{helper} \d", text, re.MULTILINE)
    assert re.search(rf"^helper_lost +[\d,]+ .*{tally.home()} ", text, re.MULTILINE)
    [fenced] = (each for each in families(status) if each.name == "fanwall_server_fenced")
    assert [each.labels["server"] for each in fenced.samples if each.value] == [helper]
    firewall.wait_ready()
    wait_until(lambda: not firewall.status()["servers"][helper]["fenced"])


@pytest.mark.long
def test_every_worker_is_a_home_that_drops_in_a_tail(lab):
    before = fed(lab)

    for _ in range(WORKERS):
        got = download(
            lab.hosts["lan"], Page(WEBSITE, 3 * MB, {2 * MB: DROPPED}), stalls_near=2 * MB
        )
        assert MB < got.size < 2 * MB + len(DROPPED)

    heads = [now - then > MB / 1500 for now, then in zip(fed(lab), before, strict=True)]
    assert sum(heads) == WORKERS


@pytest.mark.long
def test_the_death_of_one_worker_restarts_them_all(lab):
    before = states(lab)[0]["agents"]

    os.kill(before[-1], signal.SIGKILL)

    wait_until(lambda: (now := states(lab)[0])["ready"] and set(now["agents"]).isdisjoint(before))
    lab.firewall.wait_ready()
    page = Page(WEBSITE, 3 * MB)
    assert download(lab.hosts["lan"], page).sha256 == page.sha256()
