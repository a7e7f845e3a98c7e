"""The addresses that this member of a pair has blocked or unblocked without its peer's knowing."""

from fanwall.policy.model import AddressSet
from fanwall.policy.ranges import merge
from fanwall_controller.config.store import Store

_NOTE = "unshared blocks"


class UnsharedBlocks:
    """They are stored, since a member may die with them. Hold the daemon's lock to change them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.changes = 0
        self.has_ever_shared: bool
        self.has_ever_shared, *ranges = store.note(_NOTE) or (False, (), ())
        self.addresses = AddressSet(*(tuple(map(tuple, each)) for each in ranges))

    def add(self, given: AddressSet) -> None:
        own = self.addresses
        self._become(
            AddressSet(merge((*own.v4, *given.v4)), merge((*own.v6, *given.v6))),
            self.has_ever_shared,
        )

    def clear(self) -> None:
        if self.addresses.v4 or self.addresses.v6 or not self.has_ever_shared:
            self._become(AddressSet((), ()), has_shared=True)

    def _become(self, addresses: AddressSet, has_shared: bool) -> None:
        self._store.set_note(_NOTE, [has_shared, addresses.v4, addresses.v6])
        self.addresses, self.has_ever_shared = addresses, has_shared
