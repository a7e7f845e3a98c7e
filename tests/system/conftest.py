import pytest

from fanwall_lab.switches import SwitchKind


@pytest.fixture(scope="module", autouse=True)
def stratum_subset(switch_kind):
    """Holds the embedded switch to what Stratum serves on a Tofino, in every lab of these tests."""
    with pytest.MonkeyPatch.context() as patch:
        if switch_kind is SwitchKind.EMBEDDED:
            patch.setenv("FANWALL_SWITCH_OPTIONS", "--stratum-subset")
        yield
