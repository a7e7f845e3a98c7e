"""The two firewalls of an active/standby pair, as frozen values."""

from dataclasses import dataclass, field
from pathlib import Path

PORT = 9465


@dataclass(frozen=True)
class Member:
    name: str
    host: str  # an IP address on the machines' own network
    port: int = PORT


@dataclass(frozen=True)
class Pair:
    members: tuple[Member, Member]  # in the order of their names
    key: Path  # as typed; each member looks for it beside its own policy file
    own_index: int = 0  # which of them this firewall is; only a controller finds that out
    line: int = field(default=0, compare=False)

    @property
    def own(self) -> Member:
        return self.members[self.own_index]

    @property
    def peer(self) -> Member:
        return self.members[1 - self.own_index]
