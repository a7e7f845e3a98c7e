"""The soak's clients. Each carries out one exchange, in this thread's namespace."""

import errno
import ftplib
import http.client
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import dns.exception
import dns.message
import dns.query

from fanwall_bench.soak.exchanges import (
    DAMAGED,
    HUNG,
    LEAKED,
    Damaged,
    Exchange,
    Results,
)
from fanwall_bench.soak.origins import address_of
from fanwall_bench.soak.ways import Service

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_DNS_RETRY_SECONDS = 1
_SPARE_PORTS = range(61_000, 65_536)  # past those that Linux picks from
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_TLS.check_hostname, _TLS.verify_mode = False, ssl.CERT_NONE


def carry_out(results: Results, exchange: Exchange, client: Callable[[], None]) -> None:
    """Runs the client, and judges its end. What is forbidden must fail, and nothing else may."""
    exchange.note_progress()
    try:
        client()
    except (OSError, EOFError, Damaged, ftplib.Error, http.client.HTTPException) as error:
        if exchange.is_forbidden:
            pass
        elif results.may_be_lost(exchange) and not isinstance(error, Damaged):
            results.count("too young for a failover")
            results.note(f"too young for the failover: {exchange}: {error!r}")
        else:
            kind = HUNG if isinstance(error, TimeoutError) else DAMAGED
            results.fail(kind, f"{exchange}: {error!r}", exchange)
    else:
        if exchange.is_forbidden:
            results.fail(LEAKED, f"{exchange} was completed")
    finally:
        results.end(exchange)
        results.count(exchange.kind)
        results.count("bytes", exchange.carried)


def _own_port(exchange: Exchange) -> int:
    """A forbidden client leaves its session open. The next SYN from its port must end that, but
    cannot if it is for FTP or dials another of the server's addresses. UDP has no SYN to do so.
    """
    way = exchange.way
    if exchange.is_forbidden and (way.has_aliases or way.service in (Service.ftp, Service.dns)):
        return _SPARE_PORTS[exchange.number % len(_SPARE_PORTS)]
    return 0


def _dial(exchange: Exchange) -> socket.socket:
    way, deadline = exchange.way, time.monotonic() + exchange.patience
    while True:
        stream = socket.socket(socket.AF_INET if way.source.version == 4 else socket.AF_INET6)
        try:
            stream.settimeout(exchange.patience)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if exchange.is_forbidden:
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            stream.bind((str(way.source), _own_port(exchange)))
            exchange.port = stream.getsockname()[1]
            stream.connect(way.target)
            exchange.opened = time.monotonic()
            return stream
        except OSError as error:
            stream.close()
            # A host whose router does not answer ARP gives up on its own after 3 s.
            if error.errno != errno.EHOSTUNREACH or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


@contextmanager
def connected(exchange: Exchange, name: str) -> Iterator[socket.socket]:
    """The end must be orderly too: the server has to see the client's FIN, and answer it."""
    stream = _dial(exchange)
    if exchange.way.service is Service.tls:
        stream = _TLS.wrap_socket(stream, server_hostname=name)
    with stream:
        yield stream
        if not exchange.is_forbidden:
            exchange.note_progress()
            stream.shutdown(socket.SHUT_WR)
            while stream.recv(4096):
                pass


def request(
    exchange: Exchange, stream: socket.socket, name: str, *, upload: bool = False, path: str = ""
) -> None:
    exchange.note_progress()
    lines = [f"{'POST' if upload else 'GET'} {path}/{exchange.number} HTTP/1.1", f"Host: {name}"]
    if upload:
        lines.append(f"Content-Length: {exchange.size}")
    stream.sendall("\r\n".join([*lines, "", ""]).encode())
    if upload:
        exchange.send(stream.sendall)
    with http.client.HTTPResponse(stream) as response:
        response.begin()
        if response.status != http.client.OK:
            raise Damaged(f"the server answered {response.status}")
        if not upload:
            exchange.receive(response)
    exchange.waiting_since = None


def transfer(exchange: Exchange, name: str, *, upload: bool = False, path: str = "") -> None:
    with connected(exchange, name) as stream:
        request(exchange, stream, name, upload=upload, path=path)


def greet_as_ssh(exchange: Exchange) -> None:
    """The web server answers any line, if only with an error."""
    with connected(exchange, "") as stream:
        stream.sendall(f"SSH-2.0-{exchange.label}\r\n".encode())
        if not stream.recv(1):
            raise EOFError


def ftp(exchange: Exchange, *, upload: bool, passive: bool) -> None:
    with closing(ftplib.FTP(timeout=exchange.patience)) as client:
        # As connect() does, but for a socket of our own.
        client.sock = _dial(exchange)
        client.af, client.file = client.sock.family, client.sock.makefile("r", encoding="utf-8")
        client.source_address = str(exchange.way.source), 0
        client.trust_server_pasv_ipv4_address = True  # type: ignore[attr-defined]
        client.getresp()
        client.login()
        client.set_pasv(passive)
        exchange.note_progress()
        command = f"{'STOR' if upload else 'RETR'} {exchange.number}"
        with client.transfercmd(command) as data, data.makefile("rb") as stream:
            if upload:
                exchange.send(data.sendall)
            else:
                exchange.receive(stream)
        client.voidresp()
        client.quit()


def look_up(exchange: Exchange, name: str) -> None:
    way, query = exchange.way, dns.message.make_query(name, "A")
    deadline, (address, port) = time.monotonic() + exchange.patience, way.target
    family = socket.AF_INET if way.source.version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as own:
        own.bind((str(way.source), _own_port(exchange)))
        own.setblocking(False)
        exchange.port = own.getsockname()[1]
        while time.monotonic() < deadline:
            with suppress(dns.exception.Timeout):
                # An answer to this port's previous user may still be on its way.
                answer = dns.query.udp(
                    query,
                    address,
                    _DNS_RETRY_SECONDS,
                    port,
                    sock=own,
                    ignore_unexpected=True,
                    ignore_errors=True,
                )
                if [str(record) for record in answer.answer[0]] != [address_of(name)]:
                    raise Damaged("its answer differs")
                return
    raise TimeoutError
