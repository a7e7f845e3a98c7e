"""The `device` of interfaces and servers: the NIC that stands for a switch port on one box."""

from collections.abc import Iterable, Mapping

from fanwall.policy import values
from fanwall.policy.document import Node
from fanwall.policy.model import Interface, Server
from fanwall.policy.problems import quote
from fanwall.policy.reader import Reader


def read_devices(
    reader: Reader, users: Iterable[Interface | Server], entries: Mapping[str, Node]
) -> dict[int, str]:
    """The NIC of each port that names one. `entries` has the users' settings, by name."""
    devices: dict[int, str] = {}
    ports: dict[str, int] = {}
    for user in users:
        settings = entries[user.name].value
        node = settings.get("device") if isinstance(settings, dict) else None
        device = reader.value(node, "device", values.device_name) if node else None
        if node is None or device is None:
            continue
        if devices.setdefault(user.port, device) != device:
            cause = f"port {user.port} is already device {quote(devices[user.port])}"
            reader.report(node.line, f"{cause}; a port has one device, whatever its VLANs")
        elif ports.setdefault(device, user.port) != user.port:
            cause = f"device {quote(device)} is already port {ports[device]}"
            reader.report(node.line, f"{cause}; use another, or share that port by vlan")
    return devices
