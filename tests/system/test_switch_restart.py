"""The switch is killed in the middle of a real, spread download through NAT."""

import signal

import pytest

from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.web import Page, download, once_past, start_origin
from tests.support.labs import MB, OFFICE, WEBSITE, lab_for


@pytest.mark.long
def test_a_download_outlives_the_switch(switch_kind, tmp_path_factory):
    options = {"signatures": LAB_RULES, "servers": 2, "spread": "always"}
    with lab_for(OFFICE, switch_kind, tmp_path_factory, **options) as lab:
        firewall, page = lab.firewall, Page(WEBSITE, 40 * MB)

        def restart():
            firewall.switch.signal_all(signal.SIGKILL)
            firewall.start_switch()

        start_origin(lab.hosts["wan"])
        lab.hosts["lan"].namespace.sysctl("ipv4/tcp_rmem", "4096 65536 65536")
        got = download(lab.hosts["lan"], page, once_past(3 * MB, restart))
        assert got.sha256 == page.sha256()
        status = firewall.status()
        assert status["controller"]["restored"] == 1
        assert status["packets"]["released"] > 10_000  # since the restart
        assert [server["adopted"] for server in status["servers"].values()] == [0, 0]
