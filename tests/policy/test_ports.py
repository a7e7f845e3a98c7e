import re
from types import SimpleNamespace

import pytest

from fanwall.policy import PolicyError
from fanwall.policy.port_config import for_stratum, for_switchd, port_conflicts
from tests.policy.sample import errors, site

BOX = """\
ports:
  1/0: {device_port: 132, speed: 100G, fec: RS}
  2/0: {device_port: 140, speed: 10g, autoneg: false}
  2/1: {device_port: 141, speed: 10G, fec: fc}
  9/0: {device_port: 60, speed: 40G}
interfaces:
  wan: {port: 1/0, zone: outside, addresses: 198.51.100.1/24, mtu: 9000}
  lan: {port: 2/0, zone: inside, addresses: 10.0.1.1/24}
inspection:
  servers:
    ids1: {port: 2/1}
"""


def test_front_panel_names_stand_for_device_ports():
    assert site(BOX).port_mtus == {132: 9000, 140: 1500, 141: 9064}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("port: 2/0", "port: 3/0", r':8: unknown port "3/0"; give its device_port'),
        ("100G", "100", r":2: unknown speed .*100G"),
        ("fec: RS", "fec: fc", r":2: 100G has no fec fc; use none or rs"),
        ("60", "140", r":5: device port 140 is already 2/0"),
        ("9/0", "9", r":5: bad port name"),
        ("port: 2/1", "port: 132", r':11: port 132 is taken by "wan"'),
    ],
)
def test_mistake_is_named_once(old, new, message):
    (error,) = errors(BOX.replace(old, new))
    assert re.search(message, error)


def test_every_port_must_share_the_cpu_ports_pipe():
    assert port_conflicts(site(BOX), 192, has_pipes=True) == []
    split = site(BOX.replace("port: 2/1", "port: 9/0"))
    (problem,) = port_conflicts(split, 192, has_pipes=True)
    assert str(problem).startswith('site.yaml:11: "ids1" is on port 60 (9/0) in pipe 0')
    assert len(port_conflicts(site(BOX), 320, has_pipes=True)) == 3
    assert port_conflicts(split, 510, has_pipes=False) == []
    assert "CPU port" in port_conflicts(split, 60, has_pipes=False)[0].cause


def test_stratum_gets_the_ports_in_use_with_channels_from_one():
    config = for_stratum(site(BOX), "tofino2", 7)
    assert "PLT_GENERIC_BAREFOOT_TOFINO2" in config
    pattern = r"node: 7 slot: 1 port: (\d+) channel: (\d).*?mtu: (\d+).*?FEC_MODE_(\w+)"
    assert re.findall(pattern, config, re.DOTALL) == [
        ("1", "0", "9022", "ON"),
        ("2", "1", "1522", "OFF"),
        ("2", "2", "9086", "ON"),
    ]


@pytest.mark.parametrize(("old", "new"), [("100G", "400G"), ("10G, fec", "25G, fec")])
def test_what_stratum_cannot_set_up_is_refused(old, new):
    with pytest.raises(PolicyError, match=r"site\.yaml:\d: Stratum"):
        for_stratum(site(BOX.replace(old, new)), "tofino1", 1)


def test_a_port_with_no_place_on_the_panel_is_refused():
    with pytest.raises(PolicyError, match='port 150 of "lan" has no place'):
        for_switchd(site(BOX.replace("port: 2/0", "port: 150")))


def run_switchd_script(board, added):
    def look_up(**key):
        return SimpleNamespace(data={b"$DEV_PORT": board[key["CONN_ID"], key["CHNL_ID"]]})

    tables = SimpleNamespace(
        port_hdl_info=SimpleNamespace(get=look_up),
        port=SimpleNamespace(add=lambda **fields: added.append(fields)),
    )
    exec(for_switchd(site(BOX)), {"bfrt": SimpleNamespace(port=tables)})


def test_switchd_script_adds_ports_only_on_the_declared_board():
    board, added = {(1, 0): 132, (2, 0): 140, (2, 1): 141}, []
    with pytest.raises(AssertionError, match="2/1 is device port 9;"):
        run_switchd_script(board | {(2, 1): 9}, added)
    assert added == []
    run_switchd_script(board, added)
    assert [(each["DEV_PORT"], each["SPEED"], each["FEC"], each["RX_MTU"]) for each in added] == [
        (132, "BF_SPEED_100G", "BF_FEC_TYP_REED_SOLOMON", 9022),
        (140, "BF_SPEED_10G", "BF_FEC_TYP_NONE", 1522),
        (141, "BF_SPEED_10G", "BF_FEC_TYP_FIRECODE", 9086),
    ]
