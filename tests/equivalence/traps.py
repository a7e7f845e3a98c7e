"""Sessions that are each built to slip one particular thing past a spreading firewall.

A trap gets a Scene and returns its frames. In its rules, PORT is the scene's own server port.
"""

import random
from ipaddress import ip_address

from scapy.layers.inet import ICMP, IP, UDP, fragment
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether
from scapy.layers.vxlan import VXLAN

from fanwall_inspect.suricata.program import series
from tests.equivalence.stories import DEPTH
from tests.support.traffic import (
    ACK,
    CLIENT,
    CWR,
    ECE,
    FIN,
    RST,
    SERVER,
    SYN,
    Connection,
    Datagrams,
)

MARK = b"..<mark>.."
CUSTOM_VXLAN_PORT = 6999
SETTINGS = (f"decoder.vxlan.ports=[4789,{CUSTOM_VXLAN_PORT}]",)
TRAPS = {}


def trap(*rules, name=None, alerts=True):
    """`alerts` says whether one Suricata raises any: a trap that raises none may test nothing."""

    def register(build):
        TRAPS[name or build.__name__] = rules, build, alerts
        return build

    return register


class Scene:
    def __init__(self, number):
        self.number = number
        self.port = 10_000 + number
        self.rng = random.Random(number)

    def host(self, side, which=1, version=4):
        """The second last byte of each address is the scene's number."""
        network = {4: ("10.0.0.0", "64.0.0.0"), 6: ("2001:db8:1::", "2001:db8:2::")}[version][side]
        return str(ip_address(network) + 256 * self.number + which)

    def ends(self, port=None, client=1, server=1, version=4):
        hosts = self.host(CLIENT, client, version), self.host(SERVER, server, version)
        return (hosts[0], 40000), (hosts[1], port or self.port)

    def clean(self, session, side=SERVER, packets=16):
        if isinstance(session, Connection):
            return session.send(side, self.rng.randbytes(packets * 1000), ack_every=4)
        for _ in range(packets):
            session.send(side, self.rng.randbytes(1000))
        return session

    def tail(self, tcp=None, **options):
        """A download that is being spread."""
        tcp = tcp or Connection(*self.ends(), mss=1000, **options).open().send(CLIENT, b"\0ask")
        return self.clean(tcp, packets=DEPTH // 1000 + 64)

    def datagrams(self, **ends):
        udp = Datagrams(*self.ends(**ends))
        return self.clean(self.clean(self.clean(udp, CLIENT), SERVER), CLIENT)


def _in_fragments(frame, size=48):
    whole = Ether(frame)
    whole[IP].flags = 0
    return list(map(bytes, fragment(whole, size)))


def _marked_tail(scene):
    tcp = scene.tail()
    for data in (MARK, MARK.upper(), b"\0" * 9, b"x"):
        scene.clean(tcp.push(SERVER, data))
    tcp.push(SERVER, b"congested", ACK | CWR | ECE, ttl=3).segment(CLIENT, window=1234)
    return scene.clean(tcp).close().frames


def _marked_datagrams(scene):
    frames = []
    for version in (4, 6):
        udp = scene.datagrams(version=version)
        for data in (MARK, b"x"):
            scene.clean(udp.send(CLIENT, data), CLIENT)
        frames += udp.send(CLIENT, b"option", ip_options=b"\1\1\1\0").frames
    return frames


_TCP_CONDITIONS = {
    "fast pattern only": 'content:"<mark>"; fast_pattern:only;',
    "fast pattern chopped": 'content:".<mark>."; fast_pattern:1,4;',
    "ends with": 'content:"<mark>.."; endswith;',
    "pcre alone": 'pcre:"/<m[a-z]+>/";',
    "negated pcre": 'pcre:!"/.{20}/s";',
    "pcre that captures": 'pcre:"/<(mark)>/, flow:seen";',
    "byte_test alone": "byte_test:4,=,0,0;",
    "byte_math": 'content:"<"; byte_math:bytes 1,offset 0,oper +,rvalue 1,result next,relative; '
    'content:"mark>"; byte_test:1,<,next,0,relative;',
    "no data at": "isdataat:!5;",
    "small": "dsize:<3;",
    "not the usual size": "dsize:!1000;",
    "size range": "dsize:0<>10;",
    "stateless": 'flow:stateless; content:"<mark>";',
    "ECN flags": "flags:CE+;",
    "no PSH": "flags:!P;",
    "flags ignored": "flags:A,CE; dsize:9;",
    "window": "window:1234;",
    "ttl": "ttl:3;",
    "the ttl of a probe": "ttl:64;",
    "IP id": "id:0;",
    "may fragment": "fragbits:!D;",
    "TCP header": 'tcp.hdr; content:"|04 d2|"; offset:14; depth:2;',
    "TCP header and payload": 'tcp.hdr; content:"|50|"; pkt_data; content:"<mark>";',
    "right checksum": "tcpv4-csum:valid;",
    "every packet": "flow:established;",
    "flowint of a later rule": "flowint:never,notset;",
    "prefilter": "dsize:9; prefilter;",
    "tagged": 'content:"<mark>"; tag:session,20,packets;',
}
_UDP_CONDITIONS = {
    "IP options": "ipopts:any;",
    "end of IP options": "ipopts:eol;",
    "IPv6 options": "ip_proto:60;",
    "empty": "dsize:0;",
    "unanswered": 'flow:not_established; content:"<mark>";',
    "failed detection": 'app-layer-protocol:failed; content:"<mark>";',
    "UDP header": 'udp.hdr; content:"|00 09|"; offset:4; depth:2;',
    "IP header": 'ipv4.hdr; content:"|00 00|"; offset:4; depth:2;',
}
if series() >= 8:
    _TCP_CONDITIONS |= {
        "entropy": "entropy:value <1;",
        "packets so far": 'content:"<mark>"; flow.pkts_toclient:>40;',
        "bytes in the end": "flags:F+; flow.bytes_toclient:>100000;",
        "not a range of sizes": "dsize:!9<>2000;",
        "closing": "tcp.session:closing;",
    }
# These rules match none of the traffic, but might match the agent's probes.
_SILENT = {"may fragment", "IPv6 options", "empty", "unanswered"}
if series() < 8:
    _SILENT.add("IP options")  # its `ipopts:any` never matches
for _name, _conditions in _TCP_CONDITIONS.items():
    _rule = f"alert tcp any any <> any PORT ({_conditions})"
    trap(_rule, name=_name, alerts=_name not in _SILENT)(_marked_tail)
for _name, _conditions in _UDP_CONDITIONS.items():
    _rule = f"alert ip any any <> any PORT ({_conditions})"
    trap(_rule, name=f"UDP: {_name}", alerts=_name not in _SILENT)(_marked_datagrams)

_ALERT = 'alert tcp any any <> any PORT (content:"<mark>";)'
_DROP = 'drop ip any any <> any PORT (content:"<mark>";)'

trap("alert tcp !10.9.9.9 any <> any PORT ()", name="negated address")(_marked_tail)
trap("alert tcp any any <> any PORT ()", name="addresses alone")(_marked_tail)
trap(
    "alert tcp any any <> any PORT (flowbits:isnotset,seen; flowbits:set,seen; noalert;)",
    'drop tcp any any <> any PORT (flowbits:isset,seen; content:"<mark>";)',
    name="a flowbit that a rule without content sets",
)(_marked_tail)
trap("alert tcp 10.0.0.1-10.0.255.9 any <> any PORT ()", name="address range")(_marked_tail)
if series() >= 8:
    for _scope in ("packet", "flow"):
        trap(_DROP.replace("drop", f"drop:{_scope}"), name=f"drop:{_scope}")(_marked_tail)
        _pass = f'pass:{_scope} tcp any any <> any PORT (content:"<mark>";)'
        _drop = _DROP.replace("mark", "MARK")
        trap(_pass, _drop, name=f"pass:{_scope}", alerts=_scope == "packet")(_marked_tail)
    for _hook in ("all", "flow_start", "pre_flow", "pre_stream"):
        trap(f"alert tcp:{_hook} any any <> any PORT ()", name=f"tcp:{_hook}")(_marked_tail)
trap(
    _DROP,
    'pass tcp any any <> any PORT (content:"<mark>"; dsize:10;)',
    name="pass before drop",
    alerts=False,
)(_marked_tail)
trap(
    'alert tcp any any <> any PORT (content:"<mark>"; bypass;)',
    _DROP.replace("mark", "MARK"),
    name="bypass",
)(_marked_tail)
trap(
    'alert tcp any any <> any PORT (content:"<mark>"; flowbits:set,marked;)',
    "drop tcp any any -> any PORT (flowbits:isset,marked; flow:to_server;)",
    name="a flowbit that drops the other side's ACKs",
)(_marked_tail)
trap(
    'alert tcp any any <> any PORT (content:"<mark>"; xbits:set,marked,track ip_pair;)',
    "drop tcp any any <> any PORT (xbits:isset,marked,track ip_pair; flow:established;)",
    name="an xbit that drops every packet",
)(_marked_tail)
trap(
    'alert udp any any <> any PORT (content:"<mark>"; flowbits:set,marked;)',
    "drop udp any any <> any PORT (flowbits:isset,marked;)",
    name="a flowbit that drops every datagram",
)(_marked_datagrams)


@trap("alert http any any <> any PORT (flow:established;)")
def every_packet_of_a_protocol(scene):
    tcp = Connection(*scene.ends(), mss=1000).open().send(CLIENT, b"GET / HTTP/1.1\r\n\r\n")
    return scene.tail(tcp.send(SERVER, b"HTTP/1.1 200 OK\r\n\r\n")).close().frames


@trap(
    'drop http any any <> any PORT (http.uri; content:"/second";)',
    'alert http any any <> any PORT (flow:to_client; http.response_line; content:"200";)',
)
def a_request_that_drops_the_session_in_mid_download(scene):
    tcp = Connection(*scene.ends(), mss=1000).open().send(CLIENT, b"GET / HTTP/1.1\r\n\r\n")
    scene.tail(tcp.send(SERVER, b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n"))
    scene.clean(tcp.push(CLIENT, b"GET /sec"))
    return scene.clean(tcp.push(CLIENT, b"ond HTTP/1.1\r\n\r\n")).frames


@trap('drop tcp any any <> any PORT (content:"<mark>";)')
def a_payload_split_in_a_head_beside_a_tail(scene):
    tcp = scene.tail()
    scene.clean(tcp.push(CLIENT, MARK[:5]))
    return scene.clean(tcp.push(CLIENT, MARK[5:])).frames


@trap(_DROP)
def a_hole_in_the_head_that_is_filled_from_the_tail(scene):
    tcp = Connection(*scene.ends(), mss=1000, sack=True).open().send(CLIENT, b"\0ask")
    hole = tcp.sent[SERVER]
    tcp.sent[SERVER] += len(MARK)
    scene.tail(tcp).segment(SERVER, MARK[:5], seq=hole).segment(SERVER, MARK[5:], seq=hole + 5)
    return scene.clean(tcp.segment(SERVER, MARK, seq=hole)).frames


@trap(_DROP)
def sequence_numbers_that_go_round_twice(scene):
    tcp = scene.tail(scales=(14, 14), windows=(40000, 40000), timestamps=True)
    for leaps in range(1, 17):
        tcp.arrive(SERVER, tcp.sent[SERVER], 1 << 29)
        tcp.sent[SERVER] += 1 << 29
        scene.clean(tcp.push(SERVER, b"leap").acknowledge(CLIENT), packets=4)
        if leaps % 5 == 0:
            tcp.push(SERVER, MARK)
    return tcp.close().frames


@trap(_DROP)
def a_long_clean_run_without_window_scaling(scene):
    tcp = scene.clean(scene.tail(scales=(None, None), windows=(5000, 5000)), packets=400)
    return scene.clean(tcp.push(SERVER, MARK)).close().frames


@trap('drop tcp any any <> any PORT (content:"<mark>";)')
def a_port_used_again_has_a_head_again(scene):
    frames = []
    for number, ending in enumerate(("reset", "close", "none")):
        tcp = Connection(*scene.ends(), mss=1000, first_sequences=(10**8 * number + 5,) * 2)
        tcp.open().send(CLIENT, b"\0ask")
        if ending == "none":
            scene.clean(tcp, packets=12).push(SERVER, MARK[:5]).push(SERVER, MARK[5:])
        scene.tail(tcp)
        frames += (tcp.segment(SERVER, flags=RST) if ending == "reset" else tcp.close()).frames
    return frames


@trap(_DROP)
def data_after_a_reset(scene):
    tcp = scene.tail().segment(CLIENT, flags=RST)
    return scene.clean(scene.clean(tcp).push(SERVER, MARK)).frames


@trap(_ALERT)
def a_fragmented_segment(scene):
    tcp = scene.tail().push(SERVER, bytes(27) + MARK + bytes(50))
    tcp.frames += _in_fragments(tcp.frames.pop())
    return scene.clean(scene.clean(tcp).push(SERVER, MARK)).frames


@trap(_DROP, "alert icmp any any -> any any (itype:3; icode:4;)")
def an_icmp_error_about_a_tail(scene):
    tcp = scene.tail().push(SERVER, bytes(100))
    error = IP(src=scene.host(CLIENT), dst=scene.host(SERVER)) / ICMP(type=3, code=4)
    tcp.frames.append(tcp.frames[0][:14] + bytes(error / tcp.frames[-1][14:]))
    return scene.clean(scene.clean(tcp).push(SERVER, MARK)).frames


@trap(_DROP)
def a_payload_in_ethernet_padding_or_behind_a_vlan_tag(scene):
    tcp = scene.tail().push(SERVER, b"x")
    tcp.frames[-1] += MARK
    frames = scene.clean(scene.clean(tcp).push(SERVER, MARK)).frames
    return [frame[:12] + b"\x81\x00\x00\x05" + frame[12:] for frame in frames]


def _tunnelled(port, wrap):
    def build(scene):
        udp = scene.datagrams(port=port)
        (client, _), (server, _) = scene.ends(version=6)
        inner = IPv6(src=client, dst=server) / UDP(sport=1, dport=scene.port) / b"<inner>"
        return scene.clean(udp.send(CLIENT, bytes(wrap(inner))), CLIENT).frames

    return build


def _vxlan(inner):
    return VXLAN(flags=8) / Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / inner


_INNER = 'alert udp any any -> any PORT (content:"<inner>"; startswith;)'
trap(_INNER, name="VXLAN after junk")(_tunnelled(4789, _vxlan))
trap(_INNER, name="VXLAN on a port of the user's")(_tunnelled(CUSTOM_VXLAN_PORT, _vxlan))
trap(_INNER, name="Teredo after junk")(_tunnelled(3544, lambda inner: inner))
trap(_INNER, name="Geneve after junk")(
    _tunnelled(6081, lambda inner: b"\0\0\x86\xdd\0\0\1\0" + bytes(inner))
)


@trap('drop dns any any -> any any (dns.query; content:"trapped";)')
def a_protocol_found_in_one_direction_only(scene):
    query = b"\0\1\1\0\0\1" + bytes(6) + b"\7trapped\0\0\1\0\1"
    udp = scene.clean(Datagrams(*scene.ends(port=53)), CLIENT, 40)
    udp.send(SERVER, query[:2] + b"\x81\x80" + query[4:])
    return scene.clean(udp, CLIENT).send(CLIENT, query).frames


@trap("drop ftp-data any any -> any any (ftpdata_command:retr;)")
def an_ftp_transfer_is_known_by_its_control_connection(scene):
    control = Connection(*scene.ends(port=21)).open().send(SERVER, b"220 ready\r\n")
    address = scene.host(SERVER).replace(".", ",").encode()
    for command, answer in (
        (b"USER anonymous", b"230 welcome"),
        (b"PASV", b"227 Entering Passive Mode (%s,%d,%d)" % (address, *divmod(scene.port, 256))),
        (b"RETR file", b"150 here it comes"),
    ):
        control.send(CLIENT, command + b"\r\n").send(SERVER, answer + b"\r\n")
    return control.frames + scene.tail(Connection(*scene.ends(), mss=1000).open()).close().frames


def _across_sessions(vary):
    """The first session carries the mark, and five more with other hosts carry its capitals."""

    def build(scene):
        frames = []
        for which in range(1, 7):
            tcp = Connection(*scene.ends(**{vary: which}), mss=1000).open().send(CLIENT, b"\0ask")
            scene.tail(tcp).push(SERVER, MARK if which == 1 else MARK.upper())
            frames += scene.clean(tcp, packets=8).close().frames
        return frames

    return build


for _name, _vary, _track in (("client", "server", "ip_dst"), ("server", "client", "ip_src")):
    trap(
        f'alert tcp any PORT -> any any (content:"<mark>"; xbits:set,seen,track {_track};)',
        f'drop tcp any PORT -> any any (content:"<MARK>"; xbits:isset,seen,track {_track};)',
        name=f"an xbit on a {_name} with many peers",
    )(_across_sessions(_vary))
trap(
    'drop tcp any PORT -> any any (content:"<MARK>"; detection_filter:track by_src,'
    "count 2,seconds 3600;)",
    name="a detection filter over many clients",
)(_across_sessions("client"))


@trap(_ALERT, "alert tcp any any <> any PORT (stream-event:pkt_invalid_timestamp;)")
def old_timestamps_behind_skipped_data(scene):
    """Suricata 7 and 8 keep different timestamps, also while a single byte awaits its ACK."""
    tcp = scene.tail(timestamps=True)
    for age in (0, 2, 3, 5, 9, 500):
        scene.clean(tcp)
        for _ in range(age % 4 * 3):
            tcp.send(SERVER, b"x")
        tcp.push(SERVER, b"x").segment(SERVER, MARK, clock=tcp.clocks[SERVER] - age)
        tcp.push(SERVER, MARK)
    return tcp.close().frames


@trap(_ALERT, "alert tcp any any <> any PORT (stream-event:est_packet_out_of_window;)")
def a_window_scale_that_is_too_large(scene):
    tcp = scene.tail(scales=(15, 15), windows=(30000, 30000))
    tcp.send(SERVER, scene.rng.randbytes(80_000), ack_every=40)
    return tcp.push(SERVER, MARK).close().frames


# Where fanwall is stricter than one Suricata.
STRICTER = {}


def stricter(build):
    out_of_window = "alert tcp any PORT -> any any (stream-event:est_packet_out_of_window;)"
    STRICTER[build.__name__] = (_ALERT, _DROP.replace("mark", "MARK"), out_of_window), build, True
    return build


@stricter
def a_window_overrun_after_a_sack(scene):
    """Suricata lets a sender overrun by what was SACKed, and home has not seen that ACK."""
    tcp = scene.tail(sack=True)
    start = tcp.sent[SERVER]
    tcp.segment(CLIENT, options=tcp.sack_option([(start + 9, start + 999)]))
    return tcp.segment(SERVER, b"x" * 9, seq=start + tcp.window(CLIENT)).frames


@stricter
def a_wrong_checksum(scene):
    return scene.tail().segment(SERVER, MARK, bad_checksum=True).frames


@stricter
def impossible_flags(scene):
    return scene.tail().segment(SERVER, MARK, SYN | FIN).segment(SERVER, MARK, 0).frames


@stricter
def a_dropped_datagram_in_fragments(scene):
    udp = scene.datagrams().send(CLIENT, bytes(100) + MARK.upper())
    return udp.frames[:-1] + _in_fragments(udp.frames[-1])


@stricter
def overlapping_fragments(scene):
    udp = scene.datagrams().send(CLIENT, bytes(100) + MARK.upper())
    first, *rest = _in_fragments(udp.frames[-1])
    return [*udp.frames[:-1], first, _in_fragments(udp.frames[-1], 40)[1], *rest]
