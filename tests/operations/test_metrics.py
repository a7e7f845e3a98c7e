"""Prometheus metrics, and the dashboard that draws them."""

import json
import re
import socket
from collections import defaultdict
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from fanwall_controller.telemetry.outputs import Outputs
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.controller.harness import Talk, policy, tcp
from tests.support.shared import ROOT


def scrape(wall):
    url = wall.call("status")["metrics"]
    assert url.startswith("http://127.0.0.1:")
    with wall.firewall.namespace.entered(), build_opener(ProxyHandler({})).open(url) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return [sample for family in families for sample in family.samples]


def value(wall, name, **labels):
    return sum(s.value for s in scrape(wall) if s.name == name and s.labels == labels)


def test_metrics_follow_the_traffic(wall):
    name = 'a "b" \\c'
    wall.commit(policy(f"{{name: '{name}', service: tcp/25, action: deny}}", action="inspect"))
    alerts = value(wall, "fanwall_alerts_total", server="ids1", action="allowed")
    drops = value(wall, "fanwall_zone_dropped_packets_total", zone="inside", reason="policy")
    Talk(wall).open().client_says(tcp("PA", 1001, 5001) / b"NOTED")
    wall.drops("policy", "lan", *[Talk(wall, port=25).from_client(tcp("S"))] * 2)
    assert value(wall, "fanwall_rule_hits_total", rule=name) == 2
    assert value(wall, "fanwall_sessions", zone="inside") == 1
    assert value(wall, "fanwall_server_live", server="ids1") == 1
    dropped = value(wall, "fanwall_zone_dropped_packets_total", zone="inside", reason="policy")
    assert dropped == drops + 2
    wait_until(
        lambda: value(wall, "fanwall_alerts_total", server="ids1", action="allowed") == alerts + 1
    )


def test_the_dashboard_and_the_manual_use_only_metrics_and_labels_that_exist(wall):
    Talk(wall).open()
    known = defaultdict(lambda: defaultdict(set))
    for sample in scrape(wall):
        for label, text in (sample.labels | {"instance": "$instance"}).items():
            known[sample.name][label].add(text)
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    assert len(targets) > 10
    for target in targets:
        query = target["expr"]
        selectors = re.findall(r"(\w+)\{(.*?)\}", query)
        assert selectors
        used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        used += re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
        for name, matchers in selectors:
            assert name in known
            assert set(used) <= set(known[name]), query
            for label, choices in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                # An event appears once it has happened.
                wanted = choices.split("|")[:1] if label == "event" else choices.split("|")
                assert set(wanted) <= known[name][label], query
    documented = set(re.findall(r"`(fanwall_\w+)", (ROOT / "docs/operations.md").read_text()))
    if wall.firewall.settings.switch is not SwitchKind.EMBEDDED:  # BMv2 does not report its ports
        documented = {name for name in documented if not name.startswith("fanwall_port_")}
    # Only a pair has these, and tests/system/test_pair.py scrapes one.
    documented = {name for name in documented if not name.startswith("fanwall_pair_")}
    assert documented == {name for name in known if name.startswith("fanwall_")}


def test_metrics_are_on_loopback_by_default(monkeypatch):
    monkeypatch.delenv("FANWALL_RUN_DIR", raising=False)
    assert Outputs.chosen(None, 1, True, None).metrics == "127.0.0.1:9464"
    assert Outputs.chosen(None, 1, True, "off").metrics is None


def test_a_port_that_is_taken_is_named(offline):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        words = ("run", ROOT / "examples/office.yaml", "--p4runtime", address, "--metrics")
        assert "give --metrics another HOST:PORT" in offline.failure(*words, address)
        assert "is not HOST:PORT" in offline.failure(*words, "9464")
