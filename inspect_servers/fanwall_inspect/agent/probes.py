"""The rules through which the agent asks its Suricata about a session.

A probe is an empty packet of the session that carries a mark: this server's secret, then the
question. If Suricata passes it, the answer is yes. The mark follows the options of a TCP header, or
of a UDP datagram's IP header. The secret never leaves by a data port, so no host can forge a mark.
A packet log may show it, so the agent also drops any packet from the switch that bears it.

Probes are not shielded by a `pass` rule: Suricata defers some application-layer inspection to the
next packet, and a `pass` on that packet would swallow the alert.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from fanwall_inspect.suricata.encryption import ssh_ends_reassembly

SECRET_BYTES = 14
FIRST_SID = 4_200_000_000

_ANYWHERE = "any any -> any any"
_TAIL_BITS = {"to_server": "fanwall.tail.to_server", "to_client": "fanwall.tail.to_client"}
_WATCH_BIT = "fanwall.watch"
_MARKED_BUFFERS = {"tcp": ("tcp.hdr",), "udp": ("ipv4.hdr", "ipv6.hdr")}

_Rule = tuple[str, str]  # header and options


class Probe(IntEnum):
    ALIVE = 1  # passes unless the session is dropped or forgotten
    CONTROL = 2  # is dropped unless a rule of the user's passes the session
    CLEAR = 3  # as ALIVE, and no pin holds this direction
    TAIL = 4  # as CLEAR, and this direction is inspected packet by packet
    LATCH = 5  # restores the record of a tail, which a rule reload erases
    HANDSHAKE = 6  # opens an adopted session, unseen by the rules
    UNSEEN = 7  # the same, and ahead of the user's own `pass` rules
    WATCH = 9  # sets a flowbit, which the next payload that Suricata inspects clears
    UNREAD = 10  # passes if that bit is still set
    LATCH_SSH = 11  # starts both tails, if the session is SSH and that bit is still set
    NOT_SIP = 12  # passes unless the session is SIP over TCP


@dataclass(frozen=True)
class Pin:
    """Keeps the TCP sessions that match `header` at home while `conditions` hold."""

    header: str  # "tcp $HOME_NET any -> any 445"
    conditions: str  # "flowbits:isset,seen;": state that only the home Suricata changes


def new_secret() -> bytes:
    return secrets.token_bytes(SECRET_BYTES)


def guard(secret: bytes) -> str:
    """Options that keep a TCP rule from matching probes. They go last in the rule."""
    return f'tcp.hdr; content:!"|{secret.hex(" ")}|";'


def home_rules(
    secret: bytes, pins: Iterable[Pin] = (), *, watches: bool = True, sip: bool = False
) -> list[str]:
    """The probe rules that the home Suricata loads beside the user's rules.

    `watches` turns on the test for encryption. `sip` says that Suricata parses SIP over TCP.
    """
    rules = _marked(secret, Probe.TAIL, "drop", f"udp {_ANYWHERE}", "app-layer-protocol:!failed;")
    rules += _marked(secret, Probe.CONTROL, "drop", f"ip {_ANYWHERE}")
    rules += _marked(secret, Probe.HANDSHAKE, "pass", f"ip {_ANYWHERE}")
    # Of the rules with one action, Suricata puts those that set a flowbit first.
    first = "flowbits:set,fanwall.twin; priority:1;"
    rules += _marked(secret, Probe.UNSEEN, "pass", f"ip {_ANYWHERE}", first)
    tcp = f"tcp {_ANYWHERE}"
    for direction, bit in _TAIL_BITS.items():
        # Suricata checks a bare direction only when it picks a rule group, and all groups share one
        # tcp.hdr matcher. With `established` it checks the direction on each packet.
        flow = f"flow:established,{direction};"
        latch, in_head = f"{flow} flowbits:set,{bit};", f"{flow} flowbits:isnotset,{bit};"
        rules.append((f"alert {tcp}", f"stream-event:reassembly_depth_reached; {latch} noalert;"))
        rules += _marked(secret, Probe.LATCH, "alert", tcp, latch)
        rules += _marked(secret, Probe.TAIL, "drop", tcp, in_head)
    rules += _marked(secret, Probe.UNREAD, "drop", tcp, f"flowbits:isnotset,{_WATCH_BIT};")
    if watches:
        rules += _watching(secret, tcp)
    if sip:
        rules += _marked(secret, Probe.NOT_SIP, "drop", tcp, "app-layer-protocol:sip;")
    for pin in dict.fromkeys(pins):
        rules += _marked(secret, Probe.CLEAR, "drop", pin.header, pin.conditions)
        rules += _marked(secret, Probe.TAIL, "drop", pin.header, pin.conditions)
    return _numbered(rules)


def _watching(secret: bytes, tcp: str) -> list[_Rule]:
    """Rules for the encryption test: Suricata runs no payload rule on an encrypted session."""
    watched = f"flowbits:isset,{_WATCH_BIT};"
    rules = [
        *_marked(secret, Probe.WATCH, "alert", tcp, f"flowbits:set,{_WATCH_BIT};"),
        (f"alert {tcp}", f"dsize:>0; {watched} flowbits:unset,{_WATCH_BIT}; noalert;"),
    ]
    if ssh_ends_reassembly():  # Suricata then never reports reaching the depth
        is_ssh = f"app-layer-protocol:ssh; {watched}"
        latches = " ".join(f"flowbits:set,{bit};" for bit in _TAIL_BITS.values())
        rules += _marked(secret, Probe.LATCH_SSH, "alert", tcp, f"{is_ssh} {latches}")
    return rules


def _marked(
    secret: bytes, probe: Probe, action: str, header: str, conditions: str = ""
) -> list[_Rule]:
    protocol, _, ends = header.partition(" ")
    mark = (secret + bytes([probe])).hex(" ")
    silence = "" if action == "pass" else " noalert;"
    return [
        (f"{action} {transport} {ends}", f'{conditions} {buffer}; content:"|{mark}|";{silence}')
        for transport, buffers in _MARKED_BUFFERS.items()
        if protocol in (transport, "ip")
        for buffer in buffers
    ]


def _numbered(rules: Iterable[_Rule]) -> list[str]:
    return [
        f'{header} (msg:"fanwall probe"; {options.lstrip()} sid:{sid};)'
        for sid, (header, options) in enumerate(rules, FIRST_SID)
    ]
