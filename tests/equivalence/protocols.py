"""Dialogues in application protocols: lists of (side, bytes) that carry a story's bulk data."""

import struct

from tests.support.traffic import CLIENT, SERVER


def download(story):
    return [(CLIENT, b"\x00fetch"), (SERVER, story.bulk())]


def upload(story):
    return [(CLIENT, story.bulk()), (SERVER, b"\x00thanks")]


def alternating(story):
    return [(side, story.bulk(0.4)) for side in (CLIENT, SERVER) * 3]


def http(story):
    """Keep-alive: a later request may be in a head while its answer is in a tail."""
    dialogue = []
    for _ in range(story.rng.randint(2, 4)):
        path = story.rng.choices(["/page", "/marked", "/forbidden"], [8, 8, 1])[0]
        sent = story.bulk(0.5) if story.rng.random() < 0.4 else b""
        request = f"{'POST' if sent else 'GET'} {path} HTTP/1.1\r\nHost: example.org\r\n"
        body = story.bulk(0.5)
        dialogue += [
            (CLIENT, f"{request}Content-Length: {len(sent)}\r\n\r\n".encode() + sent),
            (SERVER, b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body),
        ]
    return dialogue


def _sized(width, data):
    return len(data).to_bytes(width) + data


def _tls_record(kind, data):
    return bytes([kind, 3, 3]) + _sized(2, data)


def _tls_data(data, kind=23):
    return b"".join(_tls_record(kind, data[at : at + 16384]) for at in range(0, len(data), 16384))


def tls(story):
    hello = b"\x03\x03" + story.rng.randbytes(32) + b"\0"
    name = _sized(2, b"\0\0" + _sized(2, _sized(2, b"\0" + _sized(2, b"example.org"))))
    client_hello = b"\x01" + _sized(3, hello + _sized(2, b"\xc0\x2f") + b"\x01\0" + name)
    server_hello = b"\x02" + _sized(3, hello + b"\xc0\x2f\0")
    finished = _tls_record(20, b"\x01") + _tls_record(22, story.rng.randbytes(40))
    return [
        (CLIENT, _tls_record(22, client_hello)),
        (SERVER, _tls_record(22, server_hello) + _tls_record(22, b"\x0e\0\0\0")),
        (CLIENT, finished),
        (SERVER, finished),
        (CLIENT, _tls_data(story.bulk(0.3))),
        (SERVER, _tls_data(story.bulk())),
    ]


def stalled_tls(story):
    """The handshake never ends, and the bulk travels in alert records."""
    return [*tls(story)[:2], (SERVER, _tls_data(story.bulk(), kind=21))]


def _ssh_packet(message):
    padding = 4 + -(len(message) + 9) % 8
    return _sized(4, bytes([padding]) + message + bytes(padding))


def ssh(story):
    offer = _ssh_packet(b"\x14" + story.rng.randbytes(16) + _sized(4, b"none") * 10 + bytes(5))
    opening = [b"SSH-2.0-Sample_1.0\r\n", offer, _ssh_packet(b"\x15")]
    both = [(side, message) for message in opening for side in (CLIENT, SERVER)]
    return [*both, (CLIENT, story.bulk(0.5)), (SERVER, story.bulk())]


def smb(story):
    """Reads a file. Suricata reassembles SMB without limit, so it has no tail."""
    dialogue = []

    def exchange(command, request, response):
        number = len(dialogue) // 2
        for side, body in ((CLIENT, request), (SERVER, response)):
            header = struct.pack(
                "<4sH6xHHI4xQ4xIQ16x", b"\xfeSMB", 64, command, 1, side, number, 1, 1
            )
            dialogue.append((side, _sized(4, header + body)))

    share, name = "\\\\host\\files".encode("utf-16-le"), "report.bin".encode("utf-16-le")
    handle, data = story.rng.randbytes(16), story.bulk()
    limits = struct.pack("<HHH22xIII24x", 65, 1, 0x210, *[1 << 20] * 3)
    exchange(0, struct.pack("<HHH30xH", 36, 1, 1, 0x210), limits)
    exchange(3, struct.pack("<H2xHH", 9, 72, len(share)) + share, struct.pack("<HB13x", 16, 1))
    create = struct.pack("<H34xI4xHH8x", 57, 1, 120, len(name)) + name
    exchange(5, create, struct.pack("<H46xQ8x16s8x", 89, len(data), handle))
    for at in range(0, len(data), 32768):
        piece = data[at : at + 32768]
        read = struct.pack("<H2xIQ16s17x", 49, len(piece), at, handle)
        exchange(8, read, struct.pack("<HBxI8x", 17, 80, len(piece)) + piece)
    exchange(6, struct.pack("<H6x16s", 24, handle), struct.pack("<H58x", 60))
    return dialogue


def dns_query(number, label):
    question = _sized(1, label) + b"\x07example\x03org\0\0\x01\0\x01"
    return struct.pack("!HHH6x", number, 0x100, 1) + question
