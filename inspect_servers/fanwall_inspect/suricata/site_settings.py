"""The settings that follow the site and the machine: HOME_NET, flow timeouts and memcaps."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from fanwall.site import HomeNet, Site
from fanwall_inspect.suricata.settings import Settings

HOME_NET = "vars.address-groups.HOME_NET"
STOCK_HOME_NET = "[192.168.0.0/16,10.0.0.0/8,172.16.0.0/12]"

_KIB, _MIB = 1 << 10, 1 << 20
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmg])i?b)?\s*", re.IGNORECASE)
# Suricata hears of a spread session only every 4 s, and rounds times to whole seconds.
TIMEOUT_MARGIN = 6
# For each flow state: the policy's timeout that applies, and Suricata's built-in default. Only
# TCP's emergency timeouts are raised, since other flows simply restart at their next packet.
_TIMEOUTS = {
    "tcp.new": ("tcp_opening", 30),
    "tcp.established": ("tcp_established", 300),
    "tcp.closed": ("tcp_closing", 0),
    "tcp.emergency-new": ("tcp_opening", 10),
    "tcp.emergency-established": ("tcp_established", 100),
    "tcp.emergency-closed": ("tcp_closing", 0),
    "udp.new": ("udp", 30),  # a flow is new until it is answered
    "udp.established": ("udp", 300),
    "icmp.new": ("icmp", 30),
    "icmp.established": ("icmp", 300),
    "default.new": ("other", 30),
    "default.established": ("other", 300),
}


@dataclass(frozen=True)
class _Memcap:
    stock: int  # in the suricata.yaml that comes with Suricata
    per_session: int  # bytes, with room for flows that have ended but not timed out
    share: int  # the cap is at most the machine's memory divided by this


_MEMCAPS = {
    "flow.memcap": _Memcap(128 * _MIB, 2 * _KIB, 8),
    "stream.memcap": _Memcap(64 * _MIB, 2 * _KIB, 12),
    "stream.reassembly.memcap": _Memcap(256 * _MIB, 256 * _KIB, 4),
    "host.memcap": _Memcap(32 * _MIB, 512, 64),
    "ippair.memcap": _Memcap(32 * _MIB, 512, 64),
    "detect.thresholds.memcap": _Memcap(16 * _MIB, 256, 64),  # only Suricata 8 has this one
}
# Each hash table's stock size and sessions per bucket. Suricata allocates these in full at start.
_HASH_TABLES = {"flow": (65536, 4), "host": (4096, 32), "ippair": (4096, 32)}
_BUCKET_BYTES = 64
_LEAST_PER_SESSION = {"flow.memcap": 384, "stream.memcap": 320}  # bytes for one TCP session


def parse_size(text: str) -> int | None:
    """Bytes, as Suricata 7 ("128mb") or 8 ("128 MiB") writes them."""
    match = _SIZE.fullmatch(text)
    return int(float(match[1]) * _KIB ** " kmg".index((match[2] or " ").lower())) if match else None


@cache
def machine_memory() -> int:
    """The machine's memory in bytes, or the lowest limit of this process's control groups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, place = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for group in (Path(place), *Path(place).parents):
            with suppress(OSError, ValueError):
                limits.append(int(Path(f"/sys/fs/cgroup/{controllers}{group}/{name}").read_text()))
    return min(limits)


@dataclass(frozen=True)
class SiteSettings:
    """Derives settings from the site, keeping any that the user gave by --set or changed."""

    user: Settings
    assigned: Collection[str]
    site: Site
    memory: int

    @cached_property
    def home_net(self) -> HomeNet:
        value = self.user.get(HOME_NET, STOCK_HOME_NET)
        if HOME_NET in self.assigned or _members(value) != _members(STOCK_HOME_NET):
            return HomeNet(value, "user")
        if self.site.home_networks:
            return HomeNet(f"[{','.join(self.site.home_networks)}]", "policy")
        return HomeNet(value, "stock")

    @property
    def variables(self) -> dict[str, str]:
        """The rule variables for Suricata and the prefilter, which a rule reload can change."""
        return {HOME_NET: self.home_net.value}

    @cached_property
    def limits(self) -> dict[str, str]:
        """The home Suricata's timeouts, memcaps and hash sizes, which only a restart can change."""
        chosen = {**self._timeouts(), **self._memcaps(), **self._hash_sizes()}
        return {key: str(value) for key, value in chosen.items()}

    @cached_property
    def memcaps(self) -> dict[str, int]:
        """Each memcap in bytes, where 0 means no limit."""
        sizes = {key: self.user.get(key, str(cap.stock)) for key, cap in _MEMCAPS.items()}
        return {key: parse_size(text) or 0 for key, text in sizes.items()} | self._memcaps()

    @cached_property
    def sessions(self) -> int:
        """How many of the firewall's sessions the memcaps hold."""
        held = (self.memcaps[key] // size for key, size in _LEAST_PER_SESSION.items())
        return min([*filter(None, held), self.site.capacity])

    @cached_property
    def flow_timeouts(self) -> dict[str, int]:
        """How long the home Suricata remembers an established flow, by protocol."""
        settings = self.user.updated(self.limits)
        return {
            key.removesuffix(".established"): _seconds(settings, key)
            for key in _TIMEOUTS
            if key.endswith(".established")
        }

    def forgets_sooner_than(self, other: "SiteSettings") -> bool:
        return any(
            seconds < other.flow_timeouts[key] for key, seconds in self.flow_timeouts.items()
        )

    def _timeouts(self) -> dict[str, int]:
        """Raises even the user's timeouts, or Suricata would forget sessions that are open."""
        timeouts = {
            key: max(_seconds(self.user, key), self.site.timeouts[name] + TIMEOUT_MARGIN)
            for key, (name, _) in _TIMEOUTS.items()
            if name in self.site.timeouts
        }
        # Suricata replaces an emergency timeout that exceeds the usual one with a tenth of that.
        return {
            f"flow-timeouts.{key}": min(seconds, timeouts[key.replace("emergency-", "")])
            for key, seconds in timeouts.items()
        }

    def _memcaps(self) -> dict[str, int]:
        return {
            key: max(cap.stock, min(cap.per_session * self.site.capacity, self.memory // cap.share))
            for key, cap in _MEMCAPS.items()
            if self.site.capacity and self._is_stock(key, cap.stock)
        }

    def _hash_sizes(self) -> dict[str, int]:
        """A hash table counts against its memcap, so it gets at most an eighth of that."""
        sizes = {}
        for name, (stock, load) in _HASH_TABLES.items():
            room = self.memcaps[f"{name}.memcap"] // _BUCKET_BYTES // 8
            size = min(self.site.capacity // load, room)
            if size > stock and self._is_stock(f"{name}.hash-size", stock):
                sizes[f"{name}.hash-size"] = size
        return sizes

    def _is_stock(self, key: str, stock: int) -> bool:
        return key not in self.assigned and parse_size(self.user.get(key, str(stock))) == stock


def _members(addresses: str) -> set[str]:
    return set(re.findall(r"[^\s\[\],]+", addresses))


def _seconds(settings: Settings, state: str) -> int:
    text = settings.get(f"flow-timeouts.{state}")
    return int(text) if text.isdecimal() else _TIMEOUTS[state][1]
