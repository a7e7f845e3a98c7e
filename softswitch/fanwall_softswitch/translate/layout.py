"""How a table's entries lie in memory, as runtime/table.h describes it.

Python builds an entry's words as one little-endian integer, so that each part is a run of bits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from finsy.proto import p4i

from .actions import Action
from .program import COUNTER_WORDS, METER_WORDS, Field, Program
from .source import Json, Unsupported, ones

MAX_KEY_WORDS = 16
MAX_ENTRY_WORDS = 160
MAX_FIELDS = 64
MAX_SPARSENESS = 4  # an array replaces a hash index if it has at most this many slots an entry
MAX_CAPACITY = 2**28
TOP_PRIORITY = 2**31 - 1

Kind = Enum("Kind", "ARRAY HASHED PREFIX TERNARY")
Match = Enum("Match", "EXACT LPM TERNARY RANGE OPTIONAL", start=2)  # numbered as in P4Info


@dataclass(frozen=True)
class Slot:
    id: int
    offset: int
    width: int

    def get(self, words: int) -> int:
        return words >> self.offset & ones(self.width)


@dataclass(frozen=True)
class Key:
    slot: Slot
    field: Field
    match: Match
    kept: int  # the bits that the program matches on


@dataclass(frozen=True)
class Choice:
    """An action, as one table offers it."""

    id: int
    scope: int
    action: Action
    params: tuple[Slot, ...]


@dataclass(frozen=True)
class Wanted:
    """A constant entry's match on one key."""

    value: int
    mask: int
    bounds: tuple[int, int] | None = None


@dataclass(frozen=True)
class InitialEntry:
    match: tuple[Wanted, ...]
    priority: int
    choice: int
    arguments: tuple[int, ...]


def pack(ids: Sequence[int], widths: Sequence[int]) -> tuple[Slot, ...]:
    """Gives each field the first word with room for it, or two of its own."""
    if len(widths) > MAX_FIELDS:
        raise Unsupported(f"over {MAX_FIELDS} keys or action parameters")
    filled: list[int] = []
    slots = []
    for field_id, width in zip(ids, widths, strict=True):
        roomy = (word for word, used in enumerate(filled) if used + max(width, 1) <= 64)
        word = next(roomy, len(filled))
        if word == len(filled):
            filled += [0] if width <= 64 else [0, width - 64]
        slots.append(Slot(field_id, 64 * word + filled[word], width))
        filled[word] += min(width, 64)
    return tuple(slots)


def _bits(slots: Sequence[Slot]) -> int:
    return max((slot.offset + slot.width for slot in slots), default=0)


def _words(slots: Sequence[Slot]) -> int:
    return (_bits(slots) + 63) // 64


class Table:
    def __init__(
        self, program: Program, p4info: p4i.P4Info, actions: Mapping[int, Action], node: Json
    ) -> None:
        if node["type"] != "simple":
            raise Unsupported("action profiles and selectors")
        self.node = node
        self.name: str = node["name"]
        self.c_name = program.names.claim(f"table_{self.name}")
        self.info = next((t for t in p4info.tables if t.preamble.name == self.name), p4i.Table())
        self.keys = self._keys(program)
        self.choices = [self._choice(p4info, actions[number]) for number in node["action_ids"]]
        self.meter: Json | None = next(
            (m for m in program.json["meter_arrays"] if m["name"] == node["direct_meters"]), None
        )
        self.counted = node["with_counters"] or any(
            counter.get("binding") == self.name for counter in program.json["counter_arrays"]
        )

        hidden = self.info.preamble.id == 0
        self.fixed_entries = hidden or "entries" in node
        self.fixed_default = hidden or self.info.const_default_action_id != 0
        self.default = self._initial((), 0, node["default_entry"])
        self.entries = [self._constant_entry(entry) for entry in node.get("entries", ())]
        self.capacity = len(self.entries) if self.fixed_entries else int(node["max_size"])

        self.has_ranges = any(key.match is Match.RANGE for key in self.keys)
        self.key_bits = _bits([key.slot for key in self.keys])
        self.key_words = max(1, (self.key_bits + 63) // 64)
        self.priority_at = 2 * self.key_words
        self.params_at = self.key_words
        if self.is_masked:
            self.params_at = self.priority_at + 1 + 2 * self.key_words * self.has_ranges
        self.counter_at = self.params_at + max(_words(choice.params) for choice in self.choices)
        self.meter_at = self.counter_at + COUNTER_WORDS * self.counted
        self.entry_words = self.meter_at + METER_WORDS * bool(self.meter)
        if self.key_words > MAX_KEY_WORDS or self.entry_words > MAX_ENTRY_WORDS:
            raise Unsupported(f"entries as wide as those of {self.name}")
        if not 0 <= self.capacity <= MAX_CAPACITY:
            raise Unsupported(f"tables of over {MAX_CAPACITY:,} entries ({self.name})")

    @cached_property
    def kind(self) -> Kind:
        matches = {key.match for key in self.keys} - {Match.EXACT}
        if matches:
            return Kind.PREFIX if matches == {Match.LPM} else Kind.TERNARY
        bits = sum(key.slot.width for key in self.keys)
        short = bits <= 16 or 2**bits <= MAX_SPARSENESS * min(self.node["max_size"], MAX_CAPACITY)
        return Kind.ARRAY if short else Kind.HASHED

    @property
    def is_masked(self) -> bool:
        return self.kind in (Kind.PREFIX, Kind.TERNARY)

    def encode(self, entry: InitialEntry) -> int:
        words = entry.priority << 64 * self.priority_at if self.is_masked else 0
        for key, wanted in zip(self.keys, entry.match, strict=False):
            parts = {0: wanted.value}
            if self.is_masked:
                parts[self.key_words] = wanted.mask
            if wanted.bounds:
                lows_at = self.priority_at + 1
                parts[lows_at], parts[lows_at + self.key_words] = wanted.bounds
            for word, value in parts.items():
                words |= value << 64 * word + key.slot.offset
        for slot, value in zip(self.choices[entry.choice].params, entry.arguments, strict=True):
            words |= value << 64 * self.params_at + slot.offset
        return words

    def _keys(self, program: Program) -> list[Key]:
        nodes = self.node["key"]
        fields = [program.field(node["target"]) for node in nodes]
        # The tables that p4c makes up have no P4Info, so take their match kinds from the JSON.
        described = self.info.match_fields or [
            p4i.MatchField(bitwidth=field.width, match_type=node["match_type"].upper())
            for node, field in zip(nodes, fields, strict=True)
        ]
        slots = pack([about.id for about in described], [field.width for field in fields])
        keys = []
        for node, field, about, slot in zip(nodes, fields, described, slots, strict=True):
            if about.bitwidth != field.width:
                raise Unsupported(f"keys whose width P4Info gives differently ({about.name})")
            kept = int(node["mask"] or "-1", 16) & ones(field.width)
            keys.append(Key(slot, field, Match(about.match_type), kept))
        return keys

    def _choice(self, p4info: p4i.P4Info, action: Action) -> Choice:
        about = next((a for a in p4info.actions if a.preamble.name == action.name), p4i.Action())
        reference = next(
            (r for r in self.info.action_refs if r.id == about.preamble.id), p4i.ActionRef()
        )
        # An action that a control calls directly keeps its name, but not its parameters.
        ids = [param.id for param in about.params] if reference.id else [0] * len(action.widths)
        return Choice(reference.id, reference.scope, action, pack(ids, action.widths))

    def _initial(self, match: tuple[Wanted, ...], priority: int, call: Json) -> InitialEntry:
        choice = self.node["action_ids"].index(call["action_id"])
        values = zip(call.get("action_data", ()), self.choices[choice].action.widths, strict=True)
        arguments = tuple(int(value, 16) & ones(width) for value, width in values)
        return InitialEntry(match, priority, choice, arguments)

    def _constant_entry(self, node: Json) -> InitialEntry:
        items = node["match_key"]
        match = tuple(_wanted(key, item) for key, item in zip(self.keys, items, strict=True))
        if self.kind is Kind.TERNARY:
            priority = TOP_PRIORITY - int(node["priority"])  # in the JSON, the lowest wins
        else:
            priority = 1 + sum(int(item.get("prefix_length", 0)) for item in items)
        return self._initial(match, priority, node["action_entry"])


def _wanted(key: Key, item: Json) -> Wanted:
    width = key.slot.width
    if key.match is Match.RANGE:
        low, high = (int(item[end], 16) & ones(width) for end in ("start", "end"))
        shared = key.kept & ~ones((low ^ high).bit_length())
        return Wanted(low & shared, shared, (low, high))
    mask = key.kept
    if "prefix_length" in item:
        mask &= ~ones(width - item["prefix_length"])
    elif "mask" in item:
        mask &= int(item["mask"], 16)
    return Wanted(int(item["key"], 16) & mask, mask)
