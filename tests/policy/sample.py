"""A small site to which tests add a few lines."""

from textwrap import dedent

import pytest

from fanwall.policy import PolicyError, decide, parse_policy
from fanwall.policy.explain import find_ingress, parse_flow
from tests.support.shared import ROOT

OFFICE = ROOT / "examples/office.yaml"
LINK_ENTRIES = 3  # what every routed policy's table of rules has for a link's broadcasts

# It goes after a test's own lines, so that these count from 1.
SITE = """
interfaces:
  lan: {port: 1, zone: inside, addresses: [10.0.1.1/24, "2001:db8:1::1/64"]}
  dmz: {port: 2, zone: dmz, addresses: [10.0.2.1/24]}
  wan: {port: 3, zone: outside, addresses: [198.51.100.1/24, "2001:db8:f::1/64"]}
"""
ROUTES = """
routes:
  - {to: 0.0.0.0/0, via: 198.51.100.2}
  - {to: "::/0", via: "2001:db8:f::2"}
"""


def site(text="", ids=None):
    text = dedent(text).lstrip("\n")
    if "interfaces:" not in text:
        text += SITE + ("" if "routes:" in text else ROUTES)
    return parse_policy(text, "site.yaml", ids=ids)


def errors(text):
    with pytest.raises(PolicyError) as caught:
        site(text)
    return str(caught.value).splitlines()


def decision(policy, words, now=0, place=None):
    """For words such as "tcp 10.0.1.2:40000 192.0.2.7:443"."""
    flow = parse_flow(*words.split())
    return decide(policy, find_ingress(policy, place, flow), flow, now)


def rule_for(policy, words, now=0, place=None):
    rule = decision(policy, words, now, place).rule
    return rule and rule.name
