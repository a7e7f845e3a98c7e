"""Real hosts, whose sessions change homes or cannot go on."""

import json
import os
import signal
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from fanwall_lab.streams import Tally
from fanwall_lab.waiting import wait_until
from tests.support.labs import OFFICE, lab_for, live_servers
from tests.system.streams import PATIENCE, connected

STREAM_PORT = 5201


@pytest.fixture(scope="module")
def shared_lab(switch_kind, tmp_path_factory):
    policy = tmp_path_factory.mktemp("policy") / "office.yaml"
    policy.write_text(OFFICE.read_text().replace("[tcp/5201,", f"[udp/{STREAM_PORT}, tcp/5201,"))
    with lab_for(policy, switch_kind, tmp_path_factory, servers=2) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    for name in shared_lab.firewall.servers:
        shared_lab.firewall.call("undrain", server=name)
    shared_lab.firewall.wait_ready()
    return shared_lab


@pytest.fixture
def connect(lab):
    """Gives the two ends of a session from the LAN to the website."""
    with ExitStack() as stack:
        yield lambda kind, port: stack.enter_context(connected(lab, kind, port))


def transfer(sender, receiver, data):
    for start in range(0, len(data), 10_000):
        piece = data[start : start + 10_000]
        sender.sendall(piece)
        received = b""
        while len(received) < len(piece):
            received += receiver.recv(len(piece)) or pytest.fail("the connection closed")
        assert received == piece


def gained(lab, before, cause):
    return sum(
        server["drops"][cause] - before["servers"][name]["drops"][cause]
        for name, server in lab.firewall.status()["servers"].items()
    )


@pytest.mark.parametrize("fate", ["drained", "killed", "paused"])
def test_an_upload_goes_on_whatever_befalls_its_home_in_its_middle(lab, connect, fate):
    body = json.dumps([{"key": n} for n in range(10_000)], separators=(",", ":")).encode()
    head = f"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    tally = Tally(lab)
    client, server = connect(socket.SOCK_STREAM, 80)
    transfer(client, server, head + body[:60_000])
    wait_until(lambda: tally.total("received") > 40)
    home = tally.home()
    if fate == "drained":
        lab.firewall.call("drain", server=home)
    elif fate == "killed":
        lab.firewall.servers[home].signal_all(signal.SIGKILL)
    else:
        lab.firewall.servers[home].signal_all(signal.SIGSTOP)
        time.sleep(0.6)
        lab.firewall.servers[home].signal_all(signal.SIGCONT)
    transfer(client, server, body[60_000:])
    transfer(server, client, b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    wait_until(lambda: tally.total("adopted") == (fate != "paused"))
    if fate == "killed":
        lab.firewall.restart_server(home)


def test_both_hosts_learn_of_a_connection_that_cannot_go_on(lab, connect):
    client, server = connect(socket.SOCK_STREAM, 80)
    before = lab.firewall.status()
    client.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n\r\n")
    for end in (client, server):
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    wait_until(lambda: gained(lab, before, "parser_error") == 1)


def test_datagrams_that_a_frozen_suricata_held_never_follow_newer_ones(lab, connect):
    client, server = connect(socket.SOCK_DGRAM, STREAM_PORT)
    tally = Tally(lab)
    for _ in range(40):
        transfer(client, server, bytes(4))
    wait_until(lambda: tally.total("received") >= 40)
    home, numbers, arrived = tally.home(), iter(range(1, 1 << 30)), []
    server.settimeout(0.01)

    def streaming_until(condition):
        def step():
            for _ in range(100):
                client.send(next(numbers).to_bytes(4))
            with suppress(TimeoutError):
                while True:
                    arrived.append(int.from_bytes(server.recv(4)))
            return condition()

        wait_until(step, PATIENCE)

    state = json.loads((lab.firewall.server_directory(home) / "serve.json").read_text())
    suricata, before = state["suricata"][0], lab.firewall.status()
    os.kill(suricata, signal.SIGSTOP)
    try:
        streaming_until(lambda: home not in live_servers(lab) and len(arrived) > 10)
    finally:
        os.kill(suricata, signal.SIGCONT)
    streaming_until(
        lambda: home in live_servers(lab) and not lab.firewall.status()["servers"][home]["held"]
    )
    assert arrived == sorted(arrived)
    assert gained(lab, before, "stale") > 10
