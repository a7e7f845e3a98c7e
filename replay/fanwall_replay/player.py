"""Sends a capture through a running firewall in order, as fast as it can without loss."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Self

from fanwall import headers
from fanwall.errors import FanwallError
from fanwall.packets.parsing import Packet, parse_leniently
from fanwall.policy.model import Interface
from fanwall_lab.rig import Rig
from fanwall_replay.cables import Cables, framed_for
from fanwall_replay.capture import Captured
from fanwall_replay.conversations import Conversations, Leg
from fanwall_replay.ends import ends_of, quoted
from fanwall_replay.ledger import Ledger, Sent, key_of
from fanwall_replay.offload import Cutter
from fanwall_replay.pcap import PcapWriter
from fanwall_replay.quiescence import BARRIER_REASON, Quiescence, Status, barrier

OUTPUTS = ("forwarded.pcap", "dropped.pcap", "generated.pcap")

_SHIM_TYPE = headers.CONSTANTS["TYPE_SHIM"].to_bytes(2)
_REMEMBERED = 4096  # frames kept unwritten, since a fragment held for reassembly leaves late
_MONITORED_BURST = 256  # packets between two waits for the servers, if a rule monitors
_MIN_SILENCE, _MAX_SILENCE = 0.003, 0.05  # seconds without output before checking for drops
_STALL_SECONDS = 120
_READ_AHEAD = 64


class Player:
    """Keeps at most `window` frames in the firewall at once.

    Unless the switch is `ordered`, it reads its ports in any order, so a frame for another port
    waits until the earlier frames are out.
    """

    def __init__(self, rig: Rig, directory: Path, *, window: int, ordered: bool) -> None:
        policy = rig.firewall.settings.policy
        self._firewall = rig.firewall
        self._window = window
        self._ordered = ordered
        self._monitors = any(rule.action.monitors for rule in policy.rules)
        self._quiescence = Quiescence(rig.firewall)
        self._cables = Cables(policy, rig.ports, wake=self._quiescence.answered)
        self._conversations = Conversations(policy)
        self._cutter = Cutter()
        self._ledger = Ledger()
        self._unread: Iterator[Captured] = iter(())
        self._ahead: deque[Captured] = deque()
        self._time = 0
        self._last_port: int | None = None
        self._needs_barrier: dict[int, Interface] = {}  # the ports used since their last barrier
        self._silence = _MIN_SILENCE
        self._query_is_current = False  # no frame has been sent since the pending query
        self._resources = ExitStack()
        self._resources.callback(self._quiescence.close)
        self._forwarded, self._dropped, self._generated = (
            self._resources.enter_context(PcapWriter(directory / name)) for name in OUTPUTS
        )
        self.counts: Counter[str] = Counter()
        self.unsent: Counter[str] = Counter()  # frames that could not be sent, by reason

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def play(self, capture: Iterable[Captured]) -> Status:
        """Returns the firewall's status once every frame has left it or been dropped."""
        self._unread = iter(capture)
        while self._ahead or self._read_ahead():
            self._time, frame, packet = self._ahead.popleft()
            self._play(frame, packet)
            if len(self._ledger) > 2 * _REMEMBERED:
                self._write(keep=_REMEMBERED)
        status = self._wait_until_empty()
        self._write(keep=0)
        self.counts["reordered"] = self._ledger.reordered
        del status["packets"][BARRIER_REASON]
        return status

    def _read_ahead(self) -> bool:
        self._ahead.extend(islice(self._unread, _READ_AHEAD - len(self._ahead)))
        return bool(self._ahead)

    def _play(self, frame: bytes, packet: Packet | None) -> None:
        leg = self._conversations.leg_of(frame, packet)
        if not packet:
            self._send(frame, None, leg)
            return
        self._cutter.note_handshake(packet)
        if leg.interface and len(packet.ip) > leg.interface.mtu:
            pieces = self._cutter.cut(packet, leg.interface.mtu)
            self.counts["cut"] += len(pieces) > 1
            for piece in pieces:
                self._send(piece, parse_leniently(piece), leg)
        else:
            self._send(frame, packet, leg)

    def _send(self, frame: bytes, packet: Packet | None, leg: Leg) -> None:
        ledger = self._ledger
        slow = packet is not None and _takes_slow_path(packet)
        # A reply must not overtake a packet in the controller, and needs to know its translation.
        if ledger.with_controller and ledger.is_busy(leg.opposite):
            self._wait_until(lambda: not (ledger.with_controller and ledger.is_busy(leg.opposite)))
        if packet and (translated := self._conversations.translated(packet, leg)) is not packet:
            frame, packet = translated.frame, parse_leniently(translated.frame)
        opens = packet is not None and self._conversations.opens_session(packet, leg)
        if opens and self._conversations.translates:
            leg.leaves_as = None
        key = key_of(frame, packet, None if slow else leg.leaves_as)

        def may_go() -> bool:
            if opens and (ledger.is_busy(leg) or ledger.is_busy(leg.opposite)):
                return False
            if ledger.with_controller and not (opens or slow):
                return False
            changes_port = leg.interface and leg.interface.port != self._last_port
            room = 1 if changes_port and not self._ordered else self._window
            return ledger.in_flight < room and not ledger.could_confuse(key, leg)

        if not may_go():
            self._wait_until(may_go)
        sent = Sent(self.counts["packets"], self._time, frame, packet, leg, opens or slow, key)
        self.counts["packets"] += 1
        if obstacle := self._transmit(frame, leg):
            self.unsent[obstacle] += 1
            sent.settled = True
        ledger.add(sent)
        # A monitored packet leaves at once, so the window does not limit its copies at the servers.
        if self._monitors and self.counts["packets"] % _MONITORED_BURST == 0:
            self._wait_until_empty()

    def _transmit(self, frame: bytes, leg: Leg) -> str | None:
        """Returns why the frame cannot enter, if it cannot."""
        if not leg.interface:
            return "no_route_to_source"
        if frame.startswith(_SHIM_TYPE, headers.MACS):
            return BARRIER_REASON
        port = leg.interface.port
        if not self._cables.send(port, framed_for(leg.interface, frame)):
            return "too_long"
        self._last_port = port
        self._needs_barrier[port] = leg.interface
        self._query_is_current = False
        return None

    def _collect(self, timeout: float) -> bool:
        """Records the frames that have left the firewall. Returns whether there were any."""
        any_left = False
        for interface, frame, packet in self._cables.receive(timeout):
            any_left = True
            sent = self._ledger.match(frame, packet)
            if not sent:
                self._generated.write(self._time, frame)
                self.counts["generated"] += 1
            elif packet and sent.leg.leaves_as is None and _shows_translation(packet):
                self._conversations.learn(sent.leg, ends_of(packet), interface)
        return any_left

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _STALL_SECONDS
        self._read_ahead()  # parse the next packets while the firewall is busy
        while not condition():
            self._wait(deadline, controller_too=self._ledger.with_controller > 0)

    def _wait_until_empty(self) -> Status:
        deadline = time.monotonic() + _STALL_SECONDS
        self._query_is_current = False
        while not (status := self._wait(deadline, controller_too=True)):
            pass
        return status

    def _wait(self, deadline: float, *, controller_too: bool) -> Status | None:
        """Waits for one frame or query result. Returns the status if the firewall is empty."""
        quiescence = self._quiescence
        if quiescence.has_answer:
            self._check_alive(deadline)
            status = quiescence.take_answer()
            self._collect(0)
            found_drops = bool(status and self._query_is_current and not self._ledger.all_settled)
            silence = self._silence * (0.5 if found_drops else 1.3)
            self._silence = min(max(silence, _MIN_SILENCE), _MAX_SILENCE)
            if status and self._query_is_current:
                self._ledger.settle()
                return status
        elif quiescence.is_asking:
            self._collect(1)
            self._check_alive(deadline)
        elif not self._collect(self._silence):
            for port, interface in self._needs_barrier.items():
                self._cables.send(port, barrier(interface))
                quiescence.barriers += 1
            self._needs_barrier.clear()
            quiescence.ask(controller_too=controller_too)
            self._query_is_current = True
        return None

    def _check_alive(self, deadline: float) -> None:
        for part in self._firewall.parts:
            part.check()
        if time.monotonic() > deadline:
            raise FanwallError(
                f"the firewall has neither passed nor dropped packets for {_STALL_SECONDS} s, "
                f"after {self.counts['packets']} were sent"
            )

    def _write(self, keep: int) -> None:
        for _ in range(2):
            for sent in self._ledger.close_oldest(keep):
                if sent.left:
                    self._forwarded.write(sent.time, sent.left)
                else:
                    self._dropped.write(sent.time, sent.frame)
                self.counts["forwarded" if sent.left else "dropped"] += 1
            if len(self._ledger) > keep:
                self._wait_until(lambda: self._ledger.all_settled)


def _takes_slow_path(packet: Packet) -> bool:
    return packet.is_fragment or packet.has_ip_options or quoted(packet) is not None


def _shows_translation(packet: Packet) -> bool:
    return not packet.fragment_offset and quoted(packet) is None
