"""The formats that feeds are published in. Each is written here, with documentation addresses."""

import json
from dataclasses import replace
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import strategies as st

from fanwall.errors import FanwallError
from fanwall.policy import PolicyError, parse_policy
from fanwall.policy.block_list import parse_block_list
from fanwall.policy.model import AddressSet
from fanwall.policy.ranges import merge, subtract
from fanwall_controller.config.feeds import read_feeds
from tests.policy.test_fuzz import RUNS, TRAPS, assert_located, fuzz

DATE = "2030-01-31 08:00:00"
SITE = parse_policy("interfaces: {lan: {port: 1, zone: inside, addresses: [10.0.0.1/24]}}")


def lines(head, row, tail=""):
    return lambda nets: head + "".join(row(net) + "\n" for net in nets) + tail


def padded(address):
    return ".".join(f"{octet:03}" for octet in address.packed)


def dshield(net):
    return f'{net[0]}\t{net[-1]}\t{net.prefixlen}\t6286\t"EXAMPLE" No.31, Road\tZZ\tNone'


def feodo(net):
    return {"ip_address": str(net[0]), "port": 22, "hostname": None, "first_seen": DATE}


def threatfox(net):
    host = f"[{net[0]}]" if net.version == 6 else net[0]
    return {"ioc_value": f"{host}:22", "ioc_type": "ip:port", "tags": ["c2"]}


def nft_set(nets):
    elements = ",\n\t\t\t     ".join(f'{net} timeout 1h expires 5m comment "a, }}"' for net in nets)
    return (
        "table inet filter {\n\tset bad {\n\t\ttype ipv4_addr\n\t\tflags interval,timeout\n"
        f"\t\telements = {{ {elements} }}\n\t}}\n}}\n"
    )


METADATA = '{"type":"metadata","timestamp":1896076800,"size":99,"records":2,"terms":"https://x"}\n'
ANY_NETWORK = {
    "firehol": lines("#\n# ipv4 hash:net ipset\n# Entries         : 2 subnets\n#\n", str),
    "spamhaus-text": lines("; DROP List 2030/01/31\n", lambda n: f"{n} ; SBL1", "; EOF\n"),
    "spamhaus-json": lines("", lambda n: f'{{"cidr":"{n}","sblid":"SBL1","rir":"x"}}', METADATA),
    "json-stream": lines("", lambda n: json.dumps({"cidr": str(n)}, indent=2), METADATA),
    "json-strings": lambda nets: json.dumps(list(map(str, nets))),
    "dshield": lines("#  Columns (tab delimited):\n#  (1) start of netblock\n", dshield),
    "dshield-headed": lines("Start\tEnd\tNetblock\tAttacks\tName\tCountry\temail\n", dshield),
    "dshield-pasted": lines("Start  End  Netblock\n", lambda n: dshield(n).expandtabs()),
    "spreadsheet": lines("Note;IP address;Prefix length\n", lambda n: f";{n[0]};{n.prefixlen}"),
    "ranges": lines("sep=,\nwho,first_ip,last_ip\n", lambda n: f'"a, b",{n[0]},{n[-1]}', ",,\n"),
    "ipset": lines(
        "create bad hash:net family inet hashsize 1024 maxelem 65536\n",
        lambda n: f'add bad {n} timeout 600 comment "seen # twice"',
    ),
    "nft-set": nft_set,
    "nft-script": lines("#!/usr/sbin/nft -f\ndefine bad = {\n", lambda n: f"  {n},", "}\n"),
    "nft-add": lines("", lambda n: f"add element inet filter bad {{ {n[0]}-{n[-1]} }}"),
}
IPV4_NETWORKS = {
    "p2p": lines("# list\n", lambda n: f"3Example, Inc: net #2:{n[0]}-{n[-1]}"),
    "emule": lines("", lambda n: f"{padded(n[0])} - {padded(n[-1])} , 000 , Example"),
    "netmasks": lines("network,netmask\n", lambda n: f"{n[0]},{n.netmask}"),
}
HOSTS = {
    "talos-et": lines("", lambda n: str(n[0])),
    "ipsum": lines("# IP\tnumber of (black)lists\n#\n", lambda n: f"{n[0]}\t9"),
    "feodo-csv": lines(
        '# abuse.ch (CSV) #\n#\n"first_seen_utc","dst_ip","dst_port","c2_status"\n',
        lambda n: f'"{DATE}","{n[0]}","22","online"',
        "# END 2 entries\n",
    ),
    "sslbl-csv": lines("# Firstseen,DstIP,DstPort\n#\n", lambda n: f"{DATE},{n[0]},22"),
    "threatfox-csv": lines(
        '# "first_seen_utc","ioc_id","ioc_value","ioc_type"\n',
        lambda n: f'"{DATE}", "1", "{threatfox(n)["ioc_value"]}", "ip:port"',
    ),
    "feodo-json": lambda nets: json.dumps(list(map(feodo, nets)), indent=4),
    "threatfox-json": lambda nets: json.dumps({i: [threatfox(n)] for i, n in enumerate(nets)}),
    "abuseipdb": lambda nets: json.dumps(
        {"meta": {"generatedAt": DATE}, "data": [{"ipAddress": str(n[0])} for n in nets]}
    ),
}
FORMATS = ANY_NETWORK | IPV4_NETWORKS | HOSTS


def networks(name, drawn):
    """Each is drawn as an IP version, the last byte of an address, and a number of host bits."""
    for version, low, host_bits in drawn:
        v4 = version == 4 or name in IPV4_NETWORKS
        address = ip_address("192.0.2.0" if v4 else "2001:db8::") + low
        length = address.max_prefixlen - (0 if name in HOSTS else host_bits)
        yield ip_network((address, length), strict=False)


def covered(nets):
    runs = [(net.version, (int(net[0]), int(net[-1]))) for net in nets]
    return AddressSet(*(merge(run for each, run in runs if each == v) for v in (4, 6)))


def naming(path):
    return replace(SITE, block_lists=(path,))


def sample(name):
    nets = list(networks(name, [(4, 200, 3), (6, 0x10, 4), (4, 121, 0)]))
    return FORMATS[name](nets), covered(nets)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_read_however_it_was_saved(name):
    text, expected = sample(name)
    for saved in (text, text.replace("\n", "\r\n"), text.rstrip(), f"\n\n{text}\n"):
        assert parse_block_list(saved, "feed") == expected


@pytest.mark.parametrize("examples", RUNS)
def test_any_networks_come_back_from_any_format(examples):
    network = st.tuples(st.sampled_from([4, 6]), st.integers(0, 255), st.integers(0, 8))

    @fuzz(examples, st.sampled_from(list(FORMATS)), st.lists(network, min_size=1, max_size=5))
    def _(name, drawn):
        nets = list(networks(name, drawn))
        assert parse_block_list(FORMATS[name](nets), "feed") == covered(nets)


@pytest.mark.parametrize("examples", RUNS)
def test_a_damaged_feed_is_read_or_refused_by_line(examples):
    pieces = st.sampled_from([*TRAPS, *'\n\t,;"{}[]#:/-', "null", "[" * 2000, '{"ip":1}', "ip\n"])
    edit = st.tuples(st.integers(0, 1000), st.integers(0, 3), pieces)

    @fuzz(examples, st.sampled_from(list(FORMATS)), st.lists(edit, min_size=1, max_size=3))
    def _(name, edits):
        text = sample(name)[0]
        for at, removed, piece in edits:
            at %= len(text) + 1
            text = text[:at] + piece + text[at + removed :]
        try:
            parse_block_list(text, "feed")
        except PolicyError as error:
            assert_located(error, "feed")


@pytest.mark.parametrize("name", FORMATS)
def test_a_feed_cut_anywhere_blocks_no_stranger_and_is_caught_within_a_line(name, tmp_path):
    (text, expected), path = sample(name), tmp_path / "feed"
    path.write_text(text)
    whole = read_feeds(naming(path), {}.get)
    for length in range(len(text)):
        path.unlink()  # truncating would wait for the disk
        path.write_text(text[:length])
        feeds = read_feeds(naming(path), whole.contents.get)
        if feeds.networks != whole.networks:  # whole lines are gone, as an edit might leave it
            assert "\n" in text[length - 1 : length + 1] and not name.startswith("spamhaus")
            found = parse_block_list(text[:length], "feed")
            assert not any(map(subtract, found, expected))


def test_a_new_feed_that_is_bad_has_nothing_to_fall_back_on(tmp_path):
    (path := tmp_path / "feed").write_text("\n<!DOCTYPE html>\n<title>404</title>\n")
    with pytest.raises(FanwallError, match="feed:2: this is a web page"):
        read_feeds(naming(path), {}.get)


def test_lists_joined_end_to_end_are_read():
    names = ("spamhaus-json", "dshield", "p2p", "ipset", "sslbl-csv", "firehol")
    texts, sets = zip(*map(sample, names), strict=True)
    joined = AddressSet(*(merge(sum(runs, ())) for runs in zip(*sets, strict=True)))
    assert parse_block_list("".join(texts), "feed") == joined


def test_abuse_ch_rows_are_read_without_their_comments():
    found = parse_block_list(f"{DATE},192.0.2.1,443\n{DATE},192.0.2.9,22\n", "feed")
    assert found == covered(map(ip_network, ["192.0.2.1", "192.0.2.9"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("192.0.2.0\t192.0.2.255\t25\t9", "is not the network"),
        ("192.0.2.0\t192.0.2.255\t24\t198.51.100.1", "cannot tell"),
        (f"{DATE},192.0.2.0,24", "cannot tell"),
        ("192.0.2.0 - 192.0.2.255 , 200 , Friends", "allows this range"),
        ("198.51.100.1:192.0.2.0-192.0.2.255", "not an IP address"),
        ("ip,until\n192.0.2.1,192.0.2.9", "is to be blocked too"),
        ("src_ip,dst_ip\n192.0.2.1,192.0.2.9", "not an IP address"),
        ("start,end\n192.0.2.1", "fewer columns"),
        ("start,end\n192.0.2.1,", "has no value"),
        ("ip,mask\n192.0.2.0,33", "prefix length"),
        ('ip,note\n"192.0.2.1', "not a row of CSV"),
        ("ioc_value,ioc_type\nbad.example,domain", "not an IP address"),
        ('{"asn":64500,"rir":"arin"}', "needs one field"),
        ('{"error":"too many requests"}', "needs one field"),
        ('{"cidr":"192.0.2.0/24","cidr":"198.51.100.0/24"}', "a key twice"),
        ('{"cidr":"192.0.2.0/24","except":["192.0.2.7"]}', "cannot tell"),
        ('{"cidr":"192.0.2.0/24"} 198.51.100.1', "cannot tell|not valid JSON"),
        ('[{"ip":"192.0.2.1"},', "not valid JSON"),
        ("add bad 192.0.2.0/25 nomatch", "without nomatch"),
        ("add bad 192.0.2.1,tcp:80", "not an IP address"),
        ("create bad hash:ip netmask 24", "or netmask"),
        ("table ip t {\nchain c {\nip saddr 192.0.2.1 accept\n}\n}", "only sets"),
        ("define bad = { 192.0.2.1 . 80 }", "not an IP address"),
        ("define bad = { 192.0.2.1,", "braces"),
    ],
)
def test_what_would_be_understood_only_in_part_is_refused(text, message):
    with pytest.raises(PolicyError, match=rf"^feed:\d+: .*({message})"):
        parse_block_list(text, "feed")
