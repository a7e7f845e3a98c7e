"""Everything that a server runs on, read at one moment: rules, settings and the files they name."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.signatures.files import Signature, read_signatures
from fanwall.signatures.side_files import SideFiles
from fanwall.signatures.syntax import Header, Rule, join
from fanwall.system import Account
from fanwall_inspect.rules.affinity import Affinity, affinity_of
from fanwall_inspect.rules.flowbits import Flowbits
from fanwall_inspect.rules.placement import Match, Place, Placement, place_rule
from fanwall_inspect.suricata import roles
from fanwall_inspect.suricata.check import encode_lines, rejections
from fanwall_inspect.suricata.program import suricata
from fanwall_inspect.suricata.settings import Settings, parse_assignments, read_settings
from fanwall_inspect.suricata.site_settings import HOME_NET, STOCK_HOME_NET, parse_size

MAX_RULE_BYTES = 8190  # Suricata would read a longer line as two rules
_FILE_SETTINGS = re.compile(
    r"(classification|reference-config|threshold|reputation-categories)-file"
    r"|reputation-files\.\d+|datasets\.[^.]+\.load"
)
_STOCK_THRESHOLDS = "/etc/suricata/threshold.config"
_EVERY_RULE = re.compile(r"^\s*[a-z_]+\s+gen_id\s+[01]\s*,\s*sig_id\s+0\b", re.MULTILINE)


@dataclass(frozen=True)
class Sources:
    signatures: Sequence[Path]
    config: Path | None = None
    assignments: Sequence[str] = ()
    copies: Mapping[Path, Path] | None = None  # where the controller's files are on this machine


@dataclass(frozen=True)
class PlacedRule:
    signature: Signature
    text: str  # the rule, with its file names replaced by those of their copies
    placement: Placement

    @property
    def sid(self) -> str | None:
        return self.signature.rule.first("sid") if self.signature.rule else None

    @property
    def uses_dataset(self) -> bool:
        return bool(self.signature.rule and self.signature.rule.all("dataset", "datarep"))

    def keeps_all_home(self, protocol: str) -> bool:
        return any(
            header.protocol == protocol and replace(header, arrow="->") == Header(protocol)
            for header in self.placement.stay_home
        )


@dataclass(frozen=True)
class Rejection:
    signature: Signature
    cause: str

    def __str__(self) -> str:
        return f"{self.signature.place}: {self.cause}"


@dataclass(frozen=True)
class RuleSet:
    rules: Sequence[PlacedRule]
    rejected: Sequence[Rejection]  # those known so far; Suricata finds the rest as it loads
    settings: Settings
    files: dict[str, bytes]
    assigned: Collection[str] = ()  # the settings that --set named

    @cached_property
    def filters(self) -> list[Match]:
        """The packets that the prefilter must not clear."""
        return [match for rule in self.rules for match in rule.placement.filters]

    @property
    def stay_home(self) -> list[Header]:
        if self.obstacles:
            return [Header("ip")]
        headers = [header for rule in self.rules for header in rule.placement.stay_home]
        return headers + self._tunnels

    @property
    def pins(self) -> list[Match]:
        return [pin for rule in self.rules for pin in rule.placement.pins]

    @property
    def obstacles(self) -> list[str]:
        """Settings under which a probe's answer cannot be trusted, so that nothing spreads."""
        if _EVERY_RULE.search(self._thresholds):
            return ["the threshold file has a line for every rule (sig_id 0)"]
        return []

    @property
    def has_tcp_tails(self) -> bool:
        """With a depth of 0, Suricata's default if none is set, a TCP head never ends."""
        return parse_size(self.settings.get("stream.reassembly.depth", "0")) != 0

    @property
    def no_spreading(self) -> list[str]:
        """Why no session spreads, or none of a protocol."""
        causes = [f"no session spreads: {obstacle}" for obstacle in self.obstacles]
        if not self.has_tcp_tails:
            causes.append(
                "no TCP session spreads: stream.reassembly.depth is 0 or not set,"
                " so Suricata reassembles every session to its end"
            )
        for protocol, name in (("ip", ""), ("tcp", "TCP "), ("udp", "UDP ")):
            if rule := next((rule for rule in self.rules if rule.keeps_all_home(protocol)), None):
                place, reason = rule.signature.place, rule.placement.reason
                causes.append(f"no {name}session spreads: the rule at {place} {reason}")
        return causes

    @cached_property
    def affinity(self) -> tuple[Affinity, list[Rule]]:
        parsed = [rule.signature.rule for rule in self.rules if rule.signature.rule]
        return affinity_of(parsed, self._thresholds)

    @cached_property
    def digest(self) -> int:
        """Equal on two servers only if either can judge packets for the other. Never 0."""
        matching = self.settings.only("vars", "pcre", "detect", "datasets")
        # Sorted, because a reload changes the order of the settings.
        lines = [suricata()[1], *sorted(f"{key}={value}" for key, value in matching.values.items())]
        lines += [rule.text for rule in self.rules]
        lines += [f"{match.header} ({join(match.options)})" for match in self.filters]
        lines += map(str, self.stay_home)
        return int.from_bytes(hashlib.sha256(encode_lines(lines)).digest()[:8]) or 1

    def checked(self, untested: Sequence[PlacedRule], account: Account) -> "RuleSet":
        """Has Suricata test the `untested` rules, and returns the set without those it rejects."""
        chosen = set(map(id, untested))
        # One rule may declare a dataset that the next only names.
        untested = [rule for rule in self.rules if id(rule) in chosen or rule.uses_dataset]
        texts = [rule.text for rule in untested]
        causes = rejections(texts, roles.home_settings(self.settings), self.files, account)
        found = [Rejection(untested[index].signature, cause) for index, cause in causes.items()]
        gone = {id(rejection.signature) for rejection in found}
        rules = [rule for rule in self.rules if id(rule.signature) not in gone]
        return replace(self, rules=rules, rejected=[*self.rejected, *found])

    @property
    def _thresholds(self) -> str:
        content = self.files.get(self.settings.get("threshold-file"), b"")
        return content.decode(errors="replace").replace("\\\n", "")

    @property
    def _tunnels(self) -> list[Header]:
        """Tunnel ports stay at home, since the agent does not track the flows inside a tunnel."""
        ports = (self.settings.get(f"decoder.{tunnel}.ports") for tunnel in ("geneve", "vxlan"))
        return [Header("udp", destination_port="".join(text.split())) for text in ports if text]


def load_ruleset(sources: Sources, account: Account) -> RuleSet:
    signatures = read_signatures(sources.signatures, sources.copies)
    if not signatures:
        names = ", ".join(map(str, sources.signatures))
        raise FanwallError(f"{names}: no rule is enabled, so nothing would be inspected")
    settings = read_settings(sources.config)
    if sources.config is None:
        settings = roles.quieted(settings)
    assigned = parse_assignments(sources.assignments)
    settings = settings.updated(assigned)
    # The site's networks replace this value later. They hold no negation, so no placement changes.
    settings = settings.updated({HOME_NET: settings.get(HOME_NET, STOCK_HOME_NET)})
    roles.refuse_unworkable(settings)
    files = SideFiles(Path(settings.get("default-rule-path")), sources.copies)
    settings = _with_side_files(settings, files)

    addresses = settings.under("vars.address-groups")
    flowbits = Flowbits.of(signature.rule for signature in signatures)
    rules, rejected = [], []
    for signature in signatures:
        placement = place_rule(signature.rule, addresses, flowbits)
        rule = PlacedRule(signature, files.text_of(signature), placement)
        if len(rule.text.encode(errors="surrogateescape")) > MAX_RULE_BYTES:
            rejected.append(Rejection(signature, f"longer than {MAX_RULE_BYTES} bytes"))
        else:
            rules.append(rule)

    # A rule that Suricata will not run must not keep sessions at home.
    ruleset = RuleSet(rules, rejected, settings, files.contents, frozenset(assigned))
    homebound = [rule for rule in rules if rule.placement.place is Place.HOME]
    return ruleset.checked(homebound, account) if homebound else ruleset


def _with_side_files(settings: Settings, files: SideFiles) -> Settings:
    if not settings.get("threshold-file") and Path(_STOCK_THRESHOLDS).is_file():
        settings = settings.updated({"threshold-file": _STOCK_THRESHOLDS})
    directories = (Path(), Path(settings.get("default-reputation-path")), files.rule_path)
    copies = {
        key: files.add(value, directories)
        for key, value in settings.values.items()
        if value and _FILE_SETTINGS.fullmatch(key)
    }
    return settings.updated({**copies, "default-reputation-path": "."})
