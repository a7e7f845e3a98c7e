import pytest

from fanwall_inspect.suricata.program import series


@pytest.mark.skipif(series() < 8, reason="Suricata 7 has no cache of compiled patterns")
def test_suricata_caches_its_patterns_in_the_log_directory(bed):
    bed.until(lambda: any((bed.directory / "suricata" / "cache-home").glob("*")))
