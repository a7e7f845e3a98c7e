"""Feeds: the policy's block list files. A damaged one keeps its last good contents in force."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.garbage import collector_paused
from fanwall.policy.block_list import MAX_LIST_BYTES, parse_block_list
from fanwall.policy.bogons import in_force
from fanwall.policy.loader import read_text
from fanwall.policy.model import Policy
from fanwall.policy.networks import Network, networks_of
from fanwall.text import counted
from fanwall_controller.config.revisions import in_short, is_cut_from
from fanwall_controller.config.store import Feed
from fanwall_controller.p4runtime.blocks import Blocks

LastGood = Callable[[Path], Feed | None]

_STEADY_SIZE = 100  # a feed of fewer networks can halve overnight without being damaged
# The last line of Spamhaus's and abuse.ch's lists.
_END_MARK = re.compile(r'"type": ?"metadata"|^[#;] (?:END|EOF|Number of entries)\b', re.MULTILINE)
_END_LENGTH = 500
_IF_MEANT = "if that is meant, run `fanwall block reload --force`"


@dataclass(frozen=True)
class Feeds:
    contents: Mapping[Path, Feed] = field(default_factory=dict)
    networks: set[Network] = field(default_factory=set)
    problems: Mapping[Path, str] = field(default_factory=dict)  # why each bad file was not used

    def warnings(self) -> Iterator[str]:
        for path, feed in self.contents.items():
            if path in self.problems or not feed.size:
                yield self.problems.get(path, f"{path}: is empty; did its download fail?")


def read_feeds(policy: Policy, last_good: LastGood, force: bool = False) -> Feeds:
    """Raises for a bad file with no last good contents. `force` accepts a file that has shrunk."""
    contents, problems = {}, {}
    networks: set[Network] = set()
    for path in policy.block_lists:
        before = last_good(path)
        try:
            text = read_text(path, MAX_LIST_BYTES)
            size, found = _networks(policy, path, text)
            contents[path] = Feed(size, text)
            if before and not force:
                _check_loss(path, before, contents[path])
        except FanwallError as error:
            if before is None:
                raise
            contents[path], found = before, _networks(policy, path, before.text)[1]
            problems[path] = _problem(in_short(error), before)
        networks.update(found)
    return Feeds(contents, networks, problems)


def fit_feeds(
    policy: Policy, feeds: Feeds, last_good: LastGood, blocks: Blocks, by_hand: set[Network]
) -> Feeds:
    """If the feeds overflow the switch, those that have grown keep their last good contents."""
    try:
        blocks.check_room(feeds.networks | by_hand)
        return feeds
    except FanwallError as error:
        contents, problems = dict(feeds.contents), dict(feeds.problems)
        for path, feed in feeds.contents.items():
            if (before := last_good(path)) and before.size < feed.size:
                contents[path], problems[path] = before, _problem(f"{path}: {error}.", before)
    networks = {
        each for path, feed in contents.items() for each in _networks(policy, path, feed.text)[1]
    }
    blocks.check_room(networks | by_hand)
    return Feeds(contents, networks, problems)


def _networks(policy: Policy, path: Path, text: str) -> tuple[int, list[Network]]:
    """The number of networks that a feed lists, and the ones that it blocks under this policy."""
    with collector_paused():
        listed = parse_block_list(text, str(path))
        blocked = in_force(policy, listed)
        networks = list(networks_of(blocked))
        return len(networks if blocked == listed else list(networks_of(listed))), networks


def _check_loss(path: Path, before: Feed, now: Feed) -> None:
    if before.size and not now.size:
        raise FanwallError(f"{path}: it is now empty; {_IF_MEANT}")
    if before.size >= _STEADY_SIZE and now.size < before.size / 2:
        raise FanwallError(f"{path}: it has shrunk to {counted(now.size, 'network')}; {_IF_MEANT}")
    if is_cut_from(now.text, before.text):
        raise FanwallError(f"{path}: it is cut off in the middle of a line; {_IF_MEANT}")
    if _END_MARK.search(before.text[-_END_LENGTH:]) and not _END_MARK.search(now.text):
        raise FanwallError(f"{path}: it lacks its closing line, so it seems cut off; {_IF_MEANT}")


def _problem(cause: str, kept: Feed) -> str:
    if not kept.size:
        return f"{cause} It blocks nothing until a `fanwall block reload` succeeds."
    return f"{cause} Its last good contents, {counted(kept.size, 'network')}, stay in force."
