import pytest

from tests.pair.harness import policy, running_pair


@pytest.fixture(scope="package")
def shared_pair(switch_kind, tmp_path_factory):
    with running_pair(switch_kind, tmp_path_factory.mktemp("pair")) as pair:
        yield pair


@pytest.fixture
def pair(shared_pair):
    """A settled pair with the default policy and no sessions. Either member may be the active.

    A test must mend what it cuts. What it kills is started again.
    """
    pair = shared_pair
    for member in pair.members.values():
        member.thaw()
        member.start()
    for member in pair.members.values():
        member.wait_ready()
    pair.wait_settled()
    wall = pair.follow()
    wall.call("sessions", kill=True)
    if wall.text != policy():
        pair.commit(policy())
        pair.wait_settled()
    wall.drain()
    return pair
