"""The switch, `explain` and Linux nftables agree on random policies."""

import itertools
import re
from collections import Counter
from ipaddress import ip_address

import pytest
import yaml
from scapy.layers.inet6 import ICMPv6ND_NA, ICMPv6ND_NS, ICMPv6NDOptDstLLAddr, IPv6
from scapy.layers.l2 import ARP, Ether

from fanwall.headers import Reason
from fanwall.policy import PolicyError, make_plan, parse_policy
from fanwall.policy.explain import explain, parse_flow
from fanwall.policy.lint import warnings
from fanwall.program.pipeline import Pipeline
from fanwall_lab.firewall import Settings
from fanwall_lab.rig import rig
from fanwall_lab.waiting import wait_until
from tests.policy import nftables
from tests.policy.random_policies import RandomPolicy, frame
from tests.policy.switch_model import PlannedSwitch

FLOWS = 500
BATCH = 32
NOW = 2_000_000_000
NEIGHBOUR = "02:bb:00:00:00:01"


def seeds(by_default, in_all):
    long = pytest.mark.long
    return [pytest.param(seed, marks=[long] * (seed >= by_default)) for seed in range(in_all)]


def valid_policy(seed):
    """A random policy, less the lines that the loader refuses as matching nothing or unsafe."""
    for attempt in itertools.count():
        made = RandomPolicy(f"{seed}.{attempt}")
        for _ in range(3):
            text = yaml.dump(made.policy, Dumper=yaml.CSafeDumper, sort_keys=False)
            try:
                return made, text, parse_policy(text)
            except PolicyError as error:
                if not remove_refused(made.policy, text, error):
                    break
    raise AssertionError


def remove_refused(policy, text, error):
    expected = (
        "matches nothing",
        "no IP version",
        "needs a TCP or UDP",
        "skip the NAT",
        "only IPv4",
        "no route leads",
    )
    assert all(any(words in each.cause for words in expected) for each in error.problems), error
    lines = {problem.line - 1 for problem in error.problems}
    removed = False
    for key, section in yaml.compose(text, yaml.CSafeLoader).value:
        if key.value in ("rules", "nat"):
            for place, item in reversed(list(enumerate(section.value))):
                if lines & set(range(item.start_mark.line, item.end_mark.line)):
                    del policy[key.value][place]
                    removed = True
    return removed


def explained(policy, probe):
    """As `fanwall explain --json` has it, from the same words."""
    has_ports = probe.protocol in (6, 17)
    if probe.protocol in (1, 58):
        protocol = f"icmp/{probe.destination_port}"
    else:
        protocol = f"proto/{probe.protocol}"
    source = f"[{probe.source}]:{probe.source_port}"
    destination = f"[{probe.destination}]:{probe.destination_port * has_ports}"
    flow = parse_flow(protocol, source, destination)
    return explain(policy, policy.interfaces[probe.interface], flow, NOW).as_json()


def addresses_in(texts):
    ends = [[int(ip_address(end)) for end in text.split("-")] for text in texts]
    return {ip_address(number) for run in ends for number in range(run[0], run[-1] + 1)}


def assert_same_as_linux(probe, ours, linux, made):
    rules = {rule["name"]: rule for rule in made.policy["rules"]}
    if ours["reason"] == "closed":
        assert linux.rule == "default" or rules[linux.rule]["action"] in ("deny", "reject"), probe
    elif linux.rule is None:
        assert ours["action"] == "deny" and ours["reason"] in ("no_route", "blackhole"), probe
    elif linux.rule in ("spoofed", "default"):
        assert (ours["action"], ours["reason"]) == ("deny", linux.rule), probe
    elif ours["reason"] == "nat_protocol":
        assert rules[linux.rule]["action"] in ("allow", "inspect"), probe
    else:
        assert ours["rule"] == linux.rule, probe
    forwards = ours["action"] in ("allow", "inspect") and ours["out_interface"] is not None
    assert forwards == (linux.forwarded is not None), probe
    if forwards:
        uplink = uplink_by_via(made, rules[linux.rule], ours, linux.forwarded)
        assert ours["out_interface"] == uplink, probe
        if uplink == linux.forwarded.interface:
            assert_translated_as_explained(probe, ours, linux.forwarded)


def uplink_by_via(made, rule, ours, seen):
    """Linux knows nothing of `via`, and so gives the best route."""
    interfaces = made.policy["interfaces"]
    ways = set(made.ways_to(seen.destination)) if (ours["route"] or {}).get("via") else ()
    zone = interfaces[seen.interface]["zone"]
    usable = (n for n in rule.get("via", ()) if n in ways and interfaces[n]["zone"] == zone)
    return next(usable, seen.interface)


def assert_translated_as_explained(probe, ours, seen):
    port = probe.destination_port if probe.protocol in (6, 17) else None
    target = ours["destination_nat"] or {"address": str(probe.destination), "port": port}
    expected = ours["out_interface"], target["address"], target["port"]
    assert (seen.interface, str(seen.destination), seen.destination_port) == expected, probe
    sources = (
        addresses_in(ours["source_nat"]["addresses"]) if ours["source_nat"] else {probe.source}
    )
    assert seen.source in sources, probe


def reasons_at_stack(rule, ours):
    """The controller must see what is permitted, answered or logged. It judges a denial again."""
    if ours["reason"] == "default":
        return {Reason.POLICY}
    if ours["reason"] == "spoofed" or (ours["action"] == "deny" and rule and not rule.get("log")):
        return {Reason.NEW_LOCAL, Reason.POLICY}
    return {Reason.NEW_LOCAL}


def reason_in_switch(policy, rule, probe, ours):
    if rule is None:
        return Reason.SPOOFED if ours["reason"] == "spoofed" else Reason.POLICY
    if rule["action"] == "reject" or (rule["action"] == "deny" and rule.get("log")):
        return Reason.REPORT
    if rule["action"] == "deny":
        return Reason.POLICY
    if not rule.get("stateless"):
        return Reason.NEW_SESSION
    if policy.interfaces[probe.interface].wire_to:
        return Reason.STATELESS
    return Reason.UNRESOLVED if ours["out_interface"] else Reason.NO_ROUTE


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline.load("large")


@pytest.mark.parametrize("seed", seeds(16, 200))
def test_tables_and_explain_agree_with_nftables(seed, pipeline):
    made, _, policy = valid_policy(seed)
    probes = made.probes(FLOWS)
    generation = seed % 2
    plan = make_plan(policy, generation, NOW)
    bystander = make_plan(valid_policy(seed + 1)[2], 1 - generation, NOW)
    switch = PlannedSwitch(pipeline, plan.entries + bystander.policy_entries)
    rules = {rule["name"]: rule for rule in made.policy["rules"]}
    matched = Counter()

    for probe, linux in zip(probes, nftables.outcomes(made.policy, probes), strict=True):
        ours = explained(policy, probe)
        assert_same_as_linux(probe, ours, linux, made)
        matched[linux.rule] += ours["reason"] != "closed"
        interface, rule = policy.interfaces[probe.interface], rules.get(linux.rule)
        sent = frame(probe, interface.mac.to_bytes(6))
        if ours["to_self"]:
            assert switch.counts(interface, sent, reasons_at_stack(rule, ours)), probe
        elif linux.rule is not None:
            reason = reason_in_switch(policy, rule, probe, ours)
            assert switch.counts(interface, sent, {reason}, plan.counters.get(linux.rule)), probe
        elif ours["reason"] == "blackhole" and not ours["destination_nat"]:
            drops = {Reason.BLACKHOLE, Reason.POLICY, Reason.REPORT}
            assert switch.counts(interface, sent, drops), probe

    verdicts = re.compile("is shadowed|never matches|opens nothing")
    idle_lines = {each.line for each in warnings(policy, NOW) if verdicts.search(each.cause)}
    idle = [rule.name for rule in policy.rules if rule.line in idle_lines]
    assert not [name for name in idle if matched[name]], "check called a live rule idle"


def unrelated(probes, outcomes):
    """Probes of which none can be taken for part of another's session, or clash with it."""
    taken = set()
    for probe, linux in zip(probes, outcomes, strict=True):
        ends = {(probe.source, probe.source_port), (probe.destination, probe.destination_port)}
        if seen := linux.forwarded:
            ends.add((seen.destination, seen.destination_port or 0))
        if probe.protocol in (6, 17):
            keys = {(probe.protocol, probe.source, probe.source_port)}
            clashes = {(probe.protocol, *end) for end in ends}
        else:
            keys = clashes = {(probe.protocol, address) for address, _ in ends}
        if not clashes & taken:
            taken |= keys if seen else set()
            yield probe, linux


def answer_neighbour(raw, data):
    """Plays every host on a cable."""
    if data[12:14] == b"\x08\x06" and (ask := Ether(data))[ARP].op == 1:
        arp = ARP(op=2, hwsrc=NEIGHBOUR, psrc=ask.pdst, hwdst=ask.hwsrc, pdst=ask.psrc)
        if ask.pdst != ask.psrc:
            raw.send(bytes(Ether(src=NEIGHBOUR, dst=ask.src) / arp))
    elif data[12:14] == b"\x86\xdd" and data[20] == 58 and data[54] == 135:
        ask = Ether(data)
        target = ask[ICMPv6ND_NS].tgt
        advert = ICMPv6ND_NA(tgt=target, S=1) / ICMPv6NDOptDstLLAddr(lladdr=NEIGHBOUR)
        ipv6 = IPv6(src=target, dst=ask[IPv6].src)
        raw.send(bytes(Ether(src=NEIGHBOUR, dst=ask.src) / ipv6 / advert))


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_running_firewall_forwards_what_nftables_does(seed, switch_kind, tmp_path):
    made, text, policy = valid_policy(seed)
    probes = made.probes(FLOWS)
    cases = list(unrelated(probes, nftables.outcomes(made.policy, probes)))
    path = tmp_path / "policy.yaml"
    path.write_text(text)
    seen = {}

    with rig(Settings(policy_file=path, switch=switch_kind), tmp_path) as running:
        sockets = {name: running.interface(name) for name in policy.interfaces}

        def has_passed(probe):
            return probe.number in nftables.collect(sockets, seen, answer_neighbour)

        def send(probe):
            mac = policy.interfaces[probe.interface].mac.to_bytes(6)
            sockets[probe.interface].send(frame(probe, mac))

        def counted():
            return sum(running.firewall.status()["packets"].values())

        # Denied probes go first, so that any which got through has arrived by the end.
        # They go in batches, since one that a slow switch lost would prove nothing.
        denied = [probe for probe, linux in cases if not linux.forwarded]
        for start in range(0, len(denied), BATCH):
            batch = denied[start : start + BATCH]
            total = counted() + len(batch)
            for probe in batch:
                send(probe)
            wait_until(lambda total=total: counted() >= total, 60, "the switch to count probes")
        for probe, linux in cases:
            if linux.forwarded:
                send(probe)
                wait_until(lambda probe=probe: has_passed(probe), 60, str(probe))
        nftables.collect(sockets, seen, answer_neighbour)

    assert seen.keys() == {probe.number for probe, linux in cases if linux.forwarded}
    for probe, _ in cases:
        if probe.number in seen:
            assert_translated_as_explained(probe, explained(policy, probe), seen[probe.number])
