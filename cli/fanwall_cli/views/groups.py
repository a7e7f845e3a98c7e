"""The address groups that name files or hosts, as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from fanwall.text import counted, printable


def group_lines(groups: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for name, group in groups.items():
        size, unknown = counted(group["networks"], "network"), len(group["unknown"])
        more = f" and {counted(unknown, 'host')} not looked up" if unknown else ""
        yield printable(f"{name}: {size}{more}, judged by the {group['judged_by']}")
