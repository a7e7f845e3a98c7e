"""A compiled P4 program: its sizes and ids, and entries as P4Runtime messages."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

from finsy.proto import p4i, p4r
from google.protobuf import text_format
from google.protobuf.wrappers_pb2 import Int32Value

from fanwall.errors import FanwallError
from fanwall.headers import P4SRC
from fanwall.program.entries import Entry, Match, Row, Shape
from fanwall.program.templates import Filler, template

GENERATED = P4SRC / "generated"
DEFAULT_PROFILE = "standard"
STRATUM, SWITCHD = "stratum", "switchd"  # what can serve P4Runtime on a Tofino
TOFINO_CPU_FRAME = 2048  # bytes in a packet buffer of the Tofino's CPU port driver

UpdateType: TypeAlias = p4r.Update.Type.ValueType
INSERT, MODIFY, DELETE = p4r.Update.INSERT, p4r.Update.MODIFY, p4r.Update.DELETE


def _last_name(preamble: p4i.Preamble) -> str:
    return preamble.name.rpartition(".")[2]


def _width(field: p4i.MatchField | p4i.Action.Param) -> int:
    return (field.bitwidth + 7) // 8


def _varint(number: int) -> bytes:
    """A number as a protobuf varint, or no bytes for 0, since protobuf omits a zero field."""
    return Int32Value(value=number).SerializeToString()[1:] if number else b""


def _key_alone(entry: Entry) -> Entry:
    return Entry(entry.table, entry.match, "", (), entry.priority)


def serialise(kind: UpdateType, entity: p4r.Entity) -> bytes:
    """Encodes one update. Any number of encoded updates, joined, are a WriteRequest's body."""
    return p4r.WriteRequest(updates=[p4r.Update(type=kind, entity=entity)]).SerializeToString()


def _as_update(kind: UpdateType, message: p4r.TableEntry) -> bytes:
    return serialise(kind, p4r.Entity(table_entry=message))


def _as_counter_read(message: p4r.TableEntry) -> bytes:
    cell = p4r.Entity(direct_counter_entry=p4r.DirectCounterEntry(table_entry=message))
    return p4r.ReadRequest(entities=[cell]).SerializeToString()


class Pipeline:
    """Tables, actions, counters and meters are named by the last part of their P4 names."""

    def __init__(self, p4info: p4i.P4Info, device_config: bytes, server: str | None = None) -> None:
        """`server` is STRATUM or SWITCHD, or None for a software switch."""
        self.p4info = p4info
        self.server = server
        self.device_config = device_config
        self.tables = {_last_name(table.preamble): table for table in p4info.tables}
        self.counters = {_last_name(counter.preamble): counter for counter in p4info.counters}
        self.meters = {_last_name(meter.preamble): meter for meter in p4info.meters}
        self._table_names = {table.preamble.id: name for name, table in self.tables.items()}
        self._actions_by_id = {action.preamble.id: action for action in p4info.actions}
        self._actions = {
            (name, _last_name(action.preamble)): action
            for name, table in self.tables.items()
            for action in (self._actions_by_id[ref.id] for ref in table.action_refs)
        }
        self._keys = {
            name: {field.name: field for field in table.match_fields}
            for name, table in self.tables.items()
        }
        self._ternary_keys = {
            table: {name for name, key in keys.items() if key.match_type == p4i.MatchField.TERNARY}
            for table, keys in self._keys.items()
        }
        self._templates: dict[object, Filler] = {}
        self._row_templates: dict[UpdateType, dict[Shape, Filler]] = defaultdict(dict)

    @classmethod
    def load(cls, profile: str = DEFAULT_PROFILE) -> "Pipeline":
        """One of the programs that ship for BMv2 and the embedded switch."""
        profiles = sorted(path.parent.name for path in GENERATED.glob("*/bmv2.json"))
        if profile not in profiles:
            raise FanwallError(f'unknown profile "{profile}"; use {" or ".join(profiles)}')
        directory = GENERATED / profile
        return cls.from_files(directory / "p4info.txtpb", (directory / "bmv2.json").read_bytes())

    @classmethod
    def from_files(
        cls, p4info: Path, device_config: bytes, server: str | None = None
    ) -> "Pipeline":
        return cls(text_format.Parse(p4info.read_text(), p4i.P4Info()), device_config, server)

    @cached_property
    def cookie(self) -> int:
        """P4Runtime's pipeline cookie, which tells whether a switch already runs this program."""
        return int.from_bytes(hashlib.sha256(self.device_config).digest()[:8])

    @property
    def on_tofino(self) -> bool:
        return self.p4info.pkg_info.arch in ("tna", "t2na")

    def size(self, table: str) -> int:
        return self.tables[table].size

    def action(self, table: str, name: str) -> p4i.Action:
        return self._actions[table, name]

    def encode(self, entry: Entry) -> p4r.TableEntry:
        """Converts an entry to a message. An entry with no action gives only its key."""
        message = p4r.TableEntry(
            table_id=self.tables[entry.table].preamble.id, priority=entry.priority
        )
        keys = self._keys[entry.table]
        for name, match in entry.match:
            _add_match(message, keys[name], match)
        if entry.action:
            action = self._actions[entry.table, entry.action]
            message.action.action.action_id = action.preamble.id
            params = {param.name: param for param in action.params}
            for name, value in entry.params:
                param = params[name]
                message.action.action.params.add(
                    param_id=param.id, value=value.to_bytes(_width(param))
                )
        return message

    def decode(self, message: p4r.TableEntry) -> Entry:
        """Converts a message to an entry, with keys and parameters in the program's order."""
        table = self._table_names[message.table_id]
        matches = {match.field_id: _read_match(match) for match in message.match}
        key = tuple(
            (name, matches[field.id])
            for name, field in self._keys[table].items()
            if field.id in matches
        )
        called = message.action.action
        if not called.action_id:
            return Entry(table, key, "", (), message.priority)
        action = self._actions_by_id[called.action_id]
        values = {param.param_id: int.from_bytes(param.value) for param in called.params}
        params = tuple((param.name, values[param.id]) for param in action.params)
        return Entry(table, key, _last_name(action.preamble), params, message.priority)

    def update(self, kind: UpdateType, entry: Entry) -> bytes:
        """Encodes an update like serialise(), but several times as fast, from a cached template."""
        if kind == DELETE:
            entry = _key_alone(entry)
        priority = _varint(entry.priority)  # the last field, so it can be appended to a template
        shape: list[object] = [kind, entry.table, entry.action, len(priority)]
        values: list[int] = []
        ternary = self._ternary_keys[entry.table]
        for name, match in entry.match:
            if isinstance(match, int):
                shape.append(name)
                values.append(match)
            elif match[1] and name in ternary:
                shape.append(name)
                values += match
            elif match[1]:
                shape.append((name, match[1]))
                values.append(match[0])
        for name, value in entry.params:
            shape.append(name)
            values.append(value)
        key = tuple(shape)
        if key not in self._templates:
            self._templates[key] = template(
                self.encode(entry), lambda message: _as_update(kind, message).removesuffix(priority)
            )
        return self._templates[key](tuple(values)) + priority

    def row_updates(self, kind: UpdateType, rows: Iterable[Row]) -> list[bytes]:
        """Equivalent to update(kind, shape.entry(values)) for each row, but faster."""
        templates, updates = self._row_templates[kind], []
        for shape, values in rows:
            if shape not in templates:
                templates[shape] = self.update_template(kind, shape.entry(values))
            updates.append(templates[shape](values))
        return updates

    def prefix_updates(
        self, kind: UpdateType, table: str, action: str, prefixes: Iterable[tuple[int, int]]
    ) -> Iterator[bytes]:
        """Encodes updates for a table whose only key is a prefix, with a parameterless action."""
        (name,) = self._keys[table]
        templates: dict[int, Filler] = {}
        for prefix in prefixes:
            length = prefix[1]
            if length not in templates:
                entry = Entry(table, ((name, prefix),), action)
                templates[length] = self.update_template(kind, entry)
            yield templates[length](prefix)

    def counter_reads(self, shape: Shape, keys: Sequence[tuple[int, ...]]) -> bytes:
        """The body of a ReadRequest for the direct counters of these entries."""
        if shape not in self._templates:
            self._templates[shape] = template(self.encode(shape.entry(keys[0])), _as_counter_read)
        return b"".join(map(self._templates[shape], keys))

    def update_template(self, kind: UpdateType, entry: Entry) -> Filler:
        message = self.encode(_key_alone(entry) if kind == DELETE else entry)
        return template(message, partial(_as_update, kind))


def _add_match(message: p4r.TableEntry, field: p4i.MatchField, match: Match) -> None:
    """Adds one match field, unless it matches anything: P4Runtime wants those left out."""
    width = _width(field)
    if field.match_type == p4i.MatchField.EXACT:
        assert isinstance(match, int)
        message.match.add(field_id=field.id).exact.value = match.to_bytes(width)
        return
    assert not isinstance(match, int)
    value, extent = match
    if not extent:
        return
    added = message.match.add(field_id=field.id)
    if field.match_type == p4i.MatchField.LPM:
        added.lpm.value, added.lpm.prefix_len = value.to_bytes(width), extent
    else:
        added.ternary.value, added.ternary.mask = value.to_bytes(width), extent.to_bytes(width)


def _read_match(match: p4r.FieldMatch) -> Match:
    if match.HasField("exact"):
        return int.from_bytes(match.exact.value)
    if match.HasField("lpm"):
        return int.from_bytes(match.lpm.value), match.lpm.prefix_len
    return int.from_bytes(match.ternary.value), int.from_bytes(match.ternary.mask)
