"""What each series of Suricata does with a session once it is encrypted."""

from fanwall_inspect.suricata.program import series
from fanwall_inspect.suricata.settings import Settings

_HANDLING = "app-layer.protocols.{}.encryption-handling"


def bypass_overrides(user: Settings) -> dict[str, str]:
    """Suricata 8 obeys `bypass` even with stream.bypass off, and then runs no rule at all."""
    if series() < 8:
        return {}
    asked = {name: user.get(_HANDLING.format(name)) for name in ("tls", "ssh")}
    if user.is_on("app-layer.protocols.tls.no-reassemble") or user.is_on("tls.no-reassemble"):
        asked["tls"] = asked["tls"] or "bypass"
    return {_HANDLING.format(name): "track-only" for name in asked if asked[name] == "bypass"}


def ssh_ends_reassembly() -> bool:
    """Suricata 8 reassembles SSH to the depth, and runs rules without a fast pattern on it."""
    return series() < 8
