"""Sends a capture through a running firewall in order, as fast as it can without loss."""

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from fanwall import headers
from fanwall.errors import FanwallError
from fanwall.flows import Flow
from fanwall.packets.parsing import SYN, Packet
from fanwall.policy.model import Interface
from fanwall_lab.rig import Rig
from fanwall_replay.cables import Cables, framed_for
from fanwall_replay.capture import Capture
from fanwall_replay.conversations import Conversations, Leg
from fanwall_replay.ends import ends_of, quoted, takes_slow_path
from fanwall_replay.ledger import Key, Ledger, Sent, key_of
from fanwall_replay.offload import Cutter
from fanwall_replay.parsing import parse
from fanwall_replay.pcap import PcapWriter
from fanwall_replay.primers import Batch, Primer
from fanwall_replay.priming import Priming
from fanwall_replay.quiescence import BARRIER_REASON, Quiescence, Status, barrier, counted_drops

OUTPUTS = ("forwarded.pcap", "dropped.pcap", "generated.pcap")

_SHIM_TYPE = headers.CONSTANTS["TYPE_SHIM"].to_bytes(2)
_REMEMBERED = 8192  # frames kept unwritten, since a fragment held for reassembly leaves late
_MOST_UNWRITTEN = 2 * _REMEMBERED
_MONITORED_BURST = 256  # packets between two waits for the servers, if a rule monitors
_MIN_SILENCE, _MAX_SILENCE = 0.001, 0.05  # seconds without output before checking for drops
_STALL_SECONDS = 120
_PRIMERS_AT_ONCE = 1024  # well within the switch's rings and the controller's queues
_STEP = 1024  # packets between two reports of progress

Progress = Callable[[str, int, int | None], None]  # takes a stage, its steps done, and their total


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
        self._priming = Priming(rig.firewall)
        self._is_priming = False
        self._primed: set[Flow] = set()  # first packets still to come, whose sessions are open
        self._reached: set[int] = set()  # destinations whose next hop the firewall has resolved
        self._may_wait_for_arp = False  # a frame in flight may be with the controller for that
        self._sent = 0
        self._settled_drops = 0  # the firewall's count, when the ledger was last settled
        self._sent_slow = False  # since then; the controller may cut one such frame into several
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

    def play(self, capture: Capture, batches: deque[Batch], progress: Progress) -> Status:
        """Returns the firewall's status once every frame has left it or been dropped."""
        for number, (when, frame, packet) in enumerate(capture):
            if batches and batches[0].due == number:
                primers = [Primer(at, capture.complete(p)) for at, p in batches.popleft().primers]
                if not self._prime(primers, progress):
                    batches.clear()  # each batch with a refusal costs a listing of all sessions
            self._time = when
            self._play(frame, packet)
            if number % _STEP == 0:
                progress("replaying", number, capture.packets)
                self._write(keep=_REMEMBERED)
                if len(self._ledger) > _MOST_UNWRITTEN:  # the oldest was dropped, or is very late
                    self._wait_until(lambda: self._ledger.all_settled)
        status = self._wait_until_empty()
        self._write(keep=0)
        self.counts.update(packets=self._sent, reordered=self._ledger.reordered)
        self._priming.discount(status)
        return status

    def _prime(self, primers: list[Primer], progress: Progress) -> bool:
        """Returns whether every primer opened its session."""
        before = after = self._wait_until_empty()
        self._is_priming = True
        for start in range(0, len(primers), _PRIMERS_AT_ONCE):
            if len(primers) > _PRIMERS_AT_ONCE:
                progress("opening sessions", start, len(primers))
            for primer in primers[start : start + _PRIMERS_AT_ONCE]:
                self._transmit(primer.interface, primer.frame)
            after = self._wait_until_empty()
        self._is_priming = False
        opened = self._priming.opened(primers, before, after)
        self._primed |= opened
        return len(opened) == len(primers)

    def _play(self, frame: bytes, packet: Packet | None) -> None:
        leg = self._conversations.leg_of(frame, packet)
        if not packet:
            self._send(frame, None, leg)
            return
        if packet.tcp_flags & SYN:
            self._cutter.note_handshake(packet)
        if leg.interface and len(packet.ip) > leg.interface.mtu:
            pieces = self._cutter.cut(packet, leg.interface.mtu)
            self.counts["cut"] += len(pieces) > 1
            for piece in pieces:
                self._send(piece, parse(piece), leg)
        else:
            self._send(frame, packet, leg)

    def _send(self, frame: bytes, packet: Packet | None, leg: Leg) -> None:
        ledger, conversations = self._ledger, self._conversations
        if leg.awaits_first or ledger.with_controller:
            self._wait_for_earlier(leg)
        slow = opens = False
        if packet:
            slow = takes_slow_path(packet)
            if conversations.translates:
                frame, packet = self._translated(frame, packet, leg)
        if packet and conversations.opens_session(packet, leg):
            opens = packet.flow not in self._primed
            self._primed.discard(packet.flow)
            if conversations.translates:
                leg.leaves_as = None
        key = key_of(frame, packet, None if slow else leg.leaves_as)
        if ledger.in_flight >= self._window:  # wait for room for a burst, not for a single frame
            self._wait_until(lambda: ledger.in_flight <= self._window * 3 // 4)
        if not self._may_go(key, leg, opens, slow):
            self._wait_until(partial(self._may_go, key, leg, opens, slow))
        sent = Sent(self._sent, self._time, frame, packet, leg, opens or slow, key)
        self._sent += 1
        self._sent_slow |= slow
        if obstacle := self._enter(frame, leg):
            self.unsent[obstacle] += 1
            sent.settled = True
        ledger.add(sent)
        if leg.opened and not leg.has_sent:
            leg.has_sent = True
            if not sent.via_controller and self._may_be_delayed(leg):
                leg.awaits_first = leg.opposite.awaits_first = self._may_wait_for_arp = True
        # A monitored packet leaves at once, so the window does not limit its copies at the servers.
        if self._monitors and self._sent % _MONITORED_BURST == 0:
            self._wait_until_empty()

    def _translated(self, frame: bytes, packet: Packet, leg: Leg) -> tuple[bytes, Packet | None]:
        translated = self._conversations.translated(packet, leg)
        return (
            (frame, packet) if translated is packet else (translated.frame, parse(translated.frame))
        )

    def _wait_for_earlier(self, leg: Leg) -> None:
        """A reply must not overtake a packet in the controller, and must know its translation."""
        ledger, opposite = self._ledger, leg.opposite
        if leg.awaits_first:
            self._wait_until(lambda: not (ledger.is_busy(leg) or ledger.is_busy(opposite)))
            leg.awaits_first = opposite.awaits_first = False
        self._wait_until(lambda: not (ledger.with_controller and ledger.is_busy(opposite)))

    def _may_be_delayed(self, leg: Leg) -> bool:
        """Whether its first packet has a translation to show, or may be overtaken during ARP."""
        if not leg.interface or leg.interface.wire_to:
            return False
        return leg.leaves_as is None or leg.leaves_as.destination not in self._reached

    def _may_go(self, key: Key, leg: Leg, opens: bool, slow: bool) -> bool:
        ledger = self._ledger
        if opens and (ledger.is_busy(leg) or ledger.is_busy(leg.opposite)):
            return False
        if ledger.with_controller and not (opens or slow):
            return False
        may_overtake = not self._ordered and leg.interface and leg.interface.port != self._last_port
        room = 1 if may_overtake else self._window
        return ledger.in_flight < room and not ledger.could_confuse(key, leg)

    def _enter(self, frame: bytes, leg: Leg) -> str | None:
        """Returns why the frame cannot enter, if it cannot."""
        if not leg.interface:
            return "no_route_to_source"
        if frame.startswith(_SHIM_TYPE, headers.MACS):
            return BARRIER_REASON
        fits = self._transmit(leg.interface, framed_for(leg.interface, frame))
        return None if fits else "too_long"

    def _transmit(self, interface: Interface, frame: bytes) -> bool:
        if not self._cables.queue(interface.port, frame):
            return False
        self._last_port = interface.port
        self._needs_barrier[interface.port] = interface
        self._query_is_current = False
        return True

    def _collect(self, timeout: float) -> bool:
        """Records the frames that have left the firewall. Returns whether there were any."""
        any_left = False
        for interface, frame, packet in self._cables.receive(timeout):
            if self._is_priming:
                continue
            any_left = True
            sent = self._ledger.match(frame, packet)
            if packet and not interface.wire_to:
                self._reached.add(packet.flow.destination)
            if not sent:
                self._generated.write(self._time, frame)
                self.counts["generated"] += 1
            elif packet and sent.leg.leaves_as is None and _shows_translation(packet):
                self._conversations.learn(sent.leg, ends_of(packet), interface)
        return any_left

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _STALL_SECONDS
        while not condition():
            controller_too = self._ledger.with_controller > 0 or self._may_wait_for_arp
            self._wait(deadline, controller_too=controller_too)

    def _wait_until_empty(self) -> Status:
        deadline = time.monotonic() + _STALL_SECONDS
        self._query_is_current = False
        if self._ledger.all_settled and not self._quiescence.is_asking:
            self._ask(controller_too=True)
        while not (status := self._wait(deadline, controller_too=True)):
            pass
        return status

    def _wait(self, deadline: float, *, controller_too: bool) -> Status | None:
        """Waits for one frame or query result. Returns the status if the firewall is empty."""
        quiescence = self._quiescence
        if quiescence.has_answer:
            self._check_alive(deadline)
            answer = quiescence.take_answer()
            self._collect(0)
            if not self._query_is_current:
                answer = None
            unsettled = self._ledger.unsettled
            if answer and (answer.is_empty or self._all_were_dropped(answer.status)):
                self._ledger.settle()
                self._settled_drops = counted_drops(answer.status).total()
                self._sent_slow = self._may_wait_for_arp = False
            silence = self._silence * (0.5 if unsettled and self._ledger.all_settled else 1.3)
            self._silence = min(max(silence, _MIN_SILENCE), _MAX_SILENCE)
            if answer and answer.is_empty:
                return answer.status
        elif quiescence.is_asking:
            self._collect(1)
            self._check_alive(deadline)
        elif not self._collect(self._silence):
            self._ask(controller_too=controller_too)
        return None

    def _all_were_dropped(self, status: Status) -> bool:
        """A server reports drops at once, but that it is empty only in its next heartbeat."""
        if self._monitors or self._sent_slow or self._ledger.with_controller:
            return False
        return counted_drops(status).total() - self._settled_drops == self._ledger.unsettled

    def _ask(self, *, controller_too: bool) -> None:
        for port, interface in self._needs_barrier.items():
            self._cables.send(port, barrier(interface))
            self._quiescence.barriers += 1
        self._needs_barrier.clear()
        self._quiescence.ask(controller_too=controller_too)
        self._query_is_current = True

    def _check_alive(self, deadline: float) -> None:
        for part in self._firewall.parts:
            part.check()
        if time.monotonic() > deadline:
            raise FanwallError(
                f"the firewall has neither passed nor dropped packets for {_STALL_SECONDS} s, "
                f"after {self._sent} were sent"
            )

    def _write(self, keep: int) -> None:
        closed = self._ledger.close_oldest(keep)
        forwarded = [(sent.time, sent.left) for sent in closed if sent.left]
        self._forwarded.write_all(forwarded)
        self._dropped.write_all((sent.time, sent.frame) for sent in closed if not sent.left)
        self.counts.update(forwarded=len(forwarded), dropped=len(closed) - len(forwarded))


def _shows_translation(packet: Packet) -> bool:
    return not packet.fragment_offset and quoted(packet) is None
