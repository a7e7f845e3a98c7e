"""Seeded policies and block lists, each in fanwall's language and in that of nftables."""

import random
from dataclasses import dataclass
from ipaddress import IPv4Address
from socket import inet_ntoa

from fanwall_bench.control.callers import NETWORK
from fanwall_bench.control.site import OUTBOUND

_INSIDE, _REMOTE = int(IPv4Address("10.1.0.0")), int(IPv4Address("100.64.0.0"))
_LISTED = range(int(IPv4Address("11.0.0.0")) >> 8, int(IPv4Address("100.0.0.0")) >> 8)  # /24s
_VERDICTS = {"allow": "accept", "deny": "drop"}
_NFT_POLICY = """flush ruleset
{names}
table ip firewall {{
    chain forward {{
        type filter hook forward priority 0; policy drop;
        ct state established,related accept
{rules}
        iifname inside oifname outside accept
    }}
    chain translate {{
        type nat hook postrouting priority 100;
        oifname outside masquerade
    }}
}}
"""
_NFT_LIST = """flush ruleset
table ip lists {{
    set hosts {{ type ipv4_addr; elements = {{ {hosts} }} }}
    set networks {{ type ipv4_addr; flags interval; elements = {{ {networks} }} }}
    chain early {{
        type filter hook prerouting priority -300;
        ip saddr @hosts drop
        ip daddr @hosts drop
        ip saddr @networks drop
        ip daddr @networks drop
    }}
}}
"""


@dataclass(frozen=True)
class Equivalents:
    fanwall: str
    nftables: str


def _network(chance: random.Random, start: int, bits: int) -> str:
    spare = chance.choice([0, 0, 0, 0, 2, 3, 4])
    return f"{IPv4Address(start + (chance.getrandbits(bits) >> spare << spare))}/{32 - spare}"


def policy(rules: int, objects: int, edit: int) -> Equivalents:
    """Objects are hosts, networks and groups of them. `edit` changes only the first rule."""
    chance, groups = random.Random(rules), objects // 25
    sources = {f"c{n}": _network(chance, _INSIDE, 12) for n in range(objects // 3)}
    remotes = objects - groups - len(sources)
    destinations = {f"s{n}": _network(chance, _REMOTE, 22) for n in range(remotes)}
    members = {f"g{n}": chance.sample(list(destinations), 6) for n in range(groups)}
    singles = sources | destinations
    ours = [NETWORK, "addresses:", *(f"  {name}: [{each}]" for name, each in singles.items())]
    ours += (f"  {name}: [{', '.join(each)}]" for name, each in members.items())
    names = [f"define {name} = {each}" for name, each in singles.items()]
    names += (f"define {name} = {{ ${', $'.join(each)} }}" for name, each in members.items())
    ours.append("rules:")
    theirs, source_names, named = [], list(sources), [*destinations, *(list(members) * 4)]
    for number in range(rules - 1):
        source, destination = chance.choice(source_names), chance.choice(named)
        protocol, first = chance.choice(["tcp", "tcp", "udp"]), chance.randrange(500, 9000)
        first = first if number else 10_000 + edit
        ports = chance.choice([f"{first}"] * 9 + [f"{first}-{first + chance.randrange(1, 99)}"])
        action = chance.choice(list(_VERDICTS))
        ours.append(
            f"  - {{name: r{number}, from: inside, to: outside, source: {source},"
            f" destination: {destination}, service: {protocol}/{ports}, action: {action}}}"
        )
        theirs.append(
            f"        iifname inside oifname outside ip saddr ${source} ip daddr ${destination}"
            f" {protocol} dport {ports} counter {_VERDICTS[action]}"
        )
    ruleset = _NFT_POLICY.format(names="\n".join(names), rules="\n".join(theirs))
    return Equivalents("\n".join([*ours, OUTBOUND]), ruleset)


def block_list(entries: int) -> Equivalents:
    """A shuffled list, mostly of hosts. No two entries are adjacent, so none can be merged."""
    chance, lines = random.Random(entries), []
    for network in chance.sample(_LISTED, entries):
        length = chance.choice([32] * 17 + [30, 28, 26])
        host = chance.randrange(64, 192) >> 32 - length << 32 - length
        address = inet_ntoa((network << 8 | host).to_bytes(4))
        lines.append(address if length == 32 else f"{address}/{length}")
    # Hosts get a hashed set of their own, which loads far faster than intervals do.
    hosts = ",\n".join(line for line in lines if "/" not in line)
    networks = ",\n".join(line for line in lines if "/" in line)
    return Equivalents("\n".join(lines) + "\n", _NFT_LIST.format(hosts=hosts, networks=networks))
