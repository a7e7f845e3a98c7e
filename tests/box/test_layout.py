"""Which servers a box runs, and which commits its cabling allows."""

import pytest

from fanwall.errors import FanwallError
from fanwall.policy import parse_policy
from fanwall.policy.cabling import Cabling, Nic
from fanwall_box import layout
from fanwall_box.sizing import servers_that_fit
from fanwall_controller.config.store import Revision, Store
from fanwall_lab.firewall import LAB_RULES

GIB = 1 << 30
POLICY = """
interfaces:
  wan: {port: 1, device: eth1, zone: outside, addresses: 198.51.100.1/24}
  lan: {port: 11, zone: inside, addresses: 10.0.1.1/24}
rules:
  - {name: out, from: inside, action: inspect}
"""
LISTED = "inspection: {servers: {a: {port: 21}, far: {port: 3, device: eth3}, b: {port: 22}}}"
NICS = {1: Nic("eth1", 9000, "eth1"), 11: Nic("eth2", 1500, None)}
WITH_REMOTE = NICS | {3: Nic("eth3", 9000, "eth3")}


def servers(text, nics, count):
    policy = parse_policy(text)
    cabling = Cabling.decode(layout.choose_cabling(policy, nics, count, [LAB_RULES]).encode())
    return {server.name: server.port for server in cabling.fit(policy, {}).servers}


@pytest.mark.parametrize(
    ("cores", "gib", "fitting"), [(1, 1, 1), (4, 64, 1), (6, 64, 2), (16, 64, 7), (16, 8, 3)]
)
def test_cores_and_memory_limit_the_servers(cores, gib, fitting):
    assert servers_that_fit(cores, gib * GIB) == fitting


def test_the_machine_and_not_the_list_decides_how_many_servers_run(monkeypatch):
    monkeypatch.setattr(layout, "default_servers", lambda: 3)
    assert servers(POLICY, NICS, None) == {"ids1": 12, "ids2": 13, "ids3": 14}
    assert servers(POLICY + LISTED, WITH_REMOTE, None) == {"far": 3, "a": 21, "b": 22, "ids4": 23}
    assert servers(POLICY + LISTED, WITH_REMOTE, 1) == {"far": 3, "a": 21}
    assert servers(POLICY + LISTED, WITH_REMOTE, 0) == {"far": 3}


def test_only_a_policy_that_inspects_needs_signatures(monkeypatch, tmp_path):
    monkeypatch.setattr(layout, "DEFAULT_SIGNATURES", tmp_path / "none.rules")
    with pytest.raises(FanwallError, match=r"no \S+none.rules; run suricata-update, or give"):
        layout.choose_cabling(parse_policy(POLICY), NICS, None, [])
    cabling = layout.choose_cabling(
        parse_policy(POLICY.replace("inspect", "allow")), NICS, None, []
    )
    with pytest.raises(FanwallError, match='policy:6: rule "out" needs a server'):
        cabling.fit(parse_policy(POLICY), {})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("eth1", "eth5", '"wan" names the device "eth5", but port 1 is on eth1; .* restart'),
        ("port: 11", "port: 12", '"lan" is on port 12, for which `fanwall up` has no NIC'),
        ("rules:", f"{LISTED}\nrules:", '"far" is on port 3, for which'),
        ("rules:", "mtu: 9000\nrules:", '"lan" needs an MTU of 9000, and eth2 allows at most 1500'),
        ("lan:", "ids1:", '"ids1" is the name of a local server'),
    ],
)
def test_a_policy_that_needs_other_cabling_is_refused(old, new, message):
    with pytest.raises(FanwallError, match=rf"policy:\d: {message}"):
        Cabling(NICS, {12: "ids1"}).fit(parse_policy(POLICY.replace(old, new)), {})


def test_servers_keep_their_ids_when_a_remote_one_leaves():
    cabling = Cabling(WITH_REMOTE, {12: "ids1"})
    before = cabling.fit(parse_policy(POLICY + LISTED), {})
    after = cabling.fit(parse_policy(POLICY, ids=before.ids), before.ids)
    assert after.servers == before.servers[1:]


def test_a_broken_file_gives_way_to_the_latest_revision(monkeypatch, tmp_path):
    monkeypatch.setenv("FANWALL_STATE_DIR", str(tmp_path))
    file = tmp_path / "policy.yaml"
    file.write_text("interfaces: 3\n")
    with pytest.raises(FanwallError, match=r"policy\.yaml:1"):
        layout.starting_policy(file)
    Store(tmp_path).add_revision(Revision(1, 0, "start", file, POLICY, {}))
    assert layout.starting_policy(file).devices == {1: "eth1"}
    file.write_text(POLICY.replace("eth1", "eth7"))
    assert layout.starting_policy(file).devices == {1: "eth7"}
