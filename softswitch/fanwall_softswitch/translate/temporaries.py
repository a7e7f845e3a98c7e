"""Finds the metadata that never outlives one action, of which p4c makes a great deal.

Such a field can be a local variable in C, which leaves less to clear and copy for each packet.
"""

from collections import Counter
from collections.abc import Iterator

from .source import Json

Reference = tuple[str, str]  # a header and one of its fields


def _nodes(tree: object) -> Iterator[Json]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from _nodes(branch)


def _mentions(tree: object, calculations: dict[str, Json]) -> set[Reference]:
    """The fields that a JSON tree may refer to. A whole header is listed as its field "*"."""
    found: set[Reference] = set()
    for node in _nodes(tree):
        match node:
            case {"type": "header", "value": str(header)}:
                found.add((header, "*"))
            case {"type": "calculation", "value": name} | {"calculation": name}:
                found |= _mentions(calculations.get(name), {})
        for value in node.values():
            match value:
                case [str(header), str(field)]:
                    found.add((header, field))
    return found


def temporaries(json: Json) -> set[Reference]:
    """The fields that only one action of one table names, and so are zero whenever it starts."""
    calculations = {node["name"]: node for node in json["calculations"]}
    tables = [table for graph in json["pipelines"] for table in graph["tables"]]
    offers = Counter(number for table in tables for number in table["action_ids"])
    uses: Counter[Reference] = Counter()
    for action in json["actions"]:
        uses.update(dict.fromkeys(_mentions(action, calculations), max(1, offers[action["id"]])))
    sections = ("checksums", "field_lists", "meter_arrays", "parsers", "pipelines")
    elsewhere = _mentions([json[name] for name in sections], calculations)
    private = {node["name"] for node in json["headers"] if node["metadata"]} - {"standard_metadata"}
    private -= {header for header, field in (*uses, *elsewhere) if field == "*"}
    return {each for each, count in uses.items() if count == 1 and each[0] in private} - elsewhere
