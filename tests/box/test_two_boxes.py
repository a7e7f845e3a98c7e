"""Two boxes as a pair, set up as docs/one-box.md says. The tests share them, and run in order."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fanwall_lab.namespaces import add_veth
from fanwall_lab.waiting import wait_until
from tests.box.machine import Machine, ip
from tests.box.test_page import LAN, WAN, WEBSITE, carry, connection, follow

pytestmark = [pytest.mark.not_quick, pytest.mark.long]

ADDRESSES = ("192.168.9.1", "192.168.9.2")


def join(first, second, number):
    """Puts both machines' NICs of that number on one segment, whose host is the first's."""
    add_veth(first.far[number], "across", second.far[number], "across")
    for far in (first.far[number], second.far[number]):
        ip(far, "link add name br0 up type bridge")
        ip(far, "link set eth0 master br0; link set across master br0")


def pair_state(machine):
    return machine.status().get("pair") or {}


def settled(boxes):
    """The active box and the standby, once that has caught up."""

    def in_order():
        roles = {pair_state(box).get("role"): box for box in boxes}
        if roles.keys() == {"active", "standby"} and pair_state(roles["active"])["caught_up"]:
            return roles["active"], roles["standby"]
        return None

    return wait_until(in_order, 60, "the pair to settle")


def wait_copied(standby, ends):
    port = f":{ends[0].getsockname()[1]} "
    wait_until(lambda: port in standby.sh("fanwall sessions"), what="the session's copy")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        Machine(tmp_path_factory.mktemp("a")) as first,
        Machine(tmp_path_factory.mktemp("b")) as second,
    ):
        boxes, wan, lan = (first, second), first.far[WAN], first.far[LAN]
        for number in range(3):
            join(first, second, number)
        ip(wan, f"address add 198.51.100.2/24 dev br0; address add {WEBSITE[4]} dev lo")
        ip(lan, "address add 10.0.1.2/24 dev br0; route add default via 10.0.1.1")
        for box, address in zip(boxes, ADDRESSES, strict=True):
            ip(box.box, f"address add {address}/24 dev eth0")
        follow(first, "Write the policy")
        follow(first, "A second box")
        shutil.copytree(first.policy.parent, second.policy.parent, ignore=lambda *_: ["pair.pem"])
        assert "pair.pem is missing" in second.refusal()
        shutil.copy(first.policy.with_name("pair.pem"), second.policy.parent)
        for box in boxes:  # at once, as when the power comes back
            box.up = box.start()
        for box in boxes:
            box.up.wait_for_output("the firewall is up", 180)
        yield SimpleNamespace(boxes=boxes, far=first.far)


def test_boxes_that_start_together_agree_on_one_active(site):
    active, standby = settled(site.boxes)
    with connection(site) as ends:
        carry(ends)
        assert ends[1].getpeername()[0] == "198.51.100.1"
    for box in (active, standby):
        assert box.status()["problems"] == []


def test_a_connection_outlives_a_killed_box_which_then_stands_by(site):
    active, standby = settled(site.boxes)
    with connection(site) as ends:
        carry(ends)
        wait_copied(standby, ends)
        active.stop(signal.SIGKILL)
        carry(ends)
        active.bring_up()
        assert settled(site.boxes) == (standby, active)
        carry(ends)


def test_a_box_that_is_stopped_hands_over_first(site):
    active, standby = settled(site.boxes)
    with connection(site) as ends, ThreadPoolExecutor() as threads:
        carried = threads.submit(carry, ends, 20_000_000)
        active.stop()
        carried.result()
        assert "handed over" in active.up.output()
        active.bring_up()
        assert settled(site.boxes) == (standby, active)
        carry(ends)


def test_a_commit_outlives_a_restart_of_both_though_one_file_is_stale(site):
    active, standby = settled(site.boxes)
    active.policy.write_text(active.policy.read_text().replace("name: out,", "name: browse,"))
    active.systemctl("reload fanwall-up")
    revision = active.status()["revision"]
    wait_until(lambda: standby.status()["revision"] == revision, what="the commit's copy")
    for box in (standby, active):
        box.stop()
    standby.bring_up()
    active.bring_up()
    assert settled(site.boxes) == (standby, active)
    with connection(site) as ends:
        carry(ends, 1000)
        assert "browse" in standby.sh("fanwall sessions")
    assert [box.status()["revision"] for box in site.boxes] == [revision, revision]
