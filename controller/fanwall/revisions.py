"""From a policy's text to something that is ready to be put in force."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from fanwall.blocks import Network, networks_of
from fanwall.context import Options
from fanwall.pipeline import Pipeline
from fanwall.policy import Plan, PolicyError, make_plan, parse_policy
from fanwall.policy.block_list import read_block_list
from fanwall.policy.collector import collector_paused
from fanwall.policy.decision import matchers
from fanwall.policy.fit import misfits
from fanwall.policy.model import Policy
from fanwall.policy.port_config import port_conflicts
from fanwall.store import Revision, Store


@dataclass(frozen=True)
class Draft:
    revision: Revision  # numbered 0 until it is stored
    policy: Policy
    plan: Plan  # with every schedule running

    def stored(self, store: Store) -> "Draft":
        return replace(self, revision=store.add_revision(self.revision))

    def to_confirm_by(self, deadline: float | None) -> "Draft":
        return replace(self, revision=replace(self.revision, confirm_by=deadline))


def draft(revision: Revision, pipeline: Pipeline, options: Options, generation: int = 0) -> Draft:
    """Raises PolicyError. Names in the revision's `ids` keep their numbers."""
    policy = parse_policy(revision.text, str(revision.path), revision.path.parent, revision.ids)
    if options.servers is not None:
        policy = policy.with_servers(options.servers)
    problems = port_conflicts(policy, options.cpu_port, has_pipes=pipeline.on_tofino)
    plan = make_plan(policy, generation)
    if problems := problems + misfits(policy, plan, pipeline):
        raise PolicyError(*problems)
    matchers(policy)
    return Draft(replace(revision, ids=policy.ids), policy, plan)


def first_draft(path: Path, text: str, store: Store, pipeline: Pipeline, options: Options) -> Draft:
    """A restart resumes the latest commit, unless it is given a policy file that is news."""
    path, history = path.absolute(), store.revisions()
    started_with = next((old.path for old in history if old.cause == "start"), path)
    if history and started_with == path and _is_known(path, text, history):
        return draft(history[0], pipeline, options)
    ids = history[0].ids if history else {}
    return draft(Revision(0, time.time(), "start", path, text, ids), pipeline, options)


def _is_known(path: Path, text: str, history: list[Revision]) -> bool:
    if text == history[0].text:
        return True
    return any(old.text == text for old in history) and path.stat().st_mtime <= history[0].time


def read_blocked(policy: Policy) -> set[Network]:
    with collector_paused():
        lists = map(read_block_list, policy.block_lists)
        return {network for listed in lists for network in networks_of(listed)}
