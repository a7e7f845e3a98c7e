"""A home holds each session to its profile, by what a real Suricata sees in it."""

import ssl
import struct
from contextlib import suppress

import pytest
from h2.connection import H2Connection
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import IP, TCP, fragment
from scapy.layers.l2 import Ether

from fanwall.policy.loader import parse_policy
from fanwall.policy.profile_table import compile_profiles
from tests.agent import peer
from tests.agent.talk import CLIENT, FILLER, ONE_ADOPTION, RST, SERVER, Tcp, Udp

POLICY = """
interfaces: {lan: {port: 1, zone: inside, addresses: 10.0.0.1/24}}
profiles:
  staff: {block_domains: [games.example, tracker.example.net, a.b.c.d.e.f.g.h.example]}
  guests: {applications: [http, tls, dns], block_domains: games.example}
  updates: {allow_domains: mirror.example.org, block_domains: beta.mirror.example.org}
  mail: {applications: [smtp, ssh]}
  odd: {applications: unknown}
  trial: {signatures: alert, block_domains: games.example}
  strict: {signatures: {drop_severity: low}, exceptions: [{sid: 11, address: "2001:db8::/64"}]}
  mild: {signatures: {drop_severity: medium}}
  lenient: {exceptions: [{sid: [3, 4]}, {address: 10.0.0.60-10.0.0.66}]}
"""
PROFILES = parse_policy(POLICY).profiles
ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
SSH = b"SSH-2.0-OpenSSH_9.2\r\n"
TRUSTED_ADDRESS, DROPPED_ADDRESS = bytes([10, 0, 0, 77]), bytes([10, 0, 0, 66])


def enforce(bed, text):
    bed.set_profiles(compile_profiles(parse_policy(text).profiles.values(), {}))


@pytest.fixture(scope="module", autouse=True)
def profiles(server_bed):
    enforce(server_bed, POLICY)


def under(profile, talk, client=None):
    talk.slot.profile = PROFILES[profile].id if profile else 0
    talk.addresses[CLIENT] = client or talk.addresses[CLIENT]
    return talk.open() if isinstance(talk, Tcp) else talk


def request(host, target="/", method="GET"):
    return f"{method} {target} HTTP/1.1\r\nAccept: */*\r\nHost: {host}\r\n\r\n".encode()


def hello(name):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def in_records(record, size):
    """One handshake message, cut into several TLS records."""
    parts = (record[at : at + size] for at in range(5, len(record), size))
    return b"".join(record[:3] + len(part).to_bytes(2) + part for part in parts)


def query(name, kind="A"):
    return bytes(DNS(qd=DNSQR(qname=name, qtype=kind)))


def h2_requests(*hosts):
    connection = H2Connection()
    connection.initiate_connection()
    for number, host in enumerate(hosts):
        head = {":method": "GET", ":path": "/", ":scheme": "http", ":authority": host}
        connection.send_headers(2 * number + 1, list(head.items()), end_stream=True)
    return connection.data_to_send()


def send(talk, *pieces, side=CLIENT):
    """Returns whether the last piece left."""
    for piece in pieces:
        talk.send(side, piece)
    sent = talk.slot.sent[-1]
    talk.bed.settle()
    return sent in [(shim["tag"], frame) for shim, frame in talk.slot.released]


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def refusal(talk):
    """What was refused, once the refused packet has been counted."""
    found = talk.bed.reports.names.refusal(talk.slot.number, talk.slot.epoch)
    assert not found or found.profile == talk.slot.profile
    return found and str(found)


def name(talk):
    names = talk.bed.reports.names
    talk.bed.until(lambda: names.of(talk.slot.number, talk.slot.epoch).application)
    return names.of(talk.slot.number, talk.slot.epoch)


def reset_ends(talk):
    packets = [(shim["reply"], Ether(frame)[TCP]) for shim, frame in talk.slot.released]
    return {side for side, segment in packets if segment.flags.R}


GAMES, NAMELESS = "the domain games.example", "that showed no name"
FIRST_WORDS = [
    ("staff", request("example.org"), None),
    ("staff", request("notgames.example"), None),
    ("staff", request("games.example.org"), None),
    ("staff", request("example.net"), None),
    ("staff", request("[2001:db8::1]:80"), None),
    ("staff", b"GET / HTTP/1.0\r\n\r\n", None),
    ("staff", request("games.example"), GAMES),
    ("staff", request("GAMES.Example.:8080"), GAMES),
    ("staff", request("a.b.games.example"), "the domain a.b.games.example"),
    ("staff", request("x.a.b.c.d.e.f.g.h.example"), "the domain x.a.b.c.d.e.f.g.h.example"),
    ("staff", request('"\\.games.example'), 'the domain \\"\\\\.games.example'),
    ("staff", request("example.org\r\nHost: games.example"), GAMES),
    ("staff", request("example.org", "http://u:p@Games.example:81/"), GAMES),
    ("staff", request("example.org", "games.example:443", "CONNECT"), GAMES),
    ("staff", request("example.org") * 3 + request("games.example") + request("a.org"), GAMES),
    ("staff", request("games.example", method="FROB"), f"unknown {NAMELESS}"),
    ("staff", h2_requests("example.org"), None),
    ("staff", h2_requests("example.org", "Games.example:80", "example.org"), GAMES),
    ("staff", hello("example.org"), None),
    ("staff", hello(None), None),
    ("staff", hello("Games.Example."), GAMES),
    ("staff", in_records(hello("games.example"), 100), GAMES),
    ("staff", SSH, None),
    ("staff", b"hello\n", None),
    ("guests", request("example.org"), None),
    ("guests", h2_requests("example.org"), None),
    ("guests", hello("example.org"), None),
    ("guests", SSH, "the application ssh"),
    ("guests", b"hello\n", "the application unknown"),
    ("updates", request("eu.mirror.example.org"), None),
    ("updates", h2_requests("mirror.example.org"), None),
    ("updates", hello("mirror.example.org"), None),
    ("updates", request("example.org"), "the domain example.org"),
    ("updates", request("198.51.100.2"), "the domain 198.51.100.2"),
    ("updates", hello("beta.mirror.example.org"), "the domain beta.mirror.example.org"),
    ("updates", b"GET / HTTP/1.0\r\nAccept: */*\r\n\r\n", f"http {NAMELESS}"),
    ("updates", b"GET / HTTP/1.0\r\n\r\n", f"http {NAMELESS}"),
    ("updates", request(""), f"http {NAMELESS}"),
    ("updates", hello(None), f"tls {NAMELESS}"),
    ("updates", SSH, f"ssh {NAMELESS}"),
    ("mail", SSH, None),
    ("mail", hello("example.org"), "the application tls"),
    ("odd", b"hello\n", None),
    ("odd", request("example.org"), "the application http"),
    ("trial", request("games.example"), GAMES),
]


@pytest.mark.parametrize("case", range(len(FIRST_WORDS)))
def test_a_clients_first_words_pass_or_are_refused_with_a_reset(bed, case):
    profile, words, refused = FIRST_WORDS[case]
    talk = under(profile, Tcp(bed, version=(4, 6)[case % 2]))
    assert (send(talk, words), refusal(talk)) == (not refused, refused)
    assert reset_ends(talk) == ({CLIENT, SERVER} if refused else set())


@pytest.mark.parametrize("size", [1, 7, 200])
@pytest.mark.parametrize("words", [request, hello])
def test_a_name_is_judged_however_it_is_cut(bed, words, size):
    permitted, refused = under("updates", Tcp(bed)), under("staff", Tcp(bed))
    assert send(permitted, *cut(words("mirror.example.org"), size))
    assert not send(refused, *cut(words("games.example"), size))
    assert (refusal(permitted), refusal(refused)) == (None, GAMES)


@pytest.mark.parametrize("host", ["example.org", "games.example"])
def test_a_hello_whose_first_segment_comes_last_is_judged_then(bed, host):
    talk, words = under("guests", Tcp(bed)), hello(host)
    talk.stray(CLIENT, words[50:], seq=50)
    assert send(talk, words[:50]) == (host == "example.org")


def test_every_request_of_a_connection_is_judged_and_may_be_retransmitted(bed):
    talk, words = under("staff", Tcp(bed)), request("example.org")
    for _ in range(3):
        assert send(talk, words)
        talk.stray(CLIENT, words, seq=-len(words))
        assert send(talk, ANSWER, side=SERVER)
    assert not send(talk, request("games.example"))
    report = bed.report(talk.slot)
    assert (report.drops, report.reset, refusal(talk)) == ({"domain": 1}, True, GAMES)
    assert name(talk) == ("http", "example.org")


@pytest.mark.parametrize("helper", [peer.SERVER, None])
@pytest.mark.parametrize("side", [CLIENT, SERVER])
def test_past_the_depth_a_transfer_spreads_and_no_new_request_gets_by(bed, side, helper):
    talk, length = under("staff", Tcp(bed)), b"Content-Length: 9000000\r\n\r\n"
    if side == CLIENT:
        talk.exchange(CLIENT, request("example.org", method="PUT")[:-2] + length)
    else:
        talk.exchange(CLIENT, request("example.org"))
        talk.exchange(SERVER, b"HTTP/1.1 200 OK\r\n" + length)
    talk.reach_tail(side)
    with bed.counting() as gained:
        for _ in range(20):
            talk.exchange(side, b'GET /log HTTP/1.1" 200' + FILLER)
    assert (gained["cleared"], gained["inspected"]) == (20, 0)
    talk.send(CLIENT, request("games.example"), helper=helper or 0)
    bed.settle()
    assert not any(b"games" in frame for _, frame in talk.slot.released)
    assert reset_ends(talk) == {CLIENT, SERVER}


def test_a_server_may_greet_first_only_where_a_permitted_protocol_does(bed):
    mail, guest = under("mail", Tcp(bed)), under("guests", Tcp(bed))
    assert send(mail, b"220 mail ESMTP\r\n", side=SERVER)
    assert send(mail, b"EHLO client\r\n")
    assert name(mail).application == "smtp"
    assert not send(guest, b"220 mail ESMTP\r\n", side=SERVER)


@pytest.mark.parametrize("client", [None, TRUSTED_ADDRESS])
def test_a_refused_query_costs_its_socket_nothing_else(bed, client):
    talk = under("staff", Udp(bed, port=53), client)
    asked = [
        ("x.GAMES.example", "HTTPS"),
        ("example.org", "A"),
        (".", "NS"),
        ("games.example", "A"),
    ]
    assert [send(talk, query(*each)) for each in asked * 2] == [False, True, True, False] * 2
    assert refusal(talk) == GAMES


def test_a_query_that_follows_garbage_or_comes_in_fragments_is_judged(bed):
    talk = under("staff", Udp(bed, port=53))
    assert not send(talk, b"garbage")
    assert [send(talk, query(each)) for each in ("games.example", "a.org")] == [False, True]
    for number, (host, passed) in enumerate([("a.org", 2), ("games.example", 1)]):
        datagram = struct.pack("!Hxx", 8 + len(query(host))) + query(host)
        whole = Ether(talk.frame(CLIENT, datagram))
        whole[IP].id = number + 1
        with bed.counting() as gained:
            for piece in fragment(whole, 24):
                talk.dispatch(CLIENT, bytes(piece), slow=1)
        assert gained["released"] <= passed and bool(gained["domain"]) == (passed == 1)


def test_queries_over_tcp_are_judged(bed):
    talk = under("guests", Tcp(bed, port=53))
    for host, passes in (("example.org", True), ("games.example", False)):
        assert send(talk, len(query(host)).to_bytes(2), query(host)) == passes


def test_unknown_datagrams_are_an_application(bed):
    assert not send(talk := under("guests", Udp(bed)), b"hello")
    assert refusal(talk) == "the application unknown"
    assert under("odd", Udp(bed)).reach_tail().slot.spreads


@pytest.mark.parametrize("words", [request, hello])
def test_a_pass_rule_for_an_address_switches_no_profile_off(bed, words):
    permitted, refused = (under("guests", Tcp(bed), TRUSTED_ADDRESS) for _ in range(2))
    assert send(permitted, *cut(words("example.org"), 100))
    assert not send(refused, *cut(words("games.example"), 100))
    assert refusal(refused) == GAMES


def test_nor_does_a_pass_rule_that_matches_a_request(bed):
    talk = under("staff", Tcp(bed))
    assert not send(talk, request("games.example", "/TRUSTED"))
    talk = under("staff", Tcp(bed))
    assert send(talk, request("example.org", "/TRUSTED"))
    assert send(talk, ANSWER, side=SERVER)
    assert not send(talk, request("games.example"))


def test_a_new_home_carries_a_session_on_and_judges_its_next_request(bed):
    secure, plain = under("updates", Tcp(bed)), under("updates", Tcp(bed))
    assert send(secure, hello("mirror.example.org"))
    assert send(plain, request("mirror.example.org"))
    for talk in (secure, plain):
        talk.slot.session_flags += ONE_ADOPTION
    assert send(secure, b"\x17\x03\x03\x03\xe8" + FILLER, side=SERVER)
    assert send(secure, FILLER)
    assert send(plain, ANSWER, side=SERVER)
    assert not send(plain, request("example.org"))


@pytest.mark.parametrize("first", [SERVER, CLIENT], ids=["its answer", "what follows it"])
@pytest.mark.parametrize(("host", "passes"), [("mirror.example.org", True), ("example.org", False)])
def test_a_new_home_judges_a_request_that_is_repeated_from_before_its_time(
    bed, first, host, passes
):
    talk, repeated = under("updates", Tcp(bed)), request(host)
    assert send(talk, request("mirror.example.org")) and send(talk, ANSWER, side=SERVER)
    talk.send(CLIENT, repeated, lost=True)
    talk.slot.session_flags += ONE_ADOPTION
    assert send(talk, ANSWER if first == SERVER else b"", side=first)
    talk.next[CLIENT] -= len(repeated)
    talk.next[SERVER] -= len(ANSWER) if first == SERVER else 0
    assert send(talk, repeated) == passes
    if passes:
        assert send(talk, ANSWER, side=SERVER) and send(talk, request("mirror.example.org"))
        assert send(talk, ANSWER, side=SERVER) and not send(talk, request("example.org"))


def test_an_open_session_follows_its_new_profile_and_a_changed_list(bed):
    moved, listed = under(None, Tcp(bed)), under("staff", Tcp(bed))
    assert send(moved, hello("games.example")) and send(listed, hello("www.example.org"))
    assert name(moved) == ("tls", "games.example")
    moved.slot.profile, digest = listed.slot.profile, bed.heartbeat["digest"]
    assert not send(moved, b"")
    try:
        enforce(bed, POLICY.replace("tracker.example.net", "example.org"))
        assert not send(listed, b"")
    finally:
        enforce(bed, POLICY)
    assert bed.report(listed.slot).drops == {"domain": 1}
    assert reset_ends(moved) == reset_ends(listed) == {CLIENT, SERVER}
    assert bed.heartbeat["digest"] == digest


def test_a_profile_that_the_server_lacks_lets_nothing_through(bed):
    talk = Udp(bed)
    talk.slot.profile = 63
    assert not send(talk, b"hello")
    assert bed.report(talk.slot).drops == {"no_profile": 1}


def test_a_monitored_session_is_reported_and_not_reset(bed):
    talk = under("staff", Tcp(bed))
    with bed.counting() as gained:
        talk.send(CLIENT, request("games.example"), copy=1)
    assert (gained["monitored"], refusal(talk), reset_ends(talk)) == (1, GAMES, set())


@pytest.mark.parametrize("client", [None, DROPPED_ADDRESS])
def test_under_alert_nothing_is_dropped_and_the_rules_and_the_domains_go_on(bed, client):
    talk = under("trial", Tcp(bed), client)
    for target in ("/FATAL", "/forbidden", "/REJECT", "/LONE", "/WATCH"):
        talk.send(CLIENT, request("example.org", target))
        talk.exchange(SERVER, ANSWER)
    bed.settle()
    assert talk.slot.missing == [] and not talk.slot.blocked
    assert {3, 52, 4, 2, 1} <= set(talk.alerts)
    assert not send(talk, request("games.example"))


def test_under_alert_datagrams_pass_a_dropped_address_and_spread(bed):
    talk = under("trial", Udp(bed), DROPPED_ADDRESS)
    for side, words in ((CLIENT, b"a"), (SERVER, b"b"), (CLIENT, b"LONE"), (CLIENT, b"REJECT")):
        assert send(talk, words, side=side)
    assert talk.reach_tail().slot.spreads and talk.slot.missing == []
    assert {41, 12, 13} <= set(talk.alerts)


def test_severity_turns_alerts_into_drops_in_heads_and_tails(bed):
    assert send(under("mild", Tcp(bed)), b"WATCH")
    for talk in (under("strict", Tcp(bed)), under("strict", Tcp(bed)).reach_tail()):
        assert not send(talk, b"WATCH")
        report = bed.report(talk.slot)
        assert (report.drops, report.signatures) == ({"signature": 1}, [1])


def test_exceptions_hold_for_their_sids_and_addresses_alone(bed):
    assert send(under("strict", Udp(bed, version=6)), b"WATCH")
    assert not send(under("strict", Udp(bed)), b"WATCH")
    assert not send(under("strict", Tcp(bed, version=6)), b"WATCH")
    assert send(under("lenient", Tcp(bed)), b"FATAL", b"REJECT", b"more")
    assert not send(under("lenient", Tcp(bed)), b"FATAL LONE")
    assert send(under("lenient", Tcp(bed), DROPPED_ADDRESS), b"LONE")


@pytest.mark.parametrize(
    ("words", "refused"), [(SSH, "the application ssh"), (request("example.org"), None)]
)
def test_a_second_connection_in_one_session_is_judged_by_its_own_application(bed, words, refused):
    """The switch may not have counted the RST that closed the first one for Suricata."""
    talk = under("guests", Tcp(bed))
    assert send(talk, request("example.org"))
    talk.send(CLIENT, flags=RST)
    talk.next = [5000, 7000]
    assert send(talk.open(), words) == (not refused)
    bed.report(talk.slot)
    assert refusal(talk) == refused
