"""Alerts on their way from the servers' files to the operator."""

import asyncio
import json
import os
import random
import subprocess
from collections import Counter
from contextlib import closing, suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from fanwall.api import stream
from fanwall.batches import MAX_RECORD_BYTES, split_batch
from fanwall_controller.telemetry.alert_gathering import AlertGathering
from fanwall_controller.telemetry.alert_view import alert_line
from fanwall_inspect.outbox import AlertPipe, Outbox
from fanwall_lab.firewall import FANWALL
from fanwall_lab.waiting import wait_until
from tests.controller.harness import Talk, policy, tcp
from tests.support.disks import SmallDisk

BACKLOG = 150  # more than one batch


def record(number, padding="", kind="alert"):
    fields = {"event_type": kind, "alert": {"signature_id": number}, "payload": padding}
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def send_all(outbox):
    sent = b""
    while lines := outbox.peek():
        assert len(lines) <= MAX_RECORD_BYTES and lines.endswith(b"\n")
        outbox.remove(len(lines))
        sent += lines
    return sent


def test_the_outbox_keeps_what_is_unsent_through_a_restart_and_then_shrinks(tmp_path):
    long = record(3, "x" * 500_000)
    with closing(Outbox(tmp_path)) as outbox:
        outbox.put([record(1), long, record(4)])
        assert outbox.peek() == record(1)
        outbox.remove(len(record(1)))
    with closing(Outbox(tmp_path)) as outbox:
        outbox.put([record(5)])
        assert send_all(outbox) == long + record(4) + record(5)
    assert (tmp_path / "outbox").stat().st_size == 0
    with closing(Outbox(tmp_path)) as outbox:
        assert outbox.peek() == b""


def test_the_pipe_gives_whole_alerts_and_counts_one_that_is_too_long(tmp_path):
    written = (
        record(1) + record(0, kind="packet") + record(2, "x" * 2 * MAX_RECORD_BYTES) + record(3)
    )

    async def pump(outbox):
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        with closing(AlertPipe(reading, outbox)):
            for start in range(0, len(written), 50_001):
                await asyncio.to_thread(os.write, writing, written[start : start + 50_001])
        os.close(writing)
        os.close(reading)

    with closing(Outbox(tmp_path)) as outbox:
        asyncio.run(pump(outbox))
        assert (send_all(outbox), outbox.lost) == (record(1) + record(3), 1)


def test_on_a_full_disk_alerts_wait_in_memory_and_the_excess_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("fanwall_inspect.outbox.MOST_MEMORY_BYTES", 100_000)
    lines = [record(number, "x" * 1000) for number in range(300)]
    with SmallDisk(tmp_path) as disk, closing(Outbox(tmp_path)) as outbox:
        outbox.put(lines[:1])  # so that the file ends in the middle of a later line
        disk.fill()
        for line in lines[1:]:
            outbox.put([line])
        kept = len(lines) - outbox.lost
        assert 100_000 <= len(b"".join(lines[:kept])) < len(b"".join(lines))
        assert outbox.error == "No space left on device"
        assert send_all(outbox) == b"".join(lines[:kept])
        disk.make_room()
        outbox.retry()
        assert outbox.error is None


async def gather(feed):
    alerts, receipts, events = [], [], Counter()
    gathering = AlertGathering(
        lambda _, alert: alerts.append(alert["alert"].get("signature_id")),
        lambda _, report: None,
        lambda _, body: receipts.append(int.from_bytes(body)),
        events,
    )
    task = asyncio.create_task(gathering.keep_gathering())
    await feed(gathering, receipts)
    await asyncio.sleep(0)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    return alerts, events


def test_alerts_arrive_once_and_in_order_over_a_link_that_loses_repeats_and_damages():
    chance = random.Random(5)

    async def feed(gathering, receipts):
        sent = []
        for number in range(20):
            noise = chance.randbytes(chance.choice((1, 3000))).hex()
            parts = split_batch(100 + number, record(2 * number, noise) + record(2 * number + 1))
            sent += parts
            while 100 + number not in receipts or chance.random() < 0.5:
                for body in [*parts, chance.choice(sent)]:
                    if chance.random() < 0.03:
                        gathering.on_part(1, body[:20] + b"!" + body[21:])
                    elif chance.random() < 0.7:
                        gathering.on_part(1, body)
                await asyncio.sleep(0.005)

    alerts, events = asyncio.run(gather(feed))
    assert alerts == list(range(40))
    assert events["bad_alerts"] > 0


@settings(max_examples=200)
@given(
    st.binary(max_size=40), st.lists(st.sampled_from([b"[", b'{"alert":', b"1}", b"\xff", b"\n"]))
)
def test_nonsense_from_a_server_is_counted_and_harms_nothing(noise, pieces):
    async def feed(gathering, _):
        gathering.on_part(2, noise)
        for body in split_batch(1, b"".join(pieces) + b"\n" + record(7)):
            gathering.on_part(1, body)

    alerts, events = asyncio.run(gather(feed))
    assert alerts == [7]
    assert events["alerts_unreadable"] > 0


def test_an_alert_cannot_steer_the_terminal():
    line = alert_line({"host": "ids1", "alert": {"signature": "[red]\x1b[2J\nfake"}})
    assert r"[red]\x1b[2J\nfake" in line


def test_follow_shows_an_alert_as_it_comes(wall, tmp_path):
    wall.commit(policy(action="inspect"))
    env = os.environ | {"FANWALL_RUN_DIR": str(wall.firewall.run_directory)}
    with (
        (tmp_path / "out").open("w") as output,
        subprocess.Popen([*FANWALL, "alerts", "--follow"], env=env, stdout=output) as follower,
    ):
        try:
            for _ in range(2):
                talk = Talk(wall).open()
                talk.client_says(tcp("PA", 1001, 5001) / b"NOTED")
                mark = f"[1:2:0]  noted  {{TCP}} {talk.client}:{talk.client_port} ->"
                wait_until(lambda mark=mark: mark in (tmp_path / "out").read_text())
        finally:
            follower.terminate()


def test_a_backlog_waits_for_the_controller_and_then_all_arrives(wall):
    wall.commit(policy(action="inspect"))
    Talk(wall).open().client_says(tcp("PA", 1001, 5001) / b"NOTED")
    talk = Talk(wall).open()
    follower = stream("alerts", socket=wall.firewall.control_socket, last=1, follow=True)
    next(follower)
    wall.firewall.controller.stop()
    assert "Traceback" not in wall.firewall.controller.output()
    for number in range(BACKLOG):
        talk.client_says(tcp("PA", 1001 + 5 * number, 5001) / b"NOTED")

    def of_talk(alerts):
        return [alert["timestamp"] for alert in alerts if alert.get("src_port") == talk.client_port]

    wait_until(lambda: len(of_talk(wall.firewall.alerts())) >= BACKLOG)
    wall.firewall.start_controller()
    wall.firewall.wait_ready()
    wait_until(lambda: of_talk(wall.call("alerts")) == of_talk(wall.firewall.alerts()))
