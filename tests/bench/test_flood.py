"""The flood benchmark runs, and its peer and its counts work. No speed is asserted."""

import json
import math

import pytest

from fanwall.flows import TCP
from fanwall_bench.control.site import PORT
from fanwall_bench.flood.forging import flooding, forged_arrivals
from fanwall_bench.flood.sites import WAN, WEB_SERVER, site
from fanwall_bench.testbed import Testbed as Bed
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.support.labs import Terminal


def test_the_peer_serves_real_clients_and_only_its_rules_keep_forged_syns_out():
    with (
        site(Bed(switch=SwitchKind.EMBEDDED), synproxy=True) as peer,
        flooding(peer.network.hosts[WAN], WEB_SERVER, 1000, 120),
    ):
        assert all(map(math.isfinite, peer.visitors.visit(WEB_SERVER, 5, 0.1, 30)))
        peer.callers.delay_ms(TCP, PORT)  # raises unless the other zone's handshake ends
        assert forged_arrivals(peer.web_cable) == 0

        peer.network.middle.run("nft", "flush", "ruleset")
        wait_until(lambda: forged_arrivals(peer.web_cable), what="forged SYNs")


@pytest.mark.long
def test_the_benchmark_reports_both_devices_at_both_rates_and_leaves_nothing(tmp_path):
    terminal = Terminal(tmp_path)
    brief = "--rate", 10_000, "--seconds", 2, "--repeats", 1
    result = json.loads(terminal.run("bench", "flood", *brief, "--json"))
    rows = {row.pop(""): row for row in result["table"]}
    assert list(rows["Forged SYNs at the server after"].values()) == ["0"] * 4
    assert "never" not in rows["Seconds until the protection is on"].values()
    terminal.assert_nothing_is_left()
