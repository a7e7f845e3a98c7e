"""A lab's links, with no firewall in it."""

import os
from pathlib import Path

import pytest

from fanwall.errors import FanwallError
from fanwall_lab.network import running_network
from fanwall_lab.topology import LabSettings


@pytest.fixture(scope="module")
def network(switch_kind, tmp_path_factory):
    policy = Path(__file__).with_name("site.yaml")
    settings = LabSettings(policy_file=policy, switch=switch_kind, servers=1)
    with running_network(settings, tmp_path_factory.mktemp("lab")) as network:
        yield network


@pytest.mark.skipif(os.cpu_count() == 1, reason="one CPU keeps the order by itself")
def test_both_ends_of_every_link_steer_a_flow_to_one_cpu(network):
    ends = [end for link in network.net.links for end in (link.intf1, link.intf2)]
    assert {end.node.name for end in ends} >= {"staff", "cable1", "firewall", "ids1"}
    for end in ends:
        mask = end.node.run("cat", f"/sys/class/net/{end.name}/queues/rx-0/rps_cpus")
        assert int(mask.replace(",", ""), 16), f"{end.name} of {end.node.name}"


def test_a_silent_host_keeps_its_link_and_answers_nothing_until_it_is_back(network):
    wan, middle = network.hosts["wan"], network.middle
    middle.run("ip", "address", "add", "198.51.100.1/24", "dev", "sw3")
    ping = ("ping", "-c1", "198.51.100.2")
    middle.run(*ping)
    for _ in range(2):
        wan.go_silent()
    with pytest.raises(FanwallError, match=" 0 received"):
        middle.run(*ping, "-W0.2")
    assert "LOWER_UP" in middle.run("ip", "link", "show", "sw3")
    for _ in range(2):
        wan.come_back()
    assert " 1 received" in middle.run(*ping)
