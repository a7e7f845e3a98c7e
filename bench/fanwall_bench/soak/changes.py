"""What an operator does during a soak, and a check that the firewall then does as it was told.

No change concerns the users' traffic. Some block a spare address or a spare domain.
"""

import os
import random
import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from fanwall.errors import FanwallError
from fanwall.policy.loader import read_text
from fanwall_bench.soak import clients
from fanwall_bench.soak.exchanges import HUNG_SECONDS, REFUSED_MARK, Results
from fanwall_bench.soak.ways import SPARE, WEBSITES, Service, Way
from fanwall_lab.firewall import Firewall
from fanwall_lab.lab import Lab
from fanwall_lab.waiting import wait_until

_SPARE_DOMAIN = "spare.example"
_UNUSED = "198.18.0."  # no host has an address here
_FEATURE_CHANCE = 0.25  # that a commit turns a given feature on or off
_REFUSAL_SECONDS = 0.4
_CONFIRM_SECONDS = 2


def _composed(text: str) -> yaml.Node:
    node: yaml.Node | None = yaml.compose(text)
    assert node
    return node


def merged(own: yaml.Node, extra: yaml.Node) -> yaml.Node:
    """Adds to a YAML document without interpreting its values. Added items come first in lists."""
    if isinstance(own, yaml.MappingNode) and isinstance(extra, yaml.MappingNode):
        pairs = {key.value: (key, value) for key, value in own.value}
        for key, value in extra.value:
            old = pairs.get(key.value)
            pairs[key.value] = key, merged(old[1], value) if old else value
        return yaml.MappingNode(own.tag, list(pairs.values()))
    if isinstance(extra, yaml.SequenceNode):
        items = own.value if isinstance(own, yaml.SequenceNode) else [own]
        return yaml.SequenceNode(extra.tag, [*extra.value, *items])
    return extra


def active(lab: Lab) -> Firewall:
    return lab.pair[lab.pair.active] if lab.pair else lab.firewall


def _spare_way(ways: list[Way]) -> Way:
    """A way to the spare address, with a profile that blocks domains if there is one."""
    suited = [
        way
        for way in ways
        if (way.service, way.destination) == (Service.http, WEBSITES[0])
        and not way.profile.allow_domains
    ]
    if not suited:
        raise FanwallError("the soak needs a rule that lets some host reach the internet by HTTP")
    return replace(max(suited, key=lambda way: bool(way.refused_domain)), destination=SPARE)


class Operator:
    def __init__(self, lab: Lab, ways: list[Way], directory: Path, results: Results) -> None:
        self._lab, self._results = lab, results
        self._settings = lab.network.settings
        self._text = read_text(self._settings.policy_file)
        self._way = _spare_way(ways)
        self._lists = {name: directory / f"{name}.txt" for name in ("feed", "group", "domains")}
        self._listed: set[str] = set()  # the lists that name the spare address or domain
        self._features = self._plan_features(directory)
        self._history: list[frozenset[str]] = [frozenset()]  # the features of each revision
        self._is_blocked = False
        self._write_lists()

    @property
    def actions(self) -> dict[Callable[[random.Random], None], float]:
        """Each with its weight."""
        renews = any(host.dhcp_client for host in self._lab.hosts.values())
        return {
            self.commit: 4,
            self.rollback: 1,
            self.unconfirmed_commit: 1,
            self.block_or_unblock: 2,
            self.list_change: 2,
            self.dhcp_renewal: 2 * renews,
        }

    def _plan_features(self, directory: Path) -> dict[str, dict[str, Any]]:
        """What each feature adds to the policy."""
        (rules := directory / "more.rules").write_text(
            'alert tcp any any -> any any (msg:"More"; content:"FANWALL-MORE"; sid:9000100;)\n'
        )
        fillers = [
            {"destination": f"{_UNUSED}{number}", "action": "deny"} for number in range(1, 40)
        ]
        features: dict[str, dict[str, Any]] = {
            "denial": {"rules": [{"destination": str(SPARE), "action": "deny", "log": True}]},
            "more rules": {"rules": fillers},
            "route": {"routes": [{"to": f"{_UNUSED}128/25", "blackhole": True}]},
            "timeouts": {"timeouts": {"tcp_established": "1h", "udp": "1m"}},
            "signatures": {
                "inspection": {"signatures": [str(self._settings.signatures), str(rules)]}
            },
            "feed": {"block_lists": [str(self._lists["feed"])]},
            "group": {
                "addresses": {"soak-group": {"file": str(self._lists["group"])}},
                "rules": [{"destination": "soak-group", "action": "deny"}],
            },
        }
        if self._way.refused_domain:
            domains = {"block_domains": [{"file": str(self._lists["domains"])}]}
            features["domains"] = {"profiles": {self._way.profile.name: domains}}
        return features

    def _write_lists(self) -> None:
        for name, path in self._lists.items():
            is_domains = name == "domains"
            lines = ["unused.example" if is_domains else f"{_UNUSED}100"]
            if name in self._listed:
                lines.append(_SPARE_DOMAIN if is_domains else str(SPARE))
            (new := path.with_suffix(".new")).write_text("\n".join(lines) + "\n")
            new.rename(path)

    def _call(self, operation: str, **arguments: object) -> Any:
        return active(self._lab).call(operation, **arguments)

    def _commit(self, dice: random.Random, confirm: float | None = None) -> int:
        flipped = {name for name in self._features if dice.random() < _FEATURE_CHANCE}
        features = self._history[-1] ^ flipped
        self._results.note(f"  with {', '.join(sorted(features)) or 'nothing added'}")
        document = _composed(self._text)
        for name in sorted(features):
            document = merged(document, _composed(yaml.safe_dump(self._features[name])))
        path, text = str(self._settings.policy_file.absolute()), yaml.serialize(document)
        revision: int = self._call("commit", path=path, text=text, confirm=confirm)["revision"]
        self._history.append(features)
        return revision

    def commit(self, dice: random.Random) -> None:
        self._commit(dice)

    def rollback(self, dice: random.Random) -> None:
        if len(self._history) == 1:
            self._commit(dice)
        self._call("rollback")
        self._history.append(self._history[-2])

    def unconfirmed_commit(self, dice: random.Random) -> None:
        revision = self._commit(dice, _CONFIRM_SECONDS)
        wait_until(lambda: self._call("status")["revision"] > revision, HUNG_SECONDS, "a rollback")
        self._call("block_reload")  # it waits its turn behind the rollback
        self._history.append(self._history[-2])

    def block_or_unblock(self, dice: random.Random) -> None:
        self._call("block_remove" if self._is_blocked else "block_add", v4=[[int(SPARE)] * 2])
        self._is_blocked = not self._is_blocked

    def list_change(self, dice: random.Random) -> None:
        self._listed = {name for name in self._lists if dice.random() < 0.4}
        self._write_lists()
        self._call("block_reload")

    def dhcp_renewal(self, dice: random.Random) -> None:
        client = dice.choice([h.dhcp_client for h in self._lab.hosts.values() if h.dhcp_client])
        leases = client.output().count("obtained")
        os.kill(client.pid, signal.SIGUSR1)
        wait_until(
            lambda: client.output().count("obtained") > leases,
            HUNG_SECONDS,
            f"{client.name} to renew its lease",
        )

    def check(self) -> None:
        """The spare address and domain must be reachable exactly when nothing blocks them."""
        features = self._history[-1]
        is_refused = self._is_blocked or bool(features & {"denial", *self._listed})
        exchange = self._results.begin(
            f"{'blocked' if is_refused else 'unblocked'} probe", self._way
        )
        name = _SPARE_DOMAIN
        if is_refused:
            exchange.is_forbidden, exchange.patience = True, _REFUSAL_SECONDS
            exchange.mark = REFUSED_MARK
            name = f"{exchange.label}.{name}"
        with self._way.client.namespace.entered():
            clients.carry_out(self._results, exchange, partial(clients.transfer, exchange, name))
