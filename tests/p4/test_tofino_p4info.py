"""What the controller writes, against the P4Info that the Tofino compiler made."""

import asyncio
from contextlib import closing, suppress

import pytest
from finsy.proto import p4i, p4r
from scapy.layers.inet import ICMP, UDP

from fanwall.p4c.device_config import P4INFO
from fanwall.p4c.tofino import CHIPS
from fanwall.policy import make_plan, parse_policy
from fanwall.policy.fit import table_overflows
from fanwall.program.pipeline import GENERATED, Pipeline
from fanwall_controller.p4runtime.endpoint import Endpoint
from fanwall_controller.p4runtime.replication import write_groups
from fanwall_controller.p4runtime.switch import Switch
from fanwall_lab.firewall import LAB_RULES, Settings
from fanwall_lab.rig import rig
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, MASQUERADE, S6, C, Harness, N, S, Talk, ip, policy, tcp
from tests.policy.large_policies import large_policy

STANDARD = Pipeline.load()
POLICY = policy(
    f'{{source: ["{C6}", {C}], destination: ["{S6}", {S}], source_port: 1, action: deny}}',
    "{service: udp/9, action: inspect}",
    "{service: [tcp/8080, tftp], action: allow}",
    nat=(
        f'{{destination: {N}, service: tcp/80, forward_to: "10.0.20.2:8080"}}',
        "{one_to_one: {inside: 10.0.20.3, outside: 192.0.2.3}}",
        MASQUERADE,
    ),
    more="zones: {inside: {new_sessions_per_source: 10}, lab: {new_sessions: 20},"
    " outside: {new_sessions: 20}}",
).replace("inspection:", "inspection:\n  on_failure: pass")
for network in ("10.9.0.0/16", "fd00::/8"):
    POLICY = POLICY.replace("routes:", f'routes:\n  - {{to: "{network}", blackhole: true}}')
CAPTURE = {"captures", "capture_limit", "captured"}  # only the v1model program has these


@pytest.fixture(params=CHIPS)
def tofino(request):
    return Pipeline.from_files(GENERATED / request.param / P4INFO, b"")


def last_name(described):
    return described.preamble.name.rpartition(".")[2]


def writable_tables(pipeline):
    """Each table's keys, and the parameters of each action that an entry may have."""
    actions = {action.preamble.id: action for action in pipeline.p4info.actions}
    return {
        name: (
            {key.name: (key.match_type, key.bitwidth) for key in table.match_fields},
            {
                last_name(actions[ref.id]): {p.name: p.bitwidth for p in actions[ref.id].params}
                for ref in table.action_refs
                if ref.scope != p4i.ActionRef.DEFAULT_ONLY
            },
        )
        for name, table in pipeline.tables.items()
        if not table.is_const_table and name not in CAPTURE
    }


def kinds_of_entry(pipeline):
    return {
        (table, action)
        for table, (_, actions) in writable_tables(pipeline).items()
        for action in actions
        if action != "NoAction"
    }


class Watching(Exception):
    pass


def read_entries(running):
    """Reads beside the controller, without becoming primary."""

    def watch():
        raise Watching

    async def read():
        switch = Switch(Endpoint(running.firewall.switch.address), STANDARD)
        with suppress(Watching):
            await switch.become_primary(watch)
        entries = await switch.read_tables(writable_tables(STANDARD))
        await switch.close()
        return entries

    with running.firewall.namespace.entered():
        return asyncio.run(read())


def use_every_feature(wall):
    for client, site in ((C, S), (C6, S6)):
        wall.send("lan", ip(client, site, **{"nh" if ":" in site else "proto": 47}) / b"tunnel")
        wall.send("lan", ip(client, site) / UDP(sport=5000, dport=69) / b"\0\1file\0octet\0")
    wall.send("wan", ip(S, N) / tcp("S", sport=5000, dport=80))  # its replies are pinned to wan
    wall.send("lan", ip("10.0.0.3", S) / ICMP(id=7))
    for client, site in (("10.0.0.66", S), ("2001:db8:1::66", S6)):
        wall.send("lan", *(Talk(wall, client, site, 9).from_client(UDP()) for _ in range(30)))
    for crowd, site in (("10.0.20.", C), ("2001:db8:3::", C6)):  # two floods
        for host in range(10, 60):
            wall.send(
                "narrow" if ":" in site else "twenty", ip(f"{crowd}{host}", site) / UDP(dport=9)
            )
    wall.send("lan", Talk(wall, "10.0.0.4").from_client(UDP()), ip(C, "10.0.20.2") / ICMP())


@pytest.fixture(scope="module")
def written(switch_kind, tmp_path_factory):
    """Entries of every kind, as a real controller left them in a switch."""
    directory = tmp_path_factory.mktemp("entries")
    (directory / "policy.yaml").write_text(POLICY)
    settings = Settings(
        policy_file=directory / "policy.yaml",
        switch=switch_kind,
        profile="standard",
        signatures=LAB_RULES,
    )
    with rig(settings, directory) as running, closing(Harness(running)) as wall:
        wall.call("block_add", v4=[(0xCB007163, 0xCB007163)], v6=[(1 << 125, 1 << 125)])
        wall.call("block_add", v4=[(0, 0xFFFFFF)], v6=[(0, (1 << 120) - 1)])  # link-only addresses
        entries = set(read_entries(running))
        running.firewall.stop_server("ids1")  # a dead server has entries of other kinds

        def missing():
            return kinds_of_entry(STANDARD) - {(entry.table, entry.action) for entry in entries}

        def complete():
            use_every_feature(wall)
            wall.call("sync")
            entries.update(read_entries(running))
            return not missing()

        try:
            wait_until(complete, 30, "entries of every kind")
        finally:
            assert missing() == set()
    return entries


def test_every_kind_of_entry_is_valid_on_tofino(written, tofino):
    tables = writable_tables(tofino)
    for entry in written:
        keys, actions = tables[entry.table]
        given = dict(entry.match)
        for name, (kind, width) in keys.items():
            match = given.pop(name, None)
            assert isinstance(match, int) == (kind == p4i.MatchField.EXACT), entry
            value = match[0] if isinstance(match, tuple) else match or 0
            assert value < 1 << width, entry
        assert given == {}, entry
        assert bool(entry.priority) == any(
            kind == p4i.MatchField.TERNARY for kind, _ in keys.values()
        )
        assert dict(entry.params).keys() == actions[entry.action].keys(), entry
        assert all(value < 1 << actions[entry.action][name] for name, value in entry.params), entry
        assert tofino.decode(tofino.encode(entry)) == entry


def test_tables_are_the_same_on_tofino(tofino):
    slot_bits = writable_tables(tofino)["egress_sessions"][0]["slot"][1]
    assert tofino.size("egress_sessions") <= 2 << slot_bits
    wanted = writable_tables(STANDARD)
    for keys, actions in wanted.values():
        if "slot" in keys:
            keys["slot"] = (p4i.MatchField.EXACT, slot_bits)
        for params in actions.values():
            if "slot" in params:
                params["slot"] = slot_bits
    assert writable_tables(tofino) == wanted, "run `make tofino`"


def test_no_counter_or_meter_vanishes_on_tofino(tofino):
    def resources(pipeline):
        info = pipeline.p4info
        shared = (x for x in (*info.counters, *info.meters) if last_name(x) not in CAPTURE)
        indexed = {last_name(x): (x.spec.unit, x.size) for x in shared}
        return indexed, {last_name(counter): counter.spec.unit for counter in info.direct_counters}

    assert resources(tofino) == resources(STANDARD)


def test_tofino_holds_its_sessions_beside_2502_rules(tofino, request):
    sessions = {"tofino1": 32768, "tofino2": 65536}[request.node.callspec.params["tofino"]]
    assert tofino.size("sessions4") == tofino.size("egress_sessions") >= 2 * sessions
    large = parse_policy(large_policy())
    assert len(large.rules) == 2502
    assert table_overflows(large, make_plan(large), tofino) == []


def test_tofino_gets_multicast_groups_and_no_clone_session(tofino):
    class Recorder:
        pipeline = tofino

        def __init__(self):
            self.entities = []

        async def read(self, entities):
            self.entities += entities
            yield []

        async def write(self, updates):
            request = p4r.WriteRequest.FromString(b"".join(updates))
            self.entities += [update.entity for update in request.updates]

    switch = Recorder()
    asyncio.run(write_groups(switch, parse_policy(POLICY).servers, 320))
    kinds = [
        entity.packet_replication_engine_entry.WhichOneof("type") for entity in switch.entities
    ]
    assert kinds == ["multicast_group_entry"] * 3  # the read, the controller, and one server
