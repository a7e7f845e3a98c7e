"""A table's description for the runtime, and the code that applies it."""

from collections.abc import Callable
from typing import NamedTuple

from .actions import mark
from .expressions import Expressions, bits_of
from .layout import InitialEntry, Key, Kind, Match, Slot, Table, Wanted
from .source import block, literal, ones

MAX_COMPILED_ENTRIES = 128

Jump = Callable[[str | None], str]


class _Case(NamedTuple):
    tests: list[str]
    body: list[str]  # ends in a jump


def shape(table: Table) -> list[str]:
    fields = [_field(key.slot, key.match, ones(key.slot.width) & ~key.kept) for key in table.keys]
    actions = []
    for choice in table.choices:
        params = ", ".join(_field(slot, Match.EXACT, 0) for slot in choice.params)
        listed = f"(const struct field[]){{{params}}}" if params else "NULL"
        actions.append(f"{{{choice.id}, {choice.scope}, {len(choice.params)}, {listed}}},")
    initial = [_entry_words(table, entry) for entry in (table.default, *table.entries)]
    settings = {
        "id": table.info.preamble.id,
        "capacity": table.capacity,
        "key_bits": table.key_bits,
        "key_words": table.key_words,
        "params_at": table.params_at,
        "counter_at": table.counter_at,
        "meter_at": table.meter_at,
        "entry_words": table.entry_words,
        "has_ranges": table.has_ranges,
        "fixed_entries": table.fixed_entries,
        "fixed_default": table.fixed_default,
        "ages": table.info.idle_timeout_behavior != 0,
        "field_count": len(fields),
        "action_count": len(actions),
        "initial_count": len(initial),
    }
    members = [
        f".kind = TABLE_{table.kind.name},",
        *(f".{name} = {int(value)}," for name, value in settings.items() if value),
        *block(".actions = (const struct action_shape[])", actions, "},"),
        *block(".initial = (const u64[])", initial, "},"),
    ]
    if fields:
        members += block(".fields = (const struct field[])", [f"{f}," for f in fields], "},")
    return [*block(f"static const struct table_shape {table.c_name} =", members, "};"), ""]


def _field(slot: Slot, match: Match, ignored: int) -> str:
    return f"{{{slot.id}, {slot.offset}, {slot.width}, MATCH_{match.name}, {literal(ignored)}}}"


def _entry_words(table: Table, entry: InitialEntry) -> str:
    whole = table.encode(entry) << 64 | entry.choice + 1 << 32
    return " ".join(f"{literal(whole >> 64 * i & ones(64))}," for i in range(1 + table.entry_words))


def apply(scope: Expressions, table: Table, index: int, jump: Jump) -> list[str]:
    """Generates a table's lookup. Constant entries with no counter or meter become `if`s."""
    compiled = (
        (table.fixed_entries or not table.keys)
        and len(table.entries) <= MAX_COMPILED_ENTRIES
        and not (table.counted or table.meter)
    )
    lines = [f"const struct table *table = &pipeline->tables[{index}];"]
    if not compiled:
        return block("", [*lines, *_lookup(scope, table, jump), *_run_entry(table, jump)])

    cases = [
        _Case(
            [test for pair in zip(table.keys, entry.match, strict=True) if (test := _test(*pair))],
            _run_constant(table, entry, jump, hit=True),
        )
        for entry in sorted(table.entries, key=lambda entry: -entry.priority)
    ]
    tests = _first_match(cases)
    if table.fixed_default:
        return [*tests, *_run_constant(table, table.default, jump, hit=False)]
    lines += ["u32 found = DEFAULT_ENTRY;", _entry_pointer(table)]
    return [*tests, *block("", [*lines, *_run_entry(table, jump)])]


def _first_match(cases: list[_Case]) -> list[str]:
    """Nested `if`s, in which neighbouring cases make the tests that they share only once."""
    lines: list[str] = []
    while cases:
        if not cases[0].tests:
            return [*lines, *cases[0].body]
        runs = {test: _run_length(cases, test) for test in cases[0].tests}
        shared, length = max(runs.items(), key=lambda run: run[1])
        rest = [_Case([t for t in tests if t != shared], body) for tests, body in cases[:length]]
        lines += block(f"if ({shared})", _first_match(rest))
        cases = cases[length:]
    return lines


def _run_length(cases: list[_Case], test: str) -> int:
    return next((n for n, case in enumerate(cases) if test not in case.tests), len(cases))


def _key_code(key: Key, mask: int) -> str:
    code = bits_of(key.field)
    return code if mask == ones(key.slot.width) else f"({code} & {literal(mask)})"


def _test(key: Key, wanted: Wanted) -> str | None:
    if wanted.bounds:
        low, high = wanted.bounds
        code = _key_code(key, key.kept)
        above = [f"{code} >= {literal(low)}"] if low else []
        below = [f"{code} <= {literal(high)}"] if high < ones(key.slot.width) else []
        return " && ".join(above + below)
    return f"{_key_code(key, wanted.mask)} == {literal(wanted.value)}" if wanted.mask else None


def _next(table: Table, choice: int, jump: Jump, *, hit: bool) -> str:
    following = table.node["next_tables"]
    if "__HIT__" in following or "__MISS__" in following:
        name = "__HIT__" if hit else "__MISS__"
    else:
        name = table.choices[choice].action.name
    return jump(following.get(name, table.node["base_default_next"]))


def _run_constant(table: Table, entry: InitialEntry, jump: Jump, *, hit: bool) -> list[str]:
    call = table.choices[entry.choice].action.call([literal(value) for value in entry.arguments])
    return [*call, _next(table, entry.choice, jump, hit=hit)]


def key(table: Table) -> list[str]:
    terms: list[list[str]] = [[] for _ in range(table.key_words)]
    for each in table.keys:
        word, shift = divmod(each.slot.offset, 64)
        code = _key_code(each, each.kept)
        terms[word].append(f"(u64){code} << {shift}" if shift else f"(u64){code}")
        if each.slot.width > 64:
            terms[word + 1].append(f"(u64)({code} >> 64)")
    return block("const u64 key[] =", [f"{' | '.join(word) or 0}," for word in terms], "};")


def _entry_pointer(table: Table) -> str:
    return f"struct entry *entry = entry_at(table, &{table.c_name}, found);"


def _lookup(scope: Expressions, table: Table, jump: Jump) -> list[str]:
    search = [*key(table), f"found = table_lookup(table, &{table.c_name}, key);"]
    # An array takes no longer to index than to test for emptiness.
    guard = "" if table.kind is Kind.ARRAY else "if (table->count)"
    lines = ["u32 found = DEFAULT_ENTRY;", *block(guard, search)]
    if table.fixed_default:
        miss = _run_constant(table, table.default, jump, hit=False)
        lines += block("if (found == DEFAULT_ENTRY)", miss)
    lines.append(_entry_pointer(table))
    on_hit = []
    if table.counted:
        on_hit.append(f"count_packet(entry->words + {table.counter_at}, p->received_length);")
    if table.meter:
        target = {"type": "field", "value": table.meter["result_target"]}
        meter = f"entry->words + {table.meter_at}"
        on_hit.append(mark(scope, target, meter, table.meter["type"] == "bytes"))
    return lines + (block("if (found != DEFAULT_ENTRY)", on_hit) if on_hit else [])


def _run_entry(table: Table, jump: Jump) -> list[str]:
    cases = []
    for position, choice in enumerate(table.choices):
        arguments = [
            f"get_field(entry->words + {table.params_at}, {slot.offset}, {slot.width})"
            for slot in choice.params
        ]
        on_hit, on_miss = (_next(table, position, jump, hit=hit) for hit in (True, False))
        cases += [f"case {position + 1}:", *choice.action.call(arguments)]
        if on_miss != on_hit:
            cases.append(f"if (found == DEFAULT_ENTRY) {on_miss}")
        cases.append(on_hit)
    return block("switch (entry->action)", [*cases, "default:", "__builtin_unreachable();"])
