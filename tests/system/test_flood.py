"""A SYN flood from one zone, while another zone works."""

import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scapy.layers.inet import IP, TCP, Ether
from scapy.utils import checksum

from fanwall_lab.web import start_origin
from tests.support.labs import WEBSITE, counted, lab_for

SITE = Path(__file__).with_name("site.yaml")
BURSTS_A_SECOND = 200
TRIES_A_SECOND = 40


def syns(host, count):
    """From random addresses of the host's network, and ports, to the lab's own website."""
    rng = random.Random(1)
    link = Ether(dst=host.plan.interface.mac.to_bytes(6), src=host.MAC())
    template = bytes(link / IP(src="0.0.0.0", dst=WEBSITE, chksum=0) / TCP(dport=81, chksum=0))
    for _ in range(count):
        frame = bytearray(template)
        frame[26:30] = bytes([10, 8, rng.randrange(1, 255), rng.randrange(256)])
        struct.pack_into("!H", frame, 34, rng.randrange(1024, 65536))
        struct.pack_into("!H", frame, 24, checksum(bytes(frame[14:34])))
        struct.pack_into(
            "!H", frame, 50, checksum(bytes(frame[26:34] + b"\0\6\0\x14" + frame[34:]))
        )
        yield frame


def paced(items, rate, per_turn=1):
    start = time.monotonic()
    for number, item in enumerate(items):
        if number % per_turn == 0:
            time.sleep(max(start + number / rate - time.monotonic(), 0))
        yield item


def flood(host, frames, rate):
    with host.namespace.packet_socket("eth0") as raw:
        for frame in paced(frames, rate, max(rate // BURSTS_A_SECOND, 1)):
            raw.send(frame)


def connects_at_the_first_syn(host):
    with host.namespace.entered(), socket.socket() as client:
        client.settimeout(0.95)  # Linux would send the SYN again after a second
        return client.connect_ex((WEBSITE, 80)) == 0


@pytest.mark.parametrize(
    ("session_rate", "seconds"), [(200, 5), pytest.param(2000, 15, marks=pytest.mark.long)]
)
def test_open_sessions_lose_nothing_and_another_zone_connects(
    switch_kind, tmp_path_factory, session_rate, seconds
):
    options = ("--session-rate", str(session_rate))
    with lab_for(SITE, switch_kind, tmp_path_factory, controller_options=options) as lab:
        staff, guests = lab.hosts["staff"], lab.hosts["guests"]
        start_origin(lab.hosts["wan"])
        frames = list(syns(guests, 10 * session_rate * seconds))
        pings = 100 * seconds
        ping = staff.spawn("ping", ["ping", "-n", "-i0.01", f"-c{pings}", WEBSITE])
        ping.wait_for_output("bytes from")

        with ThreadPoolExecutor(TRIES_A_SECOND + 1) as pool:
            flooding = pool.submit(flood, guests, frames, 10 * session_rate)
            turns = paced(range(TRIES_A_SECOND * seconds), TRIES_A_SECOND)
            tries = [pool.submit(connects_at_the_first_syn, staff) for _ in turns]
        flooding.result()

        assert counted(lab, "punt_rate") > len(frames) * 0.8
        assert sum(attempt.result() for attempt in tries) >= 0.99 * len(tries)
        ping.wait(30)
        assert f"{pings} packets transmitted, {pings} received" in ping.output()
