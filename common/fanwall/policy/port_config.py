"""A policy's ports on a Tofino: whether the layout works, and the configuration to bring it up."""

from collections import Counter
from collections.abc import Iterator

from fanwall.policy.model import Fec, Interface, PanelPort, Policy, Server
from fanwall.policy.problems import PolicyError, Problem, quote

_PORTS_A_PIPE = 128
_FRAMING = 22  # the chip counts the Ethernet header, a VLAN tag and the checksum in its MTU
_STRATUM_PLATFORMS = {
    "tofino1": "PLT_GENERIC_BAREFOOT_TOFINO",
    "tofino2": "PLT_GENERIC_BAREFOOT_TOFINO2",
}
_STRATUM_FASTEST = 100
_SWITCHD_FECS = {
    Fec.NONE: "BF_FEC_TYP_NONE",
    Fec.FIRECODE: "BF_FEC_TYP_FIRECODE",
    Fec.REED_SOLOMON: "BF_FEC_TYP_REED_SOLOMON",
}
_SWITCHD_AUTONEG = {None: "PM_AN_DEFAULT", True: "PM_AN_FORCE_ENABLE", False: "PM_AN_FORCE_DISABLE"}


def port_conflicts(policy: Policy, cpu_port: int, *, has_pipes: bool) -> list[Problem]:
    """Finds ports that are the CPU port or outside its pipe: pipes share no session state."""
    names = {port.device_port: port.name for port in policy.ports}
    pipe = cpu_port // _PORTS_A_PIPE
    first = pipe * _PORTS_A_PIPE
    problems = []
    for user in _users(policy):
        cause = f"{quote(user.name)} is on port {user.port}"
        if user.port in names:
            cause += f" ({names[user.port]})"
        if user.port == cpu_port:
            cause += ", which is the switch's CPU port; use another"
        elif has_pipes and user.port // _PORTS_A_PIPE != pipe:
            cause += (
                f" in pipe {user.port // _PORTS_A_PIPE}, but CPU port {cpu_port} is in pipe {pipe},"
                f" and pipes share no session state; use a device port from {first} to "
                f"{first + _PORTS_A_PIPE - 1}"
            )
        else:
            continue
        problems.append(Problem(policy.name, user.line, cause))
    return problems


def for_stratum(policy: Policy, chip: str, device_id: int) -> str:
    """A ChassisConfig in protobuf's text format."""
    ports = _used_ports(policy)
    if problems := [problem for port, _ in ports for problem in _beyond_stratum(policy, port)]:
        raise PolicyError(*problems)
    lines = [
        'description: "fanwall"',
        f"chassis {{ platform: {_STRATUM_PLATFORMS[chip]} }}",
        f"nodes {{ id: {device_id} slot: 1 index: 1 }}",
    ]
    channels = Counter(port.connector for port, _ in ports)
    for port, mtu in ports:
        is_split = port.channel > 0 or channels[port.connector] > 1
        channel = port.channel + 1 if is_split else 0  # Stratum counts channels from 1
        autoneg = "UNKNOWN" if port.autoneg is None else str(port.autoneg).upper()
        lines += [
            "singleton_ports {",
            f"  id: {port.connector * 100 + port.channel}",
            f'  name: "{port.name}"  # its ifindex in gNMI must be {port.device_port}',
            f"  node: {device_id} slot: 1 port: {port.connector} channel: {channel}",
            f"  speed_bps: {port.speed * 10**9}",
            "  config_params {",
            "    admin_state: ADMIN_STATE_ENABLED",
            f"    mtu: {mtu}",
            f"    fec_mode: {'FEC_MODE_OFF' if port.fec is Fec.NONE else 'FEC_MODE_ON'}",
            f"    autoneg: TRI_STATE_{autoneg}",
            "  }",
            "}",
        ]
    return "\n".join(lines)


def _beyond_stratum(policy: Policy, port: PanelPort) -> Iterator[Problem]:
    if port.speed > _STRATUM_FASTEST:
        cause = f"Stratum sets up ports of at most {_STRATUM_FASTEST}G; use that, or bf_switchd"
        yield Problem(policy.name, port.line, cause)
    elif port.fec is Fec.FIRECODE and port.speed not in (10, 40):
        cause = f"Stratum's only FEC at {port.speed}G is Reed-Solomon; use rs or none"
        yield Problem(policy.name, port.line, cause)


def for_switchd(policy: Policy) -> str:
    """A script for bfshell's bfrt_python. It enables nothing if a device port is wrong."""
    checks, additions = [], []
    for port, mtu in _used_ports(policy):
        checks += [
            f"found = bfrt.port.port_hdl_info.get(CONN_ID={port.connector}, "
            f'CHNL_ID={port.channel}, print_ents=False).data[b"$DEV_PORT"]',
            f"assert found == {port.device_port}, "
            f'"{port.name} is device port %d; correct the policy" % found',
        ]
        additions.append(
            f'bfrt.port.port.add(DEV_PORT={port.device_port}, SPEED="BF_SPEED_{port.speed}G", '
            f'FEC="{_SWITCHD_FECS[port.fec]}", '
            f'AUTO_NEGOTIATION="{_SWITCHD_AUTONEG[port.autoneg]}", '
            f"TX_MTU={mtu}, RX_MTU={mtu}, PORT_ENABLE=True)"
        )
    return "\n".join(checks + additions)


def _users(policy: Policy) -> tuple[Interface | Server, ...]:
    return (*policy.interfaces.values(), *policy.servers)


def _used_ports(policy: Policy) -> list[tuple[PanelPort, int]]:
    """The front-panel ports in use, each with the largest frame that it must carry."""
    declared = {port.device_port for port in policy.ports}
    problems = [
        Problem(
            policy.name,
            user.line,
            f"port {user.port} of {quote(user.name)} has no place on the front panel; add it under "
            f"ports, like 1/0: {{device_port: {user.port}, speed: 100G}}",
        )
        for user in _users(policy)
        if user.port not in declared
    ]
    if problems:
        raise PolicyError(*problems)
    mtus = policy.port_mtus
    return [(p, mtus[p.device_port] + _FRAMING) for p in policy.ports if p.device_port in mtus]
