"""What the JSON declares: headers, fields and arrays, each with its name in C."""

from collections.abc import Sequence
from dataclasses import dataclass

from .source import Json, Names, Unsupported, block, checked_width, storage_type
from .temporaries import temporaries

COUNTER_WORDS = 2
METER_WORDS = 8

UNSUPPORTED_SECTIONS = {
    "extern_instances": "extern objects",
    "header_unions": "header unions",
    "learn_lists": "digests",
    "parse_vsets": "parser value sets",
}

# The widths that these fields must have, since the runtime indexes arrays by them.
STANDARD_WIDTHS = {"egress_spec": 9, "mcast_grp": 16}


@dataclass(frozen=True)
class Field:
    member: str  # its path in struct packet
    width: int
    signed: bool = False
    temporary: bool = False  # if true, `member` is in struct temporaries instead

    @property
    def code(self) -> str:
        return f"{'own' if self.temporary else 'p'}->{self.member}"


@dataclass(frozen=True)
class Header:
    member: str
    type_name: str
    fields: dict[str, Field]
    is_metadata: bool

    @property
    def code(self) -> str:
        return f"p->{self.member}"

    @property
    def valid(self) -> str:
        return "true" if self.is_metadata else f"{self.code}.is_valid"

    @property
    def size(self) -> int:
        bits = sum(field.width for field in self.fields.values())
        if bits % 8:
            raise Unsupported(f"headers that end within a byte ({self.member})")
        return bits // 8


@dataclass(frozen=True)
class Array:
    """An indexed counter or meter."""

    index: int
    name: str
    size: int
    words: int  # in each cell
    counts_bytes: bool


@dataclass(frozen=True)
class Register:
    """Registers of one size are interleaved in rows, as a packet tends to use one index in all."""

    name: str
    size: int
    width: int

    @property
    def rows(self) -> str:
        return f"registers_of_{self.size}"

    def cell(self, index: str) -> str:
        return f"{self.rows}[{index}].{self.name}"


class Program:
    def __init__(self, json: Json) -> None:
        for section, feature in UNSUPPORTED_SECTIONS.items():
            if json.get(section):
                raise Unsupported(feature)
        self.json = json
        self.names = Names()
        self.errors = {name: int(code) for name, code in json["errors"]}
        self.calculations = {node["name"]: node for node in json["calculations"]}
        self.headers: dict[str, Header] = {}
        self.arrays: dict[tuple[str, str], Array] = {}
        self.registers: dict[str, Register] = {}
        self.reads_time = False
        self._types: dict[str, list[str]] = {}
        self._temporaries: list[str] = []
        self._declare_headers()
        self._declare_arrays()
        self._declare_registers()
        for name, width in STANDARD_WIDTHS.items():
            if self.field(["standard_metadata", name]).width != width:
                raise Unsupported("architectures other than v1model")

    def field(self, reference: Sequence[str]) -> Field:
        header_name, name = reference
        header = self.headers[header_name]
        if name == "$valid$":
            return Field(f"{header.member}.is_valid", 1)
        if header_name == "standard_metadata":
            self.reads_time |= name.endswith("global_timestamp")
            if name.startswith(("enq_", "deq_")) or name == "priority":
                raise Unsupported(f"queues (standard_metadata.{name})")
        return header.fields[name]

    def declarations(self) -> list[str]:
        lines = [*block("struct temporaries", [*self._temporaries, "u8 never_empty;"], "};"), ""]
        for name, members in self._types.items():
            lines += [*block(f"struct {name}", members, "};"), ""]
        members = []
        for part in ("hdr", "meta"):
            instances = [
                f"struct {header.type_name} {header.member.removeprefix(f'{part}.')};"
                for header in self.headers.values()
                if header.member.startswith(f"{part}.")
            ]
            members += block("struct", instances, f"}} {part};")
        members += [
            "const u8 *payload;",
            "u32 payload_length, received_length, length, truncated_length;",
            "u32 paused_at; /* the table to go on from, counting from 1 */",
            "struct awaited awaited;",
            "u16 port, clone_session, clone_field_list;",
            "bool cloned, cloned_in_egress, in_egress;",
        ]
        lines += [*block("struct __attribute__((aligned(CACHE_LINE))) packet", members, "};"), ""]
        for array in self.arrays.values():
            lines.append(f"#define {array.name} ((u64 *)pipeline->arrays[{array.index}])")
        for index, row in enumerate(self._rows(), len(self.arrays)):
            name = row[0].rows
            cells = [f"{storage_type(each.width)} {each.name};" for each in row]
            lines += block("typedef struct", cells, f"}} row_of_{row[0].size};")
            lines.append(f"#define {name} ((row_of_{row[0].size} *)pipeline->arrays[{index}])")
        return [*lines, ""]

    def array_bytes(self) -> list[str]:
        return [
            *(f"sizeof(u64) * {array.words} * {array.size}" for array in self.arrays.values()),
            *(f"sizeof(row_of_{row[0].size}) * {row[0].size}" for row in self._rows()),
        ]

    def _rows(self) -> list[list[Register]]:
        """The registers grouped by size, widest first so that a row needs little padding."""
        rows: dict[int, list[Register]] = {}
        for register in sorted(self.registers.values(), key=lambda each: -each.width):
            rows.setdefault(register.size, []).append(register)
        return list(rows.values())

    def _declare_headers(self) -> None:
        types = {node["name"]: node["fields"] for node in self.json["header_types"]}
        instance_names, temporary_names = Names(), Names()
        temporary = temporaries(self.json)
        for node in self.json["headers"]:
            part = "meta" if node["metadata"] else "hdr"
            member = f"{part}.{instance_names.claim(node['name'])}"
            field_names = Names()
            fields, members = {}, []
            for name, width, *signed in types[node["header_type"]]:
                width = checked_width(width, f"{node['name']}.{name}")
                if (node["name"], name) in temporary:
                    c_name = temporary_names.claim(f"{node['name']}_{name}")
                    fields[name] = Field(c_name, width, any(signed), temporary=True)
                    self._temporaries.append(f"{storage_type(width)} {c_name};")
                else:
                    c_name = field_names.claim(name)
                    fields[name] = Field(f"{member}.{c_name}", width, any(signed))
                    members.append((width, f"{storage_type(width)} {c_name};"))
            type_name = self.names.claim(f"header_{node['name']}")
            # Widest first, for the least padding: each packet starts by clearing all of this.
            members.sort(key=lambda member: -member[0])
            self._types[type_name] = [*(line for _, line in members), "bool is_valid;"]
            self.headers[node["name"]] = Header(member, type_name, fields, node["metadata"])

    def _declare_arrays(self) -> None:
        for kind, words in (("counter", COUNTER_WORDS), ("meter", METER_WORDS)):
            for node in self.json[f"{kind}_arrays"]:
                if not node.get("is_direct"):
                    self.arrays[f"{kind}_array", node["name"]] = Array(
                        index=len(self.arrays),
                        name=self.names.claim(f"{kind}_{node['name']}"),
                        size=int(node["size"]) % 2**32,
                        words=words,
                        counts_bytes=node.get("type") == "bytes",
                    )

    def _declare_registers(self) -> None:
        for node in self.json["register_arrays"]:
            self.registers[node["name"]] = Register(
                name=self.names.claim(f"register_{node['name']}"),
                size=int(node["size"]) % 2**32,
                width=checked_width(node["bitwidth"], node["name"]),
            )
