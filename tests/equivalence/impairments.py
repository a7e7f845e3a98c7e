"""What goes wrong in a TCP connection. In the end each impairment delivers `data`, one segment.

`decoy` is other bytes of the same length, with markers of its own.
"""

from tests.support.traffic import ACK, CWR, ECE, FIN, PSH, RST, SYN, URG

_FAR = 1 << 30
_PAST_ANY_SACK = 20_000  # Suricata widens a window by what is SACKed; see traps.py
_ODD_OPTIONS = [
    bytes.fromhex(option)
    for option in (
        "08010000",  # too short
        "0204 0100 0204 0200",  # twice
        "0304 0100",  # of the wrong length
        "0103 0302",  # only for a SYN
        "0101 0402",
        "0101 0506 00000001",
        "0101 080a 00000001 00000001",
        "0101 2206 01020304",  # Fast Open
        "2203 0100",
        "0101 1312" + "00" * 16,  # MD5
        "1304 0000",
        "1d04 0101",  # the authentication option
        "1d02 0101",
        "fe04 f989",
        "6308 0000",  # longer than the header
        "0001 0208",  # after the end
    )
]


def lost_before_the_firewall(tcp, side, data, decoy):
    half = len(data) // 2
    hole = tcp.sent[side]
    tcp.sent[side] += half
    for piece in (data[half : half + half // 2], data[half + half // 2 :]):
        tcp.push(side, piece).acknowledge(1 - side)
    tcp.segment(side, data[:half], seq=hole).arrive(side, hole, half)


def lost_after_the_firewall(tcp, side, data, decoy):
    tcp.segment(side, data[: len(data) // 2])
    lost_before_the_firewall(tcp, side, data, decoy)


def retransmitted_needlessly(tcp, side, data, decoy):
    tcp.push(side, data).acknowledge(1 - side)
    tcp.segment(side, data, seq=tcp.sent[side] - len(data))


def retransmitted_in_a_larger_piece(tcp, side, data, decoy):
    start = tcp.sent[side]
    tcp.push(side, data[: len(data) // 2]).acknowledge(1 - side)
    tcp.sent[side] = start
    tcp.push(side, data)


def retransmitted_with_other_bytes(tcp, side, data, decoy):
    tcp.segment(side, data).push(side, decoy)


def duplicated(tcp, side, data, decoy):
    tcp.push(side, data).frames.append(tcp.frames[-1])


def missed_by_the_capture(tcp, side, data, decoy):
    tcp.push(side, data).frames.pop()


def kept_alive(tcp, side, data, decoy):
    tcp.push(side, data).acknowledge(1 - side)
    tcp.segment(side, data[: len(data) % 2], seq=tcp.sent[side] - 1).acknowledge(1 - side)


def window_closed(tcp, side, data, decoy):
    tcp.segment(1 - side, window=0)
    tcp.segment(side, data[:1]).segment(1 - side, window=0)
    tcp.acknowledge(1 - side).push(side, data)


def window_opened_for_a_probe(tcp, side, data, decoy):
    tcp.segment(1 - side, window=0)
    tcp.push(side, data[:1]).acknowledge(1 - side).push(side, data[1:])


def window_used_up(tcp, side, data, decoy):
    """Nothing is seen of a whole window, so sequence numbers can go round in a few packets."""
    for _ in range(1 + decoy[0] % 5):
        leap = tcp.window(1 - side) - len(data)
        tcp.arrive(side, tcp.sent[side], leap)
        tcp.sent[side] += leap
        tcp.push(side, data).acknowledge(1 - side)


def window_halved(tcp, side, data, decoy):
    tcp.segment(1 - side, window=tcp.windows[1 - side] // 2).push(side, data)


def old_ack(tcp, side, data, decoy):
    tcp.push(side, data).acknowledge(1 - side)
    tcp.segment(1 - side, ack=tcp.received[side] - len(data))


def congestion_noticed(tcp, side, data, decoy):
    tcp.segment(1 - side, flags=ACK | ECE).push(side, data, ACK | CWR)


def small_segments(tcp, side, data, decoy):
    tcp.push(side, data[:77]).push(side, data[77:78]).push(side, data[78:])


NATURAL = [
    lost_before_the_firewall,
    lost_after_the_firewall,
    retransmitted_needlessly,
    retransmitted_in_a_larger_piece,
    duplicated,
    kept_alive,
    window_closed,
    window_opened_for_a_probe,
    window_halved,
    old_ack,
    congestion_noticed,
    small_segments,
]


def _stray(name, make):
    """An impairment in which one odd segment comes before the real one."""

    def impairment(tcp, side, data, decoy):
        make(tcp, side, decoy)
        tcp.push(side, data)

    impairment.__name__ = name
    return impairment


def _edge(tcp, side):
    return tcp.received[side] + tcp.window(1 - side)


_STRAYS = {
    "far_ahead": lambda tcp, side, decoy: tcp.segment(side, decoy, seq=tcp.sent[side] + _FAR),
    "far_behind": lambda tcp, side, decoy: tcp.segment(side, decoy, seq=tcp.sent[side] - _FAR),
    "at_the_window_edge": lambda tcp, side, decoy: tcp.segment(
        side, decoy, seq=_edge(tcp, side) - len(decoy)
    ),
    "past_the_window_edge": lambda tcp, side, decoy: tcp.segment(
        side, decoy, seq=_edge(tcp, side) - len(decoy) + (_PAST_ANY_SACK if tcp.sack else 1)
    ),
    "ack_far_ahead": lambda tcp, side, decoy: tcp.segment(1 - side, ack=tcp.sent[side] + _FAR),
    "ack_of_unsent_data": lambda tcp, side, decoy: tcp.segment(1 - side, ack=tcp.sent[side] + 9),
    "data_with_a_bad_ack": lambda tcp, side, decoy: tcp.segment(
        side, decoy, ack=tcp.sent[1 - side] + _FAR
    ),
    "empty_ack_from_ahead": lambda tcp, side, decoy: tcp.segment(side, seq=tcp.sent[side] + 5000),
    "empty_ack_from_behind": lambda tcp, side, decoy: tcp.segment(side, seq=tcp.sent[side] - 5000),
    "old_timestamp": lambda tcp, side, decoy: tcp.segment(
        side, decoy, clock=tcp.clocks[side] - 999
    ),
    "future_timestamp": lambda tcp, side, decoy: tcp.segment(side, clock=tcp.clocks[side] + 20),
    "zero_timestamp": lambda tcp, side, decoy: tcp.segment(side, decoy, clock=0),
    "no_timestamp": lambda tcp, side, decoy: tcp.segment(side, decoy, clock=False),
    "low_ttl": lambda tcp, side, decoy: tcp.segment(side, decoy, ttl=len(decoy) % 3),
    "ip_options": lambda tcp, side, decoy: tcp.segment(side, decoy[8:], ip_options=b"\1\1\1\0"),
    "odd_options": lambda tcp, side, decoy: tcp.segment(
        side, decoy[:-24], options=_ODD_OPTIONS[decoy[0] % len(_ODD_OPTIONS)]
    ),
    "urgent": lambda tcp, side, decoy: tcp.segment(side, decoy, ACK | PSH | URG, urgent=3),
    "blind_reset": lambda tcp, side, decoy: tcp.segment(side, b"", RST, seq=tcp.sent[side] + _FAR),
    "blind_finish": lambda tcp, side, decoy: tcp.segment(
        side, b"", FIN | ACK, seq=tcp.sent[side] + _FAR
    ),
    "repeated_syn": lambda tcp, side, decoy: tcp.segment(0, b"", SYN, seq=tcp.starts[0] - 1),
    "wide_window": lambda tcp, side, decoy: tcp.segment(1 - side, window=0xFFFF),
    "wild_sack": lambda tcp, side, decoy: tcp.segment(
        1 - side, options=b"\1\1\5\x0a" + decoy[:8].ljust(8)
    ),
}

HOSTILE = [
    retransmitted_with_other_bytes,
    missed_by_the_capture,
    window_used_up,
    *(_stray(name, make) for name, make in _STRAYS.items()),
]
