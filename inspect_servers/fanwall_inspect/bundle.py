"""The files that a server's Suricata and agent load."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fanwall.signatures.syntax import join
from fanwall.site import Site
from fanwall_inspect.agent import probes
from fanwall_inspect.agent.sightings import sighting_rules
from fanwall_inspect.prefilter.compiler import compile_prefilter
from fanwall_inspect.ruleset import PlacedRule, Rejection, RuleSet
from fanwall_inspect.suricata import roles
from fanwall_inspect.suricata.check import encode_lines
from fanwall_inspect.suricata.settings import Settings
from fanwall_inspect.suricata.site_settings import SiteSettings, machine_memory

CONFIG_FILE, _RULES_FILE, _PROBES_FILE = "home.yaml", "home.rules", "home-probes.rules"
_SIGHTINGS_FILE = "home-sightings.rules"
_STOCK_DATA_DIR = "/var/lib/suricata/data"
# Where no rule reads the stream, Suricata stops reassembling it early and never reports reaching
# the depth, which is how the agent learns of a tail. This rule reads every stream and does nothing.
_REASSEMBLE = (
    'alert tcp any any -> any any (msg:"fanwall reassembly"; content:"|8f 1d c4 6b 92 e7 35 a0|"; '
    f"noalert; sid:{probes.FIRST_SID + 90_000_000};)"
)
Rejected = Mapping[tuple[str, int], str]  # causes, by file name and line


@dataclass(frozen=True)
class Bundle:
    ruleset: RuleSet
    secret: bytes
    mtu: int
    workers: int = 1
    site: Site = field(default_factory=Site)
    memory: int | None = None  # bytes that the memcaps are a share of; None for the machine's

    @cached_property
    def site_settings(self) -> SiteSettings:
        ruleset = self.ruleset
        memory = self.memory or machine_memory()
        return SiteSettings(ruleset.settings, ruleset.assigned, self.site, memory)

    @cached_property
    def digest(self) -> int:
        """The digest of the rules and the site's variables, but not of limits, which vary."""
        return replace(self.ruleset, settings=self._settings).digest

    @property
    def _settings(self) -> Settings:
        return self.ruleset.settings.updated(self.site_settings.variables)

    def files(self, data_dir: str) -> dict[str, bytes]:
        """What Suricata loads. It saves datasets in `data_dir` if its own directory is missing."""
        ruleset = self.ruleset
        pins = [probes.Pin(str(pin.header), join(pin.options)) for pin in ruleset.pins]
        home = roles.home_settings(self._settings).updated(self.site_settings.limits)
        home = home.updated(roles.alerts_to_pipe(home))
        if not Path(home.get("default-data-dir", _STOCK_DATA_DIR)).is_dir():
            home = home.updated({"default-data-dir": data_dir})
        # Under pass-packet Suricata may skip one payload, which would look like encryption.
        watches = "pass-packet" not in home.values.values()
        sip = roles.parses_sip_over_tcp(home)
        asked = probes.home_rules(self.secret, pins, watches=watches, sip=sip)
        home = home.updated(self._caching(f"{data_dir}/cache-home"))
        names = (_RULES_FILE, _PROBES_FILE, _SIGHTINGS_FILE)
        loading = {f"rule-files.{index}": name for index, name in enumerate(names)}
        config = roles.capturing(home, self.mtu, self.workers).updated(loading)
        return {
            **ruleset.files,
            CONFIG_FILE: config.to_yaml().encode(),
            _RULES_FILE: encode_lines(self._at_home(rule) for rule in ruleset.rules),
            _PROBES_FILE: encode_lines([*asked, *self._reassembly()]),
            _SIGHTINGS_FILE: encode_lines(sighting_rules()),
        }

    def prefilter(self) -> bytes:
        """What the agent loads. It takes seconds to compile for a large rule set."""
        ruleset = self.ruleset
        pins = [pin.header for pin in ruleset.pins]
        return compile_prefilter(
            ruleset.filters, ruleset.stay_home, pins, self._settings, self.digest
        )

    def rejections(self, rejected: Rejected) -> list[Rejection]:
        """The user's rules that are not running."""
        return [
            *self.ruleset.rejected,
            *(
                Rejection(self.ruleset.rules[line - 1].signature, cause)
                for (name, line), cause in rejected.items()
                if name == _RULES_FILE
            ),
        ]

    @staticmethod
    def failed_probes(rejected: Rejected) -> list[str]:
        """Probe rules that failed to load. If there are any, no packet may skip Suricata."""
        return [
            f"Suricata rejects line {line} of {name}: {cause}"
            for (name, line), cause in rejected.items()
            if name == _PROBES_FILE
        ]

    def _caching(self, directory: str) -> dict[str, str]:
        """Points Suricata 8's cache of compiled patterns at a directory that it may write."""
        key = "detect.sgh-mpm-caching"
        return {key: self.ruleset.settings.get(key, "no"), f"{key}-path": directory}

    def _at_home(self, rule: PlacedRule) -> str:
        if not rule.placement.guard:
            return rule.text
        options = rule.text.rstrip(" \t)")
        return f"{options} {probes.guard(self.secret)})"

    def _reassembly(self) -> list[str]:
        """Leaves _REASSEMBLE out if a user's rule matches stream events, which it could add to."""
        rules = (rule.signature.rule for rule in self.ruleset.rules)
        noticed = any(rule.all("stream-event", "engine-event") for rule in rules if rule)
        return [] if noticed else [_REASSEMBLE]
