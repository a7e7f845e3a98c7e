"""What a failover between two firewalls costs a download, and the other open sessions."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from fanwall.errors import FanwallError
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.linux_pair import ADVERT_SECONDS, LinuxPair, linux_pair
from fanwall_bench.peers import OURS
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import run_rounds
from fanwall_bench.testbed import CLIENT, SERVER, Testbed
from fanwall_lab.connections import Connections, connecting, echoing
from fanwall_lab.lab import Lab
from fanwall_lab.leaks import DROP_MARK, watching_for_leaks
from fanwall_lab.network import Network
from fanwall_lab.pair import LINK, Pair
from fanwall_lab.streams import Tally
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, once_past, start_origin

LINUX = "keepalived, conntrackd, nftables"
KILLED, STOPPED, PLANNED = "every process killed", "machine stopped", "planned failover"

_AIMS_MS = {KILLED: 2000, PLANNED: 500}
_AIM_SHARE = 0.999
_STANDING_PORT, _ARRIVING_PORT, _MARKED_PORT = 5301, 5302, 5303
_ARRIVALS_A_SECOND, _MOST_ARRIVALS = 100, 3000
_AGE_SECONDS = 1  # a session that was this old at the fault should go on
_INSIDE = "10.0.0.0/8"


def _stop_machine(pair: Pair, active: str) -> None:
    """Not even its kernel answers any more, so the standby gets no hint from the link."""
    pair[active].freeze()
    pair.cut(LINK)


_FAULTS: dict[str, Callable[[Pair, str], object]] = {
    "none": lambda pair, active: None,
    KILLED: Pair.kill,
    STOPPED: _stop_machine,
    "controller killed": partial(Pair.kill, controller_only=True),
    PLANNED: lambda pair, active: pair[active].call("failover"),
}
_LINUX_FAULTS = {STOPPED: LinuxPair.stop_machine, PLANNED: LinuxPair.hand_over}


@dataclass(frozen=True)
class _Run:
    pause_ms: float
    is_intact: bool
    sessions: int
    went_on: int
    untranslated: int
    marked: int
    uninspected: int


@dataclass(frozen=True)
class Row:
    firewall: str
    fault: str
    longest_pause_ms: Figure
    intact: int
    sessions: int  # this and the rest are sums over the runs
    went_on: int
    untranslated: int
    marked: int
    uninspected: int

    @staticmethod
    def of(firewall: str, fault: str, runs: list[_Run]) -> "Row":
        counts = "is_intact", "sessions", "went_on", "untranslated", "marked", "uninspected"
        sums = (sum(getattr(run, count) for run in runs) for count in counts)
        return Row(firewall, fault, Figure.of([run.pause_ms for run in runs]), *sums)


@dataclass(frozen=True)
class PairFailover(Report):
    sessions: int
    servers: int
    rows: list[Row]

    def title(self) -> str:
        return (
            f"A fault of the active firewall, during a translated download that is spread over"
            f" {self.servers} servers. {self.sessions:,} other TCP connections are open, and"
            f" {_ARRIVALS_A_SECOND} more open each second. The pause is curl's longest: median and"
            f" range. Sessions count if they were {_AGE_SECONDS} s old, and go on if the client"
            f" then answers the server. Linux inspects nothing, and its adverts are"
            f" {ADVERT_SECONDS:g} s apart"
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "firewall": row.firewall,
                "fault": row.fault,
                "pause, ms": row.longest_pause_ms.show(0),
                "intact": f"{row.intact} of {len(row.longest_pause_ms.runs)}",
                "sessions lost": f"{row.sessions - row.went_on:,} of {row.sessions:,}",
                "untranslated": f"{row.untranslated:,}",
                "marked payloads through": f"{row.uninspected:,} of {row.marked:,}",
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        return [
            Target(
                f"A pair with {self.sessions:,} sessions: {row.fault}",
                f"a pause under {aim:,} ms; {_AIM_SHARE:.1%} go on; no leak",
                f"{row.longest_pause_ms.most:,.0f} ms at most; {row.went_on / row.sessions:.2%};"
                f" {row.untranslated + row.uninspected} leaked",
                row.longest_pause_ms.most < aim
                and row.intact == len(row.longest_pause_ms.runs)
                and row.went_on >= _AIM_SHARE * row.sessions
                and not row.untranslated + row.uninspected,
            )
            for row in self.rows
            if row.firewall == OURS and (aim := _AIMS_MS.get(row.fault))
        ]

    def headline(self) -> str:
        ours = {row.fault: row for row in self.rows if row.firewall == OURS}
        killed, planned = ours[KILLED], ours[PLANNED]
        return (
            f"Killing every process of a pair's active firewall paused a download for"
            f" {killed.longest_pause_ms.most:,.0f} ms, and {killed.went_on:,} of"
            f" {killed.sessions:,} open connections went on. A planned failover paused it for"
            f" {planned.longest_pause_ms.most:,.0f} ms."
        )


@contextmanager
def _standing(network: Network, sessions: int) -> Iterator[Connections]:
    client, server = network.hosts[CLIENT], network.hosts[SERVER]
    start_origin(server)
    with connecting(client, server, server.address(), _STANDING_PORT, sessions) as standing:
        standing.wait_for(sessions)
        # Each carries data once, so that no session is only a handshake.
        if (working := echoing(standing.opened)) < sessions:
            raise FanwallError(f"only {working:,} of {sessions:,} connections work before a fault")
        yield standing


def _run(network: Network, standing: Connections, size: int, fault: Callable[[], object]) -> _Run:
    client, server = network.hosts[CLIENT], network.hosts[SERVER]
    address = server.address()
    page, faults = Page(address, size), list[Future[float]]()

    def timed_fault() -> float:
        fault()
        return time.monotonic()

    with (
        watching_for_leaks(client, server, (address, _MARKED_PORT), _INSIDE) as leaks,
        connecting(
            client, server, address, _ARRIVING_PORT, _MOST_ARRIVALS, _ARRIVALS_A_SECOND
        ) as arriving,
        ThreadPoolExecutor(1) as thread,  # so that curl is read meanwhile
    ):
        arriving.wait_for(2 * _AGE_SECONDS * _ARRIVALS_A_SECOND)
        strike = once_past(size // 4, lambda: faults.append(thread.submit(timed_fault)))
        got = download(client, page, strike)
        if not (faults and faults[0].done()):
            raise FanwallError(got.error or "the download ended before the fault; add --megabytes")
        # The fault's end is its latest possible time, which makes the most sessions count.
        struck = faults[0].result()
        young = [each for each in arriving.opened if each.opened_at <= struck - _AGE_SECONDS]
        went_on = echoing([*standing.opened, *young])
        echoed_marks = echoing(young, DROP_MARK, patience=1)
    return _Run(
        pause_ms=1000 * got.longest_pause,
        is_intact=got.sha256 == page.sha256(),
        sessions=len(standing.opened) + len(young),
        went_on=went_on,
        untranslated=leaks.untranslated,
        marked=leaks.marked_sent + len(young),
        uninspected=leaks.uninspected + echoed_marks,
    )


def _run_ours(lab: Lab, standing: Connections, size: int, fault: str) -> _Run:
    pair = lab.pair
    assert pair
    active = pair.active
    tally = Tally(replace(lab, firewall=pair[active]))

    def strike() -> None:
        wait_until(lambda: tally.total("spread"), what="the download to be spread")
        _FAULTS[fault](pair, active)

    run = _run(lab.network, standing, size, strike)
    if fault == STOPPED:
        pair.kill(active)
        pair.mend(LINK)
    pair.start(active)
    pair.wait_settled()
    return run


def _run_linux(testbed: Testbed, sessions: int, size: int, fault: str) -> _Run:
    with linux_pair(testbed) as pair, _standing(pair.network, sessions) as standing:
        return _run(pair.network, standing, size, partial(_LINUX_FAULTS[fault], pair))


def measure(
    testbed: Testbed, servers: int, sessions: int, megabytes: int, *, repeats: int, with_peer: bool
) -> PairFailover:
    """Our runs share one lab and its connections, so each fault meets a peer that has caught up."""
    size, rows = megabytes * 1_000_000, []
    if with_peer:
        trials = {
            each: partial(_run_linux, testbed, sessions, size, each) for each in _LINUX_FAULTS
        }
        runs = run_rounds(trials, repeats, testbed.progress)
        rows = [Row.of(LINUX, fault, its) for fault, its in runs.items()]
    with (
        replace(testbed, pair=True).lab(servers, spread="always") as lab,
        _standing(lab.network, sessions) as standing,
    ):
        trials = {each: partial(_run_ours, lab, standing, size, each) for each in _FAULTS}
        runs = run_rounds(trials, repeats, testbed.progress)
        rows[:0] = [Row.of(OURS, fault, its) for fault, its in runs.items()]
        return PairFailover(Circumstances.of(lab.network.settings), sessions, servers, rows)
