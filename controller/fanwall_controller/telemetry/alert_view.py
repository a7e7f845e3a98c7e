"""An alert as a line of text, modelled on Suricata's fast.log."""

from typing import Any

from fanwall.text import endpoint, printable


def is_blocked(record: dict[str, Any]) -> bool:
    return bool(record["alert"].get("action") == "blocked")


def would_drop(record: dict[str, Any]) -> bool:
    """Whether the alert's packet passed only because its session is monitored."""
    return record.get("fanwall") == {"would_drop": True}


def _action(record: dict[str, Any]) -> str:
    if is_blocked(record):
        return "BLOCKED"
    return "allowed, would drop" if would_drop(record) else "allowed"


def alert_line(record: dict[str, Any]) -> str:
    alert = record["alert"]
    source = endpoint(str(record.get("src_ip", "?")), record.get("src_port"))
    destination = endpoint(str(record.get("dest_ip", "?")), record.get("dest_port"))
    parts = (
        str(record.get("timestamp", "?"))[:19].replace("T", " "),
        record["host"],
        _action(record),
        f"[{alert.get('gid')}:{alert.get('signature_id')}:{alert.get('rev')}]",
        alert.get("signature"),
        f"{{{record.get('proto', '?')}}} {source} -> {destination}",
        record.get("community_id", "-"),
    )
    return printable("  ".join(map(str, parts)))
