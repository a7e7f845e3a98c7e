"""Real FTP and TFTP programs, where no rule but the service's own permits anything."""

import os
import sys

import pyftpdlib
import pytest

from fanwall.errors import FanwallError
from fanwall_lab.waiting import wait_until
from tests.support.labs import DROP_SID, DROPPED, alerts, lab_for
from tests.system.test_real_traffic import serve

POLICY = """
interfaces:
  wan: {port: 1, zone: outside, addresses: [198.51.100.1/24, "2001:db8:f::1/64"]}
  lan: {port: 2, zone: inside, addresses: [10.0.1.1/24, "2001:db8:1::1/64"]}
  dmz: {port: 3, zone: dmz, addresses: [10.0.2.1/24, "2001:db8:2::1/64"]}
profiles:
  files: {applications: [ftp, tftp], block_domains: games.example}
rules:
  - {from: inside, to: outside, service: [ftp, tftp], action: inspect, profile: files}
  - {name: publish, to: dmz, service: [ftp, tftp], action: inspect}
nat:
  - {to: outside, masquerade: true}
  - {destination: 198.51.100.1, service: [ftp, tftp], forward_to: 10.0.2.2}
inspection:
  servers: {ids1: {port: 11}}
"""
WAYS = {
    "masqueraded": ("lan", "198.51.100.2"),
    "published": ("wan", "198.51.100.1"),
    "ipv6": ("lan", "[2001:db8:f::2]"),
}
MODES = {
    "epsv": (),
    "pasv": ("--disable-epsv", "--no-ftp-skip-pasv-ip"),
    "eprt": ("--ftp-port", "-"),
    "port": ("--ftp-port", "-", "--disable-eprt"),
}
CONTENTS = os.urandom(100_000)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    (directory / "file").write_bytes(CONTENTS)
    (directory / "forbidden").write_bytes(DROPPED)
    return directory


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory, served):
    policy = tmp_path_factory.mktemp("ftp") / "policy.yaml"
    policy.write_text(POLICY)
    ftp = (sys.executable, "-m", pyftpdlib.__name__, "-i", "::", "-p", 21, "-w", "-d", served)
    tftp = ("dnsmasq", "--no-daemon", "--conf-file=", "--port=0", "--enable-tftp")
    with lab_for(policy, switch_kind, tmp_path_factory) as lab:
        for name in ("wan", "dmz"):
            serve(lab.hosts[name], 21, "env", *ftp)
            serve(lab.hosts[name], 69, *tftp, f"--tftp-root={served}")
        yield lab


def curl(lab, client, *words):
    return lab.hosts[client].run("curl", "-sSg", "--noproxy", "*", "-m20", *words)


@pytest.mark.parametrize(
    ("way", "mode"),
    [(way, mode) for way in WAYS for mode in MODES if way != "ipv6" or mode.startswith("e")],
)
def test_ftp_fetches_twice_and_stores_on_one_control_connection(lab, served, tmp_path, way, mode):
    client, server = WAYS[way]
    url, copies = f"ftp://{server}/", (tmp_path / "first", tmp_path / "second")
    fetches = (word for copy in copies for word in ("-o", copy, f"{url}file"))
    curl(
        lab,
        client,
        *MODES[mode],
        *fetches,
        "--next",
        "-gT",
        copies[1],
        *MODES[mode],
        f"{url}{way}{mode}",
    )
    assert copies[0].read_bytes() == (served / f"{way}{mode}").read_bytes() == CONTENTS


@pytest.mark.parametrize("mode", ["epsv", "port"])
def test_a_listing_counts_as_ftp_under_a_profile(lab, mode):
    assert "forbidden" in curl(lab, "lan", *MODES[mode], "ftp://198.51.100.2/")


@pytest.mark.parametrize("way", WAYS)
def test_tftp(lab, tmp_path, way):
    client, server = WAYS[way]
    curl(lab, client, "-o", tmp_path / "copy", f"tftp://{server}/file")
    assert (tmp_path / "copy").read_bytes() == CONTENTS


def test_a_data_connection_is_inspected(lab, tmp_path):
    with pytest.raises(FanwallError, match=r"curl: \(28\)"):
        curl(
            lab,
            "lan",
            "-m2",
            *MODES["port"],
            "-o",
            tmp_path / "copy",
            "ftp://198.51.100.2/forbidden",
        )
    wait_until(lambda: alerts(lab, DROP_SID))
    assert not (tmp_path / "copy").exists()
