"""What the controller's parts share: the switch, the policy, options, and ways to send packets."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from fanwall import headers
from fanwall.headers import CONSTANTS, SHIM, SHIM_TYPE, Kind, Spread, with_shim
from fanwall.policy.cabling import Cabling
from fanwall.policy.model import Policy
from fanwall.transfer import Parcel
from fanwall_controller.p4runtime.switch import Switch

# Precompiled packers for the shims that are sent for every session.
_INJECT, _INJECTING = Kind.INJECT, SHIM.layout("ether_type", "kind", "interface").pack
_QUERY, _END_HOLD = Kind.QUERY, Kind.END_HOLD
_ABOUT_SESSION = SHIM.layout("ether_type", "kind", "slot", "epoch", "session_flags").pack
_EMPTY = headers.without_shim(headers.message())


@dataclass(frozen=True)
class Timing:
    """Everything in the controller that depends on when packets arrive."""

    limits_load: bool = True  # whether rate limits, session limits and the fair queue apply
    watches_next_hops: bool = True  # whether probes are sent, and routes withdrawn
    joins_pair: bool = True  # or else runs alone, whatever the policy says
    hold_flag: int = CONSTANTS["EPOCH_HELD"]  # starts non-TCP sessions in a hold
    expiry_seconds: float = 0.125  # between looks for idle sessions
    schedule_seconds: float = 1  # between looks at the policy's schedules
    heartbeat_seconds: float = CONSTANTS["HEARTBEAT_INTERVAL_MS"] / 1000
    neighbour_seconds: float = 30  # until a neighbour is asked for its MAC address again
    nat_retry_seconds: float = 0.1  # until a failed search for a NAT port is repeated


# A capture is replayed as fast as possible, and its verdicts must not depend on that speed. The
# replay waits for each first packet itself, so it needs no holds, and it tolerates slow servers.
REPLAY = Timing(
    limits_load=False,
    watches_next_hops=False,
    joins_pair=False,
    hold_flag=0,
    expiry_seconds=inf,
    schedule_seconds=inf,
    heartbeat_seconds=3,
    neighbour_seconds=inf,
    nat_retry_seconds=0,
)


@dataclass(frozen=True, kw_only=True)
class Options:
    cpu_port: int
    session_rate: int  # new sessions a second, shared out among the zones
    follows_machine: bool = False  # whether that rate rises to what the controller can do
    servers: int | None = None  # overrides the policy's list
    spread: int = Spread.AUTO
    embedded: bool = False  # whether the switch is fanwall's own software switch
    timing: Timing = Timing()
    ledger: Path | None = None  # where to record the sessions, for a quick restart
    cabling: Cabling | None = None  # under `fanwall up`: the NICs and the local servers
    member: str | None = None  # of a pair; None: the one whose address this machine has
    lab_pair: str | None = None  # in a lab: YAML to lay over every policy's `pair` section


@dataclass
class Context:
    switch: Switch
    policy: Policy  # replaced by a commit
    options: Options
    events: Counter[str] = field(default_factory=Counter)
    started: float = 0  # Unix time
    mark: int = 0  # the number that this controller keeps in the switch; see `mark`
    # The switch's id for each router, by interface id, IP version and address.
    gateways: dict[tuple[int, int, int], int] = field(default_factory=dict)
    signatures: Parcel = field(default_factory=Parcel)  # the policy's, for the servers
    profiles: Parcel = field(default_factory=Parcel)
    stands_by: bool = False  # in a pair, while the shared addresses are the peer's

    def picks_up(self, policy: Policy, now: float) -> bool:
        """Whether connections that were already running may still get a session."""
        return now < self.started + policy.pickup

    def send(self, frame: bytes, kind: Kind, **shim: int) -> None:
        self._transmit(headers.add_shim(frame, kind=kind, **shim))

    def inject(self, frame: bytes, interface_id: int) -> None:
        """Sends a frame in again, as if it had just arrived."""
        self._transmit(with_shim(frame, _INJECTING(SHIM_TYPE, _INJECT, interface_id)))

    def query(self, slot: int, epoch: int, adding: int) -> None:
        self._transmit(with_shim(_EMPTY, _ABOUT_SESSION(SHIM_TYPE, _QUERY, slot, epoch, adding)))

    def end_hold(self, slot: int, epoch: int, credit: int = 0) -> None:
        """`credit` comes from the last packet that the hold punted, if any. See hold.p4."""
        self._transmit(with_shim(_EMPTY, _ABOUT_SESSION(SHIM_TYPE, _END_HOLD, slot, epoch, credit)))

    def signal(self, kind: Kind, body: bytes = b"", **shim: int) -> None:
        self._transmit(headers.message(body, kind=kind, **shim))

    def _transmit(self, frame: bytes) -> None:
        longest = self.switch.traits.longest_frame
        if longest and len(frame) > longest:
            self.events["shed_too_long"] += 1
        elif not self.switch.send(frame):
            self.events["shed_unsent"] += 1
