"""The soak's HTTP, TLS, FTP and DNS servers. A request names its exchange by number."""

import socket
import socketserver
import ssl
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from ipaddress import IPv4Address, ip_address
from typing import Any

import dns.message
import dns.rrset

from fanwall_bench.soak.exchanges import (
    HUNG_SECONDS,
    LEAKED,
    Damaged,
    Exchange,
    Results,
)
from fanwall_bench.soak.ways import Service

_ABANDONED_SECONDS = 2 * HUNG_SECONDS  # a server never hears that a blocked client has left


def address_of(name: str) -> str:
    """What the DNS server answers."""
    return str(IPv4Address(zlib.crc32(name.rstrip(".").encode())))


class _Handler(socketserver.StreamRequestHandler):
    server: "_Server"
    timeout = _ABANDONED_SECONDS
    disable_nagle_algorithm = True

    def exchange(self, path: str) -> Exchange:
        exchange = self.server.results.find(int(path.rpartition("/")[2]))
        if exchange is None:
            raise ConnectionAbortedError("its client has given up")
        if exchange.is_forbidden and exchange.marked_at is None:
            self.server.results.fail(LEAKED, f"the server got the request of {exchange}")
        self.connection.settimeout(exchange.idle + _ABANDONED_SECONDS)
        return exchange


class _Web(_Handler, BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        exchange = self.exchange(self.path)
        self._answer(exchange.size)
        exchange.send(self.connection.sendall)

    def do_POST(self) -> None:
        self.exchange(self.path).receive(self.rfile)
        self._answer(0)

    def _answer(self, size: int) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Ftp(_Handler):
    """Only what ftplib says to fetch or store a file, in active or passive mode."""

    _listener: socket.socket | None = None

    def handle(self) -> None:
        self._say("220 Ready")
        for line in self.rfile:
            command, _, argument = line.decode().strip().partition(" ")
            match command:
                case "PASV" | "EPSV":
                    self._listen(command)
                case "PORT" | "EPRT":
                    self._listener, self._client = None, _announced(argument)
                    self._say("200 Noted")
                case "RETR" | "STOR":
                    self._transfer(command, self.exchange(argument))
                case "QUIT":
                    self._say("221 Goodbye")
                    return
                case _:
                    self._say("230 Logged in" if command == "USER" else "200 Done")

    def _say(self, line: str) -> None:
        self.wfile.write(f"{line}\r\n".encode())

    def _listen(self, command: str) -> None:
        own = self.connection.getsockname()[0]
        self._listener = socket.create_server((own, 0), family=self.connection.family)
        self._listener.settimeout(_ABANDONED_SECONDS)
        port = self._listener.getsockname()[1]
        if command == "EPSV":
            self._say(f"229 Entering Extended Passive Mode (|||{port}|)")
        else:
            numbers = f"{own.replace('.', ',')},{port >> 8},{port & 0xFF}"
            self._say(f"227 Entering Passive Mode ({numbers})")

    def _transfer(self, command: str, exchange: Exchange) -> None:
        self._say("150 Opening")
        if self._listener:
            with self._listener:
                data = self._listener.accept()[0]
        else:
            own = self.connection.getsockname()[0]
            data = socket.create_connection(self._client, _ABANDONED_SECONDS, (own, 0))
        with data, data.makefile("rb") as stream:
            data.settimeout(_ABANDONED_SECONDS)
            if command == "RETR":
                exchange.send(data.sendall)
            else:
                exchange.receive(stream)
        self._say("226 Done")


def _announced(argument: str) -> tuple[str, int]:
    if argument.startswith("|"):
        _, _, address, port, _ = argument.split("|")
        return address, int(port)
    *octets, high, low = argument.split(",")
    return ".".join(octets), int(high) << 8 | int(low)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(
        self, address: str, port: int, service: Service, results: Results, tls: ssl.SSLContext
    ) -> None:
        self.address_family = _family(address)
        self._handler: type[_Handler] = _Ftp if service is Service.ftp else _Web
        super().__init__((address, port), self._handler)
        self.results, self._tls = results, tls if service is Service.tls else None

    def process_request_thread(self, request: object, client_address: Any) -> None:
        assert isinstance(request, socket.socket)
        request.settimeout(_ABANDONED_SECONDS)
        try:
            request = self._tls.wrap_socket(request, server_side=True) if self._tls else request
            self._handler(request, client_address, self)
        except (OSError, Damaged) as error:
            # It is for the client to fail, which it does when it gets no answer.
            for exchange in self.results.under_way():
                if exchange.port == client_address[1] and not exchange.is_forbidden:
                    self.results.note(f"the server of {exchange} met {error!r}")
        request.close()


class _Dns(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        wire, listener = self.request
        query = dns.message.from_wire(wire)
        answer, name = dns.message.make_response(query), str(query.question[0].name)
        answer.answer.append(dns.rrset.from_text(name, 60, "IN", "A", address_of(name)))
        with suppress(OSError):  # as when the firewall's MAC address is unknown; the client retries
            listener.sendto(answer.to_wire(), self.client_address)


class _DnsServer(socketserver.UDPServer):
    def __init__(self, address: str, port: int) -> None:
        self.address_family = _family(address)
        super().__init__((address, port), _Dns)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET if ip_address(address).version == 4 else socket.AF_INET6


@contextmanager
def serving(
    address: str, port: int, service: Service, results: Results, tls: ssl.SSLContext
) -> Iterator[int]:
    """Serves in this thread's namespace, and yields the port."""
    server: socketserver.TCPServer
    if service is Service.dns:
        server = _DnsServer(address, port)
    else:
        server = _Server(address, port, service, results, tls)

    def serve() -> None:
        while is_open:
            server.handle_request()
        server.server_close()

    is_open, server.timeout = True, 2
    threading.Thread(target=serve, daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        is_open = False
