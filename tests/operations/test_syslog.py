"""The log on its way to syslog collectors on loopback: a real rsyslog, and dead or slow ones."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.errors import FanwallError
from fanwall_controller.telemetry.syslog import Collector, Syslog
from fanwall_lab.waiting import wait_until

KINDS = {"udp": socket.SOCK_DGRAM, "tcp": socket.SOCK_STREAM}
RSYSLOG = """
module(load="imudp") module(load="imtcp") module(load="imuxsock" SysSock.Use="off")
input(type="imudp" address="127.0.0.1" port="{udp}")
input(type="imtcp" address="127.0.0.1" port="{tcp}")
input(type="imuxsock" Socket="{folder}/log")
template(name="fields" type="string"
  string="%inputname%|%pri-text%|%app-name%|%msgid%|%timereported:::date-rfc3339%|%msg%\\n")
local5.* action(type="omfile" file="{folder}/out" template="fields")
"""


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr("fanwall_controller.telemetry.syslog._RETRY_SECONDS", 0.05)
    monkeypatch.setattr("fanwall_controller.telemetry.syslog._STALL_SECONDS", 0.2)


def record(number, kind="flow", **more):
    fields = {"timestamp": "2030-01-31T08:00:00.000001+0100", "event_type": kind, "n": number}
    return json.dumps(fields | more, separators=(",", ":")).encode() + b"\n"


@contextmanager
def bound(transport, port=0):
    with socket.socket(type=KINDS[transport]) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, transport == "tcp")
        listener.settimeout(10)
        listener.bind(("127.0.0.1", port))
        yield listener


def free_port(transport):
    with bound(transport) as listener:
        return listener.getsockname()[1]


def sender(text):
    return closing(Syslog(Collector.parse(text)))


def numbers(listener, count):
    """Accepts one connection, reads that many records, and closes it."""
    if listener.type == socket.SOCK_DGRAM:
        messages = [listener.recv(9000) for _ in range(count)]
    else:
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            connection.settimeout(10)
            messages = [
                stream.read(int(b"".join(iter(lambda: stream.read(1), b" ")))) for _ in range(count)
            ]
    return [json.loads(message[message.index(b"{") :])["n"] for message in messages]


@pytest.mark.not_quick
def test_rsyslog_reads_each_transport(tmp_path):
    ports, out = {transport: free_port(transport) for transport in KINDS}, tmp_path / "out"
    (tmp_path / "conf").write_text(RSYSLOG.format(folder=tmp_path, **ports))
    program = shutil.which("rsyslogd") or "/usr/sbin/rsyslogd"
    alert = record(2, "alert", alert={"signature": "a\n<0>1 \x1b[2J é"}, payload="x" * 100_000)
    with ExitStack() as stack:
        command = [program, "-n", "-f", tmp_path / "conf", "-i", tmp_path / "pid"]
        stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        for text in (*(f"{t}://127.0.0.1:{port}" for t, port in ports.items()), f"{tmp_path}/log"):
            stack.enter_context(sender(text)).add(record(1), alert)
        wait_until(lambda: out.exists() and out.read_text().count("\n") == 6)
    rows = [line.split("|", 5) for line in out.read_text().splitlines()]
    for source in ("imudp", "imtcp", "imuxsock"):
        first, second = (row[1:] for row in rows if row[0] == source)
        assert (first[:2], second[0]) == (["local5.info", "fanwall"], "local5.warning")
        if source != "imuxsock":
            assert first[2:4] == ["flow", "2030-01-31T08:00:00.000001+01:00"]
        assert json.loads(first[-1]) == json.loads(record(1))
        shortened = json.loads(second[-1])
        assert shortened["truncated"] and shortened["alert"] == json.loads(alert)["alert"]


@pytest.mark.parametrize("transport", KINDS)
def test_records_wait_for_a_collector_that_is_down_and_again_when_it_restarts(transport):
    port = free_port(transport)
    with sender(f"{transport}://127.0.0.1:{port}") as syslog:
        for start in (0, 20):
            syslog.add(*map(record, range(start, start + 20)))
            wait_until(lambda: syslog.status()["error"] == "Connection refused")
            assert syslog.status()["waiting"] == 20
            with bound(transport, port) as listener:
                if transport == "tcp":
                    listener.listen()
                assert numbers(listener, 20) == list(range(start, start + 20))
                wait_until(lambda: not syslog.status()["error"] and not syslog.status()["waiting"])
        assert syslog.status()["lost"] == 0


def test_a_stalled_collector_loses_only_what_is_counted(monkeypatch):
    monkeypatch.setattr("fanwall.log_file._MOST_WAITING_BYTES", 1 << 20)
    with bound("tcp") as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        listener.listen()
        with sender(f"tcp://127.0.0.1:{listener.getsockname()[1]}") as syslog:
            for number in range(1000):
                syslog.add(record(number, padding="x" * 5000))
            wait_until(lambda: syslog.status()["error"] == "it takes no more")
            lost = syslog.status()["lost"]
            arrived = numbers(listener, 1000 - lost)
            assert lost and arrived == sorted(set(arrived))
            wait_until(lambda: not syslog.status()["error"] and not syslog.status()["waiting"])


@pytest.mark.parametrize(
    "text", ["", "host:514", "tls://host", "udp://", "tcp://a:0", "udp://a/b", "udp://a..b"]
)
def test_a_bad_collector_is_refused(text):
    with pytest.raises(FanwallError, match="give `local`, a socket's path, udp://HOST"):
        Collector.parse(text)


@given(st.sampled_from(["", "udp://", "tcp://["]), st.text())
def test_any_text_is_a_collector_or_a_clear_error(start, rest):
    try:
        assert Collector.parse(start + rest).place
    except FanwallError as error:
        assert str(error).isprintable()
