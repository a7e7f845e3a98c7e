"""`fanwall signatures audit`: where a rule set runs, and what in it stops or slows spreading."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.packets.parsing import Packet
from fanwall.signatures.syntax import Header, join
from fanwall.system import Account
from fanwall_inspect.forecast import Forecast, Way, forecast
from fanwall_inspect.prefilter.clauses import payload_test
from fanwall_inspect.rules.placement import FTP_REASON, Place, Placement
from fanwall_inspect.ruleset import PlacedRule, Rejection, RuleSet, Sources, load_ruleset

_LONGEST_HEADER = 100
_MOST_SUSPECTING = 20


@dataclass(frozen=True)
class ListedRule:
    place: str  # file:line
    sid: str
    message: str
    why: str


@dataclass(frozen=True)
class CaptureAudit:
    packets: int
    to_suricata: int
    ways: dict[str, int]  # every packet, by the name of its Way
    suspecting: list[ListedRule]  # the rules that make the most suspects


@dataclass(frozen=True)
class Audit:
    heads: int  # every rule that Suricata accepts
    tails: int  # accepted rules that the prefilter also runs
    home_only: int  # rules that keep the sessions that they could match at home
    ftp: int  # those of them that keep only FTP's control connections, and are not in `stop`
    head_only: dict[str, int]  # the rest, counted by why they cannot match in a tail
    affinity: str
    obstacles: list[str]  # settings under which nothing spreads
    no_spreading: list[str]  # the obstacles, and what keeps all TCP or all UDP at home
    stop: list[ListedRule]
    slow: list[ListedRule]
    widened: list[ListedRule]  # the prefilter reads them only in part
    one_home: list[ListedRule]
    rejected: list[ListedRule]
    capture: CaptureAudit | None


def audit(
    sources: Sources, capture: Path | None = None, packets: Iterable[Packet | None] = ()
) -> Audit:
    account = Account.unprivileged()
    ruleset = load_ruleset(sources, account)
    ruleset = ruleset.checked(ruleset.rules, account)
    if ruleset.rejected and not ruleset.rules:
        raise FanwallError(f"Suricata accepts none of the rules. {ruleset.rejected[0]}")

    placed = {
        place: [rule for rule in ruleset.rules if rule.placement.place is place] for place in Place
    }
    head_only = Counter(rule.placement.reason for rule in placed[Place.HEAD])
    if not ruleset.has_tcp_tails:
        on_udp = [rule for rule in placed[Place.TAIL] if not _is_for_tcp(rule)]
        head_only["match only TCP, which has no tail"] = len(placed[Place.TAIL]) - len(on_udp)
        placed[Place.TAIL] = on_udp
    affinity, causes = ruleset.affinity
    sharing = set(map(id, causes))
    stopping = [rule for rule in placed[Place.HOME] if rule.placement.reason != FTP_REASON]
    return Audit(
        heads=len(ruleset.rules),
        tails=len(placed[Place.TAIL]),
        home_only=len(placed[Place.HOME]),
        ftp=len(placed[Place.HOME]) - len(stopping),
        head_only=dict((+head_only).most_common()),
        affinity=affinity.name.lower(),
        obstacles=ruleset.obstacles,
        no_spreading=ruleset.no_spreading,
        stop=[_listed(rule, _kept_home(rule.placement)) for rule in stopping],
        slow=[
            _listed(rule, _sent_home(rule.placement))
            for rule in placed[Place.TAIL]
            if rule.placement.slow
        ],
        widened=[
            _listed(rule, f"takes this to match: {left_out}")
            for rule in placed[Place.TAIL]
            if (left_out := _left_out(rule.placement))
        ],
        one_home=[
            _listed(rule, "what is dropped depends on state that is shared between address pairs")
            for rule in ruleset.rules
            if id(rule.signature.rule) in sharing
        ],
        rejected=[
            _listed(rejection, rejection.cause)
            for rejection in sorted(
                ruleset.rejected, key=lambda each: (each.signature.path, each.signature.line)
            )
        ],
        capture=_summary(ruleset, forecast(ruleset, capture, packets, account))
        if capture
        else None,
    )


def _left_out(placement: Placement) -> str:
    options = payload_test(placement.filters[0].options).left_out
    return placement.widened_by or join(options).removesuffix(";")


def _summary(ruleset: RuleSet, found: Forecast) -> CaptureAudit:
    owners = [rule for rule in ruleset.rules for _ in rule.placement.filters]

    def why(number: int) -> str:
        undecided = found.undecided[number]
        gave_up = f", {undecided:,} of them by taking too much work" if undecided else ""
        return f"makes {found.suspects[number]:,} suspects{gave_up}"

    return CaptureAudit(
        packets=found.ways.total(),
        to_suricata=sum(count for way, count in found.ways.items() if way.reaches_suricata),
        ways={way.name.lower(): found.ways[way] for way in Way},
        suspecting=[
            _listed(owners[number], why(number))
            for number, _ in found.suspects.most_common(_MOST_SUSPECTING)
            if number < len(owners)
        ],
    )


def _capture_lines(capture: CaptureAudit) -> Iterable[str]:
    share = capture.to_suricata / max(capture.packets, 1)
    yield ""
    for reaches, count, title in (
        (True, capture.to_suricata, f"of {capture.packets:,} packets ({share:.1%}) would reach"),
        (False, capture.packets - capture.to_suricata, "would skip"),
    ):
        yield f"{count:>7,} {title} Suricata:"
        counts = {way: capture.ways[way.name.lower()] for way in Way}
        yield from (f"{counts[way]:>15,} {way}" for way in Way if way.reaches_suricata == reaches)


def render(report: Audit) -> str:
    lines = [
        f"{report.heads:>7,} rules run on heads, at home",
        f"{report.tails:>7,} of them also run on tails, in the prefilter",
        f"{report.home_only:>7,} run only at home, and keep sessions there",
        *([f"{report.ftp:>15,} keep only FTP's control connections"] if report.ftp else []),
        f"{sum(report.head_only.values()):>7,} cannot match a packet that is spread:",
        *(f"{count:>15,} {reason}" for reason, count in report.head_only.items()),
        *(f"\n{cause[0].upper()}{cause[1:]}" for cause in report.no_spreading),
        *(_capture_lines(report.capture) if report.capture else ()),
    ]
    for title, rules in (
        ("Rules that suspect its packets", report.capture.suspecting if report.capture else []),
        ("Rules that stop spreading", report.stop),
        ("Rules that defeat the prefilter, and so slow spreading", report.slow),
        ("Rules that the prefilter reads only in part", report.widened),
        ("Rules that give all sessions one home", report.one_home),
        ("Rules that Suricata rejects", report.rejected),
    ):
        if rules:
            lines += ["", f"{title} ({len(rules):,})"]
        for rule in rules:
            name = f" sid {rule.sid} {rule.message}" if rule.sid else ""
            lines += [f"  {rule.place}:{name}".rstrip(), f"    {rule.why}"]
    # A rule's text must not be able to drive the terminal.
    return "".join(c if c.isprintable() or c == "\n" else "\ufffd" for c in "\n".join(lines))


def _is_for_tcp(rule: PlacedRule) -> bool:
    return all(match.header.protocol == "tcp" for match in rule.placement.filters)


def _listed(subject: PlacedRule | Rejection, why: str) -> ListedRule:
    rule = subject.signature.rule
    sid, message = (rule.first("sid"), rule.first("msg")) if rule else ("", "")
    return ListedRule(subject.signature.place, sid, message, why)


def _kept_home(placement: Placement) -> str:
    if placement.pins:
        pin = placement.pins[0]
        sessions = f"{_brief(pin.header)} while {join(pin.options).removesuffix(';')}"
    else:
        sessions = " and ".join(map(_brief, placement.stay_home))
    return f"{placement.reason}; these stay home: {sessions}"


def _sent_home(placement: Placement) -> str:
    packets = " and ".join(_brief(match.header) for match in placement.filters)
    return f"{placement.reason}; many of these packets go to Suricata: {packets}"


def _brief(header: Header) -> str:
    text = str(header)
    return text if len(text) <= _LONGEST_HEADER else f"{text[:_LONGEST_HEADER]}..."
