"""A filter rule's options as clauses: runs of steps that must all match, in any order."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from fanwall.signatures.syntax import Option
from fanwall_inspect.prefilter import steps
from fanwall_inspect.prefilter.layout import UNBOUNDED, VARIABLES, Is, Op
from fanwall_inspect.prefilter.steps import Step, Unread
from fanwall_inspect.rules.keywords import PAYLOAD_MODIFIERS

LONGEST_PAYLOAD = 65535
_SIZE = re.compile(r"([<>]=?|)\s*(0|[1-9][0-9]{0,4})|([0-9]{1,5})\s*<>\s*([1-9][0-9]{0,4})")
_ABOVE_ONE = re.compile(r"[2-9]|1[0-9]")
_SETTERS = ("byte_extract", "byte_math")


@dataclass
class Test:
    """Matches every payload that the options match."""

    shortest: int = 0
    longest: int = LONGEST_PAYLOAD
    clauses: list[list[Step]] = field(default_factory=list)
    left_out: list[Option] = field(default_factory=list)


def payload_test(options: Sequence[Option]) -> Test:
    test = Test()
    for option in options:
        if option.name == "dsize":
            _read_size(test, option)
    if test.left_out:
        # Suricata gives every content the depth N under `dsize:!N`, and takes 0 for no depth.
        options = [option for option in options if option.name not in ("depth", "startswith")]
    test.clauses = _split(list(_chain(test, options)))
    for clause in test.clauses:
        clause[-1].flags |= Is.LAST
        sizes = (
            step.value for step in clause if step.op is Op.ISDATAAT and not step.has(Is.NEGATED)
        )
        test.shortest = max(test.shortest, *sizes, 0)
        for step, following in pairwise(clause):
            # The first occurrence leaves the most room for a content that has only a distance.
            takes_first = following.op is Op.CONTENT and following.has(Is.RELATIVE)
            takes_first &= following.moves_cursor and following.value == UNBOUNDED
            step.flags |= 0 if step.op is Op.CONTENT and takes_first else Is.RETRIED
    return test


def _read_size(test: Test, option: Option) -> None:
    match = _SIZE.fullmatch(option.value)
    if not match:
        test.left_out.append(option)
    elif match[3]:
        test.shortest, test.longest = int(match[3]) * (match[3][0] != "0"), int(match[4])
    else:
        size, sign = int(match[2]), match[1]
        if not sign.startswith("<"):
            test.shortest = size + (sign == ">")
        if not sign.startswith(">"):
            test.longest = max(size - (sign == "<"), 0)


def _with_modifiers(options: Sequence[Option]) -> list[tuple[Option, list[Option]]]:
    """A modifier belongs to the last content, whatever stands between them."""
    keywords: list[tuple[Option, list[Option]]] = []
    modifiers: list[Option] = []
    for option in options:
        if option.name in PAYLOAD_MODIFIERS:
            modifiers.append(option)
        elif option.name != "dsize":
            modifiers = [] if option.name == "content" else modifiers
            keywords.append((option, modifiers))
    return keywords


def _may_mean_endswith(option: Option) -> bool:
    """Suricata turns `isdataat:!1,relative` into the last content's `endswith`."""
    is_negated = option.name == "isdataat" and option.value.startswith("!")
    return option.name == "endswith" or (is_negated and not _ABOVE_ONE.match(option.value, 1))


def _usable_variables(options: Sequence[Option]) -> set[str]:
    setters = [option for option in options if option.name in _SETTERS]
    if len({option.name for option in setters}) > 1:
        return set()  # Suricata keeps the two keywords' variables in the same places
    names = Counter(map(steps.result_name, setters))
    return set([name for name in names if names[name] == 1 and name[:1].isalpha()][: VARIABLES - 1])


def _chain(test: Test, options: Sequence[Option]) -> Iterator[Step]:
    """The steps in order. After one that is left out, the cursor may be anywhere."""
    # With either, Suricata may shorten a negated content's window, or not negate it as written.
    negates = not test.left_out and not any(map(_may_mean_endswith, options))
    usable = _usable_variables(options)
    variables: dict[str, int] = {}
    knows_cursor = True
    after_negation = False
    for option, modifiers in _with_modifiers(options):
        try:
            if option.name == "content":
                after_negation = option.value.startswith("!")
                if after_negation and not negates:
                    raise Unread
                step = _content(test, option, modifiers, variables, knows_cursor=knows_cursor)
            elif option.name in steps.READERS and not (
                after_negation and _may_mean_endswith(option)
            ):
                step = steps.READERS[option.name](option, variables)
            else:
                raise Unread
            if step.has(Is.RELATIVE) and not knows_cursor:
                raise Unread
        except Unread:
            test.left_out.append(option)
            knows_cursor &= option.name in steps.LEAVE_CURSOR or option.value.startswith("!")
            continue
        if option.name in _SETTERS and (name := steps.result_name(option)) in usable:
            step.result_variable = variables[name] = len(variables) + 1
        knows_cursor |= step.moves_cursor
        yield step


def _content(
    test: Test,
    option: Option,
    modifiers: Sequence[Option],
    variables: steps.Variables,
    *,
    knows_cursor: bool,
) -> Step:
    step = steps.content(option)
    names = {modifier.name for modifier in modifiers}
    if "nocase" in names:
        step.text, step.flags = step.text.lower(), step.flags | Is.NOCASE
    if "endswith" in names:
        step.flags |= Is.ENDSWITH
    try:
        if not knows_cursor and names & {"distance", "within"}:
            raise Unread
        steps.confine(step, modifiers, variables)
    except Unread:
        if step.has(Is.NEGATED):
            raise
        test.left_out += [modifier for modifier in modifiers if modifier.value]
    return step


def _split(chain: Sequence[Step]) -> list[list[Step]]:
    """Starts a clause at each step that needs nothing of those before it."""
    if any(step.uses_variables for step in chain):
        return [list(chain)]
    alone: list[list[Step]] = []
    runs: list[list[Step]] = [[]]
    for step in chain:
        if step.has(Is.RELATIVE):
            runs[-1].append(step)
        else:
            (runs if step.moves_cursor else alone).append([step])
    return [clause for clause in (*alone, *runs) if clause]
