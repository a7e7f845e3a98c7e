"""A spread session stays in order while its home or a helper leaves, fails and comes back."""

import json
import os
import re
import signal
import socket
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.processes import send_signal
from fanwall_lab.streams import Tally
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.support.labs import OFFICE, lab_for
from tests.system.streams import PATIENCE, PAYLOAD_BYTES, Datagrams, Download, connected

INSPECTED, MONITORED, TLS = 5201, 5202, 443
# A burst spans several stripes, except on BMv2, which would lose what exceeds its queue of 64.
BURST = {SwitchKind.EMBEDDED: 200, SwitchKind.BMV2: 48}
GATEWAY = "10.0.1.1"
ENOUGH = 500  # packets, which is about two stripes for each server
HELPER_BUFFERS = 16384  # in each worker

long = pytest.mark.long


def office(switch_kind, tmp_path_factory, **options):
    directory = tmp_path_factory.mktemp("site")
    policy, rules = directory / "office.yaml", directory / "lab.rules"
    udp = (
        f"  - {{name: datagrams, service: udp/{INSPECTED}, action: inspect}}\n"
        f"  - {{name: watched, service: udp/{MONITORED}, action: monitor}}\n"
    )
    policy.write_text(OFFICE.read_text().replace("\nrules:\n", f"\nrules:\n{udp}"))
    rules.write_text(LAB_RULES.read_text())
    return lab_for(policy, switch_kind, tmp_path_factory, signatures=rules, **options)


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=long)], ids="{}-workers".format)
def shared_lab(request, switch_kind, tmp_path_factory):
    workers = (f"--workers={request.param}",)
    with office(switch_kind, tmp_path_factory, spread="always", server_options=workers) as lab:
        yield lab


@pytest.fixture(scope="module")
def capped_lab(switch_kind, tmp_path_factory):
    """An encrypted tail skips the filters only under `auto`, and spreads if its home is behind."""
    if switch_kind is SwitchKind.BMV2:
        pytest.skip("BMv2 is too slow to put a home's agent behind")
    with office(switch_kind, tmp_path_factory, server_cpu=0.03) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    """Every server is a helper before the test, and none still holds a packet after it."""
    wait_until(lambda: all(every(shared_lab, "weight")), PATIENCE)
    yield shared_lab
    wait_until(lambda: not any(every(shared_lab, "carrying") + every(shared_lab, "held")), PATIENCE)


def every(lab, field):
    return [server[field] for server in lab.firewall.status()["servers"].values()]


def status(lab, name):
    return lab.firewall.status()["servers"][name]


def agents(lab, name):
    return json.loads((lab.firewall.server_directory(name) / "serve.json").read_text())["agents"]


# Each fault is in force inside its block, and the server is on its way back after it.


@contextmanager
def drained(lab, name):
    lab.firewall.call("drain", server=name)
    try:
        wait_until(lambda: not status(lab, name)["weight"])
        yield
    finally:
        lab.firewall.call("undrain", server=name)


@contextmanager
def reloaded(lab, name):
    """The server gets new rules before the others do, and is no helper meanwhile."""

    def reload(names):
        for each in names:
            os.kill(lab.firewall.servers[each].pid, signal.SIGHUP)
        wait_until(lambda: not {status(lab, each)["digest"] for each in names} & {0, old}, 120)

    old, rules = status(lab, name)["digest"], lab.firewall.settings.signatures
    sid = len(rules.read_text())
    with rules.open("a") as file:
        print(f'alert tcp any any -> any any (content:"<new {sid}>"; sid:{sid};)', file=file)
    reload([name])
    yield
    reload(lab.firewall.servers.keys() - {name})


@contextmanager
def frozen(lab, name):
    lab.firewall.servers[name].signal_all(signal.SIGSTOP)
    try:
        wait_until(lambda: not status(lab, name)["live"])
        yield
    finally:
        lab.firewall.servers[name].signal_all(signal.SIGCONT)


@contextmanager
def paused(lab, name):
    """The server wakes as soon as it is fenced as a helper, before it would count as dead."""
    lab.firewall.servers[name].signal_all(signal.SIGSTOP)
    try:
        wait_until(lambda: not status(lab, name)["weight"])
    finally:
        lab.firewall.servers[name].signal_all(signal.SIGCONT)
    yield


@contextmanager
def crashed(lab, name):
    """Only the agent dies, and its supervisor starts another."""
    boot = status(lab, name)["boot"]
    send_signal(agents(lab, name), signal.SIGKILL)
    wait_until(lambda: status(lab, name)["boot"] != boot, PATIENCE)
    yield


@contextmanager
def killed(lab, name):
    lab.firewall.servers[name].signal_all(signal.SIGKILL)
    try:
        wait_until(lambda: not status(lab, name)["live"])
        yield
    finally:
        lab.firewall.restart_server(name)


HARMLESS = drained, reloaded
FAULTS = *HARMLESS, paused, frozen, crashed, killed


def cases(*quick):
    """Each fault in each role. All but the `quick` pairs are long."""
    return pytest.mark.parametrize(
        ("role", "fault"),
        [
            pytest.param(role, fault, marks=() if (role, fault) in quick else long)
            for role in ("helper", "home")
            for fault in FAULTS
        ],
    )


def endure(lab, stream, port, role, fault, is_ready=lambda: True):
    """The stream is spread before the fault, goes on during it, and uses the server after it."""
    tally = Tally(lab)
    with stream.flowing(lab, port):
        stream.wait_for(lambda: tally.total("offloaded") > ENOUGH and is_ready())
        home, carried = tally.home(), tally.by_server("carried")
        name = home if role == "home" else max(carried.keys() - {home}, key=carried.get)
        with fault(lab, name):
            during = Tally(lab)
            stream.wait_for(lambda: during.total("released") > ENOUGH)
        after = Tally(lab)
        stream.wait_for(
            lambda: after.by_server("carried")[name] and after.total("offloaded") > ENOUGH
        )
    print(f"{role} {fault.__name__}: the longest pause was {stream.longest_pause:.2f} s")


@cases(("helper", drained), ("helper", reloaded), ("helper", paused), ("home", frozen))
def test_datagrams_stay_in_order_and_no_marked_one_passes(lab, switch_kind, role, fault):
    stream = Datagrams(BURST[switch_kind])
    endure(lab, stream, INSPECTED, role, fault)
    assert stream.marked <= stream.missing
    if role == "helper" and fault in HARMLESS:
        assert stream.missing == stream.marked


@cases()
def test_monitored_datagrams_all_arrive_once(lab, switch_kind, role, fault):
    stream = Datagrams(BURST[switch_kind])
    endure(lab, stream, MONITORED, role, fault)
    assert stream.numbers == list(range(stream.sent))


@cases()
def test_a_download_stays_in_order(lab, switch_kind, role, fault):
    stream = Download()
    endure(lab, stream, INSPECTED, role, fault)
    if role == "helper" and fault in HARMLESS and switch_kind is SwitchKind.EMBEDDED:
        assert stream.order.missing == 0


@long
@pytest.mark.parametrize("fault", FAULTS)
def test_an_encrypted_download_stays_in_order_whatever_befalls_a_helper(
    capped_lab, tmp_path, fault
):
    stream, tally = Download(tmp_path), Tally(capped_lab)

    def is_unfiltered():
        return tally.total("spread") - tally.total("helped") > ENOUGH

    endure(capped_lab, stream, TLS, "helper", fault, is_unfiltered)


@contextmanager
def spread_session(lab):
    """Gives the name of a spread session's home, and a function that sends it more datagrams."""

    def send(count):
        for number in range(count):
            client.send(bytes(PAYLOAD_BYTES))
            if number % 32 == 31:
                time.sleep(0.001)

    tally = Tally(lab)
    with connected(lab, socket.SOCK_DGRAM, INSPECTED) as (client, server):
        send(1)
        server.sendto(*server.recvfrom(PAYLOAD_BYTES))
        wait_until(lambda: send(32) or tally.total("offloaded") > ENOUGH, PATIENCE)
        yield tally.home(), send


@pytest.mark.parametrize("goes_on", [True, pytest.param(False, marks=long)], ids=["busy", "idle"])
def test_helpers_free_what_a_dead_home_left(lab, goes_on):
    """The session's next home has them do so. If it falls silent, their leases run out."""
    with spread_session(lab) as (home, send):
        helpers, tally = lab.firewall.servers.keys() - {home}, Tally(lab)

        def carrying():
            return sum(status(lab, name)["carrying"] for name in helpers)

        lab.firewall.servers[home].signal_all(signal.SIGSTOP)
        send(ENOUGH)
        with frozen(lab, home):
            assert carrying() > 0
            wait_until(lambda: send(goes_on) or not carrying(), PATIENCE)
            assert tally.total("abandoned") > 0


def private_bytes(lab, name):
    states = (Path(f"/proc/{pid}/status").read_text() for pid in agents(lab, name))
    return sum(1024 * int(re.search(r"RssAnon:\s*(\d+)", state)[1]) for state in states)


@long
def test_a_helpers_memory_is_bounded_while_no_home_settles_its_packets(lab, switch_kind):
    if switch_kind is SwitchKind.BMV2:
        pytest.skip("BMv2 is too slow to fill the helpers before their leases run out")
    with spread_session(lab) as (home, send):
        helpers = lab.firewall.servers.keys() - {home}
        before = {name: private_bytes(lab, name) for name in helpers}
        buffers = HELPER_BUFFERS * len(agents(lab, home))

        def growth():
            return max(private_bytes(lab, name) - before[name] for name in helpers)

        # The controller is stopped too, or it would give the session another home. It then
        # answers no ARP, so the client must keep its gateway's address.
        lab.hosts["lan"].run(
            "ip", "neighbour", "change", GATEWAY, "dev", "eth0", "nud", "permanent"
        )
        stopped = lab.firewall.controller, lab.firewall.servers[home]
        try:
            for part in stopped:
                part.signal_all(signal.SIGSTOP)
            wait_until(lambda: send(buffers) or growth() > buffers * PAYLOAD_BYTES / 2, PATIENCE)
            send(2 * buffers * len(lab.firewall.servers))
            assert growth() < buffers * PAYLOAD_BYTES * 1.5
        finally:
            for part in stopped:
                part.signal_all(signal.SIGCONT)
