import pytest

from fanwall.signatures.syntax import join, parse_rule
from fanwall_inspect.rules.affinity import Affinity, affinity_of
from fanwall_inspect.rules.flowbits import Flowbits
from fanwall_inspect.rules.placement import Place, place_rule


def rule(options, header="alert tcp any any -> any 80"):
    return parse_rule(f"{header} ({options} sid:1;)")


def place(*arguments):
    variables = {"HOME": "10.0.0.0/8", "OUT": "$AWAY", "AWAY": "!$HOME", "SPAN": "::1-::9"}
    return place_rule(rule(*arguments), variables)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ('flow:established; flowbits:isset,a; content:"evil"; ttl:1;', 'content:"evil";'),
        ('content:"evil"; content:!"ok"; within:9;', 'content:"evil"; content:!"ok"; within:9;'),
        ("byte_extract:1,0,n; isdataat:n;", "byte_extract:1,0,n; isdataat:n;"),
        ('content:"evil"; replace:"good"; dsize:4;', 'dsize:4; content:"evil";'),
        ('tcp.hdr; content:"x"; pkt_data; content:"evil"; depth:4;', 'content:"evil"; nocase;'),
        (
            'content:!"ok"; content:"a"; base64_decode; base64_data; content:"b";',
            'content:"a"; nocase;',
        ),
        ('content:"evil"; lua:a.lua; content:"later"; dsize:9;', 'content:"evil"; nocase;'),
        ('pcre:"/(a)/,flow:name";', ""),
    ],
)
def test_a_filter_keeps_only_what_the_prefilter_can_test(options, kept):
    assert [join(match.options) for match in place(options).filters] == [kept]


@pytest.mark.parametrize(
    "options",
    [
        'http.uri; content:"/a";',
        'content:"/a"; http_uri;',
        'pcre:"/a/Ui";',
        "flow:established; filestore;",
        "flags:S,12;",
        "stream-event:pkt_invalid_ack;",
        "threshold:type limit, track by_src, count 1, seconds 9; flowbits:set,a;",
        "app-layer-protocol:!http; flow:to_server;",
    ],
)
def test_a_rule_that_no_tail_can_match_costs_helpers_nothing(options):
    assert place(options).place is Place.HEAD


@pytest.mark.parametrize(
    "options",
    [
        'content:"evil"; some.new_keyword;',
        "flow:established;",
        "dsize:<5;",
        "stream_size:server,>,9000000;",
        "lua:a.lua; flags:S;",
        'content:"evil"; ip.src; dataset:set,seen,type ip;',
    ],
)
def test_a_rule_that_no_filter_can_stand_for_keeps_its_sessions_at_home(options):
    assert list(map(str, place(options).stay_home)) == ["tcp any any -> any 80"]


@pytest.mark.parametrize(("option", "kept"), [("eol", ["udp"]), ("any", ["udp"]), ("lsrr", [])])
def test_udp_is_not_probed_where_a_rule_would_match_the_probes_ip_options(option, kept):
    placement = place(f"ipopts:{option};", "alert ip any any -> any any")

    assert [header.protocol for header in placement.stay_home] == kept


def test_an_address_rule_meets_every_packet_if_a_variable_hides_a_negation():
    assert place("", "alert ip $HOME any -> any any").place is Place.HEAD
    assert place("", "alert ip $OUT any -> any any").place is Place.HOME


@pytest.mark.parametrize(
    ("header", "options", "condition"),
    [
        ("alert tcp any any -> any any", "flowint:n,>=,10; flowint:m,+,1;", "flowint:n,>=,10;"),
        ("alert tcp any any -> any any", 'flowbits:isset,a; content:"x";', "flowbits:isset,a;"),
        ("drop ssh any any -> any any", "", "app-layer-protocol:ssh;"),
    ],
)
def test_a_rule_on_session_state_keeps_only_sessions_in_that_state(header, options, condition):
    placement = place(options, header)

    assert placement.stay_home == ()
    assert {join(pin.options) for pin in placement.pins} == {condition}


@pytest.mark.parametrize(
    ("options", "others", "is_pinned"),
    [
        ("flowbits:isset,a; flowbits:set,b;", ['flowbits:isset,b; content:"evil";'], False),
        ("flowbits:isset,a; flowbits:set,b;", ['flowbits:isset,b; http.uri; content:"/";'], True),
        ('flowbits:isset,a; content:"x";', ['http.uri; content:"/"; flowbits:set,a;'], False),
        ('flowbits:isset,a; content:"x";', ['content:"evil"; flowbits:set,a;'], True),
        ("flowbits:isset,a;", ['http.uri; content:"/"; flowbits:set,a;'], True),
    ],
)
def test_a_pin_is_not_used_where_it_would_change_how_payloads_match(options, others, is_pinned):
    flowbits = Flowbits.of(map(rule, [options, *others]))

    assert bool(place_rule(rule(options), {}, flowbits).pins) == is_pinned


ALERT, DROP = "alert tcp any any -> any any", "drop tcp any any -> any any"


@pytest.mark.parametrize(
    ("rules", "thresholds", "expected"),
    [
        ([rule("xbits:isset,a,track ip_pair;")], "", Affinity.PAIR),
        ([rule("xbits:isset,a,track ip_pair;", DROP)], "", Affinity.ALL),
        ([rule("detection_filter:track by_both, count 5, seconds 9;", DROP)], "", Affinity.ALL),
        ([rule("detection_filter:track by_src, count 5, seconds 9;")], "", Affinity.CLIENT),
        ([rule("threshold:type limit, track by_src, count 1;", DROP)], "", Affinity.CLIENT),
        ([rule("detection_filter:track by_src, count 5, seconds 9;", DROP)], "", Affinity.ALL),
        ([rule("hostbits:isset,h; flowbits:set,f;"), rule("", DROP)], "", Affinity.CLIENT),
        (
            [rule("hostbits:isset,h; flowbits:set,f;"), rule("flowbits:isset,e|f;", DROP)],
            "",
            Affinity.ALL,
        ),
        ([rule("dataset:isset,d;", DROP)], "", Affinity.PAIR),
        ([rule("dataset:set,d;"), rule("dataset:isset,d;", DROP)], "", Affinity.ALL),
        ([rule("")], "rate_filter gen_id 1, sig_id 1, track by_src, new_action drop", Affinity.ALL),
    ],
)
def test_sessions_share_a_home_as_far_as_the_rules_share_state(rules, thresholds, expected):
    assert affinity_of(rules, thresholds)[0] is expected


def test_a_dataset_that_rules_only_remove_from_is_shared_state_too():
    rules = [rule("dataset:unset,d;"), rule("dataset:isset,d;", DROP)]

    assert affinity_of(rules)[0] is Affinity.ALL


@pytest.mark.parametrize("addresses", ["10.0.0.1-10.0.0.9", "[10.1.0.0/16,$SPAN]"])
def test_an_address_rule_meets_every_packet_if_it_has_a_range(addresses):
    assert place("", f"alert ip {addresses} any -> any any").place is Place.HOME
    assert place("", "alert ip $NO-SPAN any -> any any").place is Place.HEAD


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("alert http1:request_line any any -> any 80", 'content:"evil";'),
        ("alert tls:client_hello_done any any -> any 80", "lua:a.lua;"),
        ("alert http any any => any 80", "some.new_keyword;"),
        ("alert tcp any any -> any 80", "http.referer; absent;"),
        ("alert mdns any any -> any any", 'content:"evil";'),
        ("drop tcp:pre_stream any any -> any 80", "flags:S;"),
    ],
)
def test_a_rule_on_a_transaction_or_a_handshake_costs_helpers_nothing(header, options):
    assert place(options, header).place is Place.HEAD


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("alert tcp:all any any -> any 80", ""),
        ("alert tcp:all any any -> any 80", "app-layer-protocol:http;"),
        ("alert tcp:pre_flow any any -> any 80", 'content:"evil"; dsize:4;'),
        ("alert tcp:pre_stream any any -> any 80", "flow:not_established;"),
        ("alert http1:request_line any any -> any 80", 'ip.dst; content:"a";'),
        ("drop:packet ssh any any -> any 80", ""),
        ("alert tcp any any -> any 80", 'content:"evil"; flow.pkts:either,>9;'),
        ("alert tcp any any -> any 80", "flags:F+; flow.bytes_toclient:>1gb;"),
        ("alert http any any => any 80", "http.uri; bsize:1; flow.elephant:both; http.server;"),
        ("alert tcp any any -> any 80", 'tcp.hdr; luaxform:a.lua; pkt_data; content:"evil";'),
    ],
)
def test_a_rule_of_suricata_8_that_needs_every_packet_keeps_its_sessions_at_home(header, options):
    assert list(map(str, place(options, header).stay_home)) == ["tcp any any -> any 80"]


def test_a_filter_has_no_hook_and_keeps_entropy():
    (match,) = place("entropy:value >7;", "drop:flow tcp:all any any -> any 80").filters

    assert f"{match.header} {join(match.options)}" == "tcp any any -> any 80 entropy:value >7;"


def test_a_scope_does_not_hide_an_action():
    placement = place("", "drop:flow ssh any any -> any any")

    assert {join(pin.options) for pin in placement.pins} == {"app-layer-protocol:ssh;"}


@pytest.mark.parametrize("before", ["l3_proto:ipv6;", 'ipv4.hdr; content:"E"; pkt_data;'])
def test_ip_proto_overrides_the_header(before):
    (match,) = place(f'{before} ip_proto:17; content:"evil";').filters
    assert match.header.protocol == "udp"
