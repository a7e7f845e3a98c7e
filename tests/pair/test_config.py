"""What the active member copies of its configuration, between two real controllers."""

from tests.controller.harness import Talk


def test_either_member_carries_new_sessions(pair):
    Talk(pair.wall).exchange_datagrams()
    before = pair.active
    Talk(pair.failover()).exchange_datagrams()
    assert pair.standby == before
    assert pair.wall.strays() == []
