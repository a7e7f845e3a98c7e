"""Gives a policy the contents of its address groups, and plans as many into the switch as fit."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from fanwall.garbage import collector_paused
from fanwall.policy.block_list import MAX_LIST_BYTES, parse_block_list
from fanwall.policy.fit import room_in, table_overflows
from fanwall.policy.loader import read_text
from fanwall.policy.members import Contents, Listed, Source
from fanwall.policy.model import Policy
from fanwall.policy.placement import pinned
from fanwall.policy.plan import Plan, make_plan
from fanwall.policy.problems import PolicyError, Problem, quote
from fanwall.program.pipeline import Pipeline
from fanwall.text import counted

# Every commit and refresh writes these again, so more would make each take many seconds.
MOST_IN_SWITCH = 16_384

_FREED_AT_ONCE = 10_000


def parse_group_file(text: str, path: Path) -> Listed:
    with collector_paused():
        addresses = parse_block_list(text, str(path))
        listed, runs = Listed(addresses, hash(text)), [*addresses.v4, *addresses.v6]
        del addresses
        while runs:  # freeing a million at once would hold the GIL for a quarter of a second
            del runs[-_FREED_AT_ONCE:]
        return listed


def read_group_file(path: Path) -> Listed:
    return parse_group_file(read_text(path, MAX_LIST_BYTES), path)


def fill(
    policy: Policy, contents: Contents, pipeline: Pipeline, generation: int = 0
) -> tuple[Policy, Plan]:
    """The smallest sources go in first. Raises PolicyError if those that must go in do not fit."""
    contents = {each: contents[each] for each in policy.sources if each in contents}
    size = {each: contents[each].size if each in contents else 0 for each in policy.sources}
    needed, room = pinned(policy), room_in(pipeline, "sources4")
    named = dict.fromkeys(each for rule in policy.rules for each in rule.selector.sources)
    optional = sorted((each for each in named if each not in needed), key=size.__getitem__)
    # Learned routes share these tables, and a feed that grows must not push them out.
    budget = min(room // 2, MOST_IN_SWITCH) - sum(size[each] for each in needed)
    count = sum(total <= budget for total in accumulate(size[each] for each in optional))

    def planned(sources: Iterable[Source]) -> tuple[Policy, Plan]:
        filled = replace(policy, contents=contents, in_switch=frozenset(sources))
        plan = make_plan(filled, generation)
        if overflows := table_overflows(filled, plan, pipeline):
            raise PolicyError(*overflows)
        return filled, plan

    while count:
        try:
            return planned((*needed, *optional[:count]))
        except PolicyError:
            count = count * 3 // 4
    try:
        if all(size[each] <= 2 * room for each in needed):  # or planning would only waste time
            return planned(needed)
    except PolicyError:
        if not needed:
            raise
    largest = max(needed, key=size.__getitem__)
    cause = (
        f"stateless rule {quote(needed[largest].name)} needs {largest} in the switch, where its "
        f"{counted(size[largest], 'network')} do not fit; remove stateless, or keep that group "
        "out of this rule and of those above it"
    )
    raise PolicyError(Problem(policy.name, needed[largest].line, cause))
