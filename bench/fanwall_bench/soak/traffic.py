"""The mix of traffic: users, each a thread that does one kind of thing again and again."""

import random
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from fanwall_bench.soak import clients
from fanwall_bench.soak.exchanges import (
    DROP_MARK,
    HUNG_SECONDS,
    PART_FAILED,
    REFUSED_MARK,
    WATCH_MARK,
    Exchange,
    Results,
)
from fanwall_bench.soak.origins import serving
from fanwall_bench.soak.ways import WEBSITES, Service, Way, fixed_addresses
from fanwall_bench.transfer import make_certificate
from fanwall_controller.telemetry.journal import KEPT
from fanwall_lab.nodes import Host

MB = 1_000_000
_HEAD = 1 << 20  # Suricata's stock reassembly depth
_LONGEST_IDLE = 700  # seconds; stock Suricata forgets a flow after 600
_PORTS_OF_AN_UPLINK = 8000


@dataclass(frozen=True)
class User:
    exchange: Exchange
    dice: random.Random
    finishing: threading.Event

    @property
    def name(self) -> str:
        return f"www.{self.exchange.way.permitted_domain}"

    def coin(self) -> bool:
        return self.dice.random() < 0.5

    def long_transfer(self) -> None:
        """It is slow, so that most faults meet it in its tail. One mark in it only alerts."""
        exchange = self.exchange
        exchange.size, exchange.rate = self.dice.randrange(3 * MB, 15 * MB), 0.6 * MB
        exchange.mark, exchange.marked_at = WATCH_MARK, self.dice.randrange(exchange.size)
        self._transfer()

    def burst(self) -> None:
        self.exchange.size = self.dice.randrange(2 * MB, 6 * MB)
        self._transfer()

    def short_request(self) -> None:
        self.exchange.size = int(10 ** self.dice.uniform(2, 5))
        self._transfer()

    def ftp_transfer(self) -> None:
        self.exchange.size, self.exchange.rate = int(10 ** self.dice.uniform(4, 6.5)), 0.6 * MB
        self._transfer()

    def _transfer(self) -> None:
        if self.exchange.way.service is Service.ftp:
            clients.ftp(self.exchange, upload=self.coin(), passive=self.coin())
        else:
            clients.transfer(self.exchange, self.name, upload=self.coin())

    def kept_alive(self) -> None:
        self._repeat(self.dice.randrange(5, 30), self.dice.uniform(0.1, 2))

    def idle(self) -> None:
        self._repeat(2, 10 * (_LONGEST_IDLE / 10) ** self.dice.random())

    def _repeat(self, requests: int, idle: float) -> None:
        """Its bodies stay within the head: past it, a profile with domains resets a request."""
        exchange = self.exchange
        exchange.size, exchange.idle = self.dice.randrange(100, _HEAD // 40), idle
        with clients.connected(exchange, self.name) as stream:
            clients.request(exchange, stream, self.name)
            for _ in range(requests - 1):
                self.finishing.wait(idle)
                clients.request(exchange, stream, self.name, upload=self.coin())

    def lookup(self) -> None:
        clients.look_up(self.exchange, f"n{self.exchange.number}.{self.name}")

    def _forbid(self, mark: str, longest: float) -> None:
        self.exchange.is_forbidden, self.exchange.mark = True, mark
        self.exchange.patience = self.dice.uniform(2, longest)

    def payload_in_a_head(self) -> None:
        self._plant(int(10 ** self.dice.uniform(1, 5.9)))

    def payload_in_a_tail(self) -> None:
        self._plant(self.dice.randrange(3 * _HEAD // 2, 4 * _HEAD))

    def _plant(self, offset: int) -> None:
        """Its sender repeats the marked segment for as long as the client stays."""
        exchange = self.exchange
        self._forbid(DROP_MARK, 20)
        exchange.size, exchange.marked_at = offset + MB // 4, offset
        exchange.rate = self.dice.choice((0, MB))
        self._transfer()

    def payload_in_a_datagram(self) -> None:
        self._forbid(DROP_MARK, 4)
        clients.look_up(self.exchange, f"{self.exchange.label}.{self.name}")

    def forbidden_path(self) -> None:
        self._forbid(REFUSED_MARK, 10)
        clients.transfer(self.exchange, self.name, path=f"/etc/passwd/{self.exchange.label}")

    def refused_domain(self) -> None:
        self._forbid(REFUSED_MARK, 5)
        exchange = self.exchange
        client = clients.look_up if exchange.way.service is Service.dns else clients.transfer
        client(exchange, f"{exchange.label}.{exchange.way.refused_domain}")

    def refused_application(self) -> None:
        self._forbid(REFUSED_MARK, 5)
        clients.greet_as_ssh(self.exchange)


@dataclass(frozen=True)
class Habit:
    act: Callable[[User], None]
    users: int
    pause: float  # mean seconds between the starts of a user's exchanges, if they are shorter
    services: tuple[Service, ...]
    suits: Callable[[Way], object] = lambda way: True

    @property
    def kind(self) -> str:
        return self.act.__name__.replace("_", " ")


def _drops(way: Way) -> bool:
    return way.drops_by_signature


def _refuses_ssh(way: Way) -> bool:
    return way.is_enforced and not way.permits("ssh")


_HTTP, _DNS, _WEB = (Service.http,), (Service.dns,), (Service.http, Service.tls)
_CLEAR = Service.http, Service.ftp
PERMITTED = (
    Habit(User.long_transfer, 4, 0.5, _WEB),
    Habit(User.burst, 1, 8, _WEB),
    Habit(User.short_request, 4, 0.4, _WEB),
    Habit(User.kept_alive, 4, 0.5, _WEB),
    Habit(User.idle, 16, 2, _WEB),
    Habit(User.ftp_transfer, 1, 1, (Service.ftp,)),
    Habit(User.lookup, 3, 0.18, _DNS),
)
FORBIDDEN = (
    Habit(User.payload_in_a_head, 2, 10, _CLEAR, _drops),
    Habit(User.payload_in_a_tail, 3, 10, _CLEAR, _drops),
    Habit(User.payload_in_a_datagram, 1, 1, _DNS, _drops),
    Habit(User.forbidden_path, 2, 1, _HTTP, _drops),
    Habit(User.refused_domain, 1, 1.5, (*_WEB, *_DNS), lambda way: way.refused_domain),
    Habit(User.refused_application, 1, 2, _HTTP, _refuses_ssh),
)


def _keep_using(
    habit: Habit, ways: list[Way], seed: str, results: Results, finishing: threading.Event
) -> None:
    dice, rules = random.Random(seed), sorted({way.rule.name for way in ways})
    due = time.monotonic()
    try:
        while True:
            # It catches up after a fault, so that memory does not follow the machine's other load.
            due = max(due + dice.uniform(0, 2 * habit.pause), time.monotonic() - HUNG_SECONDS)
            if finishing.wait(due - time.monotonic()):
                return
            rule = dice.choice(rules)  # first, or a rule with many ways would get most traffic
            way = dice.choice([way for way in ways if way.rule.name == rule])
            user = User(results.begin(habit.kind, way), random.Random(dice.random()), finishing)
            with way.client.namespace.entered():
                clients.carry_out(results, user.exchange, partial(habit.act, user))
    except Exception as error:
        results.fail(PART_FAILED, f"the soak's own {habit.kind} stopped: {error!r}")
        raise


def fill_alert_history(ways: list[Way], results: Results) -> None:
    """The users' alerts alone would take half an hour to, and look like a leak meanwhile."""
    way = next((each for each in ways if each.service is Service.http and _drops(each)), None)
    if way:
        exchange = results.begin("transfer that fills the alerts' history", way)
        exchange.size, exchange.rate = 2000 * KEPT, MB
        exchange.mark, exchange.is_all_marked = WATCH_MARK, True
        client = partial(clients.transfer, exchange, f"www.{way.permitted_domain}")
        with way.client.namespace.entered():
            clients.carry_out(results, exchange, client)


@contextmanager
def running_origins(
    hosts: list[Host], ways: list[Way], directory: Path, results: Results
) -> Iterator[None]:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*make_certificate(directory))
    services = {way.server[1]: way.service for way in ways}
    with ExitStack() as stack:
        for host in hosts:
            with host.namespace.entered():
                for address in fixed_addresses(host):
                    for port, service in services.items():
                        stack.enter_context(serving(str(address), port, service, results, tls))
        yield


def _separate_ports(hosts: list[Host]) -> None:
    """The uplinks' hosts share their addresses, so each gets ports of its own.

    A reply that is not translated takes another uplink while its own is withdrawn. The internet
    would deliver it, so the host there must at least not answer it with a reset.
    """
    uplinks = [host for host in hosts if set(WEBSITES) & set(host.plan.beyond)]
    for number, host in enumerate(uplinks, 1):
        first, last = number * _PORTS_OF_AN_UPLINK, (number + 1) * _PORTS_OF_AN_UPLINK - 1
        host.namespace.sysctl("ipv4/ip_local_port_range", f"{first} {last}")
        for other, version in product(set(uplinks) - {host}, ("-4", "-6")):
            other.namespace.run(
                "ip", version, "rule", "add", "sport", f"{first}-{last}", "blackhole"
            )


@contextmanager
def running_users(
    hosts: list[Host], ways: list[Way], seed: int, results: Results
) -> Iterator[None]:
    """At its end, each user finishes its exchange, and an idle one makes its last request."""
    _separate_ports(hosts)
    finishing, threads = threading.Event(), []
    for habit in (*PERMITTED, *FORBIDDEN):
        suited = [way for way in ways if way.service in habit.services and habit.suits(way)]
        for number in range(habit.users if suited else 0):
            arguments = habit, suited, f"{seed} {habit.kind} {number}", results, finishing
            threads.append(threading.Thread(target=_keep_using, args=arguments, daemon=True))
            threads[-1].start()
    try:
        yield
    finally:
        finishing.set()
    for thread in threads:
        thread.join()
