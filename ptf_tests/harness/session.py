"""A session's table entries, built without the controller so that tests can vary each field."""

from dataclasses import dataclass

from fanwall.program.entries import entry
from harness.network import Link
from harness.packets import ICMP4, Flow, number


@dataclass(frozen=True)
class Direction:
    inlet: Link
    outlet: Link
    arriving: Flow
    leaving: Flow

    @property
    def inside(self):
        """The flow after destination NAT and before source NAT, which is what servers see."""
        source_port = self.arriving.sport
        if self.leaving.protocol == ICMP4 and self.leaving.dst != self.arriving.dst:
            source_port = self.leaving.sport
        return self.leaving._replace(src=self.arriving.src, sport=source_port)


@dataclass(frozen=True)
class Session:
    slot: int
    epoch: int
    forth: Direction
    back: Direction
    home_bucket: int | None  # None: not inspected
    monitor: int
    profile: int
    vlan: int
    inner_vlan: int
    limit: int

    def direction(self, reply):
        return self.back if reply else self.forth

    @property
    def entries(self):
        for reply in (0, 1):
            yield self.egress_entry(reply)
            yield from self._destination_nat(reply)
            yield self._lookup(reply)

    def route_entry(self, reply, action, **params):
        return entry("session_routes", self._key(reply), action, **params)

    def _key(self, reply):
        return {"slot": self.slot, "epoch": self.epoch, "reply": reply}

    def egress_entry(self, reply):
        key = self._key(reply)
        way = self.direction(reply)
        if way.inside == way.leaving:
            return entry("egress_sessions", key, "as_is", limit=self.limit)
        action, params = _rewrite(way.inside.sport, way.leaving.sport, way.leaving)
        address = number(way.leaving.src)
        return entry(
            "egress_sessions", key, f"from_{action}", address=address, **params, limit=self.limit
        )

    def _destination_nat(self, reply):
        way = self.direction(reply)
        before, after = way.arriving, way.inside
        if before == after:
            return
        ports = (before.sport, after.sport) if after.protocol == ICMP4 else None
        action, params = _rewrite(*(ports or (before.dport, after.dport)), after)
        key = {"slot": self.slot, "reply": reply}
        yield entry("destination_nat", key, f"to_{action}", address=number(after.dst), **params)

    def _lookup(self, reply):
        way = self.direction(reply)
        flow = way.arriving
        key = {
            "zone": way.inlet.interface.zone.id,
            "vlan": self.vlan,
            "inner_vlan": self.inner_vlan,
            "protocol": flow.protocol,
            "src": number(flow.src),
            "dst": number(flow.dst),
            "src_port": flow.sport,
            "dst_port": flow.dport,
        }
        return entry(
            f"sessions{flow.version}",
            key,
            "session",
            slot=self.slot,
            epoch=self.epoch,
            reply=reply,
            inspect=int(self.home_bucket is not None),
            monitor=self.monitor,
            home_bucket=self.home_bucket or 0,
            profile=self.profile,
        )


def _rewrite(old_port, new_port, flow):
    if old_port == new_port:
        return "address", {}
    return ("echo", {"id": new_port}) if flow.protocol == ICMP4 else ("port", {"port": new_port})
