"""A pair's part of the status, as text."""

import time
from collections.abc import Iterator
from typing import Any

from fanwall.text import span


def pair_lines(pair: dict[str, Any]) -> Iterator[str]:
    role = "in FAULT" if pair["role"] == "fault" else pair["role"]
    yield f"{pair['member']} is {role}, for {span(time.time() - pair['since'])}: {pair['why']}"
    if not pair["peer_role"]:
        peer = "active, but nothing is copied" if pair["hears_vrrp"] else "out of reach"
    else:
        peer = "in FAULT" if pair["peer_role"] == "fault" else pair["peer_role"]
    if pair["caught_up"]:
        peer += "; the standby is up to date"
    elif {pair["role"], pair["peer_role"]} == {"active", "standby"}:
        peer += f"; the standby has yet to copy the {', '.join(pair['behind'])}"
    yield f"{pair['peer']} is {peer}"
