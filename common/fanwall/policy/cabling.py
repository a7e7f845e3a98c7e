"""What `fanwall up` has attached to the switch's ports, which no commit can change."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace

from fanwall.policy.ids import IdPool
from fanwall.policy.model import MAX_SERVERS, Ids, Interface, Policy, Server
from fanwall.policy.problems import PolicyError, Problem, quote

_RESTART = "to change that, save the policy file and restart `fanwall up`"


@dataclass(frozen=True)
class Nic:
    name: str
    max_mtu: int
    named_by: str | None  # its `device` in the policy; None if the command line named it


@dataclass(frozen=True)
class Cabling:
    nics: Mapping[int, Nic]  # by port
    local_servers: Mapping[int, str]  # their names, by port

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Cabling":
        fields = json.loads(text)
        return cls(
            {int(port): Nic(**nic) for port, nic in fields["nics"].items()},
            {int(port): name for port, name in fields["local_servers"].items()},
        )

    def fit(self, policy: Policy, ids: Ids) -> Policy:
        """The policy with the local servers in place of its own that have no NIC.

        Raises PolicyError if it needs other cabling. `ids` are those of the policy in force.
        """
        remote = [s for s in policy.servers if s.port in self.nics or s.port in policy.devices]
        local = [Server(name, 0, port) for port, name in self.local_servers.items()]
        pool = IdPool("servers", MAX_SERVERS, ids.get("servers"))
        servers = tuple(replace(each, id=pool.take(each.name)) for each in (*remote, *local))
        fitted = replace(policy, servers=servers)
        users: list[Interface | Server] = [*policy.interfaces.values(), *remote]
        problems = [
            Problem(policy.name, user.line, f"{quote(user.name)} {cause}")
            for user in users
            for cause in self._conflicts(fitted, user)
        ]
        inspecting = next((rule for rule in policy.rules if rule.action.inspects), None)
        if inspecting and not servers:
            cause = (
                f"rule {quote(inspecting.name)} needs a server, and `fanwall up` runs none;"
                " start it with --signatures, and with --servers 1 or more"
            )
            problems.append(Problem(policy.name, inspecting.line, cause))
        if problems:
            raise PolicyError(*problems)
        return fitted

    def _conflicts(self, policy: Policy, user: Interface | Server) -> Iterator[str]:
        nic, wanted = self.nics.get(user.port), policy.devices.get(user.port)
        if user.name in self.local_servers.values():
            yield f"is the name of a local server; {_RESTART}"
        if nic is None:
            yield f"is on port {user.port}, for which `fanwall up` has no NIC; {_RESTART}"
        elif nic.named_by and wanted not in (nic.name, nic.named_by):
            asked = f"names the device {quote(wanted)}" if wanted else "names no device"
            yield f"{asked}, but port {user.port} is on {nic.name}; {_RESTART}"
        elif (mtu := policy.port_mtus[user.port]) > nic.max_mtu:
            yield f"needs an MTU of {mtu}, and {nic.name} allows at most {nic.max_mtu}"
