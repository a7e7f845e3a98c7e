"""Roles between two real controllers, in what a lab cannot do: other keys, and leaving the pair."""

import shutil

import pytest
from scapy.layers.inet import UDP

from fanwall.errors import FanwallError
from fanwall_controller.pair.key import make_key
from fanwall_lab.waiting import wait_until
from tests.controller.harness import Talk
from tests.pair.harness import policy, running_pair
from tests.system.pairs import PATIENCE, await_problem, commit

pytestmark = pytest.mark.long


def test_members_with_different_keys_are_both_active_and_say_why(pair):
    standby = pair[pair.standby]
    key = standby.directory / "pair.pem"
    right = key.rename(key.with_name("right.pem"))
    try:
        make_key(key)
        standby.start_controller()
        wait_until(lambda: set(pair.roles().values()) == {"active"}, PATIENCE, "two actives")
        for member in pair.members.values():
            await_problem(member, "VRRP with a wrong signature arrives")
    finally:
        right.replace(key)
    pair.wait_settled()


def test_the_first_member_leaves_and_joins_a_pair_with_its_sessions(switch_kind, tmp_path):
    alone = "\n".join(line for line in policy().splitlines() if not line.startswith("pair:"))
    with running_pair(switch_kind, tmp_path) as pair:
        talk = Talk(pair.wall).exchange_datagrams()
        pair.kill("b")
        shutil.rmtree(pair["b"].directory / "state")
        await_problem(pair["a"], "no link to b")
        commit(pair["a"], alone)
        wait_until(lambda: not pair.state("a"), PATIENCE, "the pair to end")
        with pytest.raises(FanwallError, match="not one of a pair"):
            pair["a"].call("failover")
        talk.server_says(UDP() / b"alone")

        commit(pair["a"], policy())
        assert pair.active == "a"
        talk.server_says(UDP() / b"paired")
        pair.start("b")
        pair.failover()
        assert pair.active == "b"
        talk.server_says(UDP() / b"at the other")
