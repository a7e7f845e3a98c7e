"""The rules through which Suricata tells the agent each session's application and names.

Each copies a few bytes into a packet variable, and neither alerts nor drops. Suricata then logs an
EVE `metadata` record before it lets the packet go; see sighting.h. The rules are the same for every
policy, so a change of profiles loads none.
"""

from collections.abc import Iterator

from fanwall.applications import APPLICATIONS
from fanwall_inspect.agent.probes import FIRST_SID

PREFIX = "fanwall."

_FIRST_SID = FIRST_SID + 80_000_000
_PROTOCOLS = {"ftp": ("ftp", "ftp-data"), "kerberos": ("krb5",), "unknown": ()}
_ANY_BYTE = "^(.)"
_WHOLE = "^(.+)"
_FRAGMENTS = (
    "fragbits:+M; ipv4.hdr;",
    "fragoffset:>0; ipv4.hdr;",
    "fragoffset:0; ipv6.hdr;",
    "fragoffset:>0; ipv6.hdr;",
)
_FROM_CLIENT = [
    ("tls", "ja3.string;", _ANY_BYTE, "head"),  # Suricata 7 has no tls.random until the answer
    ("quic", "ja3.string;", _ANY_BYTE, "head"),
    ("tls", "tls.sni;", _WHOLE, "name"),
    ("quic", "quic.sni;", _WHOLE, "name"),
    ("dns", "udp.hdr;", _ANY_BYTE, "query"),  # one for the root has no name
    ("dns", "dns.query;", _WHOLE, "name"),
    ("http", "http.method;", _ANY_BYTE, "request"),
    ("http", "http.start;", _ANY_BYTE, "head"),
    ("http2", "http.method;", _ANY_BYTE, "head"),
    ("http", "http.host.raw;", _WHOLE, "host"),
]


def sighting_rules() -> list[str]:
    """Suricata rejects those for protocols that it lacks or has turned off, which does no harm."""
    return [
        f'alert {protocol} any any -> any any (msg:"fanwall sighting"; {options} '
        f'pcre:"/{pattern}/s,pkt:{PREFIX}{variable}"; noalert; sid:{sid};)'
        for sid, (protocol, options, pattern, variable) in enumerate(_rules(), _FIRST_SID)
    ]


def _rules() -> Iterator[tuple[str, str, str, str]]:
    for application in APPLICATIONS:
        # Rules for DCERPC match SMB too, so SMB's must run first.
        priority = 1 if application == "smb" else 2
        for protocol in _PROTOCOLS.get(application, (application,)):
            yield protocol, f"{_once('application')} priority:{priority};", _ANY_BYTE, application
    # Silence on a client's first data would mean that a `pass` rule has ended all inspection.
    unsighted = f"flow:to_server; flowbits:isnotset,{PREFIX}application; priority:3;"
    for protocol in ("tcp", "udp"):
        yield protocol, f"{unsighted} {_once('data')}", _ANY_BYTE, "data"
    # The record of a reassembled datagram names no frame. That of its last fragment follows it.
    for options in _FRAGMENTS:
        yield "ip", options, _ANY_BYTE, "fragment"
    for protocol, options, pattern, variable in _FROM_CLIENT:
        yield protocol, f"flow:to_server; {options}", pattern, variable


def _once(bit: str) -> str:
    return f"dsize:>0; flowbits:isnotset,{PREFIX}{bit}; flowbits:set,{PREFIX}{bit};"
