"""Policies of a given size, shaped like a large site's."""

import random
from ipaddress import IPv4Address

HEAD = """\
interfaces:
  lan: {port: 1, zone: inside, addresses: [10.0.0.1/9]}
  dmz: {port: 2, zone: dmz, addresses: [10.128.0.1/9]}
  wan: {port: 3, zone: outside, addresses: [198.51.100.1/24]}
routes:
  - {to: 0.0.0.0/0, via: 198.51.100.2}
nat:
  - {from: inside, to: outside, masquerade: true}
inspection:
  servers:
    ids1: {port: 11}
"""


def client(number):
    return IPv4Address("10.1.0.0") + 16 * number


def server(number):
    return IPv4Address("10.129.0.0") + 3 * number


def large_policy(scale=1):
    """2,502 rules and 5,000 address objects, times the scale."""
    chance = random.Random(scale)
    pairs = 2500 * scale
    lines = ["addresses:"]
    for number in range(pairs):
        lines.append(f"  clients{number}: [{client(number)}/28]")
        lines.append(f"  server{number}: [{server(number)}]")
    lines.append("rules:")
    for number in range(pairs + 2 * scale - 1):
        pair = number % pairs
        service = f"{'tcp' if number < pairs else 'udp'}/{chance.randrange(1000, 1800)}"
        lines.append(
            f"  - {{name: rule{number}, from: inside, to: dmz, source: clients{pair}, "
            f"destination: server{pair}, service: {service}, "
            f"action: {chance.choice(('allow', 'inspect', 'deny'))}}}"
        )
    lines.append("  - {name: out, from: inside, to: outside, action: allow}")
    return HEAD + "\n".join(lines) + "\n"
