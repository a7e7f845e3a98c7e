"""The switch's address, and the TLS credentials for connecting to it."""

import ssl
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from fanwall.errors import FanwallError
from fanwall.rpc.connection import UNIX


@dataclass(frozen=True)
class Endpoint:
    address: str
    device_id: int = 1
    credentials: ssl.SSLContext | None = None


def make_endpoint(
    address: str, device_id: int, tls_files: tuple[Path | None, ...], clear_text: bool
) -> Endpoint:
    """`tls_files` are the authority's certificate, ours, and our key."""
    if address.startswith(UNIX):
        return Endpoint(address, device_id)
    host, _ = split_address(address, "127.0.0.1:9559")
    given = [path for path in tls_files if path]
    if len(given) == len(tls_files):
        return Endpoint(address, device_id, _mutual_tls(*given))
    if given:
        raise FanwallError("mutual TLS needs all of --tls-ca, --tls-cert and --tls-key")
    if not clear_text and not _is_loopback(host):
        raise FanwallError(
            f"{host} is not this machine, and whoever can reach a switch in clear text controls it;"
            " give --tls-ca, --tls-cert and --tls-key, or ask for --clear-text"
        )
    return Endpoint(address, device_id)


def _mutual_tls(authority: Path, certificate: Path, key: Path) -> ssl.SSLContext:
    def refuse_password() -> bytes:
        raise FanwallError(f"{key} is encrypted; give a copy without a passphrase")

    try:
        # Python 3.13's default context refuses an authority made by a plain `openssl req -x509`.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(authority)
    except OSError:
        raise FanwallError(f"{authority} holds no certificate in PEM form") from None
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except OSError as error:
        raise FanwallError(
            f"{certificate} and {key} must be a certificate and its key, in PEM form: {error}"
        ) from None
    return context


def split_address(address: str, example: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        whole = parts.netloc == address and "@" not in address
        if whole and parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise FanwallError(f'"{address}" is not HOST:PORT, as in {example}')


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
