"""A flood that goes on through a failover."""

import pytest

from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.waiting import wait_until
from tests.controller.harness import D, tcp
from tests.controller.test_floods import connects_by_cookie, flooding, floods, from_many, wait_for
from tests.pair.harness import policy, running_pair

POLICY = policy(
    "{name: inbound, from: outside, action: allow}",
    more="zones: {outside: {new_sessions: 100}}\ninspection: {servers: {ids1: {port: 11}}}",
)
TARGET = "tcp", f"{D}:80"


@pytest.mark.long
def test_only_the_active_member_challenges(switch_kind, tmp_path):
    with running_pair(switch_kind, tmp_path, POLICY, LAB_RULES) as pair:
        wall, first = pair.follow(), pair[pair.active]

        def packets():
            return first.call("sync")["packets"]

        with flooding(wall, from_many(wall, tcp("S", dport=80))):  # at the first's MAC address
            wait_for(wall, {TARGET: "challenging"})
            pair.failover()
            wait_until(lambda: first.status()["floods"][0]["state"] == "rationed")
            before = packets()
            wait_until(lambda: packets()["rationed"] > before["rationed"] + 100)
            assert packets()["challenged"] == before["challenged"]
            assert floods(wall) == {}
        with flooding(wall, from_many(wall, tcp("S", dport=80), first=30_000)):
            wait_for(wall, {TARGET: "challenging"})
            connects_by_cookie(wall, "198.51.100.77", D)
