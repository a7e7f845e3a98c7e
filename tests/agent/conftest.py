import pytest

from fanwall.headers import Spread
from tests.agent.bed import running_bed


@pytest.fixture(scope="package")
def server_bed(tmp_path_factory):
    sanitized = {"FANWALL_SANITIZE": "address,undefined"}
    with running_bed(tmp_path_factory.mktemp("server"), sanitized) as bed:
        yield bed


@pytest.fixture
def bed(server_bed):
    """A ready server, whose agent runs under ASan and UBSan."""
    server_bed.until(lambda: server_bed.heartbeat["ready"])
    server_bed.set_spread(Spread.ALWAYS)
    return server_bed
