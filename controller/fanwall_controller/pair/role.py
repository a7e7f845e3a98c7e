"""The roles of this firewall and of its peer, for the parts that depend on them."""

from collections.abc import Awaitable, Callable
from enum import StrEnum


class Role(StrEnum):
    ALONE = "alone"  # the policy has no pair
    ACTIVE = "active"
    STANDBY = "standby"
    FAULT = "fault"  # starting, or not in charge of a switch, so that it cannot take over


class Roles:
    """Outlasts connections to the switch. The election sets the roles; other parts follow them."""

    def __init__(self, own: Role = Role.ALONE) -> None:
        self.own = own
        self.peer: Role | None = None  # None while the link is down
        self.on_change: list[Callable[[], None]] = []  # called after either role has changed
        # What a standby has yet to copy in full, such as "sessions". Each copier adds and discards
        # its own word. Until it is empty, the standby takes over only from a peer that is gone.
        self.behind: set[str] = set()
        # Awaited on the active, just before a planned failover. Each returns once the standby has
        # put in force all that its copier had to send.
        self.before_handover: list[Callable[[], Awaitable[None]]] = []

    @property
    def stands_by(self) -> bool:
        """Whether this firewall must leave the shared addresses to its peer."""
        return self.own in (Role.STANDBY, Role.FAULT)

    @property
    def sends(self) -> bool:
        """Whether it is this firewall's turn to copy to its peer."""
        return self.own is Role.ACTIVE and self.peer is Role.STANDBY

    def set(self, own: Role, peer: Role | None) -> None:
        if (own, peer) != (self.own, self.peer):
            self.own, self.peer = own, peer
            for listener in list(self.on_change):
                listener()
