"""The stack's namespace and twins, and `fanwall exec`. tests/system has those with a switch."""

import json
import os
import pty
import signal
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest

from fanwall.policy import parse_policy
from fanwall.stack.client import OWNER, end_stack
from fanwall.system import run
from fanwall_controller.stack.needs import unmet_needs
from fanwall_controller.stack.twins import device_name
from fanwall_lab.processes import send_signal
from fanwall_lab.waiting import wait_until
from tests.support.labs import Terminal
from tests.support.unprivileged import UNPRIVILEGED, open_directory

pytestmark = pytest.mark.not_quick

POLICY = """
interfaces:
  lan: {port: 1, zone: inside, addresses: [10.0.0.1/24, 10.0.0.9/24, "2001:db8:1::1/64"]}
  wan: {port: 2, zone: outside, addresses: 192.0.2.1/24, mtu: 1492, mac: "02:00:00:00:00:02"}
  left: {port: 5, zone: left, wire_to: right}
  right: {port: 6, zone: right}
"""


class Box(Terminal):
    def __init__(self, directory):
        super().__init__(directory)
        self.run_dir.mkdir()
        self.holder = None

    def start_holder(self, *prefix):
        self.holder = subprocess.Popen(
            [*prefix, sys.executable, Path(__file__).with_name("holder.py")],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self.ask("follow", POLICY)["problem"] is None

    def kill_holder(self):
        self.holder.kill()
        self.holder.communicate()

    def ask(self, *request):
        print(json.dumps(request), file=self.holder.stdin, flush=True)
        return json.loads(self.holder.stdout.readline())

    def inside(self, *command):
        """Starts sooner than `fanwall exec`."""
        return [sys.executable, "-m", "fanwall.stack.enter", self.run_dir / "stack.sock", *command]

    def ip(self, words):
        return run(*self.inside("ip", "-json", *words.split()))

    def links(self):
        return {link["ifname"]: link for link in json.loads(self.ip("address"))}

    def addresses(self, name):
        return {each["local"] for each in self.links()[name]["addr_info"]}

    def watch(self):
        """A daemon that prints every change to a link or an IPv4 address."""
        watcher = self.start("exec", "--", "ip", "-oneline", "-4", "monitor", "link", "address")
        os.set_blocking(watcher.stdout.fileno(), False)
        marks = (f"127.1.0.{number}" for number in range(1, 255))
        seen = []

        def has_caught_up():
            self.ip(f"address add {next(marks)}/32 dev lo")
            seen.extend(watcher.stdout)
            return seen and "127.1.0." in seen[-1]

        def changes():
            seen.clear()
            wait_until(has_caught_up)
            return [line for line in seen if "127.1.0." not in line]

        changes()
        return watcher, changes

    def keepers(self):
        return [pid for pid, words in self.processes().items() if "stack.keeper" in words]


@pytest.fixture
def box():
    with open_directory() as directory:
        box = Box(directory)
        yield box
        if box.holder and box.holder.returncode is None:
            box.kill_holder()
        send_signal(list(box.processes()), signal.SIGKILL)


def test_each_routed_interface_has_a_twin_and_there_is_no_other_link(box):
    box.start_holder()
    links = box.links()
    assert {name for name, link in links.items() if "UP" in link["flags"]} == {"lo", "lan", "wan"}
    assert (links["wan"]["address"], links["wan"]["mtu"]) == ("02:00:00:00:00:02", 1492)
    assert box.addresses("wan") == {"192.0.2.1", "fe80::ff:fe00:2"}
    files = ("ipv4/ip_forward", "ipv6/conf/all/forwarding", "ipv6/conf/lan/accept_ra")
    files += ("ipv4/conf/lan/accept_redirects", "ipv6/conf/lan/accept_redirects")
    assert run(*box.inside("cat", *(f"/proc/sys/net/{each}" for each in files))) == "0\n" * 5


def test_a_commit_disturbs_only_what_it_changes(box):
    box.start_holder()
    box.ip("address add 10.0.0.200/24 dev lan")
    _, changes = box.watch()
    box.ask("follow", POLICY.replace("mtu: 1492", "mtu: 1400").replace("00:02", "00:03"))
    assert {line.split()[1] for line in changes()} <= {"wan:"}
    assert box.addresses("wan") == {"192.0.2.1", "fe80::ff:fe00:3"}
    box.ask("follow", POLICY.replace("10.0.0.1/24, ", "").replace("wan:", "isp:"))
    assert {"10.0.0.9", "10.0.0.200"} == {each for each in box.addresses("lan") if "." in each}
    assert "wan" not in box.links()


@pytest.mark.long
def test_any_name_gets_a_twin(box):
    box.start_holder()
    for name in ("lo", "all", "büro", "a-name-that-is-too-long", "up", "dev", "_.-"):
        assert box.ask("follow", POLICY.replace("wan:", f'"{name}":'))["problem"] is None
        assert "192.0.2.1" in box.addresses(device_name(name))


@pytest.mark.long
def test_a_link_too_small_for_ipv6_has_none_until_it_grows(box):
    box.start_holder()
    assert box.ask("follow", POLICY.replace("1492", "1000"))["problem"] is None
    assert box.addresses("wan") == {"192.0.2.1"}
    assert box.ask("follow", POLICY)["problem"] is None
    assert box.addresses("wan") == {"192.0.2.1", "fe80::ff:fe00:2"}


def test_the_carrier_follows_the_port_and_a_standby_has_none(box):
    def with_carrier():
        return {name for name, link in box.links().items() if "LOWER_UP" in link["flags"]} - {"lo"}

    box.start_holder()
    box.ask("follow_links", [2])
    assert with_carrier() == {"lan"}
    box.ask("stand_by")
    box.ask("follow_links", [])
    assert with_carrier() == set()
    box.ask("follow", POLICY)
    assert with_carrier() == {"lan", "wan"}


@pytest.mark.long
def test_addresses_that_a_daemon_adds_are_noticed(box):
    box.start_holder()
    box.ip("address add 10.9.9.9/32 dev lo")
    wait_until(lambda: box.ask("look")["added"] == [[4, int(ip_address("10.9.9.9"))]])
    box.ip("address delete 10.9.9.9/32 dev lo")
    wait_until(lambda: box.ask("look")["added"] == [])


@pytest.mark.parametrize(
    "harm", ["link delete dev wan", "address flush dev wan", "link set dev wan down"]
)
@pytest.mark.long
def test_a_damaged_twin_is_repaired(box, harm):
    def is_whole():
        link = box.links().get("wan")
        return link and "LOWER_UP" in link["flags"] and len(link["addr_info"]) == 2

    box.start_holder()
    box.ip(harm)
    wait_until(is_whole)


@pytest.mark.parametrize("prefix", [(), UNPRIVILEGED], ids=["root", "unprivileged"])
def test_a_daemon_notices_nothing_when_the_controller_crashes(box, prefix):
    box.run_dir.chmod(0o777)
    box.start_holder(*prefix)
    listen = (
        "import socket,time; s=socket.create_server(('',179)); print(flush=True); time.sleep(99)"
    )
    daemon = box.start("exec", "--", sys.executable, "-c", listen)
    assert daemon.stdout.readline() == "\n"
    watcher, changes = box.watch()
    box.kill_holder()
    box.start_holder(*prefix)
    assert changes() == []
    box.ask("follow", POLICY.replace("10.0.0.9/24, ", ""))  # it still knows which are its own
    assert "10.0.0.9" not in box.addresses("lan")
    box.kill_holder()
    for program in (daemon, watcher):
        program.kill()
    wait_until(lambda: not box.processes(), what="the keeper to end with the last program")
    assert list(box.run_dir.iterdir()) == []


def test_a_keeper_that_dies_is_replaced_in_the_same_namespace(box):
    box.start_holder()
    _, changes = box.watch()
    (first,) = box.keepers()
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: box.keepers() not in ([], [first]))
    box.ask("follow", POLICY)  # waits for the repair
    box.kill_holder()
    assert changes() == []


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_owner_leaves_nothing_behind(box, is_killed):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner:
        box.env[OWNER] = str(owner.pid)
        box.start_holder()
        box.run("exec", "--", "sh", "-c", "setsid sleep 99 >/dev/null 2>&1 &")
        box.kill_holder()
        if is_killed:
            owner.kill()
        else:
            end_stack(box.run_dir)
        wait_until(lambda: not box.processes())
    assert list(box.run_dir.iterdir()) == []


def test_exec_is_as_ip_netns_exec(box):
    assert "start the controller" in box.run("exec", "--", "true", status=1)
    box.start_holder()
    script = "cat; cat /sys/class/net/wan/mtu; grep SigIgn /proc/self/status; exit 7"
    shown = box.run("exec", "sh", "-c", script, typed="typed\n", status=7).split()
    assert shown[:2] == ["typed", "1492"]
    assert not int(shown[3], 16) & 1 << signal.SIGPIPE - 1
    assert not Path("/sys/class/net/wan").exists()
    box.run("exec", "--", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    assert "cannot run 'no-such'" in box.run("exec", "--", "no-such", status=127)
    near, far = pty.openpty()
    command = [Path(sys.executable).with_name("fanwall"), "exec", "--", "test", "-t", "0"]
    with os.fdopen(near), os.fdopen(far):
        subprocess.run(command, env=box.env, stdin=far, check=True)


def test_only_what_needs_a_stack_is_refused_without_one():
    rules = """rules:
  - {name: ping, to: self, service: ping, action: allow}
  - {name: closed, to: self, service: bgp, action: deny}
  - {name: out, from: inside, action: allow}
  - {name: manage, to: self, service: ssh, action: allow}
"""
    (problem,) = unmet_needs(parse_policy(POLICY + rules), "the cause")
    assert str(problem).endswith(
        ':11: rule "manage" needs the firewall\'s own stack, and there is none: the cause'
    )
