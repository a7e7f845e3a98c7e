"""A large routing table, in a running switch."""

from ipaddress import IPv4Address

import pytest
from scapy.layers.inet import UDP

from fanwall.policy.load_routes import MAX_ROUTES
from tests.controller.harness import Talk, policy

FIRST = IPv4Address("11.0.0.0")


@pytest.mark.parametrize("count", [10_000, pytest.param(MAX_ROUTES - 1, marks=pytest.mark.long)])
def test_the_first_and_the_last_of_many_routes_are_followed(wall, count):
    routes = "".join(f"  - {{to: {FIRST + 256 * n}/24, via: 203.0.113.2}}\n" for n in range(count))
    wall.commit(policy().replace("routes:\n", f"routes:\n{routes}"))
    for n in (0, count - 1):
        server = str(FIRST + 256 * n + 1)
        Talk(wall, server=server, far="narrow", seen_as="203.0.113.1").exchange_datagrams()
    Talk(wall, server=str(FIRST + 256 * count + 1)).client_says(UDP())  # by the default route
