"""What each member keeps the other told of itself, over the link."""

import json
from typing import Literal, NamedTuple

from fanwall_controller.pair.role import Role

Offer = Literal["prepare", "go"] | None


class Report(NamedTuple):
    role: Role
    revision: int
    faults: list[str]  # see Fitness
    behind: list[str]  # see Roles
    unheard: list[str]  # the interfaces on which a standby misses the active's VRRP
    offer: Offer  # of the active's role, in a planned failover
    is_prepared: bool  # the standby's keepalived has won, and it awaits "go"

    def pack(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def unpack(cls, packed: bytes) -> "Report":
        role, *rest = json.loads(packed)
        return cls(Role(role), *rest)
