"""An alert as a line of text, modelled on Suricata's fast.log."""

from collections.abc import Iterator
from typing import Any

from fanwall.text import endpoint, printable


def is_blocked(record: dict[str, Any]) -> bool:
    return bool(record["alert"].get("action") == "blocked")


def session_of(record: dict[str, Any]) -> dict[str, Any]:
    """What the controller has added. It is empty if the alert's session was not found."""
    return record.get("fanwall") or {}


def would_drop(record: dict[str, Any]) -> bool:
    """Whether the alert's packet passed only because its session is monitored."""
    return bool(session_of(record).get("would_drop"))


def _action(record: dict[str, Any]) -> str:
    if is_blocked(record):
        return "BLOCKED"
    return "allowed, would drop" if would_drop(record) else "allowed"


def _end(ends: dict[str, Any], which: str) -> str:
    return endpoint(str(ends.get(f"{which}_ip", "?")), ends.get(f"{which}_port"))


def _session_words(session: dict[str, Any]) -> Iterator[str]:
    if "from" in session:
        yield f"{session['from']}>{session['to']}"
    yield from (
        f"{key}={session[key]}" for key in ("rule", "profile", "domain") if session.get(key)
    )
    for which, word in (("src", "snat"), ("dest", "dnat")) if "before_nat" in session else ():
        before, after = _end(session["before_nat"], which), _end(session["after_nat"], which)
        if before != after:
            yield f"{word}={before}>{after}"


def alert_line(record: dict[str, Any]) -> str:
    alert = record["alert"]
    parts = (
        str(record.get("timestamp", "?"))[:19].replace("T", " "),
        record["host"],
        _action(record),
        f"[{alert.get('gid')}:{alert.get('signature_id')}:{alert.get('rev')}]",
        alert.get("signature"),
        f"{{{record.get('proto', '?')}}} {_end(record, 'src')} -> {_end(record, 'dest')}",
        *_session_words(session_of(record)),
        record.get("community_id", "-"),  # scripts take it as the last word
    )
    return printable("  ".join(map(str, parts)))
