"""Whatever a rule matches in a tail, the prefilter suspects, or the session stays home."""

import random
import re
from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fanwall.signatures.syntax import join
from fanwall.system import Account
from fanwall_inspect.bundle import Bundle
from fanwall_inspect.rules.placement import Place
from fanwall_inspect.ruleset import Sources, load_ruleset
from fanwall_inspect.suricata.program import series
from fanwall_inspect.suricata.roles import home_settings
from tests.equivalence import protocols
from tests.inspect.offline import DEPTH, Session, load, matcher_of, matches, rule_types
from tests.support.traffic import write_capture

WORDS = ["ab", "AB", "cde", "f", "12", "YWI=", "\x01", "\x00\x02"]
PROTOCOLS = ["tcp"] * 6 + ["tcp-pkt", "tcp-stream", "udp", "udp", "ip", "ipv6", "http", "dns"]
ADDRESSES = ["any"] * 5 + ["$HOME_NET", "$EXTERNAL_NET", "[10.0.0.1, 2001:db8::1]", "!10.0.0.1"]
ADDRESSES += ["10.0.0.1-10.0.0.9"]
PORTS = ["any"] * 8 + ["80", "!80", "1024:", "[80,5201]"]
CONDITIONS = """
    flow:established flow:to_server flow:from_server,established flow:not_established
    flow:stateless flow:no_stream flow:only_stream flow:no_frag flow:only_frag
    flowbits:isset,a flowbits:isnotset,a flowbits:set,a flowbits:toggle,b flowbits:isset,a|b
    flowint:n,+,1 flowint:n,>,3 flowint:n,notset xbits:set,x,track\tip_src
    xbits:isset,x,track\tip_src hostbits:isnotset,h stream_size:server,>,300
    dsize:0 dsize:>0 dsize:>=0 dsize:<20 dsize:0<>30 dsize:!0 dsize:!12 ttl:64 ttl:>3 id:1 sameip
    flags:A flags:PA flags:A+ flags:S flags:*SP flags:!S flags:S,12 flags:FA+ flags:A,P flags:0
    window:65535 fragbits:!M fragbits:M fragoffset:0 fragoffset:<8 ip_proto:6 ip_proto:17
    ip_proto:!6 ip_proto:47 ip_proto:>5 itype:8 flow.age:<100 tcpv4-csum:valid l3_proto:ipv6
    app-layer-protocol:http app-layer-protocol:failed app-layer-protocol:!dns
    threshold:type\tlimit,track\tby_src,count\t5,seconds\t60 tag:session,5,packets
    tcp.hdr;content:"|50|";offset:12;depth:1;pkt_data ipv4.hdr;content:"|45|";pkt_data
    ip.src;dataset:isset,clients,type\tipv4,load\tclients.lst;pkt_data
    ip.dst;content:!"|0a|";pkt_data udp.hdr;bsize:8;pkt_data
    tcp.hdr;content:"|50|";pkt_data;isdataat:1,relative
    ipv4.hdr;content:"|45|";pkt_data;byte_test:1,>=,0,0,relative
    http.uri;content:"/";pkt_data file_data;content:"ab";pkt_data pcre:"/a/U" lua:long.lua filestore
"""
PAYLOAD_TESTS = """
    pcre:"/ab.?c/i" pcre:!"/^f/R" pcre:"/(cde)/,flow:seen" byte_test:1,>,96,0
    byte_test:1,<,3,1,relative byte_jump:1,0,relative,bitmask\t0x03 isdataat:8,relative
    content:"f";isdataat:!1,relative content:!"ab";endswith isdataat:!30
    byte_extract:1,0,v;content:"ab";within:v
    byte_extract:1,1,w,relative;byte_test:1,=,w,0 base64_decode:relative;base64_data;content:"ab"
    content:"ab";replace:"ab" content:"ab";http_uri
"""
MODIFIERS = """
    nocase depth:9 offset:3 distance:0 distance:2 within:9 startswith fast_pattern rawbytes
"""
PACKET_BUFFER = re.compile(r"\.hdr;|ip\.(src|dst);")
ONCE = ("ip_only", "pd_only")
LUA = """
function init(args) return {payload = tostring(true)} end
function match(args) return #args["payload"] > 9 and 1 or 0 end
"""
TRANSFORM = "function transform(input, args) return input, #input end"

if series() >= 8:
    PROTOCOLS += ["tcp:all", "ip:all", "udp:flow_start", "tcp:pre_stream", "ip:pre_flow"]
    PROTOCOLS += ["tcp"] * 3 + ["http1:request_line", "http1:response_body"]
    CONDITIONS += """
        flow.pkts:either,>9 flow.pkts_toclient:<30 flow.bytes:toserver,>400 flow.bytes_toclient:>9
        tcp.session:established tcp.session:setup,closing tcp.wscale:>1 vlan.layers:0 vlan.id:!7
        dsize:0x0 dsize:>0x0 dsize:!1<>9 dsize:!0<>9 dsize:&1=0 dsize:<1kb dsize:0-9 ttl:0x40
        app-layer-protocol:http,either app-layer-protocol:unknown app-layer-protocol:!tls,final
        app-layer-protocol:http|dns flowbits:isset,a;prefilter requires:version\t>=\t8
        threshold:type\tbackoff,track\tby_flow,count\t1,multiplier\t2
        udp.hdr;absent;pkt_data icmpv4.hdr;absent:or_else;content:"a";pkt_data
        http.referer;absent;pkt_data tcp.hdr;luaxform:same.lua,1;content:"|50|";pkt_data
        ipv4.hdr;entropy:value\t>1;pkt_data app-layer-state:>request_started
    """
    PAYLOAD_TESTS += """
        entropy:value\t>2.5 entropy:offset\t2,bytes\t8,value\t<2 pkt_data;from_base64;content:"ab"
        base64_decode:relative;base64_data;absent base64_decode;base64_data;entropy:value\t>0
    """
    LUA = """
    local packet = require("suricata.packet")
    function init(args) return {payload = true} end
    function match(args) return #packet.get():payload() > 9 and 1 or 0 end
    """


def pick(rng, choices):
    return rng.choice(choices.replace("\n", " ").replace("\t", "~").split()).replace("~", " ")


def random_content(rng):
    word = "".join(rng.choices(WORDS, k=rng.choice((1, 1, 2)))).encode().hex(" ")
    content = f'content:{rng.choice(("", "", "", "!"))}"|{word}|"'
    return ";".join([content, *(pick(rng, MODIFIERS) for _ in range(rng.choice((0, 1, 1, 2))))])


def random_rule(rng, sid):
    if sid % 50 == 0:  # a rule that may get a guard
        state = pick(rng, "flowint:n,>,1 flowbits:isnotset,b flowbits:isset,a")
        rest = pick(rng, "ttl:64 flow:to_server flowbits:set,a")
        return f"alert tcp any any -> any any ({state}; {rest}; sid:{sid};)"
    options = [pick(rng, CONDITIONS) for _ in range(rng.randrange(3))]
    if rng.random() < 0.1:
        options.append(pick(rng, "flowint:n,>,1 flowbits:isnotset,b"))
    options += [random_content(rng) for _ in range(rng.choice((0, 1, 1, 2)))]
    options += [pick(rng, PAYLOAD_TESTS) for _ in range(rng.choice((0, 0, 1)))]
    rng.shuffle(options)
    ends = [f"{rng.choice(ADDRESSES)} {rng.choice(PORTS)}" for _ in range(2)]
    protocol = rng.choice(PROTOCOLS)
    if protocol.startswith("http1:") and PACKET_BUFFER.search(";".join(options)):
        protocol = "http1"  # Suricata 8.0.9 crashes when such a rule with a hook matches
    header = f"{protocol} {ends[0]} {rng.choice(('->', '->', '<>'))} {ends[1]}"
    return f"alert {header} ({'; '.join([*options, f'sid:{sid}'])};)"


def random_data(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(1, 14))).encode()


def random_traffic(rng):
    packets = []
    pairs = [("10.0.0.1", "192.0.2.1"), ("192.0.2.1", "10.0.0.2"), ("2001:db8::1", "2001:db8::2")]
    for number in range(9):
        session = Session(number, packets, *pairs[number % 3], (80, 5201, 5201)[number // 3])
        if number >= 6:
            session.open_udp()
            for _ in range(20):
                session.udp(rng.randrange(2), random_data(rng))
            continue
        session.open()
        if number < 3:
            session.tcp(0, b"GET /ab HTTP/1.1\r\nHost: a\r\n\r\n")
            session.tcp(1, b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n")
        sender = int(number < 3)
        session.tcp(sender, b"ab" * DEPTH)
        session.probe()
        for _ in range(40):
            side = sender if rng.random() < 0.7 else 1 - sender
            session.tcp(
                side, random_data(rng) if rng.random() < 0.8 else b"", rng.choice(("A", "PA"))
            )
    return packets


def missed_alerts(tmp_path, ruleset, packets):
    """The alerts that spreading could lose, and how many tail alerts each place accounted for."""
    capture = tmp_path / "traffic.pcap"
    write_capture(capture, [packet.frame for packet in packets])

    # Each pin becomes a rule that says where it applies.
    keepers = [
        (rule, f"alert {pin.header} ({join(pin.options)} ttl:>0; sid:SID;)")
        for rule in ruleset.rules
        for pin in rule.placement.pins
    ]
    first = 1_000_000
    texts = [rule.text for rule in ruleset.rules]
    texts += [text.replace("SID", str(sid)) for sid, (_, text) in enumerate(keepers, first)]
    home, rejected = matches(
        tmp_path / "home", home_settings(ruleset.settings), texts, ruleset.files, capture
    )
    assert [index for index in rejected if index >= len(ruleset.rules)] == []

    pinned = {
        (packets[index].session, keepers[sid - first][0].text)
        for index, sids in home.items()
        for sid in sids
        if sid >= first
    }
    alerts = defaultdict(list)
    for index, packet in enumerate(packets):
        for sid in home[index] if packet.skips else ():
            alerts[sid].append(index)
    by_sid = {int(rule.sid): rule for rule in ruleset.rules}
    # A probe tests a pin between packets, but its stand-in here runs after a packet's toggles.
    toggled = {
        i for sid in alerts.keys() & by_sid if "toggle" in by_sid[sid].text for i in alerts[sid]
    }
    missed, caught = [], Counter()
    for sid in alerts.keys() & by_sid:
        # Each rule gets a prefilter of its own, so that no other can make up for it.
        rule, placement = by_sid[sid], by_sid[sid].placement
        pins = [pin.header for pin in placement.pins]
        with matcher_of(ruleset, placement.filters, placement.stay_home, pins) as matcher:
            for index in alerts[sid]:
                packet = packets[index]
                is_pinned = (packet.session, rule.text) in pinned or index in toggled
                if (
                    (packet.payload and matcher.suspects(packet.ends, packet.payload))
                    or matcher.keeps_home(packet.ends)
                    or (is_pinned and matcher.may_pin(packet.ends))
                ):
                    caught[placement.place] += 1
                else:
                    missed.append((index, rule.text))
    return missed, caught


def random_case(tmp_path, seed, count):
    rng = random.Random(seed)
    (tmp_path / "clients.lst").write_text("10.0.0.1\n")
    (tmp_path / "long.lua").write_text(LUA)
    (tmp_path / "same.lua").write_text(TRANSFORM)
    settings = [f"stream.reassembly.depth={DEPTH}", "security.lua.allow-rules=yes"]
    rules = [random_rule(rng, sid) for sid in range(1, count + 1)]
    return load(tmp_path, *rules, settings=settings), random_traffic(rng)


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 40))]
)
def test_no_alert_on_a_tail_escapes_the_prefilter(tmp_path, seed):
    missed, caught = missed_alerts(tmp_path, *random_case(tmp_path, seed, 700))

    assert {text: index for index, text in missed} == {}
    assert caught[Place.TAIL] > 1000
    assert caught[Place.HOME] > 1000


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 20))]
)
def test_what_fanwall_adds_to_the_rules_changes_no_alert(tmp_path, seed):
    ruleset, packets = random_case(tmp_path, seed, 700)
    capture = write_capture(tmp_path / "traffic.pcap", [packet.frame for packet in packets])
    files = Bundle(ruleset, bytes(range(14)), 1500).files(".")
    served = (files["home.rules"] + files["home-probes.rules"]).decode().splitlines()
    plain = [rule.text for rule in ruleset.rules]

    (expected, rejected), (actual, also_rejected) = (
        matches(tmp_path / name, home_settings(ruleset.settings), rules, ruleset.files, capture)
        for name, rules in (("plain", plain), ("served", served))
    )

    assert any(rule.placement.guard for rule in ruleset.rules)
    assert {served[index]: also_rejected[index] for index in also_rejected.keys() - rejected} == {}
    differing = {sid for index in {*expected, *actual} for sid in expected[index] ^ actual[index]}
    assert [text for text in plain for sid in differing if f"sid:{sid};" in text] == []


@pytest.mark.parametrize("protocol", [protocols.tls, protocols.ssh])
@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 20))]
)
def test_no_filter_rule_matches_once_a_session_is_encrypted(tmp_path, seed, protocol):
    ruleset, _ = random_case(tmp_path, seed, 700)
    rng, packets = random.Random(seed), []
    session = Session(0, packets, "10.0.0.1", "192.0.2.1", 80)
    session.open()
    for side, data in protocol(SimpleNamespace(rng=rng, bulk=lambda share=1: b"ab" * 10)):
        session.tcp(side, data)
        session.tcp(1 - side, b"")
    first = len(packets)
    for _ in range(200):
        session.tcp(rng.randrange(2), random_data(rng), rng.choice(("A", "PA")))
    capture = write_capture(tmp_path / "traffic.pcap", [packet.frame for packet in packets])
    texts = [rule.text for rule in ruleset.rules if rule.placement.place is not Place.HOME]
    # Beside such a rule Suricata goes on reading, as test_encrypted.py shows the agent to notice.
    texts = [text for text in texts if ":pre_flow " not in text]
    settings = home_settings(ruleset.settings).updated({"stream.reassembly.depth": "400"})

    found, _ = matches(tmp_path / "home", settings, texts, ruleset.files, capture)

    assert any(found[index] for index in range(3, first))
    assert {index: sids for index, sids in found.items() if index >= first + 100 and sids} == {}


def test_a_filter_that_asks_for_too_much_is_found_out(tmp_path):
    ruleset = load(
        tmp_path,
        'alert tcp any any -> any any (flow:established; content:"ab"; nocase; sid:1;)',
        settings=[f"stream.reassembly.depth={DEPTH}"],
    )
    (rule,) = ruleset.rules
    (match,) = rule.placement.filters
    naive = replace(match, options=match.options[:1])
    rule = replace(rule, placement=replace(rule.placement, filters=(naive,)))

    missed, _ = missed_alerts(
        tmp_path, replace(ruleset, rules=[rule]), random_traffic(random.Random(1))
    )

    assert len(missed) > 20


def test_a_rule_for_ftp_keeps_only_ftp_at_home(tmp_path):
    ruleset = load(
        tmp_path,
        'alert ftp any any -> any any (flow:established; content:"ab"; sid:1;)',
        settings=[f"stream.reassembly.depth={DEPTH}"],
    )
    packets = []
    session = Session(0, packets, "10.0.0.1", "192.0.2.1", 21)
    session.open()
    session.tcp(1, b"220 ready\r\n")
    for _ in range(60):
        session.tcp(0, b"USER about\r\n")
        session.tcp(1, b"331 and the password?\r\n")

    missed, caught = missed_alerts(tmp_path, ruleset, packets)

    assert (ruleset.filters, missed) == ([], [])
    assert caught[Place.HOME] > 20


def disagreements(tmp_path, ruleset):
    """Rules that we place on heads for a reason that Suricata's analysis does not bear out."""
    analysis = rule_types(
        tmp_path / "analysis",
        home_settings(ruleset.settings),
        [rule.text for rule in ruleset.rules],
        ruleset.files,
    )
    claims = {
        "reads the application layer": lambda entry: entry["engines"],
        "runs once, at the start of a session": lambda entry: entry["type"] in ONCE,
    }
    checked = [
        (rule, analysis[sid])
        for rule in ruleset.rules
        if rule.placement.reason in claims
        and (sid := int(rule.signature.rule.first("sid"))) in analysis
    ]
    assert {rule.placement.reason for rule, _ in checked} == set(claims)
    return [
        rule.text
        for rule, entry in checked
        if not claims[rule.placement.reason](defaultdict(list, entry))
    ]


def test_suricata_agrees_on_which_random_rules_need_a_head(tmp_path):
    ruleset, _ = random_case(tmp_path, 0, 1000)

    assert disagreements(tmp_path, ruleset) == []


@pytest.mark.long
def test_suricata_agrees_on_which_emerging_threats_rules_need_a_head(tmp_path, et_open):
    ruleset = load_ruleset(Sources([et_open]), Account.unprivileged())

    assert disagreements(tmp_path, ruleset) == []
