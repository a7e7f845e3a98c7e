"""Each benchmark of inspected traffic runs, and its peers carry traffic. No speed is asserted."""

import json
import math
import shutil
import subprocess
import sys
import zlib

import pytest

from fanwall_bench import peers
from fanwall_bench.payloads import CLEAR, content
from fanwall_bench.testbed import CLIENT, SERVER
from fanwall_bench.testbed import Testbed as Bed
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.switches import SwitchKind
from fanwall_lab.web import Page, download, start_origin
from tests.support.labs import Terminal

BRIEF = ("--seconds", 1, "--repeats", 1)
LONG_PATH = ("--mtu", 9000, "--round-trip", 50, "--server-cpu", 0.03)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.mark.parametrize(
    "peer",
    [peers.inline_suricata, pytest.param(peers.queued_suricata, marks=needs("iptables-nft"))],
)
def test_a_peer_really_inspects(peer, tmp_path):
    (rules := tmp_path / "one.rules").write_text(
        'drop tcp $EXTERNAL_NET any -> $HOME_NET any (content:"HARMFUL"; sid:1;)\n'
    )
    with peer(Bed(switch=SwitchKind.EMBEDDED, signatures=rules, server_cpu=0.5), 2) as running:
        hosts = running.ready().hosts
        client, server = (hosts[name] for name in (CLIENT, SERVER))
        start_origin(server)
        clean, harmful = (Page(server.address(), 50_000, each) for each in ({}, {9: b"HARMFUL"}))
        assert download(client, clean).sha256 == clean.sha256()
        assert download(client, harmful, stalls_near=9).error


@pytest.mark.long
@needs("iptables-nft", "nginx", "wrk")
@pytest.mark.parametrize(
    ("arguments", "rows", "targets"),
    [
        (("mix", "--servers", 2, *BRIEF), 3, 2),
        (("uncapped", *BRIEF), 8, 1),
        (("hard-cases", "--servers", 2, *BRIEF), 6, 3),
        (("prefilter", "--repeats", 1), 11, 1),
        (("footprint", "--repeats", 1), 1, 0),
        (("agent", "--servers", 2, *BRIEF), 2, 1),
        (("suspects", "--servers", 2, *BRIEF), 2, 1),
        (("slow-server", "--servers", 2, "--seconds", 1), 2, 1),
        (
            ("elephant", "--servers", 2, "--servers", 4, "--payload", "noise", *LONG_PATH, *BRIEF),
            3,
            1,
        ),
        (("simulator", "--payload", "tls", *BRIEF), 3, 1),
        (("transactions", *BRIEF), 6, 1),
        (("round-trip", "--repeats", 1), 10, 0),
        (("startup", "--servers", 2, "--repeats", 1), 3, 0),
    ],
)
def test_a_benchmark_reports_each_case_and_leaves_nothing(arguments, rows, targets, tmp_path):
    terminal = Terminal(tmp_path)
    result = json.loads(terminal.run("bench", *arguments, "--json"))
    assert (len(result["table"]), len(result["targets"])) == (rows, targets)
    terminal.assert_nothing_is_left()


@pytest.mark.long
def test_one_command_fills_in_a_page_and_draws_its_plot(tmp_path):
    arguments = (
        "elephant --servers 8 --payload tls --payload zeros --alone logs --seconds 1 --repeats 1 "
        "--signatures RULES"
    )
    (page := tmp_path / "page.md").write_text(
        f"<!-- targets -->\n<!-- end -->\n<!-- elephant: {arguments} -->\n<!-- end -->\n"
    )
    command = [sys.executable, "-m", "fanwall_bench.page", "--signatures", LAB_RULES, page]
    (readme := tmp_path / "README.md").write_text("<!-- elephant -->\n<!-- end -->\n")
    subprocess.run([*command, "--readme", readme], check=True)
    assert "x for logs" in " ".join(readme.read_text().split())
    for target in (
        "One TLS stream, 8 servers against 1, capped at 5% of a core | 6.4x",
        "One clear stream, 8 servers against plain Suricata, capped at 5% of a core | 3x",
        "The busiest server link's share of the stream, on N servers | 1.5/N",
        "Other clear streams, 1 server against plain Suricata, capped at 5% of a core | 1.2x",
    ):
        assert f"| {target} |" in page.read_text()
    assert "capped at 5% of a core" in (tmp_path / "plots/elephant.svg").read_text()


def test_a_capped_sender_is_not_charged_for_receiving_at_the_far_end():
    def threaded(node, interface):
        return node.run("cat", f"/sys/class/net/{interface}/threaded").strip() == "1"

    with Bed(switch=SwitchKind.EMBEDDED, server_cpu=0.5).lab(1) as lab:
        ends = [(host, "eth0") for host in lab.hosts.values()] + [(lab.network.middle, "sw11")]
        for node, interface in ends:
            assert threaded(node, interface)
            assert "generic-receive-offload: on" in node.run("ethtool", "-k", interface)


def test_each_payload_is_of_its_kind():
    noise, source, programs, zeros = map(content, ("noise", "source", "programs", "zeros"))
    assert {len(each) for each in (noise, source, programs, zeros)} == {2 << 20}
    assert len(zlib.compress(noise)) > len(noise) > len(zlib.compress(programs))
    assert b"\n    def " in source
    assert b"\0" not in source
    assert b"\0" in programs
    assert set(zeros) == {0}
    assert {len(content(payload)) for payload in CLEAR} == {2 << 20}
    assert json.loads(content("logs").partition(b"\n")[0])["path"].startswith("/api/")
    assert all(map(math.isfinite, memoryview(content("floats")).cast("d")))
