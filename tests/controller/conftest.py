from contextlib import closing

import pytest

from fanwall_lab.firewall import Settings
from fanwall_lab.rig import rig
from tests.controller.harness import Harness, policy

SIGNATURES = """
drop ip any any -> any any (msg:"forbidden"; content:"FORBIDDEN"; sid:1;)
drop udp any any -> any any (msg:"forbidden datagram"; content:"FORBIDDEN"; sid:4;)
alert tcp any any -> any any (msg:"stray"; stream-event:est_packet_out_of_window; sid:5;)
alert tcp-pkt any any -> any any (msg:"noted"; content:"NOTED"; sid:2;)
alert tcp any any -> any any (msg:"reply"; flow:established,to_client; content:"ECHOED"; sid:3;)
"""


def start_wall(switch_kind, directory, **more_settings):
    """The body of a fixture."""
    (directory / "policy.yaml").write_text(policy())
    (directory / "test.rules").write_text(SIGNATURES)
    settings = Settings(
        policy_file=directory / "policy.yaml",
        switch=switch_kind,
        signatures=directory / "test.rules",
        profile="standard",
        **more_settings,
    )
    with rig(settings, directory) as running, closing(Harness(running)) as wall:
        yield wall


@pytest.fixture(scope="package")
def running_wall(switch_kind, tmp_path_factory):
    yield from start_wall(switch_kind, tmp_path_factory.mktemp("wall"))


@pytest.fixture
def wall(running_wall):
    """The default policy and no sessions. Nothing may come out that the test did not expect."""
    wall = running_wall
    wall.answers_neighbours = True
    wall.call("sessions", kill=True)
    if wall.text != policy():
        wall.commit(policy())
    yield wall
    assert wall.strays() == []
    assert "fault" not in wall.counts()


@pytest.fixture(params=["allow", "inspect"])
def action(request, wall):
    """Runs a test on the express path, and through Suricata."""
    if request.param != "allow":
        wall.commit(policy(action=request.param))
    return request.param
