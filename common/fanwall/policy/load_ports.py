"""The ports section: a hardware switch's front panel."""

import re

from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.model import MAX_PORT, Fec, PanelPort
from fanwall.policy.problems import Invalid, quote
from fanwall.policy.reader import Reader

_NAME = re.compile(r"([1-9][0-9]?)/([0-7])")
# For each speed in Gbit/s, the kinds of forward error correction. The first is the default.
_FECS = {
    1: (Fec.NONE,),
    10: (Fec.NONE, Fec.FIRECODE),
    25: (Fec.NONE, Fec.FIRECODE, Fec.REED_SOLOMON),
    40: (Fec.NONE, Fec.FIRECODE),
    50: (Fec.NONE, Fec.FIRECODE, Fec.REED_SOLOMON),
    100: (Fec.NONE, Fec.REED_SOLOMON),
    200: (Fec.REED_SOLOMON,),
    400: (Fec.REED_SOLOMON,),
}

_device_port = values.between(0, MAX_PORT, "a switch port number")


class Panel:
    def __init__(self, reader: Reader, section: Node | None) -> None:
        self._reader = reader
        self._nodes = reader.named(section, "ports", MAX_PORT + 1)
        self.ports: dict[str, PanelPort] = {}
        self._names: dict[int, str] = {}
        for name, node in self._nodes.items():
            self._read(name, node)

    def number(self, text: str) -> int | None:
        """The device port for a number or a name such as 1/0. None if that port had an error."""
        if "/" not in text:
            return _device_port(text)
        if text not in self._nodes:
            raise Invalid(
                f"unknown port {quote(text)}; give its device_port and speed under ports, "
                "or use the switch's own number"
            )
        return self.ports[text].device_port if text in self.ports else None

    def _read(self, name: str, node: Node) -> None:
        fields = self._reader.fields(node, f"port {quote(name)}", schema.PORT)
        place = _NAME.fullmatch(name)
        if place is None:
            fields.report("", f"bad port name {quote(name)}; write CONNECTOR/CHANNEL, such as 1/0")
        number = fields.get("device_port", _device_port)
        speed = fields.get("speed", _speed)
        fec = fields.get("fec", values.one_of(Fec, "fec"))
        autoneg = fields.get("autoneg", values.switch)
        if place is None or number is None or speed is None:
            return
        fec = fec or _FECS[speed][0]
        if fec not in _FECS[speed]:
            fields.report("fec", f"{speed}G has no fec {fec}; use {' or '.join(_FECS[speed])}")
        if self._names.setdefault(number, name) != name:
            other = self._names[number]
            fields.report("device_port", f"device port {number} is already {other}; check both")
        self.ports[name] = PanelPort(
            int(place[1]), int(place[2]), number, speed, fec, autoneg, node.line
        )


def _speed(text: str) -> int:
    for speed in _FECS:
        if text.upper() == f"{speed}G":
            return speed
    raise Invalid(f"unknown speed {quote(text)}; use {', '.join(f'{each}G' for each in _FECS)}")
