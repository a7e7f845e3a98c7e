"""Rule by rule and packet by packet, the prefilter suspects whatever real Suricata alerts on."""

import random
from collections import Counter

import pytest

from fanwall_inspect.prefilter.clauses import payload_test
from fanwall_inspect.rules.placement import Place
from fanwall_inspect.suricata.roles import home_settings
from tests.inspect.offline import Session, load, matcher_of, matches
from tests.prefilter import rules
from tests.support.traffic import write_capture

RULES_ON_A_PORT = 200  # Suricata reports no more than 255 alerts on a packet
KEYWORD_PORTS = [str(port) for port in range(6000, 6010)]
VARIABLES = [
    "vars.address-groups.HOME_NET=[10.0.0.0/8,2001:db8::/32]",
    "vars.address-groups.FOUR=10.0.0.0/255.255.255.0,192.0.2.1",
    "vars.port-groups.WEB=[80,8000:8100]",
    "vars.port-groups.NOT_WEB=!$WEB",
]
HOSTS = [
    ["10.0.0.1", "10.0.0.9", "10.0.1.0", "10.255.255.255", "11.0.0.0", "192.0.2.1"],
    ["2001:db8::1", "2001:db8:1::", "2001:db9::", "::ffff:a00:1", "a00:1::"],
]
ADDRESSES = """
    any $HOME_NET $EXTERNAL_NET $FOUR 10.0.0.1 10.0.0.7/24 10.0.0.2-10.0.1.0 192.0.2.0/24
    2001:db8::1 2001:db8::/48 2001:db8::2-2001:db9:: ::/0 0.0.0.0/0
"""
PORTS = "any 80 81 8000 :80 8100: 80:8000 65535 1:300 $WEB $NOT_WEB"
# Suricata takes these, and does not do what they seem to say.
ODD_RULES = r"""
    content:"ab"; base64_decode:relative; content:"3"; base64_data; content:"a"
    content:"ab"; base64_decode:relative; base64_data; content:"a"; pkt_data; content:"3"
    pcre:"/ab/i" content:"HTTP"
    pcre:"/ab/" content:"\/HTTP"
    pcre:"/ab/" #\/x"
    pcre:"/(ab)/, alert:URI"
    dsize:!0; content:"b"; depth:1; content:"a"; distance:-2
    content:"b"; startswith; content:"a"; distance:-2; dsize:!=0
    byte_extract:1,0,v w; byte_extract:1,1,v; byte_test:1,=,v,2
    byte_extract:1,0,v:w; byte_extract:1,1,v; byte_test:1,=,v,2
"""


def compare(tmp_path, ruleset, packets):
    """Returns what the prefilter misses, and counts how its verdicts stand to Suricata's."""
    capture = write_capture(tmp_path / "traffic.pcap", [packet.frame for packet in packets])
    texts = [rule.text for rule in ruleset.rules]
    found, rejected = matches(tmp_path / "run", home_settings(ruleset.settings), texts, {}, capture)
    missed, counts = {}, Counter()
    for index, rule in enumerate(ruleset.rules):
        sid = int(rule.sid)
        if rule.placement.place is Place.HEAD and any(sid in sids for sids in found.values()):
            missed[rule.text] = rule.placement.reason
        if index in rejected or not rule.placement.filters:
            continue
        (match,) = rule.placement.filters
        is_widened = rule.placement.widened_by or payload_test(match.options).left_out
        kind = "widened" if is_widened else "read"
        port = match.header.destination_port
        # A few rules are simply run, and more go through Hyperscan.
        with matcher_of(ruleset, [match] * (1 if sid % 4 else 4)) as matcher:
            for number, packet in enumerate(packets):
                if port in KEYWORD_PORTS and int(port) != packet.ends.port[1]:
                    continue
                is_suspect = matcher.suspects(packet.ends, packet.payload) is not None
                counts[kind, sid in found[number], is_suspect] += 1
                if sid in found[number] and not is_suspect:
                    missed[rule.text] = packet.payload, packet.frame
    return missed, counts


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 80))]
)
def test_every_payload_keyword_is_read_as_suricata_reads_it(tmp_path, seed):
    rng, packets, texts = random.Random(seed), [], []
    for port in map(int, KEYWORD_PORTS):
        session = Session(0, packets, "10.0.0.1", "192.0.2.1", port)
        for _ in range(150):
            session.udp(0, rules.payload(rng))
        for sid in range(len(texts) + 1, len(texts) + 1 + RULES_ON_A_PORT):
            texts.append(f"alert udp any any -> any {port} ({rules.keywords(rng)}; sid:{sid};)")

    # With Hyperscan, Suricata 7 cannot start on some rules whose depth is a variable.
    ruleset = load(tmp_path, *texts, settings=["mpm-algo=ac"])
    missed, counts = compare(tmp_path, ruleset, packets)

    assert missed == {}
    assert counts["read", True, True] > 10_000
    assert counts["widened", True, True] > 1_000
    assert counts["read", False, True] < counts["read", False, False] / 50, "it clears too little"


def test_odd_rules_are_read_as_suricata_reads_them(tmp_path):
    packets = []
    session = Session(0, packets, "10.0.0.1", "192.0.2.1", 6000)
    for payload in (b"abYWFh", b"aba"):
        session.udp(0, payload)
    odd = enumerate(ODD_RULES.strip().splitlines(), 1)
    texts = [f"alert udp any any -> any any ({options}; sid:{sid};)" for sid, options in odd]

    missed, counts = compare(tmp_path, load(tmp_path, *texts), packets)

    assert missed == {}
    assert counts["widened", True, True] >= 10


def random_list(rng, atoms, depth=2):
    negation = rng.choices(("", "!", "! ", "! !"), (70, 26, 2, 2))[0]
    if depth == 0 or rng.random() < 0.5:
        return negation + rng.choice(atoms.split())
    items = [random_list(rng, atoms, depth - 1) for _ in range(rng.randint(1, 3))]
    return f"{negation}[{rng.choice((',', ', ')).join(items)}]"


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 40))]
)
def test_addresses_and_ports_are_read_as_suricata_reads_them(tmp_path, seed):
    rng, packets, texts = random.Random(seed), [], []
    for _ in range(200):
        hosts = rng.sample(rng.choice(HOSTS), 2)
        port = rng.choice((1, 79, 80, 81, 300, 301, 7999, 8000, 8100, 8101, 65535))
        Session(0, packets, *hosts, port).udp(rng.randrange(2), b"abc")
    for sid in range(1, 700):
        ends = ["any"] * 4
        for field in rng.sample(range(4), rng.randint(1, 2)):
            ends[field] = random_list(rng, PORTS if field % 2 else ADDRESSES)
        header = f"{ends[0]} {ends[1]} {rng.choice(('->', '->', '<>'))} {ends[2]} {ends[3]}"
        texts.append(f'alert udp {header} (content:"abc"; sid:{sid};)')

    missed, counts = compare(tmp_path, load(tmp_path, *texts, settings=VARIABLES), packets)

    assert missed == {}
    assert counts["read", True, True] > 10_000
    assert counts["read", False, True] < counts["read", False, False] / 5, "it clears too little"
