"""Two firewalls with real keepalived and Suricata: who is active, and what outlasts a failover.

The tests share one lab. Each leaves both members running, in either role.
"""

import json
import select
import signal
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address

import pytest

from fanwall.errors import FanwallError
from fanwall.system import run
from fanwall_bench.flood.forging import flooding
from fanwall_controller.telemetry.metrics import families
from fanwall_lab.firewall import FANWALL
from fanwall_lab.leaks import watching_for_leaks
from fanwall_lab.nodes import set_silent
from fanwall_lab.pair import LINK, VRRP
from fanwall_lab.processes import send_signal
from fanwall_lab.switches import SwitchKind
from fanwall_lab.topology import SEGMENT_MEMBERS
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, once_past, start_origin
from tests.support.labs import DROPPED, MB, OFFICE, WEBSITE, lab_for
from tests.system.pairs import (
    PATIENCE,
    Call,
    await_problem,
    await_roles,
    commit,
    cut,
    killed,
    members,
    problems,
    running,
    steady_roles,
)

OUTSIDE, WAN6, DMZ = "198.51.100.1", "2001:db8:f::2", "10.0.2.2"
LONGER_THAN_ANY_TIMER = 6  # seconds


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    with lab_for(OFFICE, switch_kind, tmp_path_factory, pair=True, servers=1) as lab:
        start_origin(lab.hosts["wan"])
        yield lab


def packets(firewall, reason):
    return firewall.status()["packets"].get(reason, 0)


def refusal(firewall):
    with pytest.raises(FanwallError) as refused:
        firewall.call("failover")
    return str(refused.value)


def cable(lab, name, interface):
    """The bridge that a member's cable goes to, and its port there."""
    port = lab.network.settings.policy.interfaces[interface].port
    segment = lab.network.net[lab.network.topo.segments[port]]
    return segment, SEGMENT_MEMBERS[list(lab.pair.members).index(name)]


@contextmanager
def listening_to(lab, name):
    """Yields a list, which at the end has the frames that the member sent from its data ports."""
    sent = []
    with ExitStack() as stack:
        cables = (cable(lab, name, each) for each in lab.network.settings.policy.interfaces)
        taps = [stack.enter_context(end.namespace.packet_socket(port)) for end, port in cables]
        yield sent
        for tap in taps:
            tap.setblocking(False)
            with suppress(BlockingIOError):
                while True:
                    frame, (_, _, kind, *_) = tap.recvfrom(100)
                    if kind != socket.PACKET_OUTGOING:
                        sent.append(frame)


def test_only_the_active_member_speaks(lab):
    active, standby = members(lab)
    with listening_to(lab, active) as by_active, listening_to(lab, standby) as by_standby:
        for host in lab.hosts.values():  # so that they ask for the shared addresses
            host.run("ip", "neighbour", "flush", "all")
        for address in (WEBSITE, WAN6):
            with Call(lab, address) as call:
                call.await_copy(lab.pair[standby])
    assert by_active and not by_standby
    assert [problems(firewall) for firewall in lab.firewalls.values()] == ["", ""]


def test_the_standby_goes_on_from_where_the_active_died(lab):
    active, standby = members(lab)
    dying, heir = lab.pair[active], lab.pair[standby]
    listed = int(ip_address(DMZ))

    def is_ping_blocked():
        with pytest.raises(FanwallError):
            lab.hosts["lan"].run("ping", "-c1", "-W0.1", DMZ)
        return packets(heir, "block_list")

    commit(dying, OFFICE.read_text().replace("tcp/5201,", "tcp/5201, tcp/7000,"))
    dying.call("block_add", v4=[[listed, listed]])
    with ExitStack() as stack:
        *calls, blocked = (stack.enter_context(Call(lab, to)) for to in (WEBSITE, WAN6, WEBSITE))
        blocked.client.sendall(DROPPED)
        wait_until(lambda: blocked.session(heir).get("blocked"), PATIENCE, "the block's copy")
        for call in calls:
            call.await_copy(heir)
        watch = watching_for_leaks(lab.hosts["lan"], lab.hosts["wan"], (WEBSITE, 53), "10.0.0.0/8")

        with watch as leaks:
            lab.pair.kill(active)
            stack.callback(lab.pair.start, active)
            for call in calls:
                call.talk()
        assert leaks.marked_sent and (leaks.uninspected, leaks.untranslated) == (0, 0)
        assert lab.pair.state(standby)["why"] == f"it heard no VRRP from {active}"

        blocked.server.sendall(b"harmless")
        with Call(lab, WEBSITE, 7000) as newly_permitted:
            assert newly_permitted.seen_from == OUTSIDE
            assert select.select([blocked.client, blocked.server], [], [], 0.5)[0] == []
            wait_until(is_ping_blocked, PATIENCE, "the blocked address")
            heir.call("block_remove", v4=[[listed, listed]])

            lab.pair.start(active)
            assert members(lab) == (standby, active)
            heir.call("failover")
            for call in (*calls, newly_permitted):
                call.talk()
            lab.hosts["lan"].run("ping", "-c1", "-w30", DMZ)
            assert blocked.session(dying)["blocked"]


def test_a_planned_failover_keeps_a_download_and_is_on_record(lab):
    active, standby = members(lab)
    leaving, page, said = lab.pair[active], Page(WEBSITE, 4 * MB), []
    assert refusal(lab.pair[standby]) == f"{standby} is not the active member; run this on {active}"

    def fail_over():
        variables = (f"{name}={value}" for name, value in leaving.environment.items())
        said.append(run("env", *variables, *FANWALL, "failover", timeout=PATIENCE))

    lab.hosts["lan"].namespace.sysctl("ipv4/tcp_rmem", "4096 65536 65536")
    got = download(lab.hosts["lan"], page, once_past(MB // 4, fail_over))
    assert (got.sha256, got.seen_from) == (page.sha256(), OUTSIDE)
    assert said == [f"{standby} is active now. {active} stands by, and can be stopped.\n"]
    assert members(lab) == (standby, active)

    def last_event():
        records = map(json.loads, (leaving.logs / "eve.json").read_bytes().split(b"\n")[:-1])
        return [each["fanwall"] for each in records if each["event_type"] == "pair"][-1]

    event = {"role": "standby", "before": "active", "why": f"it handed over to {standby}"}
    wait_until(lambda: last_event() == event, PATIENCE, "the event")
    samples = [each for family in families(leaving.status()) for each in family.samples]
    assert [(s.name, *s.labels.values()) for s in samples if "_pair_" in s.name and s.value] == [
        ("fanwall_pair_role", "standby"),
        ("fanwall_pair_linked",),
        ("fanwall_pair_caught_up",),
    ]


def test_without_the_link_the_roles_stay_and_the_standby_catches_up_afterwards(lab):
    active, standby = members(lab)
    with steady_roles(lab), ExitStack() as stack:
        with cut(lab, LINK):
            await_problem(lab.pair[active], f"no link to {standby}")
            await_problem(lab.pair[standby], f"no link to {active}")
            assert f"with no link to {standby}" in refusal(lab.pair[active])
            call = stack.enter_context(Call(lab, WEBSITE))
            assert not call.session(lab.pair[standby])
            assert not lab.pair.state(active)["caught_up"]
        call.await_copy(lab.pair[standby])


def test_without_vrrp_on_the_data_ports_the_roles_stay(lab):
    members(lab)
    with steady_roles(lab), cut(lab, VRRP):
        for firewall in lab.firewalls.values():
            await_problem(firewall, "do not hear each other on dmz, lan, wan")
        with Call(lab, WEBSITE) as call:
            time.sleep(2)  # for each to find that its neighbours still answer
            call.talk()
    wait_until(lambda: not any(map(problems, lab.firewalls.values())), PATIENCE, "no problem")


def test_without_either_both_are_active_and_then_the_busier_stays(lab):
    active, standby = members(lab)
    with ExitStack() as stack:
        earlier = stack.enter_context(Call(lab, WEBSITE))
        earlier.await_copy(lab.pair[standby])
        with cut(lab, LINK, VRRP):
            await_roles(lab, **{active: "active", standby: "active"})
            # The hosts follow the new one's announcements, and then reach only the old one.
            earlier.talk()
            for interface in ("lan", "wan"):
                segment, port = cable(lab, standby, interface)
                set_silent(segment.pid, True, port)
                stack.callback(set_silent, segment.pid, False, port)
                lab.hosts[interface].run("ip", "neighbour", "flush", "all")
            count = 10 + len(lab.pair[standby].call("sessions"))
            later = [stack.enter_context(Call(lab, WEBSITE)) for _ in range(count)]
            for interface in ("lan", "wan"):
                segment, port = cable(lab, standby, interface)
                set_silent(segment.pid, False, port)
        assert members(lab) == (active, standby)
        assert lab.pair.state(standby)["why"] == f"{active} was active too"
        for call in (earlier, *later):
            call.talk()
        later[-1].await_copy(lab.pair[standby])


@pytest.mark.long
def test_the_standby_stays_active_if_the_hosts_moved_to_it_while_both_were(lab):
    active, standby = members(lab)
    with ExitStack() as stack:
        with cut(lab, LINK, VRRP):
            await_roles(lab, **{active: "active", standby: "active"})
            count = 10 + len(lab.pair[active].call("sessions"))
            later = [stack.enter_context(Call(lab, WEBSITE)) for _ in range(count)]
        assert members(lab) == (standby, active)
        for call in later:
            call.talk()


@pytest.mark.long
def test_without_the_link_the_standby_takes_over_with_what_it_last_had(lab):
    active, standby = members(lab)
    with Call(lab, WEBSITE) as call:
        call.await_copy(lab.pair[standby])
        with cut(lab, LINK):
            await_problem(lab.pair[standby], f"no link to {active}")
            with killed(lab, active):
                call.talk()
            await_roles(lab, **{active: "standby", standby: "active"})
        assert members(lab) == (standby, active)


@contextmanager
def dead_controller(lab, name):
    with killed(lab, name, controller_only=True):
        yield


@contextmanager
def dead_switch(lab, name):
    lab.pair[name].switch.signal_all(signal.SIGKILL)
    try:
        yield
    finally:
        lab.pair[name].start_switch()


@contextmanager
def frozen(pids):
    send_signal(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send_signal(pids, signal.SIGCONT)


def hung_controller(lab, name):
    return frozen([lab.pair[name].controller.pid])


def hung_switch(lab, name):
    return frozen(lab.pair[name].switch.family())


@contextmanager
def hung_machine(lab, name):
    lab.pair[name].freeze()
    try:
        with cut(lab, LINK):
            yield
    finally:
        lab.pair[name].thaw()


@contextmanager
def no_server(lab, name):
    lab.pair[name].stop_server("ids1")
    try:
        yield
    finally:
        lab.pair.start(name)


def unplugged(lab, name):
    return cut(lab, f"{name}:wan")


@contextmanager
def silent_cable(lab, name):
    segment, port = cable(lab, name, "wan")
    set_silent(segment.pid, True, port)
    try:
        yield
    finally:
        set_silent(segment.pid, False, port)


@pytest.mark.long
@pytest.mark.parametrize(
    "fault",
    [
        *(dead_controller, dead_switch, hung_controller, hung_switch, hung_machine),
        *(no_server, unplugged, silent_cable),
    ],
)
def test_the_standby_takes_over_from_a_faulty_active_and_keeps_the_role(lab, fault):
    active, standby = members(lab)
    with ExitStack() as stack:
        earlier = stack.enter_context(Call(lab, WEBSITE))
        earlier.await_copy(lab.pair[standby])
        with fault(lab, active):
            wait_until(lambda: lab.pair.state(standby)["role"] == "active", PATIENCE, "a takeover")
            earlier.talk()
            later = stack.enter_context(Call(lab, WEBSITE))
        assert members(lab) == (standby, active)
        for call in (earlier, later):
            call.talk()


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (no_server, "no live server"),
        (unplugged, "no link on wan"),
        (silent_cable, "no link on wan"),
    ],
)
def test_a_faulty_standby_is_named_and_is_not_given_the_role(lab, fault, words):
    active, standby = members(lab)
    with steady_roles(lab), fault(lab, standby):
        await_problem(lab.pair[active], f"{standby} has {words}")
        assert refusal(lab.pair[active]) == f"{standby} has {words}; mend that first"


@pytest.mark.long
def test_a_link_that_is_down_on_both_moves_nothing(lab, switch_kind):
    if switch_kind is not SwitchKind.EMBEDDED:
        pytest.skip("BMv2 does not report links")
    active, standby = members(lab)
    with steady_roles(lab):
        with cut(lab, f"{active}:dmz", f"{standby}:dmz"):
            await_problem(lab.pair[active], f"{standby} has no link on dmz")
            time.sleep(LONGER_THAN_ANY_TIMER)
        members(lab)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_keepalived_is_replaced_and_the_roles_stay(lab, number):
    active, standby = members(lab)
    with steady_roles(lab):
        before = running(lab.pair[active], "keepalived")
        send_signal(before, number)
        wait_until(lambda: not lab.pair.state(standby)["hears_vrrp"], PATIENCE, "silence")
        wait_until(lambda: lab.pair.state(standby)["hears_vrrp"], PATIENCE, "VRRP again")
        assert not set(before) & set(running(lab.pair[active], "keepalived"))


@pytest.mark.long
def test_a_standby_whose_keepalived_hangs_still_takes_over(lab):
    active, standby = members(lab)
    send_signal(running(lab.pair[standby], "keepalived"), signal.SIGSTOP)
    with killed(lab, active, controller_only=True):
        await_roles(lab, **{standby: "active"})


@pytest.mark.long
def test_a_controller_that_stalls_for_a_moment_keeps_its_role(lab):
    with steady_roles(lab):
        for name in members(lab):
            with hung_controller(lab, name):
                time.sleep(1.5)
            time.sleep(1)
        with ExitStack() as both:  # as when the host of two virtual machines pauses
            for firewall in lab.firewalls.values():
                firewall.freeze()
                both.callback(firewall.thaw)
            time.sleep(LONGER_THAN_ANY_TIMER)
        time.sleep(LONGER_THAN_ANY_TIMER)


@pytest.mark.long
def test_a_large_commit_moves_no_role(lab):
    active, _ = members(lab)
    rules = "".join(
        f"  - {{name: r{n}, from: dmz, destination: 100.64.{n >> 8}.{n & 255},"
        f" service: tcp/{1000 + n}, action: allow}}\n"
        for n in range(3000)
    )
    with steady_roles(lab):
        commit(lab.pair[active], OFFICE.read_text().replace("rules:\n", f"rules:\n{rules}"))
        members(lab)
        lab.pair[active].call("rollback")
        members(lab)


@pytest.mark.long
@pytest.mark.parametrize("port", [80, 22], ids=["permitted", "denied"])
def test_a_flood_moves_no_role(lab, port):
    members(lab)
    with steady_roles(lab):
        with flooding(lab.hosts["wan"], (OUTSIDE, port), 50_000, PATIENCE):
            time.sleep(2 * LONGER_THAN_ANY_TIMER)
        members(lab)
