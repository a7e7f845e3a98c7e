"""What the status and the log say of a flood."""

import time
from typing import Any

from fanwall.flows import ICMP, ICMP6, TCP, UDP, ip
from fanwall.headers import Reason
from fanwall.text import endpoint
from fanwall_controller.slow_path.flood import Flood

_PROTOCOLS = {TCP: "tcp", UDP: "udp", ICMP: "icmp", ICMP6: "icmp6"}
_MEASURES = {
    "challenging": "each source must prove its address",
    "rationed": "it has a limit of its own",
    "no_server": "it has a limit of its own, but no server is live to challenge its sources",
    "over": "it is over",
}


def describe(flood: Flood, state: str, challenge_limit: int | None) -> dict[str, Any]:
    version, number, address, port = flood.target
    protocol = _PROTOCOLS.get(number, f"protocol {number}")
    destination = None if address is None else str(ip(version, address))
    anywhere = "the firewall" if flood.reason == Reason.NEW_LOCAL else "many addresses"
    aim = endpoint(destination, port) if destination else f"{anywhere} by IPv{version}"
    measure = _MEASURES[state]
    if challenge_limit:
        measure += f", but the switch has time for only {challenge_limit:,} SYNs a second"
    return {
        "zone": flood.zone.name,
        "protocol": protocol,
        "destination": destination,
        "port": port,
        "target": aim,
        "state": state,
        "seconds": round(time.monotonic() - flood.began, 1),
        "rate": round(flood.rate),
        "limit": flood.ration,
        "challenge_limit": challenge_limit,
        "message": f"a flood of {protocol} from {flood.zone.name} at {aim}: {measure}",
    }
