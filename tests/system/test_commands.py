"""`fanwall lab`, the demo and the benchmarks, as a user runs them."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

import fanwall_lab
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.processes import descendants
from fanwall_lab.waiting import wait_until
from tests.support.labs import OFFICE, WIRE, Terminal


@pytest.fixture
def terminal(tmp_path):
    terminal = Terminal(tmp_path)
    yield terminal
    terminal.run("lab", "down")


@pytest.fixture
def up(switch_kind):
    return ("lab", "up", "--switch", switch_kind, "--servers", 1, "--policy")


def running(terminal, word):
    return [pid for pid, command in terminal.processes().items() if word in command]


def test_a_lab_goes_up_is_used_and_leaves_nothing(terminal, up, switch_kind, tmp_path):
    rules = tmp_path / "mine.rules"
    rules.write_text("alert tcp any any -> any any (nonsense; sid:1;)\n" + LAB_RULES.read_text())
    options = "--server-cpu", 0.05, "--signatures", rules, "--pcap", tmp_path / "my captures"
    said = terminal.run(*up, OFFICE, *options)
    assert re.search(r"warning: ids1: skips .*mine\.rules:1: .*nonsense", said)
    assert f"switch: {switch_kind}" in said
    assert "host lan: 10.0.1.2/24" in said

    status = terminal.run("status")
    assert re.search(r"ids1: skips .*mine\.rules:1: .*nonsense", status)
    assert "HOME_NET is [10.0.1.0/24,10.0.2.0/24,2001:db8:1::/64] (from the policy)" in status

    assert "1 received" in terminal.run("lab", "exec", "lan", "--", "ping", "-4c1", "wan")
    assert terminal.run("lab", "exec", "dmz", "--", "echo", "$HOME; *") == "$HOME; *\n"
    terminal.run("lab", "exec", "dmz", "sh", "-c", "exit 7", status=7)
    assert 'no host "lab"; use one of' in terminal.run("lab", "exec", "lab", "true", status=1)
    assert "already running" in terminal.run(*up, OFFICE, status=1)

    prompt = terminal.run("lab", "cli", typed="net\nlan ping -c1 dmz\nexit\n")
    assert "lan eth0:sw1" in prompt
    assert "64 bytes from 10.0.2.2" in prompt

    [cgroup] = terminal.note_cgroups()
    capped = {int(pid) for pid in (cgroup / "cgroup.procs").read_text().split()}
    [server] = running(terminal, "fanwall_cli serve")
    assert capped == {server, *descendants(server)}
    names = [Path(f"/proc/{pid}/comm").read_text().strip() for pid in capped - {server}]
    assert sorted(names) == ["Suricata-Main", "fanwall-agent"]

    terminal.run("lab", "exec", "wan", "--", "sh", "-c", "setsid sleep 600 >/dev/null 2>&1 &")
    assert "down" in terminal.run("lab", "down")
    terminal.assert_nothing_is_left()
    assert bytes([10, 0, 1, 2]) in (tmp_path / "my captures/lan.pcap").read_bytes()
    assert bytes([10, 0, 1, 2]) not in (tmp_path / "my captures/wan.pcap").read_bytes()


@pytest.mark.parametrize("moment", ["mininet:", "fanwall_cli serve", "fanwall_cli run"])
def test_ctrl_c_while_a_lab_starts_leaves_nothing(terminal, up, moment):
    command = terminal.start(*up, OFFICE, "--server-cpu", 0.05)
    wait_until(lambda: running(terminal, moment))
    os.killpg(command.pid, signal.SIGINT)
    terminal.note_cgroups()
    output, _ = command.communicate(timeout=60)
    assert command.returncode == 130, output
    terminal.assert_nothing_is_left()


def test_down_clears_up_after_a_lab_that_was_killed(terminal, up):
    terminal.run(*up, WIRE, "--server-cpu", 0.05)
    assert terminal.note_cgroups()
    [daemon] = running(terminal, "lab up")
    os.kill(daemon, signal.SIGKILL)
    wait_until(lambda: not terminal.processes())
    assert "no lab is running" in terminal.run("lab", "exec", "near", "true", status=1)
    terminal.run("lab", "down")
    terminal.assert_nothing_is_left()


def test_a_part_that_fails_to_start_is_quoted(terminal, up, tmp_path):
    rules = tmp_path / "broken.rules"
    rules.write_text("alert tcp any any -> any any (nonsense; sid:1;)\n")
    said = terminal.run(*up, WIRE, "--signatures", rules, status=1)
    assert "server ids1 exited" in said
    assert "nonsense" in said
    terminal.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--server-cpu", "500"], "such as 0.05"),
        (["--servers", "99"], "cannot have 99 servers"),
        (["--delay", "moon=5"], 'no interface or server "moon"'),
        (["--loss", "near"], "write it as in --loss"),
        (["--signatures", "absent.rules"], "absent.rules"),
    ],
)
def test_bad_options_are_refused_with_the_cause(terminal, up, options, cause):
    assert cause in terminal.run(*up, WIRE, *options, status=1)
    terminal.assert_nothing_is_left()


def test_the_topology_works_with_mininets_own_command(terminal, switch_kind):
    custom = Path(fanwall_lab.__file__).with_name("custom.py")
    topo = f"fanwall,{WIRE},servers=1,switch={switch_kind}"
    said = terminal.run("--custom", custom, "--topo", topo, "--test", "pingall", program="mn")
    assert "0% dropped (2/2 received)" in said
    terminal.assert_nothing_is_left()


def test_the_demo_holds_and_leaves_nothing(terminal, switch_kind):
    demo = terminal.start("lab", "demo", "--switch", switch_kind)
    first_step = next((line for line in demo.stdout if line.startswith("1. ")), None)
    terminal.note_cgroups()
    said = demo.stdout.read()
    assert demo.wait() == 0, said
    assert first_step
    assert len(terminal.cgroups) == 4
    assert "6. The same stream through fanwall, spread" in said
    assert "The servers were at their caps" in said
    assert "x on four." in said
    terminal.assert_nothing_is_left()


def test_ctrl_c_in_the_demo_leaves_nothing(terminal, switch_kind):
    demo = terminal.start("lab", "demo", "--switch", switch_kind)
    wait_until(lambda: running(terminal, "curl"), timeout=120)
    assert terminal.note_cgroups()
    os.killpg(demo.pid, signal.SIGINT)
    said, _ = demo.communicate(timeout=60)
    assert demo.returncode == 130, said
    terminal.assert_nothing_is_left()


def test_the_elephant_benchmark_reports_both_sides(terminal):
    brief = ("--servers", 2, "--seconds", 1, "--repeats", 1, "--payload", "source")
    result = json.loads(terminal.run("bench", "elephant", *brief, "--json"))
    assert result["circumstances"]["server_cpu"] == 0.05
    one, two = result["rows"]
    assert (one["servers"], list(two["shares"])) == (1, ["ids1", "ids2"])
    for row in (one, two):
        assert row["packets"] > 0
        assert row["out_of_order"] == 0
        ours, plain = row["megabits_per_second"], row["plain_megabits_per_second"]
        assert row["gain"]["median"] == ours["median"] / plain["median"]
    terminal.assert_nothing_is_left()


@pytest.mark.long
def test_a_pair_goes_up_fails_over_and_leaves_nothing(terminal, up):
    def on(member, *words, status=0):
        return terminal.run("lab", "exec", member, "--", "fanwall", *words, status=status)

    def role(member):
        return json.loads(on(member, "status", "--json"))["pair"]["role"]

    assert "a is active, and b stands by" in terminal.run(*up, OFFICE, "--pair")
    terminal.run("commit", OFFICE)  # it has no `pair`, and the lab's stays
    assert (role("a"), role("b")) == ("active", "standby")
    assert "use a or b" in terminal.run("lab", "kill", "c", status=1)
    assert "use link, vrrp, a:lan" in terminal.run("lab", "cut", "lan", status=1)

    terminal.run("lab", "kill", "a")
    assert not [command for command in terminal.processes().values() if "members/a/" in command]
    wait_until(lambda: role("b") == "active")
    terminal.run("lab", "exec", "lan", "--", "ping", "-4c1", "-w20", "wan")
    terminal.run("lab", "start", "a")
    wait_until(lambda: role("a") == "standby")

    terminal.run("lab", "cut", "link")
    wait_until(lambda: "no link to b" in on("a", "status"))
    terminal.run("lab", "cut", "link", "--undo")
    wait_until(lambda: "no link to b" not in on("a", "status"))
    terminal.run("lab", "down")
    terminal.assert_nothing_is_left()


def test_a_wire_cannot_run_as_a_pair(terminal, up):
    assert "would make a loop" in terminal.run(*up, WIRE, "--pair", status=1)
    terminal.assert_nothing_is_left()
