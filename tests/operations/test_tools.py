"""The dissector, the doctor, the shell, completion and the files in deploy/."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scapy.layers.l2 import Dot1Q, Ether
from scapy.utils import wrpcap

from fanwall.headers import HEADERS, SHIM, Kind, add_shim, message
from fanwall_inspect.suricata.program import series
from fanwall_lab.waiting import wait_until
from tests.controller.harness import HOST_MAC, C, S, Talk, ip, tcp
from tests.support.shared import ROOT

BIN = Path(sys.executable).parent


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@needs("tshark")
def test_tshark_reads_the_shim_its_messages_and_the_packet_behind_it(offline, tmp_path):
    link = Ether(src=HOST_MAC, dst=HOST_MAC)
    packet = ip(C, S) / tcp("S", dport=443)
    shim = {"slot": 70000, "tag": 2**32 - 1, "epoch": 9, "session_flags": 1, "home": 2, "reply": 1}
    verdicts = HEADERS["verdicts_h"].pack(count=2) + b"".join(
        HEADERS["verdict_h"].pack(tag=tag, result=tag % 2) for tag in (6, 7)
    )
    frames = [
        add_shim(bytes(link / packet), kind=Kind.INSPECT, **shim),
        add_shim(bytes(link / Dot1Q(vlan=30) / packet), kind=Kind.RELEASE, slow=1),
        message(HEADERS["heartbeat_h"].pack(received=2**40), kind=Kind.HEARTBEAT),
        message(verdicts, kind=Kind.VERDICT),
        message(kind=Kind.HEARTBEAT),
        message()[: 12 + SHIM.size - 3],
    ]
    wrpcap(str(tmp_path / "link.pcap"), frames, linktype=1)
    (tmp_path / "fanwall.lua").write_text(offline("dissector"))
    names = [
        f"fanwall.{name}" for name in (*shim, "kind", "slow", "session_flags.spread", "cut_short")
    ]
    names += ["fanwall.heartbeat.received", "fanwall.verdict.tag", "vlan.id", "tcp.dstport"]
    # Some builds of Wireshark run no Lua for root.
    done = subprocess.run(
        [
            *("unshare", "--map-user=1000", "--map-group=1000"),
            *("tshark", "-n", "-X", "lua_script:fanwall.lua", "-r", "link.pcap", "-T", "fields"),
            *(word for name in (*names, "_ws.lua.error") for word in ("-e", name)),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    rows = [line.replace("True", "1").split("\t") for line in done.stdout.splitlines()]
    assert [row.pop() for row in rows] == [""] * len(frames)
    short = [name.removeprefix("fanwall.") for name in names]
    inspect, release, heartbeat, verdict, *cut = (
        dict(zip(short, row, strict=True)) for row in rows
    )
    assert {name: int(inspect[name], 0) for name in shim} == shim
    assert (inspect["kind"], inspect["session_flags.spread"], inspect["tcp.dstport"]) == (
        "1",
        "1",
        "443",
    )
    assert (release["slow"], release["vlan.id"], release["tcp.dstport"]) == ("1", "30", "443")
    assert heartbeat["heartbeat.received"] == str(2**40)
    assert verdict["verdict.tag"] == "6,7"
    assert [bool(row["cut_short"]) for row in (heartbeat, verdict, *cut)] == [0, 0, 1, 1]


def test_doctor_passes_a_machine_that_runs_these_tests(fanwall):
    findings = {each["name"]: each for each in fanwall.json("doctor")}
    assert findings["Suricata"]["ok"]
    assert ("end of life" in findings["Suricata"]["detail"]) == (series() == 7)
    assert findings["firewall"]["detail"].startswith("running")


def test_doctor_names_what_is_missing_and_its_package(offline, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    report = offline.failure("doctor")
    assert re.search(r"MISSING +C compiler .* install gcc or clang", report)
    assert re.search(r"MISSING +Mininet .* install mininet net-tools", report)
    assert re.search(r"optional +BMv2 .*behavioral-model", report)


def test_bash_completes_commands_and_options():
    script = """
        eval "$(fanwall --show-completion bash)"
        COMP_WORDS=(fanwall bl); COMP_CWORD=1; _fanwall_completion fanwall; echo "${COMPREPLY[@]}"
        COMP_WORDS=(fanwall sessions --ki); COMP_CWORD=2; _fanwall_completion fanwall
        echo "${COMPREPLY[@]}"
    """
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["block", "--kill"], done.stderr


def installed_units(directory):
    for unit in (ROOT / "deploy/systemd").glob("*.service"):
        text = re.sub(r"/usr/local(/lib/fanwall)?/bin", str(BIN), unit.read_text())
        (directory / unit.name).write_text(text)
        yield directory / unit.name


@needs("systemd-analyze")
def test_systemd_finds_nothing_wrong_with_the_units(tmp_path):
    command = ["systemd-analyze", "verify", *installed_units(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, re.findall(".*fanwall.*", done.stderr)) == (0, [])


def test_the_units_use_commands_and_options_that_exist(offline, tmp_path):
    text = "".join(unit.read_text() for unit in installed_units(tmp_path))
    commands = re.findall(r"^Exec\w+=\S+/fanwall (.*)", text, re.MULTILINE)
    assert len(commands) == 3
    for command in commands:
        offline(*shlex.split(command.replace("$OPTIONS", "")), "--help")


@needs("actionlint")
def test_actionlint_passes_the_workflow():
    done = subprocess.run(["actionlint"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def open_shell(wall, *options):
    return subprocess.Popen(
        [BIN / "fanwall", "shell", *options],
        env=os.environ | {"FANWALL_RUN_DIR": str(wall.firewall.run_directory)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


COUNT_AND_WIPE = """
found = list(table_entry["sessions4"].read()); print("entries:", len(found))
[entry.delete() for entry in table_entry["interfaces"].read()]; print("wiped", "all")
"""


@pytest.mark.long  # the first use installs p4runtime-shell
def test_the_shell_reads_beside_the_controller_and_cannot_write(wall):
    talk = Talk(wall).open()
    before = wall.firewall.controller.output()
    output, _ = open_shell(wall).communicate(COUNT_AND_WIPE, timeout=600)
    assert "entries: 2" in output
    assert "PERMISSION_DENIED" in output
    assert "standing by" not in wall.firewall.controller.output().removeprefix(before)
    talk.exchange_data()


@pytest.mark.long
def test_a_writing_shell_displaces_the_controller_which_then_repairs_the_switch(wall):
    talk = Talk(wall).open()
    for _ in range(2):
        with open_shell(wall, "--write") as shell:
            wait_until(lambda: "standing by" in wall.call("status")["state"], 600)
            talk.exchange_data()
            output, _ = shell.communicate(COUNT_AND_WIPE, timeout=120)
        assert "wiped all" in output
        wall.firewall.wait_ready()
        talk.exchange_data()
    Talk(wall).open()
