"""The example wire, with real hosts and a long cable."""

import re

import pytest

from fanwall_lab.streams import Tally
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, start_origin
from tests.support.labs import MB, WIRE, lab_for


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    with lab_for(
        WIRE, switch_kind, tmp_path_factory, spread="always", delays={"far": 0.005}
    ) as lab:
        start_origin(lab.hosts["far"])
        yield lab


@pytest.mark.parametrize("version", [4, 6])
def test_hosts_find_each_other_and_a_download_spreads(lab, version):
    page, tally = Page(lab.hosts["far"].address(version), 4 * MB), Tally(lab)
    got = download(lab.hosts["near"], page)
    assert (got.sha256, got.seen_from) == (page.sha256(), lab.hosts["near"].address(version))
    wait_until(lambda: tally.total("spread") > 1000)


def test_a_cable_delays_both_ways(lab):
    said = lab.hosts["near"].run("ping", "-c3", "-i0.1", "far")
    assert float(re.search(r"mdev = ([\d.]+)", said)[1]) >= 10
