"""Tables, against a model that tries every entry."""

import random
from typing import NamedTuple

import pytest
from finsy.proto import p4r, rpc_code

from fanwall.program.entries import entry
from fanwall.program.pipeline import DELETE, INSERT, MODIFY, Pipeline
from fanwall_softswitch.pipeline import CompiledPipeline
from fanwall_softswitch.status import WriteFailed
from tests.softswitch.features import ACCUMULATE, OPS, WIDTHS, ask, probe, update
from tests.softswitch.firewall_load import FirewallLoad


class Rule(NamedTuple):
    masked: tuple[tuple[str, int, int], ...]  # field, value and mask
    odd: tuple[int, int] = (0, 2**13 - 1)
    priority: int = 0

    def matches(self, packet):
        return self.odd[0] <= packet["odd"] <= self.odd[1] and all(
            packet[name] & mask == value for name, value, mask in self.masked
        )

    def rank(self):
        return self.priority or sum(mask.bit_count() for _, _, mask in self.masked)


def clustered(chance, name):
    """Values share long prefixes, so that entries overlap."""
    width = WIDTHS[name]
    return chance.choice([0, 2**width // 3]) ^ chance.getrandbits(chance.randint(1, width))


def prefix(chance, name, length=None):
    width = WIDTHS[name]
    mask = 2**width - 2 ** (width - (chance.randint(0, width) if length is None else length))
    return name, clustered(chance, name) & mask, mask


def whole(chance, name):
    return prefix(chance, name, WIDTHS[name])


def ternary_rule(chance):
    mask = chance.getrandbits(32) & chance.getrandbits(32)
    masked = [
        prefix(chance, "a"),
        ("b", clustered(chance, "b") & mask, mask),
        whole(chance, "small"),
    ]
    odd = tuple(sorted(clustered(chance, "odd") for _ in range(2)))
    return Rule(
        tuple(each for each in masked if chance.random() < 0.8),
        odd if chance.random() < 0.5 else Rule(()).odd,
        chance.randrange(1, 2**31),
    )


MAKERS = {
    "exacts": lambda chance: Rule((whole(chance, "wide"), whole(chance, "odd"))),
    "prefixes": lambda chance: Rule((whole(chance, "small"), prefix(chance, "wide"))),
    "ternaries": ternary_rule,
}


def encode(program, table, rule, answer):
    match = {}
    for name, value, mask in rule.masked:
        if table == "ternaries":
            match |= {} if name == "small" else {name: (value, mask)}
        else:
            match[name] = (
                (value, mask.bit_count()) if (table, name) == ("prefixes", "wide") else value
            )
    message = program.encode(entry(table, match, "answer", rule.priority, value=answer))
    if table == "ternaries":
        if rule.odd != Rule(()).odd:
            low, high = (bound.to_bytes(2) for bound in rule.odd)
            message.match.add(field_id=3, range={"low": low, "high": high})
        for name, value, _ in rule.masked:
            if name == "small":
                message.match.add(field_id=4, optional={"value": bytes([value])})
    return message


def near(chance, rule):
    packet = {name: clustered(chance, name) for name in ("small", "wide", "odd", "a", "b")}
    packet["odd"] = min(max(chance.choice(rule.odd) + chance.randint(-1, 1), 0), 2**13 - 1)
    for name, value, mask in rule.masked:
        packet[name] = packet[name] & ~mask | value
    return packet


@pytest.mark.parametrize("table", MAKERS)
def test_lookups_follow_inserts_changes_and_deletes(program, switch, table):
    chance = random.Random(table)
    answers, seen, packets, hits = {}, [], [], 0
    for size in (3, 40, 600, 100, 900, 0, 20):
        updates = []
        while len(answers) != size:
            if len(answers) > size:
                kind, rule = DELETE, chance.choice(list(answers))
                answer = answers.pop(rule)
            else:
                rule = MAKERS[table](chance)
                kind = MODIFY if rule in answers else INSERT
                answer = answers[rule] = chance.randrange(1, 2**128)
                seen.append(rule)
            updates.append(update(kind, table_entry=encode(program, table, rule, answer)))
        switch.write(updates)

        # Some were asked before the change, so a remembered answer would show.
        packets = packets[-100:] + [near(chance, chance.choice(seen)) for _ in range(150)]
        for packet in packets:
            best = max((r for r in answers if r.matches(packet)), key=Rule.rank, default=None)
            assert ask(switch, OPS[table], **packet) == answers.get(best, 0)
            hits += best is not None
    assert hits > 300


@pytest.mark.parametrize("table", MAKERS)
def test_what_is_read_can_be_deleted_and_written_again(program, switch, table):
    chance = random.Random(table)
    rules = {MAKERS[table](chance) for _ in range(1500)}
    switch.write(update(table_entry=encode(program, table, rule, 7)) for rule in rules)
    everything = p4r.Entity(table_entry={"table_id": program.tables[table].preamble.id})
    found = list(switch.read(everything))
    assert len(found) == len(rules)

    switch.write(p4r.Update(type=DELETE, entity=each) for each in found)
    assert list(switch.read(everything)) == []
    switch.write(p4r.Update(type=INSERT, entity=each) for each in found)
    switch.write(update(DELETE, table_entry=encode(program, table, rule, 7)) for rule in rules)


def test_full_table_refuses_only_the_entries_that_do_not_fit(program, switch):
    entries = [entry("short_keys", {"small": n}, "answer", value=n + 1) for n in range(6)]
    with pytest.raises(WriteFailed, match="the table is full") as failure:
        switch.write(update(table_entry=program.encode(each)) for each in entries)
    assert {n: each.code for n, each in failure.value.failures.items()} == dict.fromkeys(
        (4, 5), rpc_code.UNKNOWN
    )
    assert [ask(switch, OPS["short_keys"], small=n) for n in range(6)] == [1, 2, 3, 4, 0, 0]


def fill(program, switch, entries):
    request = b"".join(program.update(INSERT, each) for each in entries)
    switch.write_request(p4r.WriteRequest.FromString(request))


def exact(n):
    return entry("exacts", {"wide": n * 0x10001, "odd": n % 8192}, "answer", value=n + 1)


def test_packets_that_wait_for_a_large_table_keep_their_order(program, switch):
    fill(program, switch, map(exact, range(5000)))
    frames, answers, total = [], [], 0
    for n in range(1, 500):
        if n % 3:
            frames.append(probe(OPS["exacts"], wide=n * 0x10001, odd=n))
            answers.append(n + 1)
        else:
            frames.append(probe(ACCUMULATE, wide=n))
            answers.append(total)
            total += n
    leaving = switch.process_all([(1, frame) for frame in frames])
    assert [int.from_bytes(frame[-16:]) for _, frame in leaving] == answers


def test_firewall_treats_a_batch_as_it_treats_each_packet_alone():
    program = Pipeline.load()
    load = FirewallLoad(program, seed=3)
    unused = [
        program.encode(load.complete(table, {key: number}, action))
        for table, key, action in (
            ("sessions4", "src", "session"),
            ("egress_sessions", "slot", "as_is"),
            ("destination_nat", "slot", "to_address"),
            ("session_routes", "slot", "use_gateway"),
        )
        for number in range(1000, 4000)
    ]
    capture = program.encode(entry("captures", {"slot": (4, 0xF)}, "capture", 1))
    batched, alone = (CompiledPipeline(program.device_config, program.p4info) for _ in range(2))
    for each in (batched, alone):
        each.write([*load.updates(), *(update(table_entry=more) for more in (*unused, capture))])
    left = 0
    for port in load.random.choices(list(load.frames), k=200):
        frames = [(port, load.frame(port)) for _ in range(load.random.randint(2, 70))]
        leaving = batched.process_all(frames)
        assert leaving == [out for frame in frames for out in alone.process(*frame)]
        left += len(leaving)
    assert left > 1000
    for counters in load.counters():
        assert list(batched.read(counters)) == list(alone.read(counters))


@pytest.mark.parametrize("count", [20_000, pytest.param(2_000_000, marks=pytest.mark.long)])
def test_exact_table_grows(program, switch, count):
    for start in range(0, count, 20_000):
        fill(program, switch, map(exact, range(start, start + 20_000)))
    for n in random.Random(1).sample(range(2 * count), 1000):
        assert ask(switch, OPS["exacts"], wide=n * 0x10001, odd=n) == (n + 1 if n < count else 0)


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_prefix_table_grows(program, switch, count):
    chance = random.Random(1)
    lengths = {}
    for _ in range(count):
        length = chance.choice([32, 32, 32, 24, 24, chance.randint(12, 32)])
        lengths[chance.getrandbits(length) << 128 - length, length] = length
    entries = (
        entry("prefixes", {"small": 0, "wide": k}, "answer", value=n) for k, n in lengths.items()
    )
    fill(program, switch, entries)
    for address, _ in chance.sample(list(lengths), 1000):
        address ^= chance.getrandbits(chance.randint(96, 110))
        covering = (lengths.get((address >> 128 - n << 128 - n, n), 0) for n in range(33))
        assert ask(switch, OPS["prefixes"], wide=address) == max(covering)
