"""The policy language: its loader, what it decides, and the table entries that enforce it."""

from fanwall.flows import Flow
from fanwall.policy.decision import Decision, decide, spoofed, translate
from fanwall.policy.loader import load_policy, parse_policy
from fanwall.policy.model import Action, Policy
from fanwall.policy.plan import Plan, make_plan
from fanwall.policy.problems import PolicyError

__all__ = [
    "Action",
    "Decision",
    "Flow",
    "Plan",
    "Policy",
    "PolicyError",
    "decide",
    "load_policy",
    "make_plan",
    "parse_policy",
    "spoofed",
    "translate",
]
