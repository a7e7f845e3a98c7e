"""The files that a server's Suricatas load."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fanwall.site import Site
from fanwall_inspect.agent import probes
from fanwall_inspect.rules.syntax import join
from fanwall_inspect.ruleset import PlacedRule, Rejection, RuleSet
from fanwall_inspect.suricata import roles
from fanwall_inspect.suricata.check import encode_lines
from fanwall_inspect.suricata.roles import Role
from fanwall_inspect.suricata.settings import Settings
from fanwall_inspect.suricata.site_settings import SiteSettings, machine_memory

_STOCK_DATA_DIR = "/var/lib/suricata/data"
# Where no rule reads the stream, Suricata stops reassembling it early and never reports reaching
# the depth, which is how the agent learns of a tail. This rule reads every stream and does nothing.
_REASSEMBLE = (
    'alert tcp any any -> any any (msg:"fanwall reassembly"; content:"|8f 1d c4 6b 92 e7 35 a0|"; '
    f"noalert; sid:{probes.FIRST_SID + 90_000_000};)"
)
Rejected = Mapping[tuple[str, int], str]  # causes, by file name and line


def config_name(role: Role) -> str:
    return f"{role}.yaml"


@dataclass(frozen=True)
class Bundle:
    ruleset: RuleSet
    secret: bytes
    mtu: int
    workers: int = 1
    site: Site = field(default_factory=Site)

    @cached_property
    def site_settings(self) -> SiteSettings:
        ruleset = self.ruleset
        return SiteSettings(ruleset.settings, ruleset.assigned, self.site, machine_memory())

    @cached_property
    def digest(self) -> int:
        """The digest of the rules and the site's variables, but not of limits, which vary."""
        return replace(self.ruleset, settings=self._settings).digest

    @property
    def _settings(self) -> Settings:
        return self.ruleset.settings.updated(self.site_settings.variables)

    def files(self, data_dir: str) -> dict[str, bytes]:
        """`data_dir` is where to save datasets if the settings' own directory does not exist."""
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
        return {
            **ruleset.files,
            roles.EMPTY_FILE: b"",
            **self._role_files(
                Role.HOME,
                home.updated(self._caching(f"{data_dir}/cache-home")),
                [self._at_home(rule) for rule in ruleset.rules],
                [*asked, *self._reassembly()],
            ),
            **self._role_files(
                Role.FILTER,
                roles.filter_settings(self._settings).updated(
                    self._caching(f"{data_dir}/cache-filter")
                ),
                [text for _, text in ruleset.filters],
                probes.filter_rules(self.secret, map(str, ruleset.stay_home), pins),
            ),
        }

    def rejections(self, home: Rejected) -> list[Rejection]:
        """The user's rules that are not running."""
        return [
            *self.ruleset.rejected,
            *(
                Rejection(self.ruleset.rules[line - 1].signature, cause)
                for (name, line), cause in home.items()
                if name == _rules_name(Role.HOME)
            ),
        ]

    def failed_filters(self, home: Rejected, filter: Rejected) -> list[str]:
        """Filter and probe rules that failed to load. If there are any, no session may spread."""
        idle = {id(rejection.signature) for rejection in self.rejections(home)}
        found = []
        for (name, line), cause in {**home, **filter}.items():
            if name == _rules_name(Role.FILTER):
                signature = self.ruleset.filters[line - 1][0].signature
                if id(signature) not in idle:
                    found.append(f"Suricata rejects the filter for {signature.place}: {cause}")
            elif name != _rules_name(Role.HOME):
                found.append(f"Suricata rejects line {line} of {name}: {cause}")
        return found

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

    def _role_files(
        self, role: Role, settings: Settings, rules: list[str], added: list[str]
    ) -> dict[str, bytes]:
        probes_name = f"{role}-probes.rules"
        loading = {"rule-files.0": _rules_name(role), "rule-files.1": probes_name}
        config = roles.capturing(settings, role, self.mtu, self.workers).updated(loading)
        return {
            config_name(role): config.to_yaml().encode(),
            _rules_name(role): encode_lines(rules),
            probes_name: encode_lines(added),
        }


def _rules_name(role: Role) -> str:
    return f"{role}.rules"
