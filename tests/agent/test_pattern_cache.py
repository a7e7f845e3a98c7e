import pytest

from fanwall_inspect.suricata.program import series


@pytest.mark.skipif(series() < 8, reason="Suricata 7 has no cache of compiled patterns")
@pytest.mark.parametrize("role", ["home", "filter"])
def test_each_suricata_caches_its_patterns_in_the_log_directory(bed, role):
    bed.until(lambda: any((bed.directory / "suricata" / f"cache-{role}").glob("*")))
