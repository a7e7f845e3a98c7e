"""Each of the soak's checks can fail, its schedule follows its seed, and a short soak passes."""

import io
import json
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from fanwall_bench.figures import Machine
from fanwall_bench.soak import clients, schedule, taps
from fanwall_bench.soak.exchanges import (
    DAMAGED,
    DROP_MARK,
    HUNG,
    LEAKED,
    PART_FAILED,
    REFUSED_MARK,
    WATCH_MARK,
    Failure,
    Results,
)
from fanwall_bench.soak.members import Fault
from fanwall_bench.soak.memory import Growth, Sample, measuring
from fanwall_bench.soak.origins import serving
from fanwall_bench.soak.run import Soak, measure
from fanwall_bench.soak.ways import Service
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.switches import SwitchKind
from fanwall_lab.topology import LabSettings
from fanwall_lab.waiting import wait_until
from tests.support.labs import OFFICE, Terminal
from tests.support.shared import ROOT

LOOPBACK = ip_address("127.0.0.1")
SIZE = 200_000


@pytest.fixture
def results():
    return Results(io.StringIO())


def kinds(results):
    return [failure.kind for failure in results.failures]


def begin(results, port, **fields):
    way = SimpleNamespace(source=LOOPBACK, service=Service.http, target=(str(LOOPBACK), port))
    way.has_aliases = False
    exchange = results.begin("transfer", way)
    vars(exchange).update(size=SIZE, **fields)
    return exchange


def transfer(results, exchange, upload=False):
    client = partial(clients.transfer, exchange, "soak.example", upload=upload)
    clients.carry_out(results, exchange, client)


@pytest.fixture
def origin(results):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with serving(str(LOOPBACK), 0, Service.http, results, tls) as port:
        yield port


@pytest.mark.parametrize("upload", [False, True])
def test_an_intact_transfer_passes(results, origin, upload):
    transfer(results, begin(results, origin), upload)
    assert (kinds(results), results.counts()["bytes"]) == ([], SIZE)


@pytest.mark.parametrize("upload", [False, True])
def test_a_planted_payload_that_nothing_stops_has_leaked(results, origin, upload):
    planted = begin(results, origin, is_forbidden=True, mark=DROP_MARK, marked_at=70_000)
    transfer(results, planted, upload)
    assert kinds(results) == [LEAKED]


def flip_a_bit(body):
    return body[:99_999] + bytes([body[99_999] ^ 1]) + body[100_000:]


@pytest.mark.parametrize(
    ("spoil", "closes", "kind"),
    [
        (flip_a_bit, True, DAMAGED),
        (lambda body: body[:-1], True, DAMAGED),
        (lambda body: body[:-1], False, HUNG),
        (lambda body: body, False, HUNG),  # all that is missing is the FIN
    ],
)
def test_a_spoilt_or_stalled_download_fails(results, spoil, closes, kind):
    has_ended = threading.Event()

    def serve():
        with listener.accept()[0] as stream:
            stream.recv(4096)
            head = f"HTTP/1.1 200 OK\r\nContent-Length: {SIZE}\r\n\r\n".encode()
            stream.sendall(head + spoil(b"".join(exchange.chunks())))
            if closes:
                stream.shutdown(socket.SHUT_WR)
            has_ended.wait()

    with socket.create_server((str(LOOPBACK), 0)) as listener:
        exchange = begin(results, listener.getsockname()[1], patience=30 if closes else 0.2)
        threading.Thread(target=serve, daemon=True).start()
        transfer(results, exchange)
        has_ended.set()
    assert kinds(results) == [kind]


@pytest.mark.parametrize(
    ("mark", "failures"), [(DROP_MARK, [LEAKED]), (REFUSED_MARK, [LEAKED]), (WATCH_MARK, [])]
)
def test_a_tap_finds_a_mark_that_two_reads_share(results, mark, failures):
    reads = iter([f"noise {mark[:5]}".encode(), f"{mark[5:]}-7 noise".encode(), b"more", b""])
    taps.search(SimpleNamespace(read1=lambda _: next(reads)), "host", results)
    assert (kinds(results), results.counts()[taps.WATCHED]) == (failures, not failures)


def series(megabytes, files=lambda second: 20):
    return [Sample(megabytes(second), files(second)) for second in range(900)]


@pytest.mark.parametrize(
    ("samples", "has_grown"),
    [
        (series(lambda second: 60 + min(second, 420) / 20), False),  # a cache that fills
        (series(lambda second: 80 if second > 880 else 60), False),  # a commit at the very end
        (series(lambda second: 60 + second / 120), True),
        (series(lambda second: 90 if second < 10 else 60 + second / 120), True),
        (series(lambda second: 60, lambda second: 20 + second // 60), True),
    ],
)
def test_growth_is_told_from_warm_up_and_from_peaks(samples, has_grown):
    assert Growth.of("controller", samples).has_grown == has_grown


@contextmanager
def holder():
    """A process that takes as many more megabytes as each line says."""
    code = "import sys\nheld = []\nfor n in sys.stdin: held.append(b'x' * (int(n) << 20)); print()"
    command = [sys.executable, "-uc", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def take(megabytes):
            process.stdin.write(b"%d\n" % megabytes)
            process.stdin.flush()
            process.stdout.readline()

        take(0)
        yield process.pid, take


def await_samples(log, pid, count):
    wanted = log.getvalue().count(f",{pid},") + count
    wait_until(lambda: log.getvalue().count(f",{pid},") >= wanted)


def test_a_leak_is_found_in_a_process_that_lives_and_in_one_that_restarts():
    growths, log = [], io.StringIO()
    with holder() as (steady, _), holder() as (leaking, take):
        parts = {"steady": steady, "leaking": leaking}
        with measuring(parts.copy, growths, log, period=0.005):
            for life in range(4):
                with holder() as (restarted, load):
                    load(5 * life)
                    parts["restarted"] = restarted
                    await_samples(log, restarted, 12)
                    del parts["restarted"]
            before = log.getvalue().count(f",{steady},")
            await_samples(log, steady, before)
            take(5)
            await_samples(log, steady, before // 2)
    assert {each.process: each.has_grown for each in growths} == {
        "steady": False,
        "leaking": True,
        "restarted, at 4 starts": True,
    }


def test_a_report_fails_on_any_failure_on_growth_and_on_having_tried_nothing():
    flat = Growth("switch", Sample(40, 9), Sample(41, 9))
    grown = replace(flat, last=Sample(50, 9))
    traffic = {"burst": 9, "forbidden path": 9}
    clean = Soak(Machine(), "a.yaml", 1, 30, traffic, {"commit": 9}, [flat], [])
    assert not clean.has_failed()
    for change in (
        *({"failures": [Failure(kind, "")]} for kind in (DAMAGED, HUNG, LEAKED, PART_FAILED)),
        *({"growths": growths} for growths in ([flat, grown], [])),
        *({"traffic": {kind: 9}} for kind in traffic),
        {"steps": {}},
    ):
        assert replace(clean, **change).has_failed(), change
    short = replace(clean, minutes=5, growths=[grown])
    assert not short.has_failed()
    assert "not judged" in str(short.table())


def steps_taken(monkeypatch, seed, spared=(), crashing=False):
    """Runs a schedule on a clock that only its pauses advance."""
    clock, results = SimpleNamespace(now=0), Results(io.StringIO())

    def sleep(seconds):
        clock.now += seconds

    def commit(dice):
        pass

    def fault(part):
        restarts, is_central = frozenset([part]), part != "ids1"
        return Fault("killed", part, 1, lambda dice: nullcontext(), None, restarts, is_central)

    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    faults = SimpleNamespace(
        all=lambda: map(fault, ("switch", "controller", "ids1")),
        programs=lambda: {"ids1": time.monotonic_ns() if crashing else 1},
        await_recovery=lambda: None,
    )
    operator = SimpleNamespace(actions={commit: 1}, check=lambda: None)
    schedule.Schedule(faults, operator, results).run(seed, 300, spared, lambda: None)
    return [line.split(" ", 1)[1] for line in results.timeline.getvalue().splitlines()], results


def test_a_seed_fixes_the_steps_and_a_spared_part_is_never_ended(monkeypatch):
    steps, results = steps_taken(monkeypatch, "1")
    assert steps == steps_taken(monkeypatch, "1")[0] != steps_taken(monkeypatch, "2")[0]
    assert (len(steps) > 100, kinds(results)) == (True, [])
    assert {"commit", "killed: switch", "killed: controller", "killed: ids1"} <= set(steps)
    assert "killed: switch" not in steps_taken(monkeypatch, "1", ["switch"])[0]


def test_a_program_that_restarts_unasked_is_a_failure(monkeypatch):
    assert set(kinds(steps_taken(monkeypatch, "1", ["ids1"], crashing=True)[1])) == {PART_FAILED}


@pytest.mark.long
def test_a_soak_whose_servers_lack_the_drop_rules_finds_the_payloads(tmp_path):
    (rules := tmp_path / "mild.rules").write_text(LAB_RULES.read_text().replace("drop ", "alert "))
    settings = LabSettings(policy_file=OFFICE, switch=SwitchKind.EMBEDDED, signatures=rules)
    soak = measure(settings, 0.5, 1, None, lambda text: None)
    assert soak.has_failed()
    assert any(f"received {DROP_MARK}" in failure.text for failure in soak.failures)


@pytest.mark.long
def test_a_short_soak_passes(tmp_path):
    terminal = Terminal(tmp_path)
    output = terminal.run("bench", "soak", ROOT / "examples/campus.yaml", "--minutes", 1, "--json")
    assert [target["met"] for target in json.loads(output)["targets"]] == [True] * 4
    terminal.assert_nothing_is_left()
