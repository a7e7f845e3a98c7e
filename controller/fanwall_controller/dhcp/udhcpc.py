"""How BusyBox's DHCP client is run, and what it reports. It configures nothing by itself."""

from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.policy.leases import Lease
from fanwall.policy.load_dhcp import MAX_SERVERS
from fanwall.policy.load_routes import is_unroutable
from fanwall_controller.config.uplink_leases import replace_file

CAPABILITIES = ("net_raw", "net_bind_service")
LEASED, ENDED = "leased|", "ended|"

# udhcpc runs `HOOK EVENT`. With sh as the hook, each event is a script, and none needs a file
# system that allows programs.
_REPORT = f'echo "{LEASED}$ip|$subnet|$router|$lease|$dns"\n'
_SCRIPTS = {"bound": _REPORT, "renew": _REPORT, "deconfig": f'echo "{ENDED}"\n'}
_SCRIPTS |= {"nak": "", "leasefail": ""}
_SHORTEST_LEASE = 122  # seconds; udhcpc renews a shorter one as if it were this long


def write_hooks(directory: Path) -> None:
    for event, script in _SCRIPTS.items():
        file = directory / event
        if not file.exists() or file.read_bytes() != script.encode():  # the disk may be full
            replace_file(file, script)


def command(device: str, held: Lease | None, client_id: str | None) -> list[str]:
    """`client_id` is in hexadecimal. Without one, the server goes by the MAC address."""
    return [
        *("busybox", "udhcpc", "-f", "-i", device, "-s", "/bin/sh", "-V", "fanwall"),
        *("-t", "4", "-T", "2", "-A", "4"),  # four tries 2 s apart, and then a pause of 4 s
        *(("-r", str(held.address.ip)) if held else ()),
        *(("-x", f"0x3d:00{client_id}") if client_id else ()),
    ]


def parse_report(line: str, now: float) -> Lease:
    try:
        _, address, mask, routers, seconds, resolvers = line.split("|")
        own = IPv4Interface((address, _prefix_length(mask)))
        router = next((each for each in map(IPv4Address, routers.split()) if int(each)), None)
        dns = [IPv4Address(each) for each in resolvers.split()[:MAX_SERVERS]]
        expires = now + max(int(seconds or 3600), _SHORTEST_LEASE)
    except (ValueError, OverflowError) as error:
        raise FanwallError(f"it is malformed: {error}") from None
    usable = (each for each in dns if not is_unroutable(4, int(each), 32))
    return Lease(own, router, tuple(usable), expires)


def _prefix_length(mask: str) -> int:
    """Without a mask, only the router is known to be on the link."""
    host_bits = int(IPv4Address(mask or "255.255.255.255")) ^ 0xFFFFFFFF
    if host_bits & (host_bits + 1):
        raise ValueError(f"{mask} is not a netmask")
    return 32 - host_bits.bit_length()
