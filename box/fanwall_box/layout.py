"""Decides, before anything is changed, which NICs and which local servers a box gets."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.paths import state_dir
from fanwall.policy import parse_policy, values
from fanwall.policy.cabling import Cabling, Nic
from fanwall.policy.model import MAX_SERVERS, Interface, Policy, Server
from fanwall.policy.problems import PolicyError, Problem, quote, unknown
from fanwall_box.links import find_nic, list_nics, management_use, read_links
from fanwall_box.sizing import default_servers
from fanwall_controller.config.revisions import read_edit
from fanwall_controller.config.store import Revision, Store

log = logging.getLogger(__name__)

DEFAULT_SIGNATURES = Path("/var/lib/suricata/rules/suricata.rules")  # suricata-update's output
_LARGEST_MTU = 0xFFFF


def starting_policy(file: Path) -> Policy:
    """The policy that the controller will start with: the file if edited, or else the latest."""

    def parsed(revision: Revision) -> Policy:
        return parse_policy(revision.text, str(revision.path), revision.path.parent, revision.ids)

    history = Store(state_dir()).revisions()
    try:
        if edit := read_edit(file, history):
            return parsed(edit)
    except FanwallError:
        if not history:  # otherwise the controller reports it
            raise
    return parsed(history[0])


def _users(policy: Policy) -> list[Interface | Server]:
    return [*policy.interfaces.values(), *policy.servers]


def _given_devices(policy: Policy, options: Sequence[str]) -> dict[int, str]:
    """Reads each --device NAME=NIC, where NAME is an interface, a server or a port's number."""
    ports = {str(user.port): user.port for user in _users(policy)}
    ports |= {user.name: user.port for user in _users(policy)}
    given: dict[int, str] = {}
    for option in options:
        name, equals, nic = option.rpartition("=")
        try:
            if not equals:
                raise FanwallError(f"write it like {next(iter(policy.interfaces))}=eth1")
            if name not in ports:
                raise unknown("interface or port", name, ports, f"one that {policy.name} has")
            if given.setdefault(ports[name], values.device_name(nic)) != nic:
                raise FanwallError(f"port {ports[name]} already has {given[ports[name]]}")
        except FanwallError as error:
            raise FanwallError(f"--device {quote(option)}: {error}") from None
    return given


def choose_nics(policy: Policy, devices: Sequence[str], force: bool) -> dict[int, Nic]:
    """Raises PolicyError with every port whose NIC is unnamed, missing or in other use."""
    given, links = _given_devices(policy, devices), read_links()
    names = {**policy.devices, **given}
    nics: dict[int, Nic] = {}

    def choose(user: Interface | Server) -> Nic:
        if user.port not in names:
            raise FanwallError(
                f"{quote(user.name)} has no NIC; add `device: NIC` to it, or give"
                f" --device {user.name}=NIC; {list_nics(links)}"
            )
        link = find_nic(names[user.port], links)
        name = link["ifname"]
        for port, other in nics.items():
            if other.name == name:
                raise FanwallError(f"{name} is already port {port}; give each port its own NIC")
        if use := management_use(name, links):
            if not force:
                raise FanwallError(
                    f"{name} {use}, so this machine may be managed through it, and that would end;"
                    " name another NIC, take this one out of the machine's network settings,"
                    " or give --force"
                )
            log.warning("%s %s, which stops working until `fanwall up` ends", name, use)
        named_by = None if user.port in given else names[user.port]
        return Nic(name, link.get("max_mtu") or _LARGEST_MTU, named_by)

    def problems() -> Iterator[Problem]:
        for user in {user.port: user for user in reversed(_users(policy))}.values():
            if isinstance(user, Interface) or user.port in names:
                try:
                    nics[user.port] = choose(user)
                except FanwallError as error:
                    yield Problem(policy.name, user.line, str(error))

    if found := list(problems()):
        raise PolicyError(*found)
    return dict(sorted(nics.items()))


def choose_cabling(
    policy: Policy, nics: dict[int, Nic], servers: int | None, signatures: Sequence[Path]
) -> Cabling:
    """The policy's servers that have no NIC lend their names and ports to the local ones."""
    remote = [server for server in policy.servers if server.port in nics]
    listed = [server for server in policy.servers if server.port not in nics]
    count = min(default_servers(), MAX_SERVERS - len(remote)) if servers is None else servers
    if count and not (signatures or policy.signatures or DEFAULT_SIGNATURES.exists()):
        lack = f"there is no {DEFAULT_SIGNATURES}; run suricata-update, or give --signatures"
        if servers or (not remote and any(rule.action.inspects for rule in policy.rules)):
            raise FanwallError(f"the servers have no signatures: {lack}")
        log.warning("no local server runs, since %s", lack)
        count = 0
    every = replace(policy, servers=(*remote, *listed)).with_servers(len(remote) + count).servers
    return Cabling(nics, {server.port: server.name for server in every[len(remote) :]})
