"""Frames through real interfaces."""

import json
import random
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from fanwall_lab.firewall import switch_interface
from fanwall_lab.rig import bare_end
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.softswitch.live import live_switch

MTU = 1500
SLOTS = 64
TO_PORT_2 = [{"metadata_id": 2, "value": b"\2"}]


def plain(number, size=60, tags=b""):
    """The features program sends it to port 2."""
    return (bytes(12) + tags + b"\x12\x34" + number.to_bytes(4)).ljust(size, b"\0")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("ports") / "log"


@pytest.fixture(scope="module", params=["", "--arrival-order", "--xdp"])
def live(program, log, request):
    options = ["--ring-slots", SLOTS, *request.param.split()]
    with live_switch(SwitchKind.EMBEDDED, (1, 2, 3), log, options, MTU) as switch:
        switch.push(program)
        switch.keeps_arrival_order = request.param == "--arrival-order"
        switch.uses_xdp = request.param == "--xdp"
        yield switch


@contextmanager
def stopped(live):
    pid = live.process.pid
    live.process.signal_all(signal.SIGSTOP)
    states = Path(f"/proc/{pid}/task").glob("*/stat")
    for state in states:
        wait_until(lambda state=state: ") T " in state.read_text())
    try:
        yield
    finally:
        live.process.signal_all(signal.SIGCONT)


def stats(live, log):
    before = len(log.read_text())
    live.process.signal_all(signal.SIGUSR1)
    wait_until(lambda: log.read_text()[before:].endswith("\n"))
    return json.loads(log.read_text()[before:])["ports"]


@pytest.mark.parametrize("tags", ["", "81000000", "8100a014", "88a8000781000008"])
@pytest.mark.parametrize("size", [60, MTU + 14])
def test_frames_leave_as_they_came(live, tags, size):
    frame = plain(1, size, bytes.fromhex(tags))
    live.send(1, frame)
    # The test's own socket cannot tell an outer 802.1ad tag from an 802.1Q one.
    assert live.receive(2)[14:] == frame[14:]
    assert live.receive(2, 0.02) is None  # it does not hear its own frames


def test_ring_wraps_without_loss_or_reordering(live):
    for start in range(0, 10 * SLOTS, 50):
        frames = [plain(start + n) for n in range(50)]
        for frame in frames:
            live.send(1, frame)
        assert [live.receive(2) for _ in frames] == frames


def test_overflow_is_counted(live, log):
    before = stats(live, log)["1"]
    with stopped(live):
        for number in range(200):
            live.send(1, plain(number))
    lost = stats(live, log)["1"]["overflowed"] - before["overflowed"]
    assert 0 < lost <= 200 - SLOTS
    assert [live.receive(2) for _ in range(200 - lost)] == [plain(n) for n in range(200 - lost)]


def test_order_across_ports_is_kept_on_request(live):
    frames = [plain(number) for number in range(40)]
    with stopped(live):
        for number, frame in enumerate(frames):
            live.send(3 if number % 3 else 1, frame)
    left = [live.receive(2) for _ in frames]
    assert (left if live.keeps_arrival_order else sorted(left)) == frames


def test_switch_sleeps_while_a_link_is_down_and_then_resumes(live):
    def cpu_ticks():
        fields = Path(f"/proc/{live.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    set_link = ("ip", "link", "set", "dev", switch_interface(3))
    live.process.namespace.run(*set_link, "down")
    before = cpu_ticks()
    time.sleep(0.5)
    assert cpu_ticks() - before <= 2
    live.process.namespace.run(*set_link, "up")
    wait_until(lambda: live.send(3, plain(7)) or live.receive(2, 1) == plain(7))


def test_tcpdump_sees_what_leaves_unless_xdp_was_asked_for(live):
    with live.process.namespace.packet_socket(switch_interface(2)) as tap:
        live.send(1, plain(1))
        assert live.receive(2) == plain(1)
        seen = bool(select.select([tap], [], [], 0)[0])
    if live.uses_xdp and "XDP " not in Path("/proc/net/protocols").read_text():
        pytest.skip("this kernel has no AF_XDP")
    assert seen != live.uses_xdp


def test_a_batch_of_any_sizes_keeps_its_order_and_loses_only_what_is_too_long(live, log):
    sizes = random.Random(0).choices([18, 60, 700, MTU + 13, MTU + 14], k=SLOTS - 4)
    frames = [plain(number, size) for number, size in enumerate(sizes)]
    frames.insert(40, plain(0, MTU + 18, bytes.fromhex("81000005")))
    before = stats(live, log)["2"]
    with stopped(live):
        for frame in frames:
            live.send(1, frame)
        live.stream.send(packet={"payload": plain(0, MTU + 15), "metadata": TO_PORT_2})
    assert [live.receive(2) for _ in frames] == frames
    wait_until(lambda: stats(live, log)["2"]["unsent"] == before["unsent"] + 1)
    assert stats(live, log)["2"]["sent"] == before["sent"] + len(frames)


@pytest.mark.parametrize("end", [bare_end(2), switch_interface(2)])
def test_frames_for_a_dead_link_never_leave(live, log, end):
    def handled():
        counts = stats(live, log)["2"]
        return counts["sent"] + counts["unsent"]

    set_link = ("ip", "link", "set", "dev", end)
    before = handled()
    live.process.namespace.run(*set_link, "down")
    for number in range(5):
        live.send(1, plain(number))
    wait_until(lambda: handled() == before + 5)
    live.process.namespace.run(*set_link, "up")
    live.cables[2].getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)  # clears ENETDOWN
    assert wait_until(lambda: live.send(1, plain(7)) or live.receive(2, 1)) == plain(7)


def test_jumbo_frames_pass_where_xdp_cannot_take_them(program, tmp_path):
    with live_switch(SwitchKind.EMBEDDED, (1, 2), tmp_path / "log", ["--xdp"], 9000) as live:
        live.push(program)
        live.send(1, plain(1, 9014))
        assert live.receive(2) == plain(1, 9014)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-i", "1@no-such-link"], "cannot open interface 'no-such-link'"),
        (["-i", "511@lo"], "not a number from 0 to 510"),
        (["-i", "510@lo"], "510 is given twice"),
        (["--ignore-packet-outs-from", "02:00"], "not a MAC address"),
    ],
)
def test_bad_command_line_names_its_cause(arguments, cause):
    command = ["unshare", "--net", sys.executable, "-m", "fanwall_softswitch", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode != 0 and cause in run.stderr and "Traceback" not in run.stderr
