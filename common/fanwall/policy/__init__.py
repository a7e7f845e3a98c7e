"""The policy language: its loader, what it decides, and the table entries that enforce it."""

from fanwall.policy.decision import Decision, decide, spoofed
from fanwall.policy.loader import load_policy, parse_policy
from fanwall.policy.model import Policy
from fanwall.policy.plan import Plan, make_plan
from fanwall.policy.problems import PolicyError

__all__ = [
    "Decision",
    "Plan",
    "Policy",
    "PolicyError",
    "decide",
    "load_policy",
    "make_plan",
    "parse_policy",
    "spoofed",
]
