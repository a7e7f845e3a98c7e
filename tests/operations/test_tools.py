"""The dissector, the doctor, the shell, completion and the files in deploy/."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest
from scapy.layers.l2 import Dot1Q, Ether
from scapy.utils import wrpcap

from fanwall.headers import CONSTANTS, HEADERS, MACS, SHIM, Kind, add_shim, message
from fanwall_inspect.suricata.program import series
from fanwall_lab.waiting import wait_until
from tests.controller.harness import HOST_MAC, C, S, Talk, ip, tcp
from tests.support.shared import ROOT

BIN = Path(sys.executable).parent


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@pytest.fixture
def dissect(offline, tmp_path):
    """Gives each frame's fields as text. `names` are ours, and `foreign` Wireshark's own."""

    def run(frames, names, foreign=()):
        wrpcap(str(tmp_path / "link.pcap"), frames, linktype=1)
        (tmp_path / "fanwall.lua").write_text(offline("dissector"))
        fields = (*(f"fanwall.{name}" for name in names), *foreign, "_ws.lua.error")
        # Some builds of Wireshark run no Lua for root.
        done = subprocess.run(
            [
                *("unshare", "--map-user=1000", "--map-group=1000"),
                *("tshark", "-n", "-X", "lua_script:fanwall.lua", "-r", "link.pcap"),
                *("-T", "fields", *(word for name in fields for word in ("-e", name))),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        )
        rows = [line.replace("True", "1").split("\t") for line in done.stdout.splitlines()]
        assert [row.pop() for row in rows] == [""] * len(frames)
        return [dict(zip((*names, *foreign), row, strict=True)) for row in rows]

    return run


@needs("tshark")
def test_tshark_reads_the_shim_its_messages_and_the_packet_behind_it(dissect):
    link = Ether(src=HOST_MAC, dst=HOST_MAC)
    packet = ip(C, S) / tcp("S", dport=443)
    tagged = bytes(link / Dot1Q(vlan=30) / packet)
    shim = {"slot": 70000, "tag": 2**32 - 1, "epoch": 9, "home": 2, "reply": 1}
    shim["session_flags"] = CONSTANTS["SESSION_SPREAD"] | CONSTANTS["SESSION_UNFILTERED"]
    listed = b"".join(HEADERS["record_h"].pack(seq=seq, clean=seq % 2) for seq in (6, 7))

    def records(client, count=2):
        address = ip_address(client)
        head = HEADERS["records_h"].pack(
            client=int.from_bytes(address.packed.ljust(16, b"\0")),
            version=address.version,
            count=count,
        )
        return message(head + listed, kind=Kind.RECORDS)

    frames = [
        add_shim(bytes(link / packet), kind=Kind.INSPECT, reason=3, **shim),
        add_shim(tagged, kind=Kind.HELPER_RELEASE, slow=1),
        message(HEADERS["heartbeat_h"].pack(received=2**40), kind=Kind.HEARTBEAT),
        records(C),
        records("2001:db8::2"),
        message(HEADERS["forward_h"].pack() + tagged[MACS:], kind=Kind.FORWARD),
        message(HEADERS["forward_h"].pack(recalled=1), kind=Kind.FORWARD),
        message(kind=Kind.DONE, slot=3, epoch=1, tag=64, helper=2, home=1),
        records(C, count=3),
        message(kind=Kind.HEARTBEAT),
        message()[: 12 + SHIM.size - 3],
    ]
    names = [*shim, "kind", "slow", "session_flags.spread", "session_flags.unfiltered", "cut_short"]
    names += ["heartbeat.received", "records.client", "records.client4", "record.seq", "profile"]
    rows = dissect(frames, [*names, "record.clean"], ["vlan.id", "tcp.dstport", "_ws.col.Info"])
    inspect, release, heartbeat, ipv4, ipv6, forward, empty, done = rows[:-3]
    assert {name: int(inspect[name], 0) for name in shim} == shim
    assert (inspect["kind"], inspect["profile"], inspect["tcp.dstport"]) == ("1", "3", "443")
    assert inspect["session_flags.spread"] == inspect["session_flags.unfiltered"] == "1"
    assert (release["slow"], release["vlan.id"], release["tcp.dstport"]) == ("1", "30", "443")
    assert heartbeat["heartbeat.received"] == str(2**40)
    assert (ipv4["record.seq"], ipv4["record.clean"]) == ("6,7", "0,1")
    assert (ipv4["records.client4"], ipv6["records.client"]) == (C, "2001:db8::2")
    assert (forward["vlan.id"], forward["tcp.dstport"], empty["tcp.dstport"]) == ("30", "443", "")
    assert done["_ws.col.Info"] == "DONE slot 3 tag 64 from 2 to 1"
    assert [bool(row["cut_short"]) for row in rows] == [False] * 8 + [True] * 3


@needs("tshark")
def test_tshark_shows_the_segment_in_each_frame_of_a_challenge(dissect):
    syn = bytes(Ether(src=HOST_MAC, dst=HOST_MAC) / ip(C, S) / tcp("S", dport=443))
    kinds = (Kind.CHALLENGE, Kind.COOKIE, Kind.PROVEN)
    rows = dissect([add_shim(syn, kind=kind) for kind in kinds], [], ["_ws.col.Info"])
    for kind, row in zip(kinds, rows, strict=True):
        assert f"[{kind.name}] " in row["_ws.col.Info"]
        assert "443" in row["_ws.col.Info"]


@needs("tshark")
def test_tshark_reads_every_field_of_each_fixed_message(dissect):
    kinds = ("ROSTER", "ALERTS", "RECEIPT", "FORWARD", "ANSWER", "GO", "ORDER", "RECALL", "ASK")
    bodies = {kind: kind.lower() for kind in kinds} | {"SITE": "alerts"}
    frames, expected = [], []
    for kind, body in bodies.items():
        header = HEADERS[f"{body}_h"]
        values = {each.name: 2**each.width - 1 - each.offset // 8 for each in header.fields}
        frames.append(message(header.pack(**values), kind=Kind[kind]))
        expected.append({f"{body}.{name}": value for name, value in values.items()})
    rows = dissect(frames, sorted({name for each in expected for name in each}))
    assert [{name: int(text, 0) for name, text in row.items() if text} for row in rows] == expected


def test_doctor_passes_a_machine_that_runs_these_tests(fanwall):
    findings = {each["name"]: each for each in fanwall.json("doctor")}
    assert findings["Suricata"]["ok"]
    assert ("end of life" in findings["Suricata"]["detail"]) == (series() == 7)
    assert findings["isolation"]["ok"]
    assert findings["TAP"]["ok"]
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
    assert len(commands) == 5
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
