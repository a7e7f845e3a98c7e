"""Generates C that extracts fields from bytes, and packs fields end to end into bytes."""

from collections.abc import Iterable, Iterator

from .source import literal, ones

Piece = tuple[str, int]  # an unsigned C value and its width


def load(pointer: str, offset: int, width: int) -> str:
    """Reads `width` bits at a bit offset."""
    head = min(width, 64 - offset % 8)
    code = f"load_bits({pointer}, {offset}, {head})"
    if head == width:
        return code
    return f"((u128){code} << {width - head} | {load(pointer, offset + head, width - head)})"


def chunks(pieces: Iterable[Piece], size: int) -> Iterator[Piece]:
    """Regroups the bits into values of `size` bits. The last may be shorter."""
    terms: list[tuple[str, int]] = []  # C terms, each with the bit of the chunk where it ends
    filled = 0
    for code, width in pieces:
        left = width
        while left:
            taken = min(left, size - filled)
            term = f"(u64)({code} >> {left - taken})" if left > taken else f"(u64){code}"
            if left < width:
                term = f"({term} & {literal(ones(taken))})"
            left -= taken
            filled += taken
            terms.append((term, filled))
            if filled == size:
                yield _joined(terms, filled), filled
                terms, filled = [], 0
    if terms:
        yield _joined(terms, filled), filled


def padded(pieces: list[Piece], multiple: int) -> list[Piece]:
    return [*pieces, ("0", -sum(width for _, width in pieces) % multiple)]


def store(pointer: str, pieces: list[Piece]) -> list[str]:
    return [
        f"store_bytes({pointer} + {8 * index}, {width // 8}, {code});"
        for index, (code, width) in enumerate(chunks(padded(pieces, 8), 64))
    ]


def _joined(terms: list[tuple[str, int]], width: int) -> str:
    return " | ".join(term if end == width else f"{term} << {width - end}" for term, end in terms)
