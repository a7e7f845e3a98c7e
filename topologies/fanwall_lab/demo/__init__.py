"""A tour of the firewall in a lab of its own. It checks each claim that it marks "ok"."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_lab.arrivals import checking_order, recording
from fanwall_lab.caps import Caps
from fanwall_lab.demo.screen import Screen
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
_STREAM_SECONDS, _WARM_UP_SECONDS = 3, 1
_IPERF = f"iperf3 --client {_SERVER} --time {_STREAM_SECONDS} --omit {_WARM_UP_SECONDS}"
_SERVER_CPU = 0.05  # so that a few cores can stand in for several machines
_ALERT_SECONDS = 60


def run_demo(switch: SwitchKind) -> None:
    screen = Screen()
    check_machine()
    screen.console.print("fanwall: one session, inspected by four servers at once", style="bold")
    screen.say(f"{_CLIENT} --- P4 switch ({switch}) --- {_SERVER}")
    settings = _settings(screen, switch)

    with _lab(screen, settings) as lab:
        start_origin(lab.hosts[_SERVER])
        _download_through_nat(screen, lab)
        _denied_port(screen, lab)
        _blocked_request(screen, lab)
        _blocked_deep_inside(screen, lab)
        plain = _plain_stream(screen, settings)
        pinned = _pinned_stream(screen, lab)
        spread = _spread_stream(screen, lab)
    servers = "each server capped as a whole" if settings.server_cpu else "no caps"
    screen.console.print(
        f"\nWith {servers}, fanwall ran at {pinned / plain:.1f}x plain Suricata's rate\n"
        f"on one server, and at {spread / plain:.1f}x on four.",
        style="bold",
    )
    screen.console.print(
        f"Each rate is one run of {_STREAM_SECONDS} s. The demo's few rules are cheap to run, so "
        "spreading has little\nwork to share. docs/performance.md has the gains and losses with a "
        "full rule set.\nThe lab is gone."
    )


def _settings(screen: Screen, switch: SwitchKind) -> LabSettings:
    """Always spreads, since `auto` needs a load that a slow machine might never generate."""
    settings = LabSettings(policy_file=_POLICY, switch=switch, spread="always")
    try:
        with Caps() as trial:
            trial.set("trial", _SERVER_CPU)
    except FanwallError as error:
        screen.say(f"Four servers share this machine's cores, so expect no gain ({error}).")
        return settings
    screen.say(f"Four servers hang off the switch, each capped at {_SERVER_CPU:.0%} of a core.")
    screen.say("A cap covers the whole server: its Suricatas, its agent and their supervisor.")
    return replace(settings, server_cpu=_SERVER_CPU, threaded_receiving=True)


@contextmanager
def _lab(screen: Screen, settings: LabSettings) -> Iterator[Lab]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fanwall-")))
        with screen.waiting("building a lab") as update:
            starting = running_lab(
                settings, directory, lambda late: update(f"waiting for {', '.join(late)}")
            )
            lab = stack.enter_context(starting)
        yield lab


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
        screen.command(_CLIENT, _IPERF)
        with screen.waiting("sending"):
            rate = _stream(plain.ready())
    cap = ", and a whole server's cap for its packet threads alone" if settings.server_cpu else ""
    screen.say(f"{rate / 1e6:.0f} Mb/s, with the same rules{cap}")
    return rate


def _pinned_stream(screen: Screen, lab: Lab) -> float:
    screen.step("The same stream through fanwall, with all servers but one drained")
    screen.command(_CLIENT, _IPERF)
    drain_all_but(lab, 1)
    with screen.waiting("sending"):
        rate = _stream(lab.network)
    drain_all_but(lab, len(lab.firewall.servers))
    screen.say(f"{rate / 1e6:.0f} Mb/s, on one server that runs fanwall's agent beside Suricata")
    return rate


def _spread_stream(screen: Screen, lab: Lab) -> float:
    screen.step("The same stream, spread")
    screen.command(_CLIENT, _IPERF)
    tally = Tally(lab)
    with screen.workload(tally.judged), checking_order(lab.hosts[_SERVER]) as order:
        rate = _stream(lab.network)
    screen.expect(
        order.packets and not order.out_of_order,
        f"{order.packets:,} packets arrived, {order.out_of_order} out of order",
    )
    # Two helpers are enough: on a busy machine, a slow one may be ejected for a while.
    helpers = _helpers(tally)
    screen.expect(len(helpers) > 1, f"{rate / 1e6:.0f} Mb/s, inspected by {', '.join(helpers)}")
    return rate


def _helpers(tally: Tally) -> list[str]:
    return [name for name, count in tally.by_server("helped").items() if count]


def _stream(network: Network) -> float:
    hosts = network.hosts
    return stream(hosts[_CLIENT], hosts[_SERVER], _STREAM_SECONDS, warm_up=_WARM_UP_SECONDS)
