"""`fanwall check`: the errors, warnings and table usage of a policy file, without a switch."""

from dataclasses import dataclass, field
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.garbage import collector_paused
from fanwall.p4c.device_config import P4INFO
from fanwall.p4c.tofino import CHIPS
from fanwall.policy.block_list import MAX_LIST_BYTES, read_block_list
from fanwall.policy.bogons import in_force
from fanwall.policy.domain_list import parse_domain_list
from fanwall.policy.filling import fill, read_group_file
from fanwall.policy.fit import Usage, table_overflows, usage
from fanwall.policy.leases import with_example_leases
from fanwall.policy.lint import list_warnings, notes, warnings
from fanwall.policy.loader import load_policy, read_text
from fanwall.policy.members import Listed, Source
from fanwall.policy.model import AddressSet, Policy
from fanwall.policy.placement import describe_groups
from fanwall.policy.plan import make_plan
from fanwall.policy.port_config import port_conflicts
from fanwall.policy.problems import PolicyError, Problem
from fanwall.policy.profiles import domain_files
from fanwall.policy.ranges import merge
from fanwall.program.pipeline import DEFAULT_PROFILE, GENERATED, Pipeline
from fanwall.signatures.index import read_parcel

LARGEST_PROFILE = "large"


@dataclass
class Report:
    profile: str
    policy: Policy | None = None
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)
    tables: dict[str, Usage] = field(default_factory=dict)
    groups: dict[str, dict[str, object]] = field(default_factory=dict)


def check(path: Path, profile: str | None = None, cpu_port: int | None = None) -> Report:
    """`profile` may name a chip. Without one, a policy that fits only `large` gets a warning."""
    report = Report(profile or DEFAULT_PROFILE)
    pipeline = tables_of(report.profile)
    try:
        with collector_paused():
            policy = report.policy = load_policy(path)
            if cpu_port is not None:
                report.errors += port_conflicts(policy, cpu_port, has_pipes=profile in CHIPS)
            blocked = _read_lists(policy, report)
            _read_domains(policy, report)
            contents = _read_groups(policy, report)
            _read_signatures(policy, report)
            plan = make_plan(leased := with_example_leases(policy))
            report.warnings += warnings(policy)
            report.notes += notes(policy)
    except PolicyError as error:
        report.errors += error.problems
        return report

    def fit(pipeline: Pipeline) -> list[Problem]:
        filled, planned = leased, plan
        overflows = table_overflows(policy, plan, pipeline, blocked)
        if policy.sources:
            try:
                filled, planned = fill(leased, contents, pipeline)
            except PolicyError as error:
                overflows = overflows or list(error.problems)
            else:
                report.groups = describe_groups(filled)
        report.tables = usage(planned, pipeline, blocked)
        return overflows

    overflows = fit(pipeline)
    if overflows and profile is None:
        advice = f", or run with --profile {LARGEST_PROFILE} on the embedded switch"
        advised = [problem._replace(cause=problem.cause + advice) for problem in overflows]
        report.profile, pipeline = LARGEST_PROFILE, Pipeline.load(LARGEST_PROFILE)
        if not (overflows := fit(pipeline)):
            report.warnings += advised
    report.errors += overflows
    return report


def tables_of(profile: str) -> Pipeline:
    if profile not in CHIPS:
        return Pipeline.load(profile)
    p4info = GENERATED / profile / P4INFO
    if not p4info.is_file():
        raise FanwallError(f"{p4info} is missing; `python -m fanwall.p4c tofino --record` makes it")
    return Pipeline.from_files(p4info, b"")


def _read_domains(policy: Policy, report: Report) -> None:
    for path in domain_files(policy.profiles.values()):
        try:
            if not parse_domain_list(read_text(path, MAX_LIST_BYTES), str(path)).lines:
                report.warnings.append(Problem(str(path), 0, "is empty; did its download fail?"))
        except PolicyError as error:
            report.errors += error.problems


def _read_groups(policy: Policy, report: Report) -> dict[Source, Listed]:
    contents: dict[Source, Listed] = {}
    for path in policy.sources:
        try:
            if isinstance(path, Path) and not contents.setdefault(path, read_group_file(path)).size:
                report.warnings.append(Problem(str(path), 0, "is empty; did its download fail?"))
        except PolicyError as error:
            report.errors += error.problems
    return contents


def _read_signatures(policy: Policy, report: Report) -> None:
    """Finds what is plain without Suricata. `commit --dry-run` asks a server about the rest."""
    try:
        read_parcel(policy.signatures)
    except FanwallError as error:
        report.errors.append(Problem(policy.name, 0, f"its signatures cannot be used: {error}"))


def _read_lists(policy: Policy, report: Report) -> AddressSet:
    lists = []
    for path in policy.block_lists:
        try:
            listed = read_block_list(path)
            lists.append(in_force(policy, listed))
            if listed == AddressSet():
                report.warnings.append(Problem(str(path), 0, "is empty; did its download fail?"))
            report.warnings += sorted(set(list_warnings(policy, path, listed)))
        except PolicyError as error:
            report.errors += error.problems
    return AddressSet(
        merge(run for each in lists for run in each.v4),
        merge(run for each in lists for run in each.v6),
    )
