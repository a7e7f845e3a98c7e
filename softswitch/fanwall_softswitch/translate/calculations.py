"""Hashes and checksums."""

from .expressions import Expressions, Number, assign, constant, read, unsigned
from .packing import Piece, chunks, padded, store
from .program import Program
from .source import Json, Names, Unsupported, block, checked_width, comment, function, stage

RESULT_BITS = {"crc16": 16, "crc32": 32, "csum16": 16, "identity": 64, "xor16": 16}
MAX_INPUTS = 4096


def _c_name(program: Program, name: str) -> str:
    return Names().claim(f"calculate_{int(program.calculations[name]['id'])}_{name}")


def result_of(program: Program, name: str) -> Number:
    bits = RESULT_BITS[program.calculations[name]["algo"]]
    own = "own" if _reads_temporaries(program, program.calculations[name]) else "NULL"
    return unsigned(f"{_c_name(program, name)}(pipeline, p, {own})", bits)


def _reads_temporaries(program: Program, node: Json) -> bool:
    fields = (program.field(item["value"]) for item in node["input"] if item["type"] == "field")
    return any(field.temporary for field in fields)


def calculations(program: Program) -> list[str]:
    lines = []
    for name, node in program.calculations.items():
        arguments = "struct pipeline *pipeline, struct packet *p, const struct temporaries *own"
        signature = f"INLINE u64 {_c_name(program, name)}({arguments})"
        lines += [comment(node, name), *function(signature, _calculation(program, node))]
    return lines


def _calculation(program: Program, node: Json) -> list[str]:
    algorithm = node["algo"]
    if algorithm not in RESULT_BITS:
        raise Unsupported(f'the hash algorithm "{algorithm}"')
    if len(node["input"]) > MAX_INPUTS:
        raise Unsupported(f"hashes of over {MAX_INPUTS} fields")
    inputs = [_input(program, item) for item in node["input"] if item["type"] != "payload"]
    with_payload = len(inputs) < len(node["input"])

    # The general case: an invalid header's fields are left out, so later fields shift.
    general = ["struct bit_string input = {pipeline->hash_input, 0};"]
    for valid, (code, width) in inputs:
        guard = "" if valid == "true" else f"if ({valid}) "
        general.append(f"{guard}append_bits(&input, {code}, {width});")
    if with_payload:
        general.append("append_payload(&input, p->payload, p->payload_length);")
    general.append(f"return hash_{algorithm}(input.bytes, (input.bits + 7) / 8);")
    if with_payload or not inputs:
        return general

    usual = _fixed_layout(algorithm, [piece for _, piece in inputs])
    conditions = sorted({valid for valid, _ in inputs} - {"true"})
    if not conditions:
        return usual
    return [*block(f"if (__builtin_expect({' && '.join(conditions)}, 1))", usual), *general]


def _input(program: Program, item: Json) -> tuple[str, Piece]:
    match item["type"]:
        case "field":
            field = program.field(item["value"])
            return program.headers[item["value"][0]].valid, (field.code, field.width)
        case "hexstr":
            width = checked_width(item["bitwidth"], "a hash input")
            return "true", (constant(int(item["value"], 16)).cut(width), width)
        case kind:
            raise Unsupported(f'"{kind}" inputs to a hash')


def _fixed_layout(algorithm: str, pieces: list[Piece]) -> list[str]:
    if algorithm == "csum16":
        words = [f"sum += {code};" for code, _ in chunks(padded(pieces, 16), 32)]
        return ["u64 sum = 0;", *words, "return finish_csum16(sum);"]
    size = (sum(width for _, width in pieces) + 7) // 8
    return [
        f"u8 bytes[{size}];",
        *store("bytes", pieces),
        f"return hash_{algorithm}(bytes, {size});",
    ]


def checksums(program: Program) -> list[str]:
    verify, update = [], []
    for node in program.json["checksums"]:
        if node["type"] != "generic":
            raise Unsupported(f'checksums of type "{node["type"]}"')
        target = program.field(node["target"])
        result = result_of(program, node["calculation"])
        wanted = Expressions(program).number(node["if_cond"]) if node["if_cond"] else constant(1)
        if node["verify"]:
            valid = program.headers[node["target"][0]].valid
            wrong = f"{result.whole()} != {read(target).cut(target.width)}"
            verify += block(
                f"if ({valid} && {wanted.test()} && {wrong})",
                ["p->meta.standard_metadata.checksum_error = 1;"],
            )
        if node["update"]:
            update += block(f"if ({wanted.test()})", [assign(target, result)])
    return [*stage("verify_checksums", verify), *stage("update_checksums", update)]
