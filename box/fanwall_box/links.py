"""The machine's network interfaces, and whether the machine itself depends on one."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fanwall.errors import FanwallError
from fanwall.policy.problems import quote
from fanwall.system import find_program, run
from fanwall.text import printable

Link = dict[str, Any]  # an item of `ip -details -json address show`

FAMILIES = ("-4", "-6")
PRIVATE_GROUP = "26231"  # the link group of the local servers' veths


def ip(*words: str | int) -> str:
    return run(find_program("ip", "iproute2"), *words)


def ip_json(*words: str | int) -> list[Any]:
    return list(json.loads(ip("-details", "-json", *words) or "[]"))


def routes(family: str) -> list[dict[str, Any]]:
    return ip_json(family, "route", "show", "table", "all")


def leaves_by(route: dict[str, Any], name: str) -> bool:
    return any(hop.get("dev") == name for hop in (route, *route.get("nexthops", ())))


def read_links() -> dict[str, Link]:
    return {link["ifname"]: link for link in ip_json("address", "show")}


def find_nic(name: str, links: dict[str, Link]) -> Link:
    """The Ethernet interface that has this name or alternative name."""
    for link in links.values():
        if name in (link["ifname"], *link.get("altnames", ())):
            if link["link_type"] != "ether":
                raise FanwallError(f"{quote(name)} is not an Ethernet NIC; {list_nics(links)}")
            return link
    raise FanwallError(f"there is no NIC {quote(name)}; {list_nics(links)}")


def list_nics(links: dict[str, Link]) -> str:
    names = [
        printable(name) + (" (in use)" if management_use(name, links) else "")
        for name, link in links.items()
        if link["link_type"] == "ether" and link.get("group") != PRIVATE_GROUP
    ]
    return f"this machine has {', '.join(names) or 'none'}"


def management_use(name: str, links: dict[str, Link]) -> str | None:
    """Why the machine may be managed through this interface, as in "it has the address ..."."""
    for use in _own_uses(links[name]):
        return use
    for upper in links.values():
        if links[name].get("master") == upper["ifname"]:
            relation = "is a member of"
        elif upper.get("link") == name and not _is_veth(upper):  # a veth's `link` is its peer
            relation = "carries"
        else:
            continue
        if upper_use := management_use(upper["ifname"], links):
            return f"{relation} {upper['ifname']}, which {upper_use}"
    return None


def _is_veth(link: Link) -> bool:
    return bool(link.get("linkinfo", {}).get("info_kind") == "veth")


def _own_uses(link: Link) -> Iterator[str]:
    name = link["ifname"]
    through = [
        route
        for family in FAMILIES
        for route in routes(family)
        if leaves_by(route, name) and route.get("protocol") != "kernel"
    ]
    if any(route["dst"] == "default" for route in through):
        yield "has a default route"
    own = {address["local"]: address["scope"] for address in link["addr_info"]}
    yield from (f"has the address {a}" for a, scope in own.items() if scope in ("global", "site"))
    yield from (f"has the route to {route['dst']}" for route in through)
    if own:
        listing = run(find_program("ss", "iproute2"), "-Htn", "state", "established")
        for local, peer in (line.split()[2:4] for line in listing.splitlines()):
            address, device = re.split("%|$", local.rpartition(":")[0], maxsplit=1)
            if address.strip("[]").removeprefix("::ffff:") in own and device in ("", name):
                yield f"has a TCP connection with {peer}"
    with suppress(FileNotFoundError):
        sessions = Path("/proc/net/pppoe").read_text().splitlines()[1:]
        if any(session.split()[-1] == name for session in sessions):
            yield "carries a PPPoE session"
    if link.get("master") == "ovs-system":  # netlink does not tell which bridge it is in
        yield "is a port of Open vSwitch"
