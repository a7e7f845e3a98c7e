"""Sessions as text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fanwall.text import endpoint, scaled, span, table

Described = dict[str, Any]

PROTOCOL_NAMES = {1: "icmp", 6: "tcp", 17: "udp", 47: "gre", 50: "esp", 58: "icmp6", 132: "sctp"}
_ICMP = (1, 58)  # their "ports" are an echo id and a type, so they are not shown
_HEADINGS = (
    *(">ID", "PROTO", "SOURCE", "DESTINATION", "TRANSLATED", "ZONES", "RULE", "STATE", "PATH"),
    *(">PACKETS", ">BYTES", ">AGE", "STAYS HOME"),
)
_NAME_HEADINGS = ("PROFILE", "APP", "DOMAIN")  # the domain is last, since a client chose its length


def protocol_name(number: int) -> str:
    return PROTOCOL_NAMES.get(number) or str(number)


def ends(protocol: int, flow: Described) -> tuple[str, str]:
    source, destination = flow["source"], flow["destination"]
    if protocol in _ICMP or not (flow["source_port"] or flow["destination_port"]):
        return source, destination
    return endpoint(source, flow["source_port"]), endpoint(destination, flow["destination_port"])


def path(session: Described) -> str:
    if session["own"]:
        return "stack"
    if not session["inspected"]:
        return "express"
    home: str = session["home"] or "no-server"
    if session["spread"]:
        return f"{home}+spread"
    return f"{home}+monitor" if session["monitored"] else home


def session_row(session: Described) -> tuple[str, ...]:
    protocol, translated = session["protocol"], "-"
    source, destination = ends(protocol, session)
    if session["translated"]:
        new_source, new_destination = ends(protocol, session["translated"])
        if new_destination == destination:
            translated = f"src={new_source}"
        elif new_source == source:
            translated = f"dst={new_destination}"
        else:
            translated = f"src={new_source},dst={new_destination}"
    return (
        str(session["id"]),
        protocol_name(protocol),
        source,
        destination,
        translated,
        f"{session['from']}>{session['to']}",
        session["rule"],
        f"ended:{session['ended']}" if "ended" in session else session["state"],
        path(session),
        f"{session['packets']}/{session['reply_packets']}",
        f"{scaled(session['bytes'])}/{scaled(session['reply_bytes'])}",
        span(session["age"]),
        session["stays_home"] or "-",
        *names(session),
    )


def names(session: Described) -> tuple[str, ...]:
    """The cells under _NAME_HEADINGS, or none."""
    if "application" not in session and "profile" not in session:
        return ()
    return session.get("profile", "-"), session.get("application", "-"), session.get("domain", "-")


def table_with_names(headings: Sequence[str], rows: list[tuple[str, ...]]) -> Iterator[str]:
    """Each row ends with its names(). Their columns appear only if some session has one."""
    if max(map(len, rows), default=0) <= len(headings):
        return table(headings, rows)
    whole = (row if len(row) > len(headings) else (*row, "-", "-", "-") for row in rows)
    return table((*headings, *_NAME_HEADINGS), whole)


def session_table(sessions: Iterable[Described]) -> Iterator[str]:
    return table_with_names(_HEADINGS, list(map(session_row, sessions)))
