"""Works out from a sample of first packets what a flood is aimed at."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fanwall.flows import WITH_PORTS, Flow

LEAST_SAMPLE = 16
_MOST_ADDRESSES = 16  # a flood that is spread over more has its whole protocol for a target


class Target(NamedTuple):
    """The destination is the one before NAT. None stands for any."""

    version: int
    protocol: int
    address: int | None = None
    port: int | None = None

    @property
    def precision(self) -> int:
        return (self.address is not None) + (self.port is not None)

    def covers(self, flow: Flow) -> bool:
        return (
            (flow.version, flow.protocol) == self[:2]
            and self.address in (None, flow.destination)
            and self.port in (None, flow.destination_port)
        )


def heaviest(sample: Sequence[Flow]) -> list[Target]:
    """The narrowest targets that account for the bulk of the commonest protocol."""
    if len(sample) < LEAST_SAMPLE:
        return []
    ((whole, total),) = Counter(Target(*flow[:2]) for flow in sample).most_common(1)
    flows = [flow for flow in sample if whole.covers(flow)]
    addresses = Counter(flow.destination for flow in flows)
    most = max(addresses.values())
    if most < max(total / _MOST_ADDRESSES, LEAST_SAMPLE / 2):
        return [whole]
    targets = []
    for address, packets in addresses.items():
        if 2 * packets > most:
            ports = Counter(flow.destination_port for flow in flows if flow.destination == address)
            ((port, to_port),) = ports.most_common(1)
            has_port = whole.protocol in WITH_PORTS and 3 * to_port > packets
            targets.append(whole._replace(address=address, port=port if has_port else None))
    return targets
