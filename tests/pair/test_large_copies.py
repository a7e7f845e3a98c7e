"""A copy as large as a site's can be."""

from ipaddress import ip_address

import pytest

from tests.pair.harness import policy, running_pair


@pytest.mark.long
def test_a_million_networks_and_et_open_cause_no_failover(switch_kind, et_open, tmp_path):
    addresses = (ip_address(0x0B000000 + 2 * n) for n in range(10**6))
    (feed := tmp_path / "feed.txt").write_text("".join(f"{each}\n" for each in addresses))
    more = f"addresses: {{bad: {{file: {feed}}}}}\ninspection: {{signatures: [{et_open}]}}"

    def changes_of_role():
        counts = (member.status()["controller"] for member in pair.members.values())
        return [{name: n for name, n in each.items() if "became" in name} for each in counts]

    with running_pair(switch_kind, tmp_path) as pair:
        before = changes_of_role()
        pair.commit(policy("{name: no-bad, destination: bad, action: deny}", more=more))
        pair.wait_settled()
        active, standby = pair["a"].status(), pair["b"].status()
        for key in ("revision", "signatures", "groups"):
            assert standby[key] == active[key] and active[key]
        assert changes_of_role() == before
