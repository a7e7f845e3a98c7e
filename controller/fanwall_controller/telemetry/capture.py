"""One capture's copies, on their way from the switch to `fanwall capture`."""

import asyncio
import time
from binascii import b2a_base64
from functools import cache

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from pydantic_core import to_json

from fanwall.headers import ENUMS, MACS, Reason, split_shim
from fanwall.packets.parsing import VLAN_MASK
from fanwall.policy.model import Policy
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.telemetry.drops import MEANINGS

_MOST_WAITING_BYTES = 16 << 20
_PAGE_BYTES = 256 << 10
# Upper bounds on what pcapng adds: to each packet, to each interface, and to the file.
_PACKET_BYTES, _INTERFACE_BYTES, _FILE_BYTES = 56, 32, 128
_VLAN_TYPES = (b"\x81\x00", b"\x88\xa8")

_NAMES = {value: name.lower() for name, value in ENUMS["reason_t"].items()}
_FATES = {
    "express": "forwarded",
    "dispatched": "sent to its home for inspection",
    "released": "forwarded after inspection, or by the controller",
    "bypassed": "forwarded uninspected, for want of a server",
    "stateless": "forwarded by a stateless rule",
    "link_control": "a link's control frame, across a wire",
    "originated": "sent by the firewall",
    "monitored": "forwarded, with a copy to its home",
    "new_session": "a first packet, for the controller to judge",
    "challenged": "part of a flood, sent to a server that makes its source prove its address",
    "rationed": "a first packet within its flood's limit, for the controller to judge",
    "reopen": "a SYN on a closed session, for the controller to judge",
    "neighbour": "ARP or ND, for the controller",
    "slow": "a fragment, options or an ICMP error, for the controller",
    "unresolved": "waits for ARP or ND of its next hop",
    "too_big": "longer than the MTU of its way out, for the controller",
    "held": "waits in the controller, to keep a new flow in order",
    "local": "for the firewall itself, or an FTP or TFTP command",
    "new_local": "a first packet for the firewall itself",
}
_FORWARDED_AT_ONCE = frozenset(
    (Reason.EXPRESS, Reason.BYPASSED, Reason.STATELESS, Reason.LINK_CONTROL, Reason.MONITORED)
)
_DROPPED_BY_CONTROLLER: dict[int, str] = {
    Reason.REPORT: "denied",
    Reason.TTL_EXPIRED: "time_exceeded",
}


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid")

    count: PositiveInt | None = None  # of copies
    seconds: PositiveFloat | None = None
    size: int | None = Field(default=None, ge=_FILE_BYTES)  # of the file, in bytes
    snaplen: PositiveInt | None = None


@cache
def _fate(reason: int) -> str:
    name = _DROPPED_BY_CONTROLLER.get(reason) or _NAMES.get(reason, str(reason))
    if name in _FATES:
        return f"{name}: {_FATES[name]}"
    return f"dropped: {name}: {MEANINGS[name]}" if name in MEANINGS else name


def _interface_name(policy: Policy, port: int, tag: bytes) -> str:
    """`tag` is the four bytes after a frame's MAC addresses."""
    vlan = (int.from_bytes(tag[2:]) & VLAN_MASK or None) if tag[:2] in _VLAN_TYPES else None
    for each in policy.interfaces.values():
        if each.port == port and (each.vlan == vlan or (each.wire_to and each.vlan is None)):
            return each.name
    return f"port {port}"


class Capture:
    """Keeps copies until its reader takes them. A slow reader loses copies, and delays nothing."""

    def __init__(self, context: Context, limits: Limits) -> None:
        self.limits = limits
        self.kept = 0
        self.unread = 0  # copies that found too many waiting for the reader
        self.tokens = 0  # of the switch's meter, that the copies so far account for
        self.why_ended: str | None = None
        self.has_ended = asyncio.Event()
        self._context = context
        self._interfaces: set[str] = set()
        self._file_bytes = _FILE_BYTES
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0

    def end(self, why: str) -> None:
        self.why_ended = self.why_ended or why
        self.has_ended.set()

    def on_copy(self, punted: bytes) -> None:
        shim, frame = split_shim(punted)
        # A packet that is forwarded at once has two copies for one token.
        self.tokens += bool(shim["back"]) or shim["home"] not in _FORWARDED_AT_ONCE
        if self.why_ended in ("count", "size"):
            return
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self.unread += 1
            return
        name = _interface_name(self._context.policy, shim["session_flags"], frame[MACS : MACS + 4])
        comment = _fate(shim["home"]) + (f"; session {shim['slot']}" if shim["epoch"] else "")
        data = frame[: self.limits.snaplen]
        self._file_bytes += _PACKET_BYTES + len(data) + len(comment)
        if name not in self._interfaces:
            self._interfaces.add(name)
            self._file_bytes += _INTERFACE_BYTES + len(name.encode())
        if self.limits.size and self._file_bytes > self.limits.size:
            self.why_ended = "size"
            self.has_ended.set()
            return
        copy = {
            "time": time.time(),
            "interface": name,
            "leaves": bool(shim["back"]),
            "comment": comment,
            "length": len(frame),
            "frame": b2a_base64(data, newline=False),
        }
        self._waiting.append(to_json(copy))
        self._waiting_bytes += len(self._waiting[-1])
        self.kept += 1
        if self.kept == self.limits.count:
            self.why_ended = "count"
            self.has_ended.set()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def take_page(self) -> bytes:
        """The oldest copies, as a JSON array."""
        count = size = 0
        while count < len(self._waiting) and size < _PAGE_BYTES:
            size += len(self._waiting[count])
            count += 1
        page = b",".join(self._waiting[:count])
        del self._waiting[:count]
        self._waiting_bytes -= size
        return b"[%b]" % page
