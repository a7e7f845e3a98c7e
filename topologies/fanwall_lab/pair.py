"""A lab's two firewalls, active and standby, and the faults that can befall them."""

from collections.abc import Mapping
from typing import Any

from fanwall.errors import FanwallError
from fanwall_lab.firewall import Firewall, Report
from fanwall_lab.network import Network
from fanwall_lab.nodes import set_silent
from fanwall_lab.topology import PAIR_INTERFACE, SEGMENT_MEMBERS
from fanwall_lab.waiting import wait_until

LINK, VRRP = "link", "vrrp"

_SETTLING_SECONDS = 120


class Pair:
    def __init__(self, network: Network, members: Mapping[str, Firewall]) -> None:
        self._network = network
        self.members = members

    def __getitem__(self, name: str) -> Firewall:
        if name not in self.members:
            raise FanwallError(f'the pair has no member "{name}"; use {" or ".join(self.members)}')
        return self.members[name]

    def state(self, name: str) -> dict[str, Any]:
        """What a member's `status` says of the pair. Empty while its controller does not answer."""
        try:
            return dict(self[name].status().get("pair") or {})
        except FanwallError:
            return {}

    def roles(self) -> dict[str, str | None]:
        return {name: self.state(name).get("role") for name in self.members}

    @property
    def active(self) -> str:
        return self._wait_for_one("active")

    @property
    def standby(self) -> str:
        return self._wait_for_one("standby")

    def _wait_for_one(self, role: str) -> str:
        def only_one() -> str | None:
            names = [name for name, its in self.roles().items() if its == role]
            return names[0] if len(names) == 1 else None

        return wait_until(only_one, _SETTLING_SECONDS, f"one member to be {role}")

    def wait_settled(self) -> None:
        """Waits until one member is active, and the other could take over with nothing lost."""

        def is_settled() -> bool:
            states = [self.state(name) for name in self.members]
            roles = {state.get("role") for state in states}
            return roles == {"active", "standby"} and all(
                state["caught_up"] and not state["peer_faults"] for state in states
            )

        try:
            wait_until(is_settled, _SETTLING_SECONDS)
        except FanwallError:
            states = [f"{name}: {self.state(name) or 'no answer'}" for name in self.members]
            raise FanwallError("\n  ".join(["the pair has not settled:", *states])) from None

    def start_both(self, report: Report) -> None:
        """The second member's controller starts last, so that the first is always the active."""
        first, second = self.members
        self[first].start()
        self[second].start_all_but_controller()
        self[first].wait_ready(lambda late: report([f"{part} of {first}" for part in late]))
        report([f"{first} to become active"])
        self._wait_for_one("active")
        self[second].start_controller()
        self[second].wait_ready(lambda late: report([f"{part} of {second}" for part in late]))
        report([f"{second} to catch up"])
        self.wait_settled()

    def kill(self, name: str, controller_only: bool = False) -> None:
        """Kills a member's processes. Its links stay up, and its files stay."""
        if controller_only:
            self[name].kill_controller()
        else:
            self[name].kill()

    def start(self, name: str) -> None:
        """Starts whatever of a member is not running, and waits until it is ready."""
        self[name].start()
        self[name].wait_ready()

    def cut(self, what: str) -> None:
        """Cuts LINK, VRRP, or a member's cable, which is named as in "a:lan"."""
        self._set_cut(what, True)

    def mend(self, what: str) -> None:
        self._set_cut(what, False)

    def _set_cut(self, what: str, is_cut: bool) -> None:
        net, topo = self._network.net, self._network.topo
        cables = {
            f"{member}:{interface.name}": (topo.segments[interface.port], end)
            for member, end in zip(self.members, SEGMENT_MEMBERS, strict=True)
            for interface in topo.settings.policy.interfaces.values()
        }
        if what == LINK:  # at both ends, so that what either sends is lost without an error
            for machine in topo.machines.values():
                set_silent(net[machine.node].pid, is_cut, PAIR_INTERFACE, sides=["ingress"])
        elif what == VRRP:  # a bridge passes nothing from one isolated port to another
            setting = f"type bridge_slave isolated {'on' if is_cut else 'off'}"
            lines = "".join(f"link set dev {end} {setting}\n" for end in SEGMENT_MEMBERS)
            for segment in topo.segments.values():
                net[segment].namespace.run("ip", "-batch", "-", stdin=lines)
        elif what in cables:
            segment, end = cables[what]
            net[segment].namespace.run("ip", "link", "set", "dev", end, "down" if is_cut else "up")
        else:
            raise FanwallError(f'cannot cut "{what}"; use {", ".join([LINK, VRRP, *cables])}')
