"""The policy and the feeds that are in force, and their record in the store."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.policy import Policy, PolicyError, make_plan, parse_policy
from fanwall.policy.decision import matchers
from fanwall.policy.filling import fill
from fanwall.policy.leases import Lease
from fanwall.policy.members import Contents, Host
from fanwall.policy.networks import Network
from fanwall.policy.pair import Pair
from fanwall.policy.placement import pinned, restricting
from fanwall.program.pipeline import Pipeline
from fanwall.signatures.index import read_parcel
from fanwall.transfer import Parcel
from fanwall_controller.config.feeds import Feeds, read_feeds, without_growth
from fanwall_controller.config.host_addresses import HostAddresses
from fanwall_controller.config.revisions import Draft, draft, file_stamp, in_short, read_edit
from fanwall_controller.config.store import KEPT_REVISIONS, Feed, Revision, Store, network_text
from fanwall_controller.config.uplink_leases import UplinkLeases
from fanwall_controller.p4runtime.context import Options

log = logging.getLogger(__name__)

NOTHING = Feed(0, "")


class InForce:
    """No connection opens without a controller, so once a policy has run, neither a bad file nor
    a full disk may stop a start. What was last in force runs instead, and `problems` says why.
    """

    current: Draft

    def __init__(self, policy_file: Path, store: Store, pipeline: Pipeline, options: Options):
        self._file = policy_file.absolute()
        self._store, self._pipeline, self._options = store, pipeline, options
        self._policy_problem: str | None = None
        self.state_problem: str | None = None
        self.more_problems: list[Callable[[], Iterable[dict[str, str]]]] = []
        self.leases = UplinkLeases(store.file.path.parent)
        self.hosts = HostAddresses(store.file.path.parent)
        self.group_problem: str | None = None
        self.feeds = Feeds()
        self._saved_feeds: Feeds | None = None
        history = store.revisions()
        self._latest = history[0] if history else None  # the store's newest, when last read
        self._is_saved = False
        self._is_untried = True  # `current` is an edit that no switch has accepted yet
        self._unsaved_copy: tuple[list[Revision], list[Parcel]] | None = None
        try:
            if edit := read_edit(self._file, history):
                if history and self._keep_to_pair(edit, history):
                    return
                self.current = draft(edit, pipeline, options, leases=self.leases.held)
                self.current = self.current.with_parcels(signatures=self._signatures_at_start())
                feeds = read_feeds(self.current.policy, store.feed)
                self.current, feeds = self.with_groups(self.current, feeds)
                self.set_feeds(feeds)
                return
        except FanwallError as error:
            if not self.fall_back(error):
                raise
        else:
            self._resume(history[0])

    def _keep_to_pair(self, edit: Revision, history: Sequence[Revision]) -> bool:
        """Resumes a pair's latest revision: a member's file misses the commits made on its peer.

        Returns False if the file is to be loaded even so, as when it was edited to leave the pair.
        """

        def has_pair(revision: Revision) -> bool:
            path, lab_pair = revision.path, self._options.lab_pair
            return bool(parse_policy(revision.text, str(path), path.parent, None, lab_pair).pair)

        latest = history[0]
        is_old = file_stamp(self._file) == latest.file_stamp or any(
            old.text == edit.text for old in history
        )
        try:
            if not (has_pair(latest) and (is_old or has_pair(edit))):
                return False
            self._resume(latest)
        except FanwallError:
            return False
        if not is_old:
            self._policy_problem = (
                f"{self._file} has changed, and was not loaded, since only a commit changes a"
                " pair's policy; run `fanwall commit` on the active member."
            )
            log.error("%s", self._policy_problem)
        return True

    def _signatures_at_start(self) -> Parcel:
        """No server can check new rules yet, so files are read only if they are newly named."""
        paths, latest = self.current.policy.signatures, self._latest
        if latest and paths:
            with suppress(FanwallError):
                before = parse_policy(latest.text, str(latest.path), latest.path.parent)
                if before.signatures == paths:
                    return self._store.parcels(latest)["signatures"]
        return read_parcel(paths)

    def fall_back(self, error: Exception) -> bool:
        """Replaces an edit that failed by the latest stored revision. False if it cannot."""
        if not self._is_untried or self._latest is None:
            return False
        log.error("%s", error)
        self._resume(self._latest)
        self._policy_problem = (
            f"{in_short(error)} So {self._file} was not loaded, and revision"
            f" {self._latest.number} stays in force until a `fanwall commit`."
        )
        log.error("%s", self._policy_problem)
        return True

    def _resume(self, revision: Revision) -> None:
        try:
            resumed = draft(revision, self._pipeline, self._options, leases=self.leases.held)
            self.current = resumed.with_parcels(**self._store.parcels(revision))
        except FanwallError as error:
            raise FanwallError(
                f"{error}\nThat is in revision {revision.number}, the latest in"
                f" {self._store.file.path}. Save a valid policy as {self._file} to replace it."
            ) from None
        self._latest, self._is_saved, self._is_untried = revision, True, False
        self._read_feeds_again()

    def own_pair(self, policy: Policy) -> Pair | None:
        """A relative key is beside our own policy file: a commit's may be on the other machine."""
        return policy.pair and replace(policy.pair, key=self._file.parent / policy.pair.key)

    def with_leases(self, held: Mapping[str, Lease]) -> Draft:
        """The revision in force, as it would be if its uplinks held these leases."""
        again = draft(self.current.revision, self._pipeline, self._options, leases=held)
        again = replace(self.current, policy=again.policy, plan=again.plan)
        return self.with_groups(again, self.feeds, anyhow=True)[0]

    def group_contents(self, policy: Policy, feeds: Feeds) -> Contents:
        hosts = self.hosts.contents
        known = (
            feeds.groups.get(s) if isinstance(s, Path) else hosts.get(s) for s in policy.sources
        )
        return {source: its for source, its in zip(policy.sources, known, strict=True) if its}

    def with_groups(
        self, wanted: Draft, feeds: Feeds, generation: int = 0, *, anyhow: bool = False
    ) -> tuple[Draft, Feeds]:
        """Fills a draft's address groups. A file that outgrows a stateless rule's room keeps its
        last good contents. If they still do not fit, `anyhow` leaves them all to the controller.
        """
        policy, pipeline = wanted.policy, self._pipeline
        if not policy.sources:
            return wanted, feeds
        try:
            policy, plan = fill(policy, self.group_contents(policy, feeds), pipeline, generation)
        except PolicyError as error:
            files = (source for source in pinned(policy) if isinstance(source, Path))
            last_good = self.last_good if anyhow or self._is_untried else self.feeds.contents.get
            smaller = without_growth(feeds, files, last_good, in_short(error))
            if smaller.groups != feeds.groups:
                return self.with_groups(wanted, smaller, generation, anyhow=anyhow)
            if not anyhow:
                raise
            log.error("%s", error)
            contents = self.group_contents(policy, feeds)
            policy = replace(policy, contents=contents, in_switch=frozenset())
            plan = make_plan(policy, generation)
        matchers(policy)
        return replace(wanted, policy=policy, plan=plan), feeds

    async def learn_restricting_hosts(self) -> None:
        """For a start: looks up the unknown names that would otherwise let traffic slip by."""
        policy, hosts = self.current.policy, self.hosts
        unknown = [
            h for h in restricting(policy) if h not in policy.contents and isinstance(h, Host)
        ]
        await hosts.look_up_now([each for each in unknown if each not in hosts.failures])
        if any(each in hosts.contents for each in unknown):
            self.current, _ = self.with_groups(self.current, self.feeds, anyhow=True)

    def report_groups(self, error: Exception) -> str:
        problem = f"cannot refresh the address groups, so they stay as they were: {in_short(error)}"
        if problem != self.group_problem:
            log.error("%s", problem)
        self.group_problem = problem
        return problem

    def _read_feeds_again(self) -> None:
        policy, stored = self.current.policy, self._store.feed
        feeds = read_feeds(policy, lambda path: stored(path) or NOTHING, known=self.feeds)
        self.current, feeds = self.with_groups(self.current, feeds, anyhow=True)
        self.set_feeds(feeds)

    def catch_up(self, stood_by: bool) -> None:
        """Loads what another controller that shares our store may have put in force meanwhile."""
        if stood_by:
            self.hosts.load()
        if stood_by and self.leases.load():
            self.current = self.with_leases(self.leases.held)
        for latest in self._store.revisions(1):
            if latest != self._latest:
                self._policy_problem = None
                self._resume(latest)
            elif stood_by:
                self._read_feeds_again()

    def unrecorded_feeds(self) -> list[Path]:
        """Empty or unreadable feeds with no stored copy. Only the switch has their networks."""
        return [
            path
            for path, feed in self.feeds.contents.items()
            if self._is_saved
            and not feed.size
            and self._store.feed(path) is None
            and path in self.current.policy.block_lists
        ]

    def adopt_blocks(self, in_switch: set[Network]) -> None:
        """Takes the switch's blocks from no known source as the unrecorded feeds' contents."""
        left = sorted(in_switch - self.feeds.networks - self._store.manual_blocks().networks)
        kept = Feed(len(left), "".join(f"{network_text(each)}\n" for each in left))
        last_good = {**self.feeds.contents, **dict.fromkeys(self.unrecorded_feeds(), kept)}
        self.set_feeds(read_feeds(self.current.policy, last_good.get))

    def last_good(self, path: Path) -> Feed | None:
        """A feed's last good contents, even if only an earlier policy named the feed."""
        return self.feeds.contents.get(path) or self._store.feed(path)

    def set_feeds(self, feeds: Feeds) -> None:
        for problem in set(feeds.problems.values()) - set(self.feeds.problems.values()):
            log.error("%s", problem)
        self.feeds = feeds

    def record(self, wanted: Draft) -> Draft:
        """Stores a revision that is about to be put in force. Raises if the disk refuses."""
        if not self._is_saved:
            self._save_revision()
        return self._add(wanted)

    def forget(self, recorded: Draft) -> None:
        self._store.remove_revision(recorded.revision.number)
        self._latest = self.current.revision

    def become(self, current: Draft, feeds: Feeds, *, is_saved: bool) -> None:
        self.current, self._is_saved, self._policy_problem = current, is_saved, None
        self.set_feeds(feeds)

    def become_copy(
        self, current: Draft, feeds: Feeds, earlier: Sequence[Revision], parcels: Iterable[Parcel]
    ) -> None:
        """Takes the history of a pair's other member in place of our own. `save` stores it."""
        latest = replace(current.revision, file_stamp=file_stamp(self._file))
        self._unsaved_copy = [latest, *earlier], list(parcels)
        self.become(replace(current, revision=latest), feeds, is_saved=False)

    def history(self, latest: Revision) -> list[Revision]:
        """Up to a revision that is in force, stored or not. The latest comes first."""
        known = copy[0] if (copy := self._unsaved_copy) else self._store.revisions()
        return [latest, *(each for each in known if each.number < latest.number)][:KEPT_REVISIONS]

    def confirm(self) -> None:
        if self._unsaved_copy:
            self._save_revision()
        self._store.confirm(self.current.revision.number)
        self.current = self.current.confirmed()
        self._latest = self.current.revision

    def has_started(self) -> None:
        self._is_untried = False
        self.save()

    def save(self) -> bool:
        """Stores the revision and feeds in force, if still unsaved. Returns whether that worked."""
        try:
            if not self._is_saved:
                self._save_revision()
            if (feeds := self.feeds) is not self._saved_feeds:
                self._store.keep_feeds(feeds.contents)
                self._saved_feeds = feeds
        except FanwallError as error:
            self.report_state(f"{error}. What is in force will be stored as soon as it can be.")
            return False
        return True

    def _save_revision(self) -> None:
        if self._unsaved_copy:
            self._store.replace_history(*self._unsaved_copy)
            self._latest, self._unsaved_copy = self._unsaved_copy[0][0], None
            if self._latest is self.current.revision:
                self._is_saved = True
                return
        self.current, self._is_saved = self._add(self.current), True

    def _add(self, wanted: Draft) -> Draft:
        stamped = replace(wanted.revision, file_stamp=file_stamp(self._file))
        self._latest = self._store.add_revision(stamped, wanted.parcels.values())
        return replace(wanted, revision=self._latest)

    def report_state(self, problem: str | None) -> None:
        if problem and problem != self.state_problem:
            log.error("%s", problem)
        self.state_problem = problem

    def problems(self) -> Iterator[dict[str, str]]:
        for kind, file, message in (
            ("policy", self._file, self._policy_problem),
            *(("block_list", path, problem) for path, problem in self.feeds.problems.items()),
            ("group", self._file, self.group_problem),
            *(("group", self._file, each) for each in self.hosts.warnings(self.current.policy)),
            ("state", self._store.file.path, self.state_problem),
        ):
            if message:
                yield {"kind": kind, "file": str(file), "message": message}
        for source in self.more_problems:
            yield from source()
