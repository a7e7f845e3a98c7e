"""A tour of the firewall in a lab of its own. It checks each claim that it marks "ok"."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from threading import Timer

from fanwall.errors import FanwallError
from fanwall_lab.arrivals import checking_order, recording
from fanwall_lab.caps import Caps
from fanwall_lab.demo.screen import Screen
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.lab import Lab, drain_all_but, running_lab
from fanwall_lab.network import Network, check_machine, running_network
from fanwall_lab.plain import bump_in_the_wire
from fanwall_lab.streams import Tally, stream
from fanwall_lab.switches import SwitchKind
from fanwall_lab.topology import LabSettings
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, start_origin

MARK = b"FANWALL-DROP-ME"
MEGABYTE = 1_000_000

_POLICY = Path(__file__).with_name("policy.yaml")
_CLIENT, _SERVER = "laptop", "internet"
_WEBSITE = "203.0.113.10"
_NAT_ADDRESS = "198.51.100.1"
_PASSWORD_FILE_SID, _MARK_SID = 9000001, 9000004
_STREAM_PORT = 5201
_STREAM_SECONDS, _WARM_UP_SECONDS = 5, 5  # the warm-up outlasts the head
# Four servers stay busy only with several stripes in flight for each. CUBIC needs about this long
# to grow its window that far, whatever the rate.
_SPREAD_WARM_UP_SECONDS = 12
# Four servers must be slower than BMv2, even on a busy machine. A cap alone cannot do that, because
# an idle server would use up most of so small a cap. So each packet of the stream is also made
# costly to inspect, at about 5 microseconds for each of these rules. With half as many, BMv2's
# short queues lose packets often enough to keep TCP's window too small.
_SERVER_CPU = 0.1
_COSTLY_RULES = 90
_FIRST_COSTLY_SID = 9000100
_SATURATED = 0.6  # the share of the time at their caps above which the servers set the rate
_ALERT_SECONDS = 60


def run_demo(switch: SwitchKind) -> None:
    screen = Screen()
    check_machine()
    screen.console.print("fanwall: one session, inspected by four servers at once", style="bold")
    screen.say(f"{_CLIENT} --- P4 switch ({switch}) --- {_SERVER}")
    with tempfile.TemporaryDirectory(prefix="fanwall-") as directory, ExitStack() as stack:
        settings = _settings(screen, switch, _write_rules(Path(directory)))
        with screen.waiting("building a lab") as update:
            starting = running_lab(
                settings, Path(directory), lambda late: update(f"waiting for {', '.join(late)}")
            )
            lab = stack.enter_context(starting)
        start_origin(lab.hosts[_SERVER])
        _download_through_nat(screen, lab)
        _denied_port(screen, lab)
        _blocked_request(screen, lab)
        _blocked_deep_inside(screen, lab)
        plain = _plain_stream(screen, settings)
        # In the other order, one server's measured capacity would be that for the costly rules
        # and the others' that for the cheap downloads, so they would start with unequal shares.
        spread = _spread_stream(screen, lab)
        pinned = _pinned_stream(screen, lab)
    servers = "each server capped as a whole" if settings.server_cpu else "no caps"
    screen.console.print(
        f"\nWith {servers}, fanwall ran at {pinned / plain:.1f}x plain Suricata's rate\n"
        f"on one server, and at {spread / plain:.1f}x on four. "
        f"So spreading gained {spread / pinned:.1f}x.",
        style="bold",
    )
    screen.console.print(
        f"Each rate is one run of {_STREAM_SECONDS} s. The costly rules are synthetic, and cheaper "
        "rules gain less.\ndocs/performance.md has the gains and losses with a real rule set.\n"
        "The lab is gone."
    )


def _write_rules(directory: Path) -> Path:
    # The expressions differ, so that the gain is that of spreading alone. Equal ones share their
    # compiled code in the prefilter, which then runs three times as fast as Suricata.
    costly = "".join(
        f'alert tcp-pkt any any -> any {_STREAM_PORT} (msg:"LAB Costly"; content:"|00|"; '
        f'pcre:"/\\w{{{32 + number}}}/"; sid:{_FIRST_COSTLY_SID + number};)\n'
        for number in range(_COSTLY_RULES)
    )
    rules = directory / "demo.rules"
    rules.write_text(LAB_RULES.read_text() + costly)
    return rules


def _settings(screen: Screen, switch: SwitchKind, rules: Path) -> LabSettings:
    """Always spreads, since `auto` needs a load that a slow machine might never generate."""
    settings = LabSettings(
        policy_file=_POLICY,
        switch=switch,
        signatures=rules,
        spread="always",
        congestion_control="cubic",  # Linux's default. BBR may keep too few stripes in flight
    )
    screen.say(f"{_COSTLY_RULES} of the rules search iperf3's packets with a regular expression.")
    try:
        with Caps() as trial:
            trial.set("trial", _SERVER_CPU)
    except FanwallError as error:
        screen.say(f"Four servers share this machine's cores, so expect no gain ({error}).")
        return settings
    screen.say(f"Four servers hang off the switch, each capped at {_SERVER_CPU:.0%} of a core.")
    screen.say("A cap covers the whole server: its Suricata, its agent and their supervisor.")
    screen.say("The cap and those rules are chosen to make the servers slower than even BMv2.")
    return replace(settings, server_cpu=_SERVER_CPU, threaded_receiving=True)


def _download_through_nat(screen: Screen, lab: Lab) -> None:
    screen.step("A download through NAT")
    page = Page(_WEBSITE, 10 * MEGABYTE)
    screen.command(_CLIENT, f"curl '{page.url}' | sha256sum")
    with screen.transfer(page.size) as progress:
        got = download(lab.hosts[_CLIENT], page, progress=progress)
    screen.expect(got.sha256 == page.sha256(), f"it arrived intact: {got.sha256[:16]} {got.error}")
    screen.expect(
        got.seen_from == _NAT_ADDRESS,
        f"the server saw {got.seen_from}, and not {lab.hosts[_CLIENT].address()}",
    )


def _denied_port(screen: Screen, lab: Lab) -> None:
    screen.step("A denied port")
    page = Page(_WEBSITE, port=23)
    start_origin(lab.hosts[_SERVER], page.port)
    screen.command(_CLIENT, f"curl http://{page.address}:{page.port}")
    with screen.waiting("connecting"):
        got = download(lab.hosts[_CLIENT], page, stalls_near=0)
    screen.expect(got.error, f"a server listens there, but: {got.error}")
    hits = lab.firewall.status()["rules"]["no-telnet"]
    screen.expect(hits, f"the switch counted {hits} packets for the rule no-telnet")


def _blocked_request(screen: Screen, lab: Lab) -> None:
    screen.step("A request that a Suricata rule blocks")
    page = Page(_WEBSITE, path="/etc/passwd")
    screen.command(_CLIENT, f"curl http://{page.address}{page.path}")
    with screen.waiting("waiting for an answer"):
        got = download(lab.hosts[_CLIENT], page, stalls_near=0)
    screen.expect(got.error and not got.seen_from, "no answer came")
    _show_alert(screen, lab, _PASSWORD_FILE_SID)


def _blocked_deep_inside(screen: Screen, lab: Lab) -> None:
    depth = 16 * MEGABYTE
    screen.step(f"A marked payload, {depth // MEGABYTE} MB into a spread download")
    # The mark appears twice, so that one copy is whole wherever a segment ends.
    page = Page(_WEBSITE, 20 * MEGABYTE, {depth: MARK * 2})
    screen.command(_CLIENT, f"curl 'http://{page.address}/?size={page.size}&plant={depth}:...'")
    tally = Tally(lab)
    arrivals = lab.network.directory / "arrivals.pcap"
    with recording(lab.hosts[_CLIENT], arrivals), screen.transfer(page.size) as progress:
        got = download(lab.hosts[_CLIENT], page, progress, stalls_near=depth)
    helpers = _helpers(tally)
    screen.expect(
        len(helpers) > 1, f"{tally.total('spread'):,} packets were cleared by {', '.join(helpers)}"
    )
    screen.expect(
        depth - MEGABYTE < got.size < depth + len(MARK) * 2 and MARK not in arrivals.read_bytes(),
        f"it stopped at byte {got.size:,}, and the mark never reached the {_CLIENT}",
    )
    _show_alert(screen, lab, _MARK_SID)


def _show_alert(screen: Screen, lab: Lab, sid: int) -> None:
    event, *_ = wait_until(
        lambda: [event for event in lab.firewall.alerts() if event["alert"]["signature_id"] == sid],
        timeout=_ALERT_SECONDS,
        what=f"alert {sid}",
    )
    alert = event["alert"]
    screen.expect(
        alert["action"] == "blocked",
        f"alert on {event['server']}: [{sid}] {alert['signature']}, {alert['action']}, "
        f"{event['src_ip']} -> {event['dest_ip']}",
    )


def _plain_stream(screen: Screen, settings: LabSettings) -> float:
    screen.step("One iperf3 stream through plain Suricata, which pins a session to one machine")
    with (
        tempfile.TemporaryDirectory(prefix="fanwall-") as directory,
        running_network(replace(settings, servers=0), Path(directory)) as network,
        bump_in_the_wire(network) as plain,
    ):
        screen.command(_CLIENT, _iperf(_WARM_UP_SECONDS))
        with screen.waiting("sending"):
            rate = _stream(plain.ready())
    cap = ", and a whole server's cap for its packet threads alone" if settings.server_cpu else ""
    screen.say(f"{rate / 1e6:.0f} Mb/s, with the same rules{cap}")
    return rate


def _pinned_stream(screen: Screen, lab: Lab) -> float:
    screen.step("The same stream, with all servers but one drained")
    screen.command(_CLIENT, _iperf(_WARM_UP_SECONDS))
    drain_all_but(lab, 1)
    with screen.waiting("sending"):
        rate = _stream(lab.network)
    screen.say(f"{rate / 1e6:.0f} Mb/s, on one server that runs fanwall's agent beside Suricata")
    return rate


def _spread_stream(screen: Screen, lab: Lab) -> float:
    screen.step("The same stream through fanwall, spread")
    screen.command(_CLIENT, _iperf(_SPREAD_WARM_UP_SECONDS))
    screen.say("The warm-up is longer, since TCP's window must grow to cover all four servers.")
    tally = Tally(lab)
    with screen.workload(tally.judged), checking_order(lab.hosts[_SERVER]) as order:
        rate, at_caps = _capped_stream(lab)
    screen.expect(
        order.packets and not order.out_of_order,
        f"{order.packets:,} packets arrived, {order.out_of_order} out of order",
    )
    # Two helpers are enough: on a busy machine, a slow one may be ejected for a while.
    helpers = _helpers(tally)
    screen.expect(len(helpers) > 1, f"{rate / 1e6:.0f} Mb/s, inspected by {', '.join(helpers)}")
    if lab.caps.groups:
        limit = (
            "they set the rate"
            if at_caps > _SATURATED
            else "TCP's window, the switch or the machine held them back"
        )
        screen.say(f"The servers were at their caps {at_caps:.0%} of the time, so {limit}.")
    return rate


def _capped_stream(lab: Lab) -> tuple[float, float]:
    """The rate, and the share of the time after the warm-up that the servers were at their caps."""

    def sample() -> tuple[float, float]:
        return time.monotonic(), sum(lab.caps.throttled_seconds().values())

    samples: list[tuple[float, float]] = []
    timer = Timer(_SPREAD_WARM_UP_SECONDS, lambda: samples.append(sample()))
    timer.start()
    try:
        rate = _stream(lab.network, _SPREAD_WARM_UP_SECONDS)
    finally:
        timer.cancel()
    (start, before), (end, after) = samples[0], sample()
    return rate, (after - before) / len(lab.firewall.servers) / (end - start)


def _helpers(tally: Tally) -> list[str]:
    return [name for name, count in tally.by_server("helped").items() if count]


def _iperf(warm_up: int) -> str:
    return f"iperf3 --client {_SERVER} --time {_STREAM_SECONDS} --omit {warm_up}"


def _stream(network: Network, warm_up: int = _WARM_UP_SECONDS) -> float:
    hosts = network.hosts
    return stream(hosts[_CLIENT], hosts[_SERVER], _STREAM_SECONDS, warm_up=warm_up)
