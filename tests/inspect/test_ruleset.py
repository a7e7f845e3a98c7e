import json
import subprocess
import sys

import pytest

from fanwall.errors import FanwallError
from fanwall.system import Account
from fanwall_inspect.bundle import Bundle
from fanwall_inspect.reload import reloaded_ruleset
from fanwall_inspect.ruleset import Sources, load_ruleset
from fanwall_inspect.suricata.roles import home_settings
from fanwall_inspect.suricata.settings import read_settings
from tests.inspect.offline import load

RULE = 'alert tcp $HOME_NET any -> any any (content:"evil"; sid:1;)'
YAML = "%YAML 1.1\n---\n"


def audit(*arguments):
    command = [sys.executable, "-m", "fanwall_cli", "signatures", "audit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_suricata_reads_back_the_settings_that_we_write(tmp_path):
    stock = read_settings(None).updated({"sensor-name": 'caf\u00e9: "a" #1'})
    (tmp_path / "again.yaml").write_text(stock.to_yaml())

    assert read_settings(tmp_path / "again.yaml") == stock


def test_a_users_includes_and_assignments_count(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"{YAML}include: vars.yaml\nsensor-name: old\n")
    (tmp_path / "vars.yaml").write_text(f"{YAML}vars:\n  address-groups:\n    HOME_NET: 10.1.1.1\n")

    ruleset = load(tmp_path, RULE, config=tmp_path / "mine.yaml", settings=["sensor-name = new"])

    assert ruleset.settings.under("vars") == {"address-groups.HOME_NET": "10.1.1.1"}
    assert ruleset.settings.get("sensor-name") == "new"


def test_alerts_reach_eve_json_whatever_the_user_logs(tmp_path):
    outputs = "outputs:\n  - eve-log: {enabled: yes, filename: dns.json, types: [dns, drop]}\n"
    (tmp_path / "mine.yaml").write_text(YAML + outputs)
    home = home_settings(read_settings(tmp_path / "mine.yaml"))

    own, added = (each["eve-log"] for each in json.loads(home.to_yaml()[len(YAML) :])["outputs"])
    assert own == {"enabled": "yes", "filename": "dns.json", "types": ["dns"]}
    assert (added["enabled"], added["filename"], added["types"]) == ("yes", "eve.json", ["alert"])


@pytest.mark.parametrize(
    "output",
    ["filetype: syslog, types: [alert]", "filetype: regular, types: [alert: {enabled: no}]"],
)
def test_alerts_reach_the_controller_whatever_else_is_named_eve_json(tmp_path, output):
    outputs = f"outputs:\n  - eve-log: {{enabled: yes, filename: eve.json, {output}}}\n"
    (tmp_path / "mine.yaml").write_text(YAML + outputs)
    files = Bundle(load(tmp_path, RULE, config=tmp_path / "mine.yaml"), bytes(14), 1500).files(".")

    logs = (each["eve-log"] for each in json.loads(files["home.yaml"][len(YAML) :])["outputs"])
    pipe = next(log for log in logs if log["filename"] == "alerts.pipe")
    assert (pipe.get("filetype", "regular"), pipe["types"]) == ("regular", ["alert"])


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("stream.inline=no", "after it has left"),
        ("multi-detect.enabled=yes", "one rule set"),
        ("depth", "write KEY=VALUE"),
    ],
)
def test_an_unworkable_setting_is_refused(tmp_path, setting, cause):
    with pytest.raises(FanwallError, match=cause):
        load(tmp_path, RULE, settings=[setting])


def test_broken_yaml_is_named_with_its_line(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"{YAML}vars: [\nstream: : :\n")

    with pytest.raises(FanwallError, match=r"mine\.yaml: .*at line \d"):
        load(tmp_path, RULE, config=tmp_path / "mine.yaml")


def test_a_threshold_on_every_rule_would_silence_probes_so_nothing_spreads(tmp_path):
    (tmp_path / "limits").write_text("suppress gen_id 0, sig_id 0, track by_src, ip 10.0.0.1\n")

    ruleset = load(tmp_path, RULE, settings=[f"threshold-file={tmp_path / 'limits'}"])

    assert list(map(str, ruleset.stay_home)) == ["ip any any -> any any"]


def test_the_digest_follows_rules_variables_and_datasets_but_not_paths(tmp_path):
    def digest(name, rule=RULE, listed="10.0.0.1\n", settings=()):
        (tmp_path / name).mkdir()
        (tmp_path / name / "bad.lst").write_text(listed)
        lookup = 'ip.src; dataset:isset,bad,type ipv4,load bad.lst; pkt_data; content:"abc";'
        rules = (rule, f"drop tcp any any -> any any ({lookup} sid:2;)")
        return load(tmp_path / name, *rules, settings=settings).digest

    base = digest("base")

    assert digest("elsewhere", rule=f"# note\n{RULE}", settings=["sensor-name=b"]) == base
    assert digest("rule", rule=RULE.replace("evil", "live")) != base
    assert digest("variable", settings=["vars.address-groups.HOME_NET=any"]) != base
    assert digest("dataset", listed="10.0.0.2\n") != base


def test_a_server_that_reloads_has_the_digest_of_one_that_starts_on_the_same_rules(tmp_path):
    started = load(tmp_path, RULE)

    sources = Sources([tmp_path / "user.rules"])
    reloaded = reloaded_ruleset(started, [], sources, Account.unprivileged())

    assert reloaded.digest == started.digest


def test_a_rule_that_suricata_rejects_keeps_nothing_at_home(tmp_path):
    ruleset = load(tmp_path, RULE, "alert tcp any any -> any any (mystery; sid:2;)", "nonsense")

    assert [rejection.signature.line for rejection in ruleset.rejected] == [2, 3]
    assert "unknown rule keyword 'mystery'" in ruleset.rejected[0].cause
    assert [header.protocol for header in ruleset.stay_home] == ["udp", "udp"]  # the tunnels


def test_a_rule_for_a_later_suricata_keeps_nothing_at_home(tmp_path):
    later = "alert tcp any any -> any any (requires:version >= 99; mystery; sid:2;)"

    ruleset = load(tmp_path, RULE, later)

    assert [rule.text for rule in ruleset.rules] == [RULE]
    assert "requires" in ruleset.rejected[0].cause


def test_a_rule_is_not_rejected_for_a_dataset_that_another_declares(tmp_path):
    declares = "alert dns any any -> any any (dns.query; dataset:set,seen,type string; sid:2;)"
    names = "alert tcp any any -> any 23 (tcp.hdr; dataset:isset,seen; sid:3;)"

    assert load(tmp_path, declares, names).rejected == []


def test_a_probe_rule_that_fails_to_load_is_reported_apart_from_the_users():
    rejected = {("home.rules", 1): "a user's", ("home-probes.rules", 2): "why"}

    assert Bundle.failed_probes(rejected) == ["Suricata rejects line 2 of home-probes.rules: why"]


@pytest.mark.not_quick
def test_audit_counts_the_places_and_explains_each_rule_that_hinders_spreading(tmp_path):
    rules = tmp_path / "local.rules"
    rules.write_text(
        f"{RULE}\n"
        'alert http any any -> any any (http.uri; content:"/a"; sid:2;)\n'
        'alert tcp any any -> any 23 (msg:"[b]telnet"; flow:established; sid:3;)\n'
        "alert tcp any any -> any 25 (dsize:>9; sid:4;)\n"
        'alert tcp any any -> any any (msg:"\x1b[2J"; content:"evil"; sid:5;)\n'
    )

    report = json.loads(audit(rules, "--json").stdout)
    text = audit(rules).stdout

    assert (report["heads"], report["tails"], report["home_only"]) == (4, 2, 1)
    sids = [[each["sid"] for each in report[kind]] for kind in ("stop", "slow", "rejected")]
    assert sids == [["3"], ["4"], ["5"]]
    assert f"{rules}:3: sid 3 [b]telnet" in text
    assert "sid 5 \ufffd[2J" in text
    assert "these stay home: tcp any any -> any 23" in text


@pytest.mark.parametrize("depth", ["0", "0mb"])
@pytest.mark.not_quick
def test_audit_says_that_no_tcp_spreads_without_a_reassembly_depth(tmp_path, depth):
    rules = tmp_path / "local.rules"
    rules.write_text(f"{RULE}\n{RULE.replace('tcp', 'udp').replace('sid:1', 'sid:2')}\n")

    text = audit(rules, "--set", f"stream.reassembly.depth={depth}").stdout

    assert " 1 of them also run on tails" in text
    assert "No TCP session spreads: stream.reassembly.depth is 0" in text


def test_a_rule_that_keeps_a_whole_protocol_at_home_is_named(tmp_path):
    (cause,) = load(tmp_path, RULE, "alert tcp any any <> any any (ttl:9; sid:2;)").no_spreading

    assert cause.startswith(f"no TCP session spreads: the rule at {tmp_path}/user.rules:2 ")


@pytest.mark.not_quick
def test_audit_refuses_a_file_that_holds_no_rules(tmp_path):
    (tmp_path / "page.rules").write_text("<html>Not found</html>\n")

    result = audit(tmp_path / "page.rules")

    assert result.returncode == 1
    assert result.stderr.startswith("Suricata accepts none of the rules. ")


def test_emerging_threats_keeps_no_ordinary_session_at_home(et_open):
    ruleset = load_ruleset(Sources([et_open]), Account.unprivileged())

    assert len(ruleset.rules) > 30_000
    assert all(("app-layer-protocol", "ftp") in pin.options for pin in ruleset.pins)
    tcp = [header for header in ruleset.stay_home if header.protocol != "udp"]
    assert {header.destination for header in tcp} == {"[82.163.143.135,82.163.142.137]"}
