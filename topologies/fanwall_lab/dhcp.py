"""The DHCP servers and clients on a lab's hosts: real dnsmasq and udhcpc."""

import json
from collections.abc import Iterator

from fanwall.errors import FanwallError
from fanwall.policy.load_dhcp import ipv4_networks
from fanwall.system import find_program, run
from fanwall_lab.entering import inside
from fanwall_lab.firewall import Firewall, Report
from fanwall_lab.layout import INTERNET, HostPlan
from fanwall_lab.network import Network
from fanwall_lab.nodes import HOST_INTERFACE, Host
from fanwall_lab.processes import Process
from fanwall_lab.waiting import wait_until

_LEASE_SECONDS = 60  # to wait for them

# With sh as its hook, udhcpc runs the script that is named after each event. Its own script would
# write the machine's resolv.conf.
_FLUSH = 'ip -4 address flush dev "$interface" dynamic\n'
_CONFIGURE = """\
ip address replace "$ip/$mask" dev "$interface" valid_lft "$lease" preferred_lft "$lease"
ip route replace default via "${router%% *}" src "$ip"
"""
_HOOKS = {"bound": _CONFIGURE, "renew": _CONFIGURE, "deconfig": _FLUSH, "nak": "", "leasefail": ""}


def start_servers(network: Network) -> None:
    """On the host of each DHCP uplink, and with the setting `dhcp` on those that are relayed to."""
    for host in network.hosts.values():
        if ranges := list(_ranges(host.plan, network.settings.dhcp)):
            host.dhcp_server = start_server(host, *ranges, f"--dhcp-option=6,{INTERNET[0]}")


def _ranges(plan: HostPlan, serves_relays: bool) -> Iterator[str]:
    if offer := plan.offer:
        yield f"--dhcp-range={offer.address.ip},{offer.address.ip},1h"
    for relay in plan.relays if serves_relays else ():
        network = ipv4_networks(relay)[0]
        # The half of the network that does not have the firewall.
        own = relay.address_for(4, int(network.network_address)) or 0
        middle = network.num_addresses // 2
        is_low = own < int(network[middle])
        first, last = (middle, -2) if is_low else (1, middle - 1)
        if middle > 1:
            yield f"--dhcp-range={network[first]},{network[last]},{network.netmask},1h"


def start_server(host: Host, *options: str) -> Process:
    dnsmasq = find_program("dnsmasq", "dnsmasq-base")
    alone = ("--no-daemon", "--conf-file=/dev/null", "--port=0", "--leasefile-ro", "--no-ping")
    server = host.spawn("dnsmasq", [dnsmasq, *alone, "--dhcp-authoritative", *options])
    server.wait_for_output("IP range")
    return server


def start_client(host: Host, *options: str) -> Process:
    """The lease becomes the source of what the host sends by its default route."""
    hooks = host.logs / "udhcpc"
    hooks.mkdir(parents=True, exist_ok=True)
    for event, script in _HOOKS.items():
        (hooks / event).write_text(script)
    udhcpc = (find_program("busybox", "busybox"), "udhcpc", "-f", "-i", HOST_INTERFACE)
    eager = ("-T", "1", "-t", "10", "-A", "1")
    return host.spawn("udhcpc", ["env", f"--chdir={hooks}", *udhcpc, "-s/bin/sh", *eager, *options])


def given_addresses(pid: int) -> dict[int, str]:
    """By IP version, the address that DHCP or SLAAC has given a host, if it is in use."""
    show = ["ip", "-json", "address", "show", "dev", HOST_INTERFACE]
    return {
        4 if each["family"] == "inet" else 6: f"{each['local']}/{each['prefixlen']}"
        for each in json.loads(run(*inside(pid, show)))[0]["addr_info"]
        if each.get("dynamic") and not each.get("deprecated") and not each.get("tentative")
    }


def await_addresses(network: Network, firewall: Firewall, report: Report) -> None:
    """Returns once the uplinks have their leases, and with the setting `dhcp` the hosts too."""
    wanted: dict[Host, set[int]] = {}
    for host in network.hosts.values() if network.settings.dhcp else ():
        interface = host.plan.interface
        if interface.dhcp:
            host.dhcp_client = start_client(host, "-x", f"hostname:{host.name}")
            wanted.setdefault(host, set()).add(4)
        if interface.router_advertisements:
            wanted.setdefault(host, set()).add(6)
    has_uplinks = any(host.plan.offer for host in network.hosts.values())
    late: list[str] = []

    def all_have_theirs() -> bool:
        uplinks = firewall.call("leases")["uplinks"] if has_uplinks else []
        late[:] = [f"the lease of {each['interface']}" for each in uplinks if not each["address"]]
        late.extend(
            f"the IPv{version} address of {host.name}"
            for host, versions in wanted.items()
            for version in sorted(versions - given_addresses(host.pid).keys())
        )
        if late:
            report(late)
        return not late

    try:
        wait_until(all_have_theirs, _LEASE_SECONDS)
    except FanwallError:
        problems = [problem["message"] for problem in firewall.status()["problems"]]
        raise FanwallError(
            "\n  ".join([f"gave up after {_LEASE_SECONDS} s on {', '.join(late)}", *problems])
        ) from None
