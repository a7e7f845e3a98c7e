"""The controller's benchmarks run, and their work gets done. No speed is asserted."""

import pytest

from fanwall_bench.control import commands, listing, opening
from fanwall_lab.switches import SwitchKind

pytestmark = pytest.mark.long


def test_opening_has_a_figure_for_each_device_and_claims_no_million():
    report = opening.measure(SwitchKind.EMBEDDED, 500, 1, print)
    assert report.per_second["TCP"].keys() == {"fanwall", "nftables"}
    assert len(report.filling.per_second.runs) == 10
    *_, restart, _, million = report.targets()
    assert report.sustained.keys() == {"TCP", "UDP"}
    assert restart.measured.endswith("with 500") and not restart.met
    assert million.measured.startswith("500, at") and not million.met


def test_listing_times_both_forms():
    rows = listing.measure(SwitchKind.EMBEDDED, 3000, 1).table()
    assert [row["While running"] for row in rows] == ["nothing", "sessions", "sessions --json"]


def test_each_command_does_what_its_peer_does():
    sizes = commands.Sizes(((10, 25),), 100, 50, 80, 200, captures=(600,))
    rows = commands.measure(sizes, 1, print).rows
    assert {row.command: row.peer for row in rows} == {
        "replay": "suricata -r",
        "check": "nft -c -f",
        **dict.fromkeys(["commit", "block add", "block reload"], "nft -f"),
    }
