"""The `pair` section, and how the policy differs between the two members."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fanwall.flows import ip
from fanwall.packets.discovery import link_local
from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.load_network import derived_mac
from fanwall.policy.model import Interface, Policy, Route
from fanwall.policy.pair import PORT, Member, Pair
from fanwall.policy.problems import Invalid, quote
from fanwall.policy.reader import Reader


def read_pair(reader: Reader, section: Node | None, interfaces: Iterable[Interface]) -> Pair | None:
    if section is None:
        return None
    fields = reader.fields(section, "pair", schema.PAIR)
    key = fields.get("key", values.file_name)
    entries = reader.named(fields.node("members"), "members")
    if "members" in fields and len(entries) != 2:
        fields.report("members", "a pair has two members, such as {a: 192.168.9.1, b: 192.168.9.2}")
    shared: dict[str, str] = {}
    for interface in interfaces:
        shared |= {str(own.ip): interface.name for own in interface.addresses}
        if interface.wire_to:
            reader.report(
                interface.line,
                f"{quote(interface.name)} is on a wire, and a pair's two wires would make a loop;"
                " route between the zones, or remove pair",
            )
    members: list[Member] = []
    for name, node in sorted(entries.items()):
        reader.attempt(node.line, values.identifier, name)
        if not (found := reader.value(node, f"member {quote(name)}", _endpoint)):
            continue
        host, port = found
        if host in shared:
            cause = f"{host} is shared, as the address of {quote(shared[host])}"
            reader.report(node.line, f"{cause}; give the address of the member's machine itself")
        for other in members:
            if (other.host, other.port) == found:
                reader.report(node.line, f"{host} is also {quote(other.name)}; give each its own")
            elif (":" in other.host) != (":" in host):
                reader.report(node.line, "the members mix IPv4 and IPv6; use one for both")
        members.append(Member(name, host, port))
    if len(members) != 2 or key is None:
        return None
    return Pair((members[0], members[1]), Path(key), line=section.line)


def overlay_pair(root: Node, overlay: Node) -> None:
    """Replaces keys of the policy's section. An overlay with members adds a missing one."""
    assert isinstance(overlay.value, dict)
    if isinstance(root.value, dict):
        section = root.value.get("pair")
        if section is None and "members" in overlay.value:
            root.value["pair"] = overlay
        elif section and isinstance(section.value, dict):
            section.value |= overlay.value


def _endpoint(text: str) -> tuple[str, int]:
    version, value, port = values.endpoint(text)
    address = ip(version, value)
    is_scoped = version == 6 and address.is_link_local
    if address.is_unspecified or address.is_multicast or is_scoped or port == 0:
        raise Invalid(f"the other member cannot connect to {text}; write it like 192.168.9.1")
    return str(address), port or PORT


def as_member(policy: Policy, index: int) -> Policy:
    """The policy as that member runs it: with the same addresses, but its own MAC addresses."""
    assert policy.pair
    pair = replace(policy.pair, own_index=index)

    def own(interface: Interface) -> Interface:
        # A DHCP uplink's MAC address may come from its machine, so it is no common ground.
        common = derived_mac(interface.name) if interface.is_dhcp_client else interface.mac
        macs = interface.mac, derived_mac(interface.mac, "second")
        return replace(
            interface,
            mac=macs[index],
            peer_mac=None if interface.is_dhcp_client else macs[1 - index],
            shared_link_local=link_local(common),
        )

    interfaces = {name: own(interface) for name, interface in policy.interfaces.items()}

    def moved(routes: tuple[Route, ...]) -> tuple[Route, ...]:
        return tuple(replace(each, interface=interfaces[each.interface.name]) for each in routes)

    return replace(
        policy,
        pair=pair,
        interfaces=interfaces,
        routes=moved(policy.routes),
        dhcp_routes=moved(policy.dhcp_routes),
    )
