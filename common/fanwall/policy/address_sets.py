"""Sets of addresses of both IP versions."""

from ipaddress import ip_network
from typing import NamedTuple

from fanwall.policy.ranges import Range, Ranges, contains, reaching

IPV6_START = 1 << 128  # added to IPv6 addresses, so that one Ranges can hold both versions

# Never a source or a destination of routed traffic (RFC 1812, RFC 4291).
UNROUTABLE = tuple(
    ip_network(network)
    for network in (
        *("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/4", "255.255.255.255/32"),
        *("::/127", "::ffff:0:0/96", "fe80::/10", "ff00::/8"),
    )
)


class AddressSet(NamedTuple):
    v4: Ranges = ()
    v6: Ranges = ()

    def of(self, version: int) -> Ranges:
        return self.v4 if version == 4 else self.v6

    def holds(self, version: int, address: int) -> bool:
        return contains(self.of(version), address)

    def run_of(self, version: int, address: int) -> Range | None:
        return next(iter(reaching(self.of(version), address, address)), None)

    def line(self) -> Ranges:
        """Both IP versions on one number line, with IPv6 from IPV6_START up."""
        return self.v4 + tuple((low + IPV6_START, high + IPV6_START) for low, high in self.v6)

    @classmethod
    def from_line(cls, line: Ranges) -> "AddressSet":
        v4 = tuple(run for run in line if run[0] < IPV6_START)
        return cls(
            v4, tuple((low - IPV6_START, high - IPV6_START) for low, high in line[len(v4) :])
        )
