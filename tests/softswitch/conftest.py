import pytest

from fanwall_softswitch.pipeline import CompiledPipeline
from tests.softswitch import features


@pytest.fixture(scope="session")
def program():
    return features.load()


@pytest.fixture
def switch(program):
    """The features program, in this process, with empty tables."""
    return CompiledPipeline(program.device_config, program.p4info)
