"""The embedded switch holds a policy at each limit that the reference states."""

from ipaddress import IPv4Address, IPv6Address

import pytest

from fanwall.policy.check import check, tables_of
from fanwall.policy.fit import room_in
from fanwall.policy.load_nat import MAX_NAT_RULES
from fanwall.policy.load_network import MAX_INTERFACES, MAX_ZONES
from fanwall.policy.load_routes import MAX_ROUTES
from fanwall.policy.load_rules import MAX_RULES
from fanwall.policy.plan_network import MAX_GATEWAYS
from tests.policy.sample import ROUTES, SITE
from tests.support.shared import ROOT


def section(name, lines):
    return f"{name}:\n" + "".join(f"  {line}\n" for line in lines)


def routes4(count, routers=1):
    first, router = IPv4Address("11.0.0.0"), IPv4Address("100.64.0.2")
    lines = (f"- {{to: {first + 256 * n}/24, via: {router + n % routers}}}" for n in range(count))
    return SITE.replace("198.51.100.1/24", "100.64.0.1/16") + section("routes", lines)


def routes6(count):
    first = IPv6Address("2a00::")
    lines = (f'- {{to: "{first + (n << 80)}/48", via: "2001:db8:f::2"}}' for n in range(count))
    return SITE + section("routes", lines)


def interfaces():
    lines = (
        f"if{n}: {{port: {n}, zone: z{n % MAX_ZONES}, addresses: 10.0.{n}.1/24, mtu: {1280 + n}}}"
        for n in range(MAX_INTERFACES)
    )
    return section("interfaces", lines)


def forwards():
    lines = (
        f'- {{destination: 198.51.100.1, service: tcp/{10000 + n}, forward_to: "10.0.2.2:{1 + n}"}}'
        for n in range(MAX_NAT_RULES)
    )
    return SITE + ROUTES + section("nat", lines) + "rules: [{action: allow}]\n"


def rules():
    lines = (f"- {{service: tcp/{1 + n}, action: allow}}" for n in range(MAX_RULES))
    return SITE + ROUTES + section("rules", lines)


def errors(tmp_path, text, profile):
    (tmp_path / "p.yaml").write_text(text)
    return [problem.cause for problem in check(tmp_path / "p.yaml", profile).errors]


@pytest.mark.parametrize(
    "make",
    [
        interfaces,
        pytest.param(lambda: routes4(10_000, MAX_GATEWAYS), id="routers"),
        pytest.param(forwards, marks=pytest.mark.long),
        pytest.param(rules, marks=pytest.mark.long),
        pytest.param(lambda: routes4(MAX_ROUTES), id="routes4", marks=pytest.mark.long),
        pytest.param(lambda: routes6(MAX_ROUTES), id="routes6", marks=pytest.mark.long),
    ],
)
def test_the_large_profile_holds(tmp_path, make):
    assert errors(tmp_path, make(), "large") == []


def test_a_tofino_refuses_too_many_routes_and_says_how_many_fit(tmp_path):
    (cause,) = errors(tmp_path, routes4(2048), "tofino1")
    assert "table routes4 needs 2,061 entries and has room for 2,048" in cause


def stated_rooms():
    """The reference's table of what each switch holds, as cells by the switch's table."""
    text = (ROOT / "docs/policy.md").read_text().split("### What each switch holds")[1]
    rows = [line.split("|")[2:-1] for line in text.splitlines() if line.startswith("|")][2:]
    return {
        table.strip(" `"): [int(cell.replace(",", "")) for cell in cells] for table, *cells in rows
    }


@pytest.mark.parametrize(
    ("column", "profile"), [(0, "standard"), (1, "large"), (2, "tofino1"), (2, "tofino2")]
)
def test_the_reference_gives_each_switchs_real_room(column, profile):
    stated, pipeline = stated_rooms(), tables_of(profile)
    assert {"routes4", "routes6", "forwards", "rules", "interfaces"} <= stated.keys()
    assert {table: cells[column] for table, cells in stated.items()} == {
        table: room_in(pipeline, table) for table in stated
    }
