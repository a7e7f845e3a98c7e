"""Compiles a revision of the policy into a Draft, and decides which revision a start runs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.policy import Plan, PolicyError, make_plan, parse_policy
from fanwall.policy.decision import matchers
from fanwall.policy.fit import table_overflows
from fanwall.policy.leases import Lease, with_leases
from fanwall.policy.loader import read_text
from fanwall.policy.model import Policy
from fanwall.policy.port_config import port_conflicts
from fanwall.program.pipeline import Pipeline
from fanwall.transfer import Parcel
from fanwall_controller.config.deadlines import StoredDeadline, by_wall_clock
from fanwall_controller.config.membership import for_this_member
from fanwall_controller.config.store import Revision
from fanwall_controller.p4runtime.context import Options


@dataclass(frozen=True)
class Draft:
    revision: Revision
    policy: Policy
    plan: Plan  # compiled as if every schedule were active
    deadline: float | None = None  # monotonic time at which it is rolled back, unless confirmed
    parcels: Mapping[str, Parcel] = field(default_factory=dict)  # for the servers, by purpose

    @property
    def signatures(self) -> Parcel:
        return self.parcels.get("signatures", Parcel())

    def with_parcels(self, **parcels: Parcel) -> "Draft":
        """Adds files, to be stored with the revision."""
        every = {key: each for key, each in {**self.parcels, **parcels}.items() if each.root}
        revision = replace(self.revision, parcels={key: each.root for key, each in every.items()})
        return replace(self, revision=revision, parcels=every)

    @property
    def confirm_by(self) -> float | None:
        """The deadline, by the wall clock as it is now set."""
        return None if self.deadline is None else by_wall_clock(self.deadline)

    def to_confirm_within(self, seconds: float) -> "Draft":
        now, due, boot, deadline = StoredDeadline.of(time.monotonic() + seconds)
        revision = replace(self.revision, time=now, confirm_by=due, boot=boot, deadline=deadline)
        return replace(self, revision=revision, deadline=deadline)

    def with_deadline(self, deadline: float | None) -> "Draft":
        """For a copy from a pair's other member, which keeps the time at which it was made."""
        if deadline is None:
            return self.confirmed()
        _, due, boot, _ = StoredDeadline.of(deadline)
        revision = replace(self.revision, confirm_by=due, boot=boot, deadline=deadline)
        return replace(self, revision=revision, deadline=deadline)

    def confirmed(self) -> "Draft":
        return replace(self, revision=replace(self.revision, confirm_by=None), deadline=None)


def _deadline(revision: Revision) -> float | None:
    if revision.confirm_by is None:
        return None
    stored = StoredDeadline(revision.time, revision.confirm_by, revision.boot, revision.deadline)
    return stored.monotonic()


def draft(
    revision: Revision,
    pipeline: Pipeline,
    options: Options,
    generation: int = 0,
    leases: Mapping[str, Lease] | None = None,
) -> Draft:
    """Raises PolicyError. Names in the revision's `ids` keep their numbers."""
    path = revision.path
    policy = parse_policy(revision.text, str(path), path.parent, revision.ids, options.lab_pair)
    if options.servers is not None:
        policy = policy.with_servers(options.servers)
    if options.cabling:
        policy = options.cabling.fit(policy, revision.ids)
    policy = with_leases(for_this_member(policy, options), leases or {})
    problems = port_conflicts(policy, options.cpu_port, has_pipes=pipeline.on_tofino)
    plan = make_plan(policy, generation)
    if problems := problems + table_overflows(policy, plan, pipeline):
        raise PolicyError(*problems)
    matchers(policy)
    return Draft(replace(revision, ids=policy.ids), policy, plan, _deadline(revision))


def file_stamp(path: Path) -> int | None:
    """The file's mtime, to detect a save. Compare it only for equality: clocks can go back."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def read_edit(path: Path, history: Sequence[Revision]) -> Revision | None:
    """The policy file as the next revision, unless a restart should resume the latest."""
    text = read_text(path)
    if not history:
        return Revision(1, time.time(), "start", path, text, {})
    started_with = next((old.path for old in history if old.cause == "start"), path)
    if started_with == path and _is_known(path, text, history):
        return None
    last_seen = next((old.text for old in history if old.path == path), "")
    if is_cut_from(text, last_seen):
        raise FanwallError(f"{path}: it is cut off in the middle of a line")
    return Revision(history[0].number + 1, time.time(), "start", path, text, history[0].ids)


def _is_known(path: Path, text: str, history: Sequence[Revision]) -> bool:
    latest, stamp = history[0], file_stamp(path) or 0
    if text == latest.text:
        return True
    # Format 1 of the store has no stamps.
    untouched = stamp == latest.file_stamp if latest.file_stamp else stamp <= latest.time * 1e9
    return untouched and any(old.text == text for old in history)


def is_cut_from(text: str, whole: str) -> bool:
    """Whether `text` is `whole` cut off in mid-line, which may still parse: tcp/443 as tcp/44."""
    if not text or text.endswith("\n") or not whole.startswith(text):
        return False
    rest_of_line = whole[len(text) :].partition("\n")[0].strip()
    return bool(rest_of_line) and not rest_of_line.startswith("#")


def in_short(error: Exception) -> str:
    """Shortens an error that has a line for each problem to one sentence."""
    first, *others = str(error).splitlines()
    first += " (and more; `fanwall check` lists them)" if others else ""
    return first if first.endswith(("?", ".")) else f"{first}."
