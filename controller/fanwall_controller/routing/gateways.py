"""Gives each router an id. Routes and sessions in the switch hold it, so it keeps its meaning."""

from collections import deque
from collections.abc import Collection, Mapping

from fanwall.policy.model import Policy
from fanwall.policy.plan_network import MAX_GATEWAYS, gateway_link
from fanwall.policy.routes import Hop
from fanwall.program.entries import Entry
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.routing.memory import Memory
from fanwall_controller.slow_path.neighbours import Neighbours


def _id_of(entry: Entry) -> int:
    ((_, number),) = entry.match
    assert isinstance(number, int)
    return number


class Gateways:
    def __init__(self, context: Context, neighbours: Neighbours, memory: Memory) -> None:
        self._context, self._neighbours, self._memory = context, neighbours, memory
        self._ids = context.gateways
        self._links = Installed(context.switch, ("gateway_links",))
        self._free: deque[int] = deque()  # the longest free first
        # The ids that an earlier controller gave, and that no router has taken back.
        self._found: dict[int, tuple[int, int | None, int | None]] = {}  # interface, version, MAC
        self.takes = 0
        self._last_takes: dict[Hop, int] = {}
        self._written: tuple[object, dict[Hop, int]] | None = None

    async def adopt(self, versions: Mapping[int, int]) -> None:
        """`versions` has the IP version of each id that the switch's routes use."""
        await self._links.load()
        macs = {
            _id_of(entry): entry.params[0][1]
            for entry in await self._context.switch.read_tables(["gateways"])
        }
        for link in self._links.entries:
            number = _id_of(link)
            self._found[number] = link.params[0][1], versions.get(number), macs.get(number)
        if not self._found:  # the switch is empty, but the sessions to restore in it hold these
            self._found = {n: (hop[0], hop[1], None) for hop, n in self._memory.gateways.items()}
        self._free.extend(n for n in range(1, MAX_GATEWAYS + 1) if n not in self._found)

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    def take(self, hop: Hop) -> bool:
        """Gives the router an id, unless it has one. Returns False if there is none left."""
        if hop not in self._ids:
            if number := self._former_id(hop):
                del self._found[number]
            elif self._free:
                number = self._free.popleft()
            else:
                return False
            self._ids[hop] = number
        self.takes = self._last_takes[hop] = self.takes + 1
        return True

    def _former_id(self, hop: Hop) -> int | None:
        mac, noted = self._neighbours.mac_of(hop), self._memory.gateways
        fitting = [
            number
            for number, (interface, version, its_mac) in sorted(self._found.items())
            if interface == hop[0] and version in (None, hop[1]) and its_mac in (None, mac)
        ]
        if noted.get(hop) in fitting:
            return noted[hop]
        fitting.sort(key=lambda number: self._found[number][2] != mac)
        return next((number for number in fitting if number not in noted.values()), None)

    async def write(self, policy: Policy) -> None:
        """Call this before anything uses a new id."""
        if self._written == (policy.interfaces, self._ids):
            return
        ids, interfaces = dict(self._ids), policy.interfaces_by_id
        noted = {hop: n for hop, n in self._memory.gateways.items() if n in self._found}
        self._memory.gateways = noted | ids
        self._memory.save()
        await self._neighbours.use_gateways(ids)
        await self._links.put(
            gateway_link(interfaces[hop[0]], number)
            for hop, number in ids.items()
            if hop[0] in interfaces
        )
        self._written = policy.interfaces, ids

    def unused(self, needed: Collection[Hop], since: int) -> set[int]:
        """The ids that no route has needed since `takes` had that value."""
        idle = (hop for hop, take in self._last_takes.items() if take <= since)
        return {self._ids[hop] for hop in idle if hop not in needed} | {*self._found}

    async def release(self, numbers: Collection[int]) -> None:
        """Frees ids that no route and no session holds."""
        await self._links.remove([each for each in self._links.entries if _id_of(each) in numbers])
        for hop in [hop for hop, number in self._ids.items() if number in numbers]:
            del self._ids[hop], self._last_takes[hop]
        self._found = {n: found for n, found in self._found.items() if n not in numbers}
        self._written = None
        await self.write(self._context.policy)
        self._free.extend(sorted(numbers))
