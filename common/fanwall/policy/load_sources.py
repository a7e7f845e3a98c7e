"""The files and host names in the addresses section."""

from collections.abc import Mapping
from pathlib import Path

from fanwall.flows import ip
from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.domains import parse_domain
from fanwall.policy.members import Host, Source
from fanwall.policy.problems import Invalid, quote
from fanwall.policy.reader import Reader

MAX_SOURCES = 1024

_DNS_PORT = 53


def split_sources(
    reader: Reader, definitions: Mapping[str, Node], base_dir: Path
) -> dict[str, tuple[list[Source], Node | None]]:
    """For each group that names files or hosts: those, and the list of its other members."""
    groups = {}
    distinct: set[Source] = set()
    for name, node in definitions.items():
        items = node.value if isinstance(node.value, list) else [node]
        if not any(map(_is_source, items)):
            continue
        sources = [s for item in items if _is_source(item) for s in _read(reader, item, base_dir)]
        others = [item for item in items if not _is_source(item)]
        groups[name] = sources, Node(others, node.line) if others else None
        if len(distinct) <= MAX_SOURCES < len(distinct := distinct.union(sources)):
            reader.report(node.line, f"groups name over {MAX_SOURCES:,} files and hosts; use fewer")
    return groups


def _is_source(item: Node) -> bool:
    # YAML also makes a mapping of an unquoted IPv6 address that ends in ":".
    return isinstance(item.value, dict) and bool(item.value) and ":" not in "".join(item.value)


def _read(reader: Reader, item: Node, base_dir: Path) -> list[Source]:
    fields = reader.fields(item, "a group's member", schema.ADDRESS_SOURCE)
    if "host" not in fields:
        for key in ("resolver", "keep"):
            if key in fields:
                fields.report(key, f"{key} goes with host; add the names to look up, or remove it")
    resolvers = tuple(fields.each("resolver", _resolver))
    keep = fields.get("keep", values.duration, Host.keep)
    return [
        *((base_dir / name).absolute() for name in fields.each("file", values.file_name)),
        *(Host(name, resolvers, keep) for name in fields.each("host", _host_name)),
    ]


def _host_name(text: str) -> str:
    if "*" in text or text.startswith("."):
        raise Invalid(
            f"{quote(text)} cannot be looked up; name each host, or use a profile's domains"
        )
    try:
        values.address_range(text)
    except Invalid:
        pass
    else:
        raise Invalid(f"{quote(text)} is an address; list it without host")
    try:
        return parse_domain(text)
    except Invalid:
        raise Invalid(f"{quote(text)} is not a host name; write it like www.example.org") from None


def _resolver(text: str) -> tuple[str, int]:
    version, address, port = values.endpoint(text)
    if port == 0:
        raise Invalid("a resolver cannot be on port 0; leave the port out for 53")
    return str(ip(version, address)), port or _DNS_PORT
