"""What addresses Linux has, from one reading of its links."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_interface

from fanwall.policy.model import Interface
from fanwall_controller.stack.twins import Twins, addresses_on

_LONGEST_WITH_ANYCAST = 126  # RFC 6164


@dataclass
class Addresses:
    held: set[tuple[int, int, int]] = field(default_factory=set)  # interface id, version, address
    added: set[tuple[int, int]] = field(default_factory=set)  # by daemons, on any link
    # The policy's IPv6 addresses by device name, while Linux looks for a duplicate, and after that.
    checking: set[tuple[str, int]] = field(default_factory=set)
    checked: set[tuple[str, int]] = field(default_factory=set)
    duplicates: list[str] = field(default_factory=list)  # of the policy's, as "ADDRESS on NAME"


def read_addresses(twins: Twins, interfaces: Mapping[str, Interface]) -> Addresses:
    found = Addresses()
    for name, link in twins.links.items():
        interface, twin = interfaces.get(name), twins.by_name.get(name)
        for text, facts in addresses_on(link).items():
            own, is_ours = ip_interface(text), twin is not None and text in twin.addresses
            if not is_ours and not own.ip.is_loopback and not own.ip.is_link_local:
                found.added.add((own.version, int(own)))
            if interface is None:
                continue
            found.held.add((interface.id, own.version, int(own)))
            if own.version == 6 and own.network.prefixlen <= _LONGEST_WITH_ANYCAST:
                found.held.add((interface.id, 6, int(own.network.network_address)))
            if is_ours and facts.get("dadfailed"):
                found.duplicates.append(f"{own.ip} on {interface.name}")
            elif is_ours and own.version == 6:
                (found.checking if facts.get("tentative") else found.checked).add((name, int(own)))
    return found
