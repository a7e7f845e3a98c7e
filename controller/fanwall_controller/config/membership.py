"""Finds out which member of a pair this firewall is."""

import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fanwall.paths import state_dir
from fanwall.policy.load_pair import as_member
from fanwall.policy.model import Policy
from fanwall.policy.pair import Pair
from fanwall.policy.problems import PolicyError, Problem, quote
from fanwall_controller.p4runtime.context import Options


def for_this_member(policy: Policy, options: Options) -> Policy:
    """Raises PolicyError if the policy has a pair that this firewall is no member of."""
    pair = policy.pair
    if pair is None:
        return policy
    if not options.timing.joins_pair:
        return replace(policy, pair=None)
    names = [member.name for member in pair.members]
    if options.member:
        found = [options.member]
        cause = f"--member {quote(options.member)} is neither {' nor '.join(names)}"
    else:
        # A cable between the two may lose its addresses while the peer is off.
        found = [member.name for member in pair.members if _is_ours(member.host)] or _recalled(pair)
        hosts = " and ".join(member.host for member in pair.members)
        cause = f"this machine has neither of the members' addresses, {hosts}; give it one"
        if found:
            cause = f"this machine can use both {hosts}; say which member it is with --member"
    if len(found) != 1 or found[0] not in names:
        raise PolicyError(Problem(policy.name, pair.line, cause))
    return as_member(policy, names.index(found[0]))


def _is_ours(host: str) -> bool:
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as s:
        s.bind((host, 0))
        return True
    return False


def _note() -> Path:
    return state_dir() / "member"


def remember(pair: Pair) -> None:
    with suppress(OSError):  # it is needed only for a start without the address
        _note().write_text(pair.own.host)


def _recalled(pair: Pair) -> list[str]:
    with suppress(OSError, ValueError):
        host = _note().read_text()
        return [member.name for member in pair.members if member.host == host]
    return []
