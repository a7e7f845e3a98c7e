"""Sends a capture through a running firewall in its own order, as fast as loses nothing."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from fanwall import wire
from fanwall.api import call
from fanwall.errors import FanwallError
from fanwall.policy.model import Action
from fanwall_lab.replay.cables import Cables, framed_for
from fanwall_lab.replay.capture import Captured
from fanwall_lab.replay.conversations import Conversations, Leg
from fanwall_lab.replay.ledger import Ledger, Sent, key_of
from fanwall_lab.replay.offload import Cutter
from fanwall_lab.replay.packets import Packet, parse
from fanwall_lab.replay.pcap import PcapWriter
from fanwall_lab.rig import Rig

OUTPUTS = ("forwarded.pcap", "dropped.pcap", "generated.pcap")

# The switch drops and counts a shim from a data port. Once it has, it has read all before it.
_FENCE = wire.message()
_FENCE_REASON = "forged_shim"
_SHIM_TYPE = _FENCE[wire.MACS : wire.MACS + 2]
_REMEMBERED = 4096  # frames that may still leave late, as a fragment waits for its datagram
_UNSEEN_COPIES = 256
_FIRST_PATIENCE, _LONGEST_PATIENCE = 0.005, 0.05
_SYNC_POLL = 0.001
_STALL_SECONDS = 120

Status = dict[str, Any]


class Player:
    """`window` frames may be in the firewall at once.

    A switch that is not `ordered` reads its ports in any order, so each change of port must wait.
    """

    def __init__(self, rig: Rig, directory: Path, *, window: int, ordered: bool) -> None:
        policy = rig.firewall.settings.policy
        self._firewall = rig.firewall
        self._window = window
        self._ordered = ordered
        self._monitors = any(rule.action is Action.MONITOR for rule in policy.rules)
        self._cables = Cables(policy, rig.ports)
        self._conversations = Conversations(policy)
        self._cutter = Cutter()
        self._ledger = Ledger()
        self._time = 0
        self._last_port: int | None = None
        self._unfenced_ports: set[int] = set()
        self._fences = 0
        self._emptied = False  # the switch and the controller have handled all that was sent
        self._resources = ExitStack()
        self._caller = self._resources.enter_context(ThreadPoolExecutor(1))
        self._forwarded, self._dropped, self._generated = (
            self._resources.enter_context(PcapWriter(directory / name)) for name in OUTPUTS
        )
        self.counts: Counter[str] = Counter()
        self.unsent: Counter[str] = Counter()  # by the reason why they could not enter

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def play(self, capture: Iterable[Captured]) -> Status:
        """Returns the firewall's status once every frame has left it or been dropped."""
        self._fences = self._sync()["packets"].get(_FENCE_REASON, 0)
        for self._time, frame, packet in capture:
            self._play(frame, packet)
            if len(self._ledger) > 2 * _REMEMBERED:
                self._write(keep=_REMEMBERED)
        self._wait_until(lambda: self._ledger.all_settled)
        status = self._wait_until_empty()
        self._write(keep=0)
        self.counts["reordered"] = self._ledger.reordered
        status["packets"][_FENCE_REASON] = status["packets"].get(_FENCE_REASON, 0) - self._fences
        return status

    def _play(self, frame: bytes, packet: Packet | None) -> None:
        leg = self._conversations.leg_of(frame, packet)
        if not packet:
            self._send(frame, None, leg)
            return
        self._cutter.note_handshake(packet)
        if leg.interface and packet.end - packet.network > leg.interface.mtu:
            pieces = self._cutter.cut(packet, leg.interface.mtu)
            self.counts["cut"] += len(pieces) > 1
            for piece in pieces:
                self._send(piece, parse(piece), leg)
        else:
            self._send(frame, packet, leg)

    def _send(self, frame: bytes, packet: Packet | None, leg: Leg) -> None:
        ledger = self._ledger
        slow = packet is not None and _takes_slow_path(packet)
        # Packets that go by the controller would be overtaken, and a reply needs the translation.
        if ledger.with_controller and ledger.is_busy(leg.opposite):
            self._wait_until(lambda: not (ledger.with_controller and ledger.is_busy(leg.opposite)))
        if packet and (translated := self._conversations.translated(packet, leg)) is not frame:
            frame, packet = translated, parse(translated)
        opens = packet is not None and self._conversations.opens_session(packet, leg)
        if opens and self._conversations.translates:
            leg.leaves_as = None
        key = key_of(frame, packet, None if slow else leg.leaves_as)

        def may_go() -> bool:
            if opens and (ledger.is_busy(leg) or ledger.is_busy(leg.opposite)):
                return False
            if ledger.with_controller and not (opens or slow):
                return False
            turns = not self._ordered and leg.interface and leg.interface.port != self._last_port
            room = 1 if turns else self._window
            return ledger.in_flight < room and not ledger.could_confuse(key, leg)

        if not may_go():
            self._wait_until(may_go)
        sent = Sent(self.counts["packets"], self._time, frame, packet, leg, opens or slow, key)
        self.counts["packets"] += 1
        if obstacle := self._transmit(frame, leg):
            self.unsent[obstacle] += 1
            sent.settled = True
        ledger.add(sent)
        # A monitored packet leaves at once, so the window does not bound the copies that wait.
        if self._monitors and self.counts["packets"] % _UNSEEN_COPIES == 0:
            self._wait_until_empty()

    def _transmit(self, frame: bytes, leg: Leg) -> str | None:
        """Returns why the frame cannot enter, if it cannot."""
        if not leg.interface:
            return "no_route_to_source"
        if frame.startswith(_SHIM_TYPE, wire.MACS):
            return _FENCE_REASON
        port = leg.interface.port
        if not self._cables.send(port, framed_for(leg.interface, frame)):
            return "too_long"
        self._last_port = port
        self._unfenced_ports.add(port)
        self._emptied = False
        return None

    def _collect(self, timeout: float) -> bool:
        """Takes in what has left the firewall. Returns whether anything has."""
        any_left = False
        for interface, frame, packet in self._cables.receive(timeout):
            any_left = True
            sent = self._ledger.match(frame, packet)
            if not sent:
                self._generated.write(self._time, frame)
                self.counts["generated"] += 1
            elif packet and sent.leg.leaves_as is None and _shows_translation(packet):
                self._conversations.learn(sent.leg, packet.ends, interface)
        return any_left

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """A drop is silent, so when nothing leaves for a while, asks whether anything is left."""
        patience = _FIRST_PATIENCE
        deadline = time.monotonic() + _STALL_SECONDS
        while not condition():
            if self._collect(patience):
                continue
            if self._status_if_empty():
                self._ledger.settle()
            else:
                self._check_alive(deadline)
                patience = min(patience * 1.5, _LONGEST_PATIENCE)

    def _wait_until_empty(self) -> Status:
        deadline = time.monotonic() + _STALL_SECONDS
        while not (status := self._status_if_empty()):
            self._check_alive(deadline)
            self._collect(_FIRST_PATIENCE)
        return status

    def _status_if_empty(self) -> Status | None:
        """Follows what was sent through the switch, then the controller, then the servers."""
        for port in self._unfenced_ports:
            self._cables.send(port, _FENCE)
            self._fences += 1
        self._unfenced_ports.clear()
        if not self._emptied:
            self._emptied = self._sync()["packets"].get(_FENCE_REASON, 0) >= self._fences
        if not (self._emptied and _servers_are_done(status := self._sync())):
            return None
        # A slow packet that a server has released passes the controller once more.
        if status["packets"].get("slow_released") and not _servers_are_done(status := self._sync()):
            return None
        self._collect(0)
        return status

    def _sync(self) -> Status:
        # The controller may wait for a neighbour, which only this thread can answer for.
        answer = self._caller.submit(call, "sync", socket=self._firewall.control_socket)
        while not answer.done():
            self._collect(_SYNC_POLL)
        if answer.exception():
            self._check_alive()
        status: Status = answer.result()
        return status

    def _check_alive(self, deadline: float = float("inf")) -> None:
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
    return packet.is_fragment or packet.has_ip_options or packet.quoted() is not None


def _shows_translation(packet: Packet) -> bool:
    return not packet.fragment_offset and packet.quoted() is None


def _servers_are_done(status: Status) -> bool:
    servers = status["servers"].values()
    received = sum(server.get("received", 0) for server in servers)
    holding = any(server.get("held") for server in servers)
    sent = sum(status["packets"].get(reason, 0) for reason in ("dispatched", "monitored"))
    return not servers or (received >= sent and not holding)
