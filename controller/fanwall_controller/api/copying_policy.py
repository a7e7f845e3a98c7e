"""Copies the policy to a pair's standby: the revisions, their files, and what fills them in."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from fanwall.policy.leases import Lease
from fanwall.transfer import Parcel
from fanwall_controller.api.enforcing import enforcing
from fanwall_controller.api.signatures import note_own_signatures
from fanwall_controller.config.feeds import Feeds, copied_feeds, stamp
from fanwall_controller.config.revisions import Draft, draft
from fanwall_controller.config.store import Feed, Revision
from fanwall_controller.config.unmerged import Unmerged
from fanwall_controller.daemon import Daemon
from fanwall_controller.dhcp.needs import check_programs
from fanwall_controller.pair import policy_copies as copies
from fanwall_controller.pair.copier import Overtaken, decode, garbled
from fanwall_controller.pair.policy_copies import Offer, UplinkLease
from fanwall_controller.telemetry.journal import Journal

_FETCH = "config.fetch"
Kind = Literal["revision", "parcel", "feed"]
_REQUEST = TypeAdapter(tuple[Kind, copies.Digest, list[copies.Digest]])
_FOUND = b"+"


def _routing(leases: Mapping[str, Lease]) -> list[object]:
    return [(name, lease.address, lease.router) for name, lease in leases.items()]


def _renumbers(before: Revision, after: Revision) -> bool:
    """Whether a name gets another id, which ends its sessions. No single commit does that."""
    return any(
        after.ids.get(kind, {}).get(name, number) != number
        for kind, ids in before.ids.items()
        for name, number in ids.items()
    )


class PolicyPart:
    name = "policy"

    def __init__(self, daemon: Daemon, journal: Journal, unmerged: Unmerged) -> None:
        self._daemon, self._in_force, self._store = daemon, daemon.in_force, daemon.store
        self._journal, self._unmerged = journal, unmerged
        self._history: tuple[Revision | None, dict[str, Revision]] = None, {}
        # The digest and the size of each feed in force, or of a stored one with that checksum.
        self._feeds: dict[Path, tuple[Feed | int, str, int]] = {}
        self._owes_blocks = False  # the feeds are in force, but the switch refused their networks
        daemon.link.answer(_FETCH, self._on_fetch)

    def version(self) -> object:
        now = self._in_force
        return now.current.revision, now.feeds.contents, now.hosts.contents, now.leases.held

    def _revisions(self, latest: Revision) -> dict[str, Revision]:
        """By digest, latest first."""
        known_for, revisions = self._history
        if known_for is not latest:
            revisions = {copies.digest_of(each): each for each in self._in_force.history(latest)}
            self._history = latest, revisions
        return revisions

    def _feed_digests(self, feeds: Feeds) -> dict[Path, tuple[str, int]]:
        """With their sizes. A rollback may need the feeds of earlier policies too."""
        found = {}
        every: dict[Path, Feed | int] = {**self._store.feed_checksums(), **feeds.contents}
        for path, version in every.items():
            if (known := self._feeds.get(path)) and known[0] == version:
                found[path] = version, known[1], known[2]
            elif feed := feeds.contents.get(path) or self._store.feed(path):
                found[path] = version, copies.text_digest(feed.text), feed.size
        self._feeds = found
        return {path: (digest, size) for path, (_, digest, size) in found.items()}

    async def offer(self) -> bytes:
        in_force = self._in_force
        current, feeds, hosts = in_force.current, in_force.feeds, in_force.hosts.held()
        leases = {name: UplinkLease(**vars(each)) for name, each in in_force.leases.held.items()}

        def pack() -> bytes:
            history = self._revisions(current.revision)
            named = {root for each in history.values() for root in each.parcels.values()}
            kept = self._store.parcel_roots() | set(current.revision.parcels.values())
            digests = {str(path): its for path, its in self._feed_digests(feeds).items()}
            return Offer(
                now=time.time(),
                history=[(revision.number, digest) for digest, revision in history.items()],
                confirm_in=current.deadline and current.deadline - time.monotonic(),
                parcels=sorted(named & kept),
                feeds=digests,
                hosts=list(hosts.items()),
                leases=leases,
            ).pack()

        return await asyncio.to_thread(pack)

    async def _on_fetch(self, request: bytes) -> bytes:
        kind, digest, unwanted = decode(_REQUEST, request)
        current, feeds = self._in_force.current, self._in_force.feeds

        def find() -> bytes | None:
            if kind == "revision":
                revision = self._revisions(current.revision).get(digest)
                return copies.pack_revision(revision) if revision else None
            if kind == "parcel":
                files = self._own_parcel(current, digest).files
                wanted = {name: files[name] for name in files.keys() - unwanted}
                return copies.pack_files(wanted) if files else None
            for path, (its, _) in self._feed_digests(feeds).items():
                if its == digest and (feed := feeds.contents.get(path) or self._store.feed(path)):
                    return feed.text.encode()
            return None

        found = await asyncio.to_thread(find)
        return b"" if found is None else _FOUND + found

    def _own_parcel(self, current: Draft, root: str) -> Parcel:
        return current.signatures if current.signatures.root == root else self._store.parcel(root)

    async def _fetch(self, kind: Kind, digest: str, unwanted: Mapping[str, bytes]) -> bytes:
        request = json.dumps([kind, digest, list(unwanted)]).encode()
        if not (found := await self._daemon.link.call(_FETCH, request)):
            raise Overtaken("the policy changed while it was copied")
        return found.removeprefix(_FOUND)

    async def take(self, offer: bytes) -> bytes:
        return await self._take(offer, is_news=False)

    async def merge(self, news: bytes) -> None:
        """The standby has commits that this member missed, and this one has made none since."""
        if news:
            await self._take(news, is_news=True)

    async def _take(self, packed: bytes, *, is_news: bool) -> bytes:
        arrived, arrived_at, in_force = time.monotonic(), time.time(), self._in_force
        async with self._daemon.changing:
            offer = await asyncio.to_thread(Offer.unpack, packed)
            own = await asyncio.to_thread(self._revisions, in_force.current.revision)
            if is_news and next(iter(own)) not in (digest for _, digest in offer.history):
                raise Overtaken("a commit came in between")
            if not is_news and copies.is_ahead(list(own), not in_force.current.deadline, offer):
                return await self.offer()
            offset, leases = copies.clock_offset(arrived_at, offer.now), in_force.leases.held
            if not is_news:
                leases = {name: each.by_our_clock(offset) for name, each in offer.leases.items()}
                in_force.hosts.take(dict(offer.hosts), offset)
            deadline = None if offer.confirm_in is None else arrived + offer.confirm_in
            await self._become(offer, own, leases, deadline)
        return b""

    async def _become(
        self,
        offer: Offer,
        own: dict[str, Revision],
        leases: dict[str, Lease],
        deadline: float | None,
    ) -> None:
        daemon, in_force = self._daemon, self._in_force
        before, controller = daemon.current, daemon.controller
        history = [own.get(d) or await self._fetch_revision(n, d) for n, d in offer.history]
        is_new = offer.history[0][1] != next(iter(own))
        parcels = await self._fetch_parcels(offer, history[0]) if is_new else {}
        contents, fetched = await self._fetch_feeds(offer)
        after, feeds = before, in_force.feeds
        if is_new or _routing(leases) != _routing(in_force.leases.held):
            after = await self._draft(history[0], leases, parcels, is_new)
        if is_new or not fetched.keys().isdisjoint(feeds.contents) or feeds.problems:
            feeds = await asyncio.to_thread(copied_feeds, after.policy, contents, feeds)
        if in_force.group_contents(after.policy, feeds) != after.policy.contents:
            spare = controller.installer.spare
            after, feeds = await asyncio.to_thread(
                in_force.with_groups, after, feeds, spare, anyhow=True
            )
        if is_new or (deadline is None) != (before.deadline is None):
            after = after.with_deadline(deadline)
        await asyncio.to_thread(self._unmerged.keep, copies.left_out(own, offer))
        await self._put_in_force(after, feeds, history, parcels)
        if _renumbers(before.revision, after.revision):
            daemon.session_sync.catch_up_again()
        if leases != in_force.leases.held:
            in_force.leases.become(leases)
        if is_new:
            self._journal.log_revision(daemon.current.revision, ", copied from the peer")
            # A change of `pair` breaks the link, so the answer goes first.
            asyncio.get_running_loop().call_soon(daemon.follow_pair)
        if after.signatures.root != before.signatures.root:
            await asyncio.to_thread(note_own_signatures, daemon.store, after)
        if unused := {path: its for path, its in fetched.items() if path not in feeds.contents}:
            await asyncio.to_thread(self._store.keep_feeds, {**feeds.contents, **unused})

    async def _fetch_revision(self, number: int, digest: str) -> Revision:
        packed = await self._fetch("revision", digest, {})
        return await asyncio.to_thread(copies.unpack_revision, packed, number, digest)

    async def _fetch_parcels(self, offer: Offer, latest: Revision) -> dict[str, Parcel]:
        """Those that the store lacks, and the latest revision's."""
        current, kept = self._daemon.current, await asyncio.to_thread(self._store.parcel_roots)
        known, found = dict(current.signatures.files), {}
        for root in dict.fromkeys([*latest.parcels.values(), *offer.parcels]):
            if root not in kept and root != current.signatures.root:
                packed = await self._fetch("parcel", root, known)
                found[root] = await asyncio.to_thread(copies.unpack_parcel, root, packed, known)
                known |= found[root].files
            elif root in latest.parcels.values():
                found[root] = await asyncio.to_thread(self._own_parcel, current, root)
        return found

    async def _fetch_feeds(self, offer: Offer) -> tuple[Callable[[Path], Feed], dict[Path, Feed]]:
        """Returns a way to get each offered feed, and those that this member lacked."""
        feeds, fetched = self._in_force.feeds, {}
        own = await asyncio.to_thread(self._feed_digests, feeds)
        for name, (digest, size) in offer.feeds.items():
            if own.get(path := Path(name), [""])[0] != digest:
                packed = await self._fetch("feed", digest, {})
                fetched[path] = await asyncio.to_thread(_as_feed, path, packed, digest, size)

        def contents(path: Path) -> Feed:
            if str(path) not in offer.feeds or not (
                feed := fetched.get(path) or self._in_force.last_good(path)
            ):
                raise garbled()
            return feed

        return contents, fetched

    async def _draft(
        self,
        revision: Revision,
        leases: Mapping[str, Lease],
        parcels: Mapping[str, Parcel],
        is_new: bool,
    ) -> Draft:
        daemon = self._daemon
        spare = daemon.controller.installer.spare
        after = await asyncio.to_thread(
            draft, revision, daemon.pipeline, daemon.options, spare, leases
        )
        if not is_new:
            return replace(daemon.current, policy=after.policy, plan=after.plan)
        daemon.check_stack(after.policy)
        daemon.check_pair(after.policy)
        await daemon.controller.ports.check(after.policy)
        check_programs(after.policy)
        return after.with_parcels(**{use: parcels[root] for use, root in revision.parcels.items()})

    async def _put_in_force(
        self, after: Draft, feeds: Feeds, history: list[Revision], parcels: Mapping[str, Parcel]
    ) -> None:
        daemon, in_force = self._daemon, self._in_force
        before, controller, is_relisted = daemon.current, daemon.controller, False
        if feeds is not in_force.feeds or self._owes_blocks:
            blocked = await asyncio.to_thread(lambda: feeds.networks | daemon.store.blocks())
            controller.blocks.check_room(blocked)
            is_relisted = True
        async with enforcing(controller, after.policy, feeds.profiles, []):
            if after.policy is not before.policy:
                with controller.servers.site_sync.changing_to(after.signatures):
                    await controller.apply(after.policy, after.plan)
            if after.revision is before.revision:
                in_force.current = after
                in_force.set_feeds(feeds)
            else:
                in_force.become_copy(after, feeds, history[1:], parcels.values())
        if is_relisted:
            self._owes_blocks = True
            await controller.block(blocked)
            self._owes_blocks = False
        await asyncio.to_thread(in_force.save)


def _as_feed(path: Path, packed: bytes, digest: str, size: int) -> Feed:
    if copies.text_digest(text := packed.decode(errors="replace")) != digest:
        raise garbled()
    return Feed(size, text, stamp(path))
