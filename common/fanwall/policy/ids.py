"""Numeric ids for names. Open sessions store the ids, so a name keeps its id across commits."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from fanwall.policy.problems import Invalid

Name = TypeVar("Name", bound=Hashable)


class IdPool(Generic[Name]):
    """Names that are known keep their ids. New ones get ids that no known name has."""

    def __init__(self, kind: str, limit: int, known: Mapping[Name, int] | None = None) -> None:
        self._kind = kind
        self._limit = limit
        self._known = known or {}
        self._free = sorted(set(range(1, limit + 1)) - set(self._known.values()), reverse=True)
        self.given: dict[Name, int] = {}

    def take(self, name: Name) -> int:
        if name not in self.given:
            self.given[name] = self._known.get(name) or self._fresh()
        return self.given[name]

    def _fresh(self) -> int:
        if self._free:
            return self._free.pop()
        if self._known:
            raise Invalid(
                f"more than {self._limit} {self._kind}, with those of the running policy; "
                "remove the old ones in one commit and add the new in the next"
            )
        raise Invalid(f"more than {self._limit} {self._kind}; use fewer")
