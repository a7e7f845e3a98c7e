"""What a policy's DHCP needs from the machine."""

from fanwall.errors import FanwallError
from fanwall.policy.leases import awaits_lease, refusal
from fanwall.policy.model import Policy
from fanwall.policy.problems import quote
from fanwall.system import find_program
from fanwall_controller.config.in_force import InForce

PACKAGES = {"dnsmasq": "dnsmasq-base", "busybox": "busybox"}


def programs(policy: Policy) -> dict[str, str]:
    """The programs that the policy needs, each with its Debian package."""
    interfaces = policy.interfaces.values()
    is_needed = {
        "dnsmasq": any(each.dhcp or each.router_advertisements for each in interfaces),
        "busybox": any(each.is_dhcp_client for each in interfaces),
    }
    return {name: package for name, package in PACKAGES.items() if is_needed[name]}


def check_programs(policy: Policy) -> None:
    for name, package in programs(policy).items():
        try:
            find_program(name, package)
        except FanwallError as error:
            raise FanwallError(f"the policy's DHCP cannot run: {error}") from None


def check_commit(in_force: InForce, policy: Policy) -> None:
    """Refuses a policy whose DHCP could not run, or that would cost an uplink its lease."""
    check_programs(policy)
    for name, lease in in_force.leases.held.items():
        before, after = in_force.current.policy.interfaces.get(name), policy.interfaces.get(name)
        if before and after and awaits_lease(after) and not awaits_lease(before):
            raise FanwallError(
                f"{quote(name)} would lose its lease of {lease.address}:"
                f" {refusal(policy, after, lease)}; use another network there"
            )
