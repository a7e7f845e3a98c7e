"""Loads a policy file into the model."""

from pathlib import Path

from fanwall.garbage import collector_paused
from fanwall.policy import schema, values
from fanwall.policy.document import Node, parse_document
from fanwall.policy.load_devices import read_devices
from fanwall.policy.load_dhcp import dhcp_conflicts
from fanwall.policy.load_nat import Nat
from fanwall.policy.load_network import Network
from fanwall.policy.load_pair import overlay_pair, read_pair
from fanwall.policy.load_profiles import read_profiles
from fanwall.policy.load_rules import read_rules
from fanwall.policy.load_schedules import read_schedules
from fanwall.policy.load_selector import Selectors
from fanwall.policy.model import Ids, OnFailure, Policy, Timeouts
from fanwall.policy.problems import PolicyError, Problem, quote
from fanwall.policy.reader import Reader
from fanwall.policy.stateless import stateless_conflicts

MAX_POLICY_BYTES = 16 << 20
MAX_SERVICE_TIMEOUTS = 256


def load_policy(path: Path | str, ids: Ids | None = None, lab_pair: str | None = None) -> Policy:
    return parse_policy(read_text(path), str(path), Path(path).parent, ids, lab_pair)


def read_text(path: Path | str, limit: int = MAX_POLICY_BYTES) -> str:
    """Bytes that are not UTF-8 become U+FFFD: harmless in a comment, and refused in a value."""
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise PolicyError(Problem(str(path), 0, f"cannot read it: {error.strerror}")) from None
    _check_size(text, str(path), limit)
    if "\0" in text:
        raise PolicyError(Problem(str(path), 1, "this is not UTF-8 text; save it as UTF-8"))
    return text


def parse_policy(
    text: str,
    name: str = "policy",
    base_dir: Path | str = ".",
    ids: Ids | None = None,
    lab_pair: str | None = None,
) -> Policy:
    """Raises PolicyError with every problem found. No list is read here, and no name looked up.

    Given the `ids` of the running policy, its zones, interfaces and servers keep their ids.
    `lab_pair` is YAML that a lab lays over the `pair` section.
    """
    _check_size(text, name, MAX_POLICY_BYTES)
    reader = Reader(name)
    with collector_paused():
        root = parse_document(text, name, reader.report)
        if lab_pair:
            overlay_pair(root, parse_document(lab_pair, name, reader.report))
        policy = _read(reader, root, Path(base_dir), ids or {})
        if not reader.problems:
            for line, cause in (*stateless_conflicts(policy), *dhcp_conflicts(policy)):
                reader.report(line, cause)
    if reader.problems:
        raise PolicyError(*reader.problems)
    return policy


def _check_size(text: str, name: str, limit: int) -> None:
    if len(text) > limit:
        raise PolicyError(Problem(name, 1, f"the file is larger than the limit, {limit >> 20} MiB"))


def _read(reader: Reader, root: Node, base_dir: Path, ids: Ids) -> Policy:
    top = reader.fields(root, "a policy", schema.POLICY)
    network = Network(reader, top, ids)
    if not network.zones:
        raise PolicyError(*reader.problems)
    selectors = Selectors(reader, top, network, base_dir)
    schedules = read_schedules(reader, top.node("schedules"))
    profiles = read_profiles(
        reader, top.node("profiles"), selectors, base_dir, ids.get("profiles", {})
    )
    nat = Nat(reader, top.node("nat"), selectors, network)
    inspection = reader.fields(top.node("inspection"), "inspection", schema.INSPECTION)
    servers = network.read_servers(inspection.node("servers"))
    port_users = {
        **reader.named(top.node("interfaces"), "interfaces"),
        **reader.named(inspection.node("servers"), "servers"),
    }
    home = top.node("home_networks")
    return Policy(
        name=reader.name,
        interfaces=network.interfaces,
        zones=network.zones,
        routes=tuple(network.routes.usable),
        blackholes=tuple(network.routes.blackholes),
        dhcp_routes=tuple(network.routes.leased),
        rules=read_rules(reader, top.node("rules"), selectors, schedules, network, profiles),
        profiles=profiles,
        groups=selectors.groups,
        forwards=tuple(nat.forwards),
        dhcp_forwards=tuple(nat.dhcp_forwards),
        source_nats=tuple(nat.source_nats),
        timeouts=_read_timeouts(reader, top.node("timeouts"), selectors),
        pickup=top.get("pickup", values.duration, 0.0),
        block_lists=_read_paths(reader, top.node("block_lists"), base_dir, "a block list"),
        signatures=_read_paths(reader, inspection.node("signatures"), base_dir, "a rule file"),
        servers=servers,
        on_failure=inspection.get(
            "on_failure", values.one_of(OnFailure, "on_failure"), OnFailure.DROP
        ),
        ports=tuple(network.panel.ports.values()),
        home_networks=selectors.addresses(home, "home_networks") if home else None,
        devices=read_devices(reader, [*network.interfaces.values(), *servers], port_users),
        pair=read_pair(reader, top.node("pair"), network.interfaces.values()),
    )


def _read_timeouts(reader: Reader, section: Node | None, selectors: Selectors) -> Timeouts:
    fields = reader.fields(section, "timeouts", schema.TIMEOUTS)
    by_service = []
    for name, node in reader.named(
        fields.node("services"), "services", MAX_SERVICE_TIMEOUTS
    ).items():
        services, _ = selectors.services(Node(name, node.line))
        seconds = reader.value(node, f"the timeout of {quote(name)}", values.timeout)
        if services and seconds:
            by_service.append((services, seconds))
    by_state = {
        key: fields.get(key, values.timeout, getattr(Timeouts, key))
        for key in schema.TIMEOUTS["properties"]
        if key != "services"
    }
    return Timeouts(**by_state, services=tuple(by_service))


def _read_paths(
    reader: Reader, section: Node | None, base_dir: Path, what: str
) -> tuple[Path, ...]:
    if section is None or section.value is None:
        return ()
    nodes = section.value if isinstance(section.value, list) else [section]
    names = (reader.value(node, what, values.file_name) for node in nodes)
    return tuple((base_dir / name).absolute() for name in names if name)
