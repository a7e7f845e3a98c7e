"""Cuts a machine's own network stack off from an interface that carries the firewall's traffic.

Packet sockets see a frame before `tc` does, so a filter can drop every arriving frame and the
switch or the agent still gets it. The filters outlast the process, so a crash exposes nothing.
"""

import json
import logging
from collections.abc import Collection

from fanwall.errors import FanwallError
from fanwall.system import find_program, run

MARK = 0x66770000  # SO_MARK of the sockets that may send

# Classic BPF, as tc reads it.
_LOAD_TYPE = "40 0 0 12"
_LOAD_MARK = f"32 0 0 {0xFFFF_F014}"
_PASS = f"6 0 0 {0xFFFF_FFFF}"  # TC_ACT_UNSPEC: go on to the next filter, if any
_DROP = "6 0 0 2"

log = logging.getLogger(__name__)


def isolate(names: Collection[str], ether_type: int | None = None) -> None:
    """Passes only frames of `ether_type`. Without one, none come in and only MARKed ones leave."""
    _check_addresses(names)
    if ether_type is None:
        filters = {"ingress": [_DROP], "egress": _pass_only(_LOAD_MARK, MARK)}
    else:
        filters = dict.fromkeys(("ingress", "egress"), _pass_only(_LOAD_TYPE, ether_type))
    tc = find_program("tc", "iproute2")
    for name in names:
        try:
            run(tc, "qdisc", "replace", "dev", name, "clsact")
            for side, steps in filters.items():
                place = ("dev", name, side, "pref", "1", "handle", "1")
                program = ",".join([str(len(steps)), *steps])
                run(tc, "filter", "replace", *place, "bpf", "direct-action", "bytecode", program)
        except FanwallError as error:
            raise FanwallError(
                f"cannot keep this machine's own traffic off {name}, which takes root and the"
                f" kernel's sch_ingress and cls_bpf: {error}"
            ) from None


def _pass_only(load: str, value: int) -> list[str]:
    return [load, f"21 0 1 {value}", _PASS, _DROP]


def _check_addresses(names: Collection[str]) -> None:
    """Refuses to isolate the last interface with an address, which would lock the operator out."""
    addresses = {}
    for link in json.loads(run(find_program("ip", "iproute2"), "-json", "address", "show")):
        if "LOOPBACK" in link["flags"]:
            if link["ifname"] in names:
                raise FanwallError(f"{link['ifname']} is the loopback interface; name another")
        elif found := [each["local"] for each in link["addr_info"] if each["scope"] == "global"]:
            addresses[link["ifname"]] = ", ".join(found)
    for name in sorted(addresses.keys() & names):
        if addresses.keys() <= set(names):
            raise FanwallError(
                f"{name} has the address {addresses[name]}, and nothing could reach this machine"
                f" without it; if it is the right interface, run: ip address flush dev {name}"
            )
        log.warning("nothing can reach this machine at %s on %s any more", addresses[name], name)
