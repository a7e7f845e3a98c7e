"""Parses the speeds and server counts in the options of `fanwall simulate`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fanwall.errors import FanwallError
from fanwall.policy.problems import Invalid
from fanwall.policy.values import bandwidth
from fanwall_bench.simulate.engine import MOST_SERVERS
from fanwall_bench.simulate.hardware import PRESET_SERVERS, PRESETS, Hardware

_DEFAULT_SERVERS = (1, 4, 8)
_BARE_PREFIX = re.compile(r"(?<=[\d ])[kmgt]$", re.IGNORECASE)
_TERA = re.compile(r"(?<=[\d ])T", re.IGNORECASE)


def speed(name: str, text: str) -> float:
    """Bits a second, from a bandwidth as a policy writes it (10Gbit/s) or in short (10G)."""
    spelt = _BARE_PREFIX.sub(r"\g<0>bit/s", text.strip())
    # The policy's parser refuses a backplane's many terabits, so parse them as gigabits.
    spelt, teras = _TERA.subn("G", spelt)
    try:
        return 8.0 * bandwidth(spelt) * (1000 if teras else 1)
    except Invalid as error:
        raise FanwallError(f"--{name.replace('_', '-')}: {error}") from None


def hardware(
    preset: str | None, speeds: Mapping[str, str | None], **others: float | None
) -> Hardware:
    given = {name: speed(name, text) for name, text in speeds.items() if text is not None}
    given |= {name: value for name, value in others.items() if value is not None}
    return replace(PRESETS[preset] if preset else Hardware(), **given)


def server_counts(text: str | None, preset: str | None) -> Sequence[int]:
    if text is None:
        return PRESET_SERVERS[preset] if preset else _DEFAULT_SERVERS
    counts: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,9})\s*(?:(?:-|\.\.)\s*(\d{1,9})\s*)?", part)
        if not span or not 1 <= int(span[1]) <= int(span[2] or span[1]) <= MOST_SERVERS:
            raise FanwallError(f'--servers "{text}": write 1 to {MOST_SERVERS}, as in 1,4 or 1-10')
        counts.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return sorted(counts)
