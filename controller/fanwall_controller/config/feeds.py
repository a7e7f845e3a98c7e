"""Feeds: the policy's files of networks and domains. A damaged one keeps its last good contents."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from fanwall.errors import FanwallError
from fanwall.garbage import collector_paused
from fanwall.policy.block_list import MAX_LIST_BYTES, parse_block_list
from fanwall.policy.bogons import in_force
from fanwall.policy.domain_list import parse_domain_list
from fanwall.policy.filling import parse_group_file
from fanwall.policy.loader import read_text
from fanwall.policy.members import Listed
from fanwall.policy.model import Policy
from fanwall.policy.networks import Network, networks_of
from fanwall.policy.profile_table import DomainList, compile_profiles
from fanwall.policy.profiles import domain_files
from fanwall.text import counted
from fanwall.transfer import Parcel
from fanwall_controller.config.revisions import in_short, is_cut_from
from fanwall_controller.config.store import Feed
from fanwall_controller.p4runtime.blocks import Blocks

T = TypeVar("T")
LastGood = Callable[[Path], Feed | None]
Stamp = tuple[int, ...]  # differs once a file has been written, replaced or removed

_STEADY_SIZE = 100  # a feed of fewer entries can halve overnight without being damaged
# The last line of Spamhaus's and abuse.ch's lists.
_END_MARK = re.compile(r'"type": ?"metadata"|^[#;] (?:END|EOF|Number of entries)\b', re.MULTILINE)
_END_LENGTH = 500
_IF_MEANT = "if that is meant, run `fanwall block reload --force`"


@dataclass(frozen=True)
class Feeds:
    contents: Mapping[Path, Feed] = field(default_factory=dict)
    networks: set[Network] = field(default_factory=set)
    problems: Mapping[Path, str] = field(default_factory=dict)  # why each bad file was not used
    domains: Mapping[Path, DomainList] = field(default_factory=dict)
    profiles: Parcel = field(default_factory=Parcel)  # with those domains, for the servers
    groups: Mapping[Path, Listed] = field(default_factory=dict)  # the files of address groups
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)  # of each file, as it was read

    def warnings(self) -> Iterator[str]:
        for path, feed in self.contents.items():
            if path in self.problems or not feed.size:
                yield self.problems.get(path, f"{path}: is empty; did its download fail?")


@dataclass
class _Reading:
    last_good: LastGood
    force: bool
    only_copies: bool = False
    contents: dict[Path, Feed] = field(default_factory=dict)
    problems: dict[Path, str] = field(default_factory=dict)
    stamps: dict[Path, Stamp] = field(default_factory=dict)

    def read(self, path: Path, parse: Callable[[Path, str], tuple[int, T]], noun: str) -> T:
        """`parse` gives the number of entries in a text, and what is made of them."""
        before, self.stamps[path] = self.last_good(path), stamp(path)
        # This machine's file may be older than a copy from the peer, or missing, until it changes.
        is_copy = before and before.replaces == self.stamps[path] and not self.force
        if before and (is_copy or self.only_copies):
            self.contents[path], self.stamps[path] = before, before.replaces or ()
            return parse(path, before.text)[1]
        try:
            text = read_text(path, MAX_LIST_BYTES)
            size, found = parse(path, text)
            self.contents[path] = Feed(size, text)
            if before and not self.force:
                _check_loss(path, before, self.contents[path], noun)
        except FanwallError as error:
            if before is None:
                raise
            self.contents[path], found = before, parse(path, before.text)[1]
            self.problems[path] = _problem(in_short(error), before, noun)
        return found


def stamp(path: Path) -> Stamp:
    try:
        found = path.stat()
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_ctime_ns


def read_feeds(
    policy: Policy, last_good: LastGood, force: bool = False, known: Feeds | None = None
) -> Feeds:
    """Raises for a bad file with no last good contents. `force` accepts a file that has shrunk.

    `known` saves the work on domains and groups that have not changed.
    """
    return _read_all(policy, _Reading(last_good, force), known or Feeds())


def copied_feeds(policy: Policy, contents: Callable[[Path], Feed], known: Feeds) -> Feeds:
    """The feeds with the contents that a pair's other member has in force. Reads no file."""

    def as_copy(path: Path) -> Feed:
        feed = contents(path)
        if feed.replaces is None:
            return feed._replace(replaces=known.stamps.get(path, stamp(path)))
        return feed

    return _read_all(policy, _Reading(as_copy, force=False, only_copies=True), known)


def _read_all(policy: Policy, reading: _Reading, known: Feeds) -> Feeds:
    files = (source for source in policy.sources if isinstance(source, Path))
    groups = {path: reading.read(path, partial(_group, known), "network") for path in files}
    networks: set[Network] = set()
    for path in policy.block_lists:
        networks.update(reading.read(path, partial(_networks, policy), "network"))
    paths = domain_files(policy.profiles.values())
    domains = {path: reading.read(path, partial(_domains, known), "domain") for path in paths}
    profiles = compile_profiles(policy.profiles.values(), domains, known.profiles)
    return Feeds(
        reading.contents, networks, reading.problems, domains, profiles, groups, reading.stamps
    )


def reread_groups(policy: Policy, known: Feeds, paths: Iterable[Path]) -> Feeds:
    """Reads only these files of groups. A block list keeps the contents that it was loaded with."""
    reading = _Reading(known.contents.get, force=False)
    groups = {path: reading.read(path, partial(_group, known), "network") for path in paths}
    contents = {p: each for p, each in reading.contents.items() if p not in policy.block_lists}
    problems = {path: each for path, each in known.problems.items() if path not in contents}
    return replace(
        known,
        contents={**known.contents, **contents},
        problems=problems | reading.problems,
        groups={**known.groups, **groups},
        stamps={**known.stamps, **reading.stamps},
    )


def without_growth(feeds: Feeds, paths: Iterable[Path], last_good: LastGood, why: str) -> Feeds:
    """Those of these groups' files that have grown keep their last good contents."""
    contents, groups, problems = dict(feeds.contents), dict(feeds.groups), dict(feeds.problems)
    for path in paths:
        if (before := last_good(path)) and before.size < groups[path].size:
            contents[path], groups[path] = before, parse_group_file(before.text, path)
            problems[path] = _problem(f"{path}: {why}", before, "network")
    return replace(feeds, contents=contents, groups=groups, problems=problems)


def fit_feeds(
    policy: Policy, feeds: Feeds, last_good: LastGood, blocks: Blocks, by_hand: set[Network]
) -> Feeds:
    """If the feeds overflow the switch, those that have grown keep their last good contents."""
    try:
        blocks.check_room(feeds.networks | by_hand)
        return feeds
    except FanwallError as error:
        contents, problems = dict(feeds.contents), dict(feeds.problems)
        for path in policy.block_lists:
            if (before := last_good(path)) and before.size < contents[path].size:
                contents[path] = before
                problems[path] = _problem(f"{path}: {error}.", before, "network")
    networks = {
        each
        for path in policy.block_lists
        for each in _networks(policy, path, contents[path].text)[1]
    }
    blocks.check_room(networks | by_hand)
    return replace(feeds, contents=contents, networks=networks, problems=problems)


def _networks(policy: Policy, path: Path, text: str) -> tuple[int, list[Network]]:
    """The number of networks that a feed lists, and the ones that it blocks under this policy."""
    with collector_paused():
        listed = parse_block_list(text, str(path))
        blocked = in_force(policy, listed)
        networks = list(networks_of(blocked))
        return len(networks if blocked == listed else list(networks_of(listed))), networks


def _group(known: Feeds, path: Path, text: str) -> tuple[int, Listed]:
    listed = known.groups.get(path)
    if listed is None or listed.digest != hash(text):
        listed = parse_group_file(text, path)
    return listed.size, listed


def _domains(known: Feeds, path: Path, text: str) -> tuple[int, DomainList]:
    is_known = path in known.domains and known.contents[path].text == text
    domains = known.domains[path] if is_known else parse_domain_list(text, str(path))
    return domains.size, domains


def _check_loss(path: Path, before: Feed, now: Feed, noun: str) -> None:
    if before.size and not now.size:
        raise FanwallError(f"{path}: it is now empty; {_IF_MEANT}")
    if before.size >= _STEADY_SIZE and now.size < before.size / 2:
        raise FanwallError(f"{path}: it has shrunk to {counted(now.size, noun)}; {_IF_MEANT}")
    if is_cut_from(now.text, before.text):
        raise FanwallError(f"{path}: it is cut off in the middle of a line; {_IF_MEANT}")
    if _END_MARK.search(before.text[-_END_LENGTH:]) and not _END_MARK.search(now.text):
        raise FanwallError(f"{path}: it lacks its closing line, so it seems cut off; {_IF_MEANT}")


def _problem(cause: str, kept: Feed, noun: str) -> str:
    if not kept.size:
        effect = "blocks nothing" if noun == "network" else "counts as empty"
        return f"{cause} It {effect} until a `fanwall block reload` succeeds."
    return f"{cause} Its last good contents, {counted(kept.size, noun)}, stay in force."
