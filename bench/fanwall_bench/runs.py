"""Streams through a lab, with what the links, the servers and the receiver saw of them."""

from collections import Counter
from dataclasses import dataclass, field

from fanwall_bench.links import LinkMeter
from fanwall_bench.testbed import CLIENT, SERVER
from fanwall_bench.transfer import streaming
from fanwall_lab.arrivals import checking_order
from fanwall_lab.lab import Lab
from fanwall_lab.streams import Tally

_COUNTERS = "released", "offloaded", "carried", "suspect"


@dataclass
class Runs:
    """Runs streams of one payload, and collects their results. Only order includes the warm-up."""

    lab: Lab
    payload: str = "noise"
    download: bool = False
    rates: list[float] = field(default_factory=list)  # Mb/s
    link_shares: list[float] = field(default_factory=list)  # busiest server link over the stream
    homes: list[str | None] = field(default_factory=list)
    packets: int = 0
    out_of_order: int = 0
    handled: Counter[str] = field(default_factory=Counter)  # inspected or held, by server
    totals: Counter[str] = field(default_factory=Counter)  # heartbeat counters, of all servers

    def add(self, seconds: int, longer_warm_up: float = 0) -> float:
        receiver = CLIENT if self.download else SERVER
        with (
            checking_order(self.lab.hosts[receiver], to_the_end=False) as order,
            streaming(self.lab.network, self.payload, self.download) as receive,
        ):
            if longer_warm_up:
                receive(longer_warm_up)
            tally, links = Tally(self.lab), LinkMeter(self.lab.network)
            self.rates.append(receive(seconds))
            links.stop()
            self.homes.append(tally.home())
            self.handled.update(tally.by_server("inspected", "carried"))
            self.totals.update({counter: tally.total(counter) for counter in _COUNTERS})
        stream_bytes = max(links.host(receiver).sent_bytes, 1)
        self.link_shares.append(links.busiest_server_bytes() / stream_bytes)
        self.packets += order.packets
        self.out_of_order += order.out_of_order
        return self.rates[-1]
