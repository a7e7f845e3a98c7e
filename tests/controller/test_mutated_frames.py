"""Damaged frames, through the switch and the controller together."""

import random
from collections import Counter
from contextlib import closing

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from fanwall_lab.firewall import Settings
from fanwall_lab.rig import rig
from tests.controller.harness import C6, NETWORK, S6, C, Harness, N, S
from tests.controller.mutation import mutate, seeds

PERMITTED_PORT = 443
POLICY = f"""{NETWORK}
rules:
  - {{from: inside, destination: [{S}, "{S6}"], service: [tcp/443, udp/443], action: allow}}
nat: [{{from: inside, to: outside, masquerade: true}}]
"""
_BURSTS = {"bmv2": 32, "embedded": 200}  # BMv2 queues 64 packets


def transport_of(ip):
    """Scapy gives up on a TCP header that a fragment cuts short, and on rare extension headers."""
    if ip[0] >> 4 == 4:
        return None if int.from_bytes(ip[6:8]) & 0x1FFF else ip[9], ip[(ip[0] & 15) * 4 :]
    protocol, data = ip[6], ip[40:]
    while protocol in (0, 43, 44, 51, 60, 135, 139, 140):
        if protocol == 44 and int.from_bytes(data[2:4]) >> 3:
            return None, data
        length = {44: 8, 51: data[1] * 4 + 8}.get(protocol, data[1] * 8 + 8)
        protocol, data = data[0], data[length:]
    return protocol, data


def kind_of(frame, leaves_by):
    """What came out, read without our parser. Fails on anything that the policy denies."""
    packet = Ether(frame).payload
    if not isinstance(packet, IP | IPv6) or packet.src in ("10.0.0.1", "2001:db8:1::1"):
        return "own"
    icmp_type = getattr(packet.payload, "type", None)
    if TCP not in packet and UDP not in packet and icmp_type in (3, 11, 135, 136):
        assert packet.hlim == 255 if icmp_type > 11 else packet.src in (N, "2001:db8:2::1")
        return "own"
    assert leaves_by == "wan" and packet.dst in (S, S6), repr(packet)
    assert packet.version == 6 or packet.src == N, repr(packet)
    protocol, data = transport_of(frame[14:])
    if protocol is None:
        return "later fragment"
    assert protocol in (6, 17) and int.from_bytes(data[2:4]) == PERMITTED_PORT, frame.hex()
    return f"ipv{packet.version}"


@pytest.mark.parametrize("count", [6000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_nothing_crashes_and_nothing_denied_is_forwarded(switch_kind, tmp_path, count):
    (tmp_path / "policy.yaml").write_text(POLICY)
    settings = Settings(
        policy_file=tmp_path / "policy.yaml",
        switch=switch_kind,
        controller_options=("--replay",),  # no meter may hide a frame from the controller
    )
    burst = _BURSTS[switch_kind]
    generator, kinds = random.Random(11), Counter()
    with rig(settings, tmp_path) as running, closing(Harness(running)) as wall:
        frames = [("lan", wall.frame("lan", packet)) for packet in seeds()]
        inbound = seeds(((S, N), (S, C), (S6, C6)), ports=(22,))
        frames += [("wan", wall.frame("wan", packet)) for packet in inbound]
        for sent in range(0, count, burst):
            for name, frame in generator.choices(frames, k=burst):
                wall.send(name, mutate(frame, generator))
            wall.call("sync")
            if sent % 3200 == 0 or sent + burst >= count:
                kinds.update(kind_of(frame, name) for name, frame in wall.drain())
                wall.call("sessions", kill=True)
        counts = wall.counts()
        for part in running.firewall.parts:
            part.check()
    assert "fault" not in counts
    assert min(kinds["ipv4"], kinds["ipv6"], counts["policy"], counts["denied"]) > count / 300
