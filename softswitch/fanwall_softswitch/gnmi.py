"""Serves the ports' state by gNMI, under OpenConfig's paths, since P4Runtime has no ports."""

import time
from collections.abc import Iterator

from finsy.proto import gnmi, rpc_code

from fanwall.rpc.server import Handler, unary

from .interfaces import receive_errors
from .ports import Ports
from .status import Refused, invalid, unimplemented

Leaf = tuple[tuple[str, ...], int | str]  # its path below the interface, and its value


def _split(path: gnmi.Path) -> tuple[str, tuple[str, ...]]:
    """The interface's name, and the path below it."""
    names = tuple(element.name for element in path.elem)
    if names[:2] != ("interfaces", "interface"):
        raise unimplemented("only paths below /interfaces/interface are served")
    return path.elem[1].key.get("name", "*"), names[2:]


class Gnmi:
    def __init__(self, ports: Ports) -> None:
        self._ports = ports

    def handlers(self) -> dict[str, Handler]:
        return {
            "/gnmi.gNMI/Get": unary(gnmi.GetRequest, self._get),
            "/gnmi.gNMI/Set": unary(gnmi.SetRequest, self._set),
        }

    def _leaves(self) -> Iterator[tuple[str, Leaf]]:
        errors, stats = receive_errors(), self._ports.stats()
        for port, interface in self._ports.interfaces.items():
            state: dict[str, int | str] = {"ifindex": port}
            try:
                state["oper-status"] = "UP" if interface.has_link else "DOWN"
                state["mtu"] = interface.mtu
            except OSError:
                state["oper-status"] = "NOT_PRESENT"
            counts = stats[port]
            counters = {
                "in-discards": counts["overflowed"],
                "in-errors": max(errors.get(interface.name, 0) - interface.errors_before, 0),
                "out-errors": max(counts["unsent"] - counts["too_long"], 0),
                # These three are our own additions to OpenConfig.
                "in-merged": counts["oversized"],
                "in-unfinished-checksum": counts["unfinished_checksum"],
                "out-too-long": counts["too_long"],
            }
            for name, value in state.items():
                yield interface.name, (("state", name), value)
            for name, value in counters.items():
                yield interface.name, (("state", "counters", name), value)

    async def _get(self, request: gnmi.GetRequest) -> gnmi.GetResponse:
        wanted = set(map(_split, request.path))
        response = gnmi.GetResponse()
        updates = response.notification.add(timestamp=time.time_ns()).update
        for name, (below, value) in self._leaves():
            parents = (below[:length] for length in range(len(below) + 1))
            if any((name, parent) in wanted or ("*", parent) in wanted for parent in parents):
                update = updates.add()
                for element in ("interfaces", "interface", *below):
                    update.path.elem.add(name=element)
                update.path.elem[1].key["name"] = name
                if isinstance(value, str):
                    update.val.string_val = value
                else:
                    update.val.uint_val = value
        return response

    async def _set(self, request: gnmi.SetRequest) -> gnmi.SetResponse:
        if len(request.update) != 1 or request.replace or request.delete:
            raise unimplemented("a Set has one update")
        path, mtu = request.update[0].path, request.update[0].val.uint_val
        name, below = _split(path)
        if below != ("config", "mtu"):
            raise unimplemented("only config/mtu can be set")
        interface = next((i for i in self._ports.interfaces.values() if i.name == name), None)
        if interface is None:
            raise Refused(rpc_code.NOT_FOUND, f"the switch has no interface {name!r}")
        if not 0 < mtu <= 0xFFFF:
            raise invalid(f"{mtu} is no MTU")
        try:
            interface.set_mtu(mtu)
        except OSError as error:
            raise invalid(f"{name} cannot have an MTU of {mtu}: {error.strerror}") from None
        self._ports.follow_interfaces()
        done = gnmi.UpdateResult(path=path, op=gnmi.UpdateResult.UPDATE)
        return gnmi.SetResponse(response=[done], timestamp=time.time_ns())
