"""Address groups that name files and hosts."""

import random
from ipaddress import ip_address
from pathlib import Path

import pytest
import yaml
from scapy.layers.inet import IP, TCP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from fanwall.headers import Reason
from fanwall.policy import PolicyError, decide, make_plan, parse_policy
from fanwall.policy.block_list import parse_block
from fanwall.policy.check import check, tables_of
from fanwall.policy.decision import was_deferred
from fanwall.policy.explain import explain, find_ingress, parse_flow
from fanwall.policy.filling import fill, parse_group_file
from fanwall.policy.lint import warnings
from fanwall.policy.members import Host
from fanwall.policy.placement import describe_groups, restricting
from fanwall.policy.plan_rules import DENY, PERMIT, REPORT, STATELESS, verdict
from fanwall.policy.ranges import merge
from fanwall.program.pipeline import Pipeline
from tests.policy.sample import ROUTES, SITE, decision, errors, rule_for, site
from tests.policy.switch_model import PlannedSwitch

STANDARD, TOFINO = Pipeline.load("standard"), tables_of("tofino1")
OUT = "tcp 10.0.1.2:40000 {}:443"


def listed(*addresses):
    return parse_group_file("\n".join(addresses), Path("list"))


def scattered(count):
    return [str(ip_address(0x0B000000 + 2 * n)) for n in range(count)]


def contents_of(policy, **by_name):
    named = {each.name.split(".")[0]: each for each in policy.sources}
    return {named[name]: each for name, each in by_name.items() if name in named}


def filled(policy, pipeline=STANDARD, **by_name):
    return fill(policy, contents_of(policy, **by_name), pipeline)[0]


def test_groups_of_files_and_hosts_nest_and_negate():
    policy = site("""
        addresses:
          feed: {file: feed.txt}
          friends: [{host: Pal.Example.}, 192.0.2.9]
          bad: [feed, 192.0.2.128/25, not friends]
        rules: [{name: fine, destination: not bad, action: allow}]
    """)
    assert list(policy.sources) == [Path("feed.txt").absolute(), Host("pal.example")]
    policy = filled(policy, feed=listed("192.0.2.0/28"), pal=listed("192.0.2.1", "192.0.2.200"))
    passing = [n for n in (1, 2, 9, 16, 199, 200) if rule_for(policy, OUT.format(f"192.0.2.{n}"))]
    assert passing == [1, 9, 16, 200]


@pytest.mark.parametrize("contents", [{}, {"feed": listed()}])
def test_an_empty_group_matches_nothing_and_its_negation_everything(contents):
    policy = site("""
        addresses: {feed: {file: feed.txt}}
        rules: [{destination: feed, action: deny}, {name: b, destination: not feed, action: allow}]
    """)
    assert rule_for(filled(policy, **contents), OUT.format("192.0.2.7")) == "b"


def test_a_long_file_in_any_order_is_merged_whole():
    lines = [*scattered(45_000), "11.0.16.0/20", "11.1.0.0-11.1.255.255"]
    random.Random(1).shuffle(lines)
    assert listed(*lines).line() == merge(parse_block(line)[1] for line in lines)


def test_source_nat_follows_a_group():
    policy = site("""
        addresses: {peer: {host: peer.example}}
        rules: [{action: allow}]
        nat: [{destination: peer, masquerade: false}, {to: outside, masquerade: true}]
    """)
    assert warnings(policy) == []
    policy = filled(policy, peer=listed("192.0.2.7"))
    assert decision(policy, OUT.format("192.0.2.7")).path.source is None
    assert decision(policy, OUT.format("192.0.2.8")).path.source


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("addresses: {g: www.example.org}", '{host: "www.example.org"}'),
        ("addresses: {g: {host: '*.example.org'}}", "cannot be looked up"),
        ("addresses: {g: {host: 192.0.2.7}}", "is an address"),
        ("addresses: {g: {host: a b}}", "is not a host name"),
        ("addresses: {g: {host: a.example, resolver: dns.example}}", "dns.example"),
        ("addresses: {g: {file: a, keep: 1h}}", "keep goes with host"),
        ("addresses: {g: {flie: a}}", 'use "file"'),
        ("addresses: {g: {file: }}", "file is empty"),
        ("addresses: {g: [{file: a}, not any]}", "matches nothing"),
        ("addresses: {g: [{file: a}, g]}", "contains itself"),
        ("home_networks: g\naddresses: {g: {file: a}}", "takes no group of files or hosts"),
        ("nat: [{pool: g}]\naddresses: {g: {file: a}}", "takes no group of files or hosts"),
        (
            "nat: [{destination: g, forward_to: 10.0.2.2}]\naddresses: {g: {host: a.example}}",
            "takes no group of files or hosts",
        ),
        (
            "rules: [{from: inside, to: outside, action: allow, stateless: true}]\n"
            "addresses: {g: {file: a}}\n"
            "nat: [{destination: g, masquerade: false}, {to: outside, masquerade: true}]",
            "skip the NAT",
        ),
    ],
)
def test_a_mistake_is_named(text, cause):
    (error,) = errors(text)
    assert error.startswith("site.yaml:1: ") and cause in error


def test_groups_that_double_at_each_level_are_refused():
    levels = "".join(f"  g{n + 1}: [g{n}, not g{n}]\n" for n in range(30))
    assert "flatten them" in errors("addresses:\n  g0: {file: a}\n" + levels)[0]


def test_such_a_rule_shadows_nothing_but_can_be_shadowed():
    policy = site("""
        addresses: {feed: {file: feed.txt}}
        rules:
          - {source: feed, action: deny}
          - {name: wide, service: ssh, action: allow}
          - {name: narrow, service: ssh, source: not feed, action: allow}
    """)
    (warning,) = warnings(policy)
    assert '"narrow" is shadowed by "wide"' in warning.cause


def test_a_source_restricts_if_knowing_it_lets_less_pass():
    policy = site("""
        addresses: {a: {host: a.x}, b: {host: b.x}, c: {host: c.x}, d: {host: d.x}}
        rules: [{source: [a, not b], action: deny}, {source: [c, not d], action: allow}]
    """)
    assert set(map(str, restricting(policy))) == {"a.x", "d.x"}


def test_a_group_leaves_the_switch_when_it_outgrows_it():
    policy = site("""
        addresses: {small: {file: small}, feed: {file: feed}}
        rules: [{source: small, action: allow}, {source: feed, action: deny}]
    """)
    many6 = [f"2001:db8:9::{2 * n:x}" for n in range(600)]
    for feed, judge in [
        (scattered(900), "switch"),
        (scattered(4000), "controller"),
        (many6, "controller"),
    ]:
        groups = describe_groups(filled(policy, TOFINO, small=listed("::5"), feed=listed(*feed)))
        assert groups["feed"] == {"networks": len(feed), "judged_by": judge, "unknown": []}
        assert groups["small"]["judged_by"] == "switch"


def test_a_group_that_a_stateless_rule_depends_on_must_fit():
    text = """
        addresses: {feed: {file: feed}}
        rules:
          - {source: feed, service: %s, action: deny}
          - {name: time, service: ntp, action: allow, stateless: true}
    """
    assert filled(site(text % "udp"), TOFINO, feed=listed(*scattered(2500))).in_switch
    large = listed(*scattered(4000))
    assert not filled(site(text % "tcp"), TOFINO, feed=large).in_switch
    with pytest.raises(PolicyError, match=r':4: stateless rule "time" needs .*4,000 networks'):
        filled(site(text % "udp"), TOFINO, feed=large)


def test_check_reads_the_files_and_says_who_judges(tmp_path):
    path, feed = tmp_path / "site.yaml", tmp_path / "feed"
    path.write_text(
        "addresses: {feed: {file: feed}, unused: {file: absent}}\n"
        f"rules: [{{source: feed, action: deny}}, {{action: allow}}]{SITE}{ROUTES}"
    )
    assert "cannot read it" in check(path).errors[0].cause
    feed.write_text("\n".join(scattered(20_000)))
    report = check(path)
    assert (report.errors, report.warnings, report.profile) == ([], [], "standard")
    assert {name: each["judged_by"] for name, each in report.groups.items()} == {
        "feed": "controller"
    }


def test_explain_names_what_listed_an_address_and_what_it_did_not_know():
    policy = site("""
        addresses: {a: {host: a.x}, b: {host: b.x}, c: {host: c.x}, feed: {host: feed.x}}
        rules:
          - {destination: a, service: ssh, action: allow}
          - {destination: b, action: allow}
          - {destination: feed, action: deny}
          - {destination: c, action: allow}
    """)
    policy = filled(policy, feed=listed("192.0.2.7"))
    flow = parse_flow(*OUT.format("192.0.2.7").split())
    found = explain(policy, find_ingress(policy, None, flow), flow, 0)
    assert found.as_json()["unknown"] == ["b.x"]
    assert "listed:      192.0.2.7 is in feed.x" in found.as_lines()


HOSTS = {
    4: [f"{net}.{n}" for net in ("10.0.1", "10.0.2", "192.0.2") for n in range(2, 8)],
    6: [f"2001:db8:{net}::{n}" for net in (1, 9) for n in range(2, 6)],
}
EVERY_HOST = [*HOSTS[4], *HOSTS[6]]
COUNTED_AS = {
    DENY: {Reason.POLICY},
    PERMIT: {Reason.NEW_SESSION},
    REPORT: {Reason.REPORT},
    STATELESS: {Reason.STATELESS, Reason.UNRESOLVED},
}
BULK = scattered(2000)


def random_policy(rng):
    """A policy with files, what those hold, and the same policy with them written out."""
    files = {f"f{n}": rng.sample(EVERY_HOST, rng.choice((0, 6, 12, 18))) for n in range(4)}
    names = list(files)

    def members():
        picked = rng.sample([*names, *names, *rng.sample(EVERY_HOST, 2)], rng.randint(1, 3))
        return [rng.choice(("", "", "not ")) + each for each in picked]

    groups = {}
    for name in ("g0", "g1"):
        groups[name] = members()
        names.append(name)
    rules = []
    for _ in range(rng.randint(2, 6)):
        rule = {key: members() for key in ("source", "destination") if rng.random() < 0.6}
        rule |= {
            key: rng.choice(("inside", "outside")) for key in ("from", "to") if rng.random() < 0.2
        }
        rule["service"] = rng.choice(("tcp/22", "tcp/80", "tcp"))
        rule["action"] = rng.choice(("allow", "allow", "deny", "reject"))
        if rule["action"] == "allow" and rng.random() < 0.2:
            rule |= {"stateless": True, "service": "tcp/22"}
        rules.append(rule)

    def parsed(leaves):
        text = yaml.safe_dump({"addresses": leaves | groups, "rules": rules})
        return parse_policy(text + SITE + ROUTES)

    # Each gets addresses of its own that no probe has, since an empty list is an error.
    written = {
        name: [*each, f"12.0.0.{name[1]}", f"2001:db8:c::{name[1]}"] for name, each in files.items()
    }
    contents = {name: listed(*each, *rng.choice(([], BULK))) for name, each in files.items()}
    policy = parsed({name: {"file": name} for name in files})
    return fill(policy, contents_of(policy, **contents), TOFINO)[0], parsed(written)


@pytest.mark.parametrize("seed", range(12))
def test_switch_and_controller_together_decide_as_if_the_files_were_written_out(seed):
    rng = random.Random(seed)
    while True:
        try:
            policy, written = random_policy(rng)
            break
        except PolicyError:
            continue
    plan = make_plan(policy)
    switch = PlannedSwitch(STANDARD, plan.entries)
    for _ in range(120):
        version = rng.choice((4, 4, 6))
        (source, destination), port = rng.sample(HOSTS[version], 2), rng.choice((22, 80))
        ends = (f"[{each}]" if version == 6 else each for each in (source, destination))
        flow = parse_flow("tcp", f"{next(ends)}:4000", f"{next(ends)}:{port}")
        ingress = find_ingress(policy, None, flow)
        rule, action, path = decide(policy, ingress, flow, 0)
        expected = decide(written, ingress, flow, 0)
        assert (rule and rule.name, action) == (
            expected.rule and expected.rule.name,
            expected.action,
        )

        flags = "A" if rule and rule.stateless else "S"  # which only the switch could pass
        packet = (IP if version == 4 else IPv6)(src=source, dst=destination)
        mac = ingress.mac.to_bytes(6).hex(":")
        frame = (
            Ether(src="02:00:00:00:00:09", dst=mac)
            / packet
            / TCP(sport=4000, dport=port, flags=flags)
        )
        if was_deferred(policy, ingress, flow, path, 0):
            reasons, cell = {Reason.NEW_SESSION}, 2 * len(policy.rules) + 1
        else:
            reasons = COUNTED_AS[verdict(rule) if rule else DENY]
            cell = plan.counters[rule.name if rule else "default"]
        assert switch.counts(ingress, bytes(frame), reasons, cell), flow
