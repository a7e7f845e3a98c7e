"""The policy language: its loader, what it decides, and the table entries that enforce it."""

from fanwall.policy.decision import Decision, decide, translate
from fanwall.policy.loader import load_policy, parse_policy
from fanwall.policy.model import Action, Flow, Policy
from fanwall.policy.problems import PolicyError

__all__ = [
    "Action",
    "Decision",
    "Flow",
    "Policy",
    "PolicyError",
    "decide",
    "load_policy",
    "parse_policy",
    "translate",
]
