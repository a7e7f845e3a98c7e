"""A random number in the switch, which shows a returning controller that no other took over.

It is a `throttled6` entry for an address in the discard prefix (RFC 6666). A controller of any
release empties that table when it takes over, and so does a restart of the switch.
"""

import secrets

from fanwall.program.entries import Entry, entry
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.switch import Switch

_TABLE = "throttled6"
_DISCARD, _NUMBERS = 0x0100 << 112, 1 << 64  # 100::/64


def mark_entry(number: int) -> Entry:
    return entry(_TABLE, {"address": _DISCARD | number}, "throttle", index=0)


async def has_mark(switch: Switch, number: int) -> bool:
    return mark_entry(number) in await switch.read_tables([_TABLE])


async def renew_mark(switch: Switch) -> int:
    """Returns the new number, which is never 0."""
    number, installed = 1 + secrets.randbelow(_NUMBERS - 1), Installed(switch, [_TABLE])
    await installed.load()
    await installed.become(())
    await installed.put([mark_entry(number)])
    return number
