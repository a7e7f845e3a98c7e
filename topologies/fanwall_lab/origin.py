"""A web server for a lab host: `python -m fanwall_lab.origin PORT`.

GET /?size=N answers with N bytes of noise, the same each time. Each `&plant=OFFSET:HEX` puts
those bytes into it, and `&marks=N` puts N numbered marks at even intervals.
The header X-Client tells which address the request came from.
"""

import random
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

READY = "serving"

_BLOCK = 1 << 18
_NOISE = random.Random(0).randbytes(_BLOCK)


def mark(number: int) -> str:
    return f"<planted {number}>"


def content(size: int, plants: Mapping[int, bytes], marks: int = 0) -> Iterator[bytearray]:
    # Each mark appears twice, so that one copy is whole wherever a segment ends.
    plants = {n * size // marks: mark(n).encode() * 2 for n in range(marks)} | dict(plants)
    for start in range(0, size, _BLOCK):
        block = bytearray(_NOISE)
        block[:8] = start.to_bytes(8)  # so that no two blocks are alike
        for offset, text in plants.items():
            first, end = max(offset, start), min(offset + len(text), start + _BLOCK)
            if first < end:
                block[first - start : end - start] = text[first - offset : end - offset]
        del block[size - start :]
        yield block


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        query = parse_qs(urlsplit(self.path).query)
        try:
            size = int(query.get("size", ["0"])[0])
            marks = int(query.get("marks", ["0"])[0])
            pairs = [plant.split(":", 1) for plant in query.get("plant", [])]
            plants = {int(offset): bytes.fromhex(text) for offset, text in pairs}
        except ValueError:
            self.send_error(HTTPStatus.BAD_REQUEST, "Ask for /?size=N&plant=OFFSET:HEX")
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("Content-Length", str(size))
        self.send_header("X-Client", self.client_address[0].removeprefix("::ffff:"))
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.writelines(content(size, plants, marks))


class _Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6  # a dual-stack socket, which accepts IPv4 too
    request_queue_size = 1024


if __name__ == "__main__":
    with _Server(("::", int(sys.argv[1])), _Handler) as server:
        print(READY, flush=True)
        server.serve_forever()
