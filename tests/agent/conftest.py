import pytest

from fanwall.headers import Spread
from tests.agent.bed import running_bed
from tests.agent.peer import OTHER, SERVER


@pytest.fixture(scope="package")
def server_bed(tmp_path_factory):
    sanitized = {"FANWALL_SANITIZE": "address,undefined"}
    with running_bed(tmp_path_factory.mktemp("server"), sanitized) as bed:
        yield bed


@pytest.fixture(scope="package")
def cramped(tmp_path_factory):
    """A server with two workers, long heads, little memory, and a short timeout for TCP."""
    settings = [
        "stream.reassembly.depth=1mb",
        "stream.reassembly.memcap=2mb",
        "flow-timeouts.tcp.established=2",
    ]
    options = ["--workers", "2", *(word for each in settings for word in ("--set", each))]
    with running_bed(tmp_path_factory.mktemp("cramped"), {}, *options) as bed:
        yield bed


@pytest.fixture
def bed(server_bed):
    """A ready server, whose agent runs under ASan and UBSan."""
    server_bed.until(lambda: server_bed.heartbeat["ready"])
    server_bed.set_spread(Spread.ALWAYS)
    server_bed.trust(SERVER, OTHER)
    server_bed.other.ignores.clear()
    return server_bed
