"""Spread downloads and short sessions without pause, in a lab."""

import json
import re
import time
from pathlib import Path

import pytest

from fanwall_lab.arrivals import checking_order
from fanwall_lab.streams import Tally
from fanwall_lab.web import Page, download, start_origin
from tests.support.labs import MB, OFFICE, WATCH_SID, WATCHED, WEBSITE, alerts, lab_for

LARGE = Page(WEBSITE, 20 * MB, plants={15 * MB: WATCHED})
SMALL = Page(WEBSITE, 2000)
MINUTES = 30
ROUND_SECONDS = 10
# Records of sessions become resident as the controller first goes round its slots.
ALLOWED_GROWTH_KB = 1024


def resident_kb(lab):
    """Each agent's resident memory, apart from its program and its rings."""
    return {
        name: int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        for name in lab.firewall.servers
        for state in [lab.firewall.server_directory(name) / "serve.json"]
        for pid in json.loads(state.read_text())["agents"]
    }


@pytest.mark.long
def test_memory_is_flat_and_nothing_is_lost_or_reordered(switch_kind, tmp_path_factory):
    # Stock Suricata drops one of two FINs that cross, which would count as a loss.
    options = {"spread": "always", "server_options": ("--set", "stream.drop-invalid=no")}
    with lab_for(OFFICE, switch_kind, tmp_path_factory, **options) as lab:
        client = lab.hosts["lan"]
        start_origin(lab.hosts["wan"])
        # A window that never makes a home shed, so that any loss is a fault.
        client.namespace.sysctl("ipv4/tcp_rmem", "4096 262144 262144")
        expected, tally, memory = LARGE.sha256(), Tally(lab), []
        start = time.monotonic()
        while time.monotonic() - start < 60 * MINUTES:
            with checking_order(client) as order:
                assert download(client, LARGE).sha256 == expected
                for _ in range(10):
                    assert download(client, SMALL).size == SMALL.size
            assert order.packets > LARGE.size / 1500
            assert (order.out_of_order, order.missing) == (0, 0), str(lab.firewall.status())
            memory.append(resident_kb(lab))
            time.sleep(max(0, start + ROUND_SECONDS * len(memory) - time.monotonic()))

        print(f"{tally.total('received')} packets; kB at first {memory[0]}, at last {memory[-1]}")
        assert tally.total("shed", "dropped", "adopted") == 0
        assert tally.total("spread") > tally.total("received") / 3
        assert len(alerts(lab, WATCH_SID)) >= len(memory)
        settled = memory[len(memory) // 10]
        assert max(memory[-1][name] - settled[name] for name in settled) < ALLOWED_GROWTH_KB
