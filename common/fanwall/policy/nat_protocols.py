"""Which protocols NAT can translate. The rest would arrive broken, or at the wrong host."""

from fanwall.flows import DCCP, ICMP, SCTP, TCP, UDP, UDP_LITE, Flow
from fanwall.policy.decision import Path
from fanwall.policy.model import SourceNatKind

_AH, _HIP = 51, 139
_COVERING_ADDRESSES = frozenset({DCCP, _AH, UDP_LITE, _HIP})
# IP in IP, 6in4, GRE, ESP, EtherIP, IPComp and L2TP. These have no ports, so behind a shared
# address only one host at a time can have a tunnel to a given server.
_TUNNELS = (4, 41, 47, 50, 97, 108, 115)
_SHARING_AN_ADDRESS = frozenset({TCP, UDP, SCTP, *_TUNNELS})
_ICMP_WITH_ID = (0, 8, 13, 14)  # echo and timestamp


def nat_obstacle(flow: Flow, path: Path) -> str | None:
    """Why the path's NAT cannot translate the flow, or None if it can."""
    protocol, source = flow.protocol, path.source
    if protocol in _SHARING_AN_ADDRESS or not (source or path.forward):
        return None
    if protocol in _COVERING_ADDRESSES:
        return "NAT would break its checksum, which covers the addresses"
    if source is None or source.kind is SourceNatKind.ONE_TO_ONE:
        return None
    if protocol == ICMP and flow.destination_port >> 8 in _ICMP_WITH_ID:
        return None
    return "hosts that share an address could not be told apart in it; use one_to_one"
