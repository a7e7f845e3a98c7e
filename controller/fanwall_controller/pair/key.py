"""The pair's key: one file with a private key and its certificate, the same on both members."""

import hashlib
import os
import re
import ssl
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.system import find_program, run

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY-----(.+?)-----END", re.DOTALL)
_LARGEST_FILE = 1 << 16
_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which Python does not name
_HOW = "make one with `fanwall pair-key`, and copy it to both members"


@dataclass(frozen=True)
class Key:
    fingerprint: str
    client: ssl.SSLContext
    server: ssl.SSLContext
    secret: bytes = field(repr=False)  # signs VRRP


def make_key(path: Path) -> Key:
    """Writes a new key that only its owner can read. Never overwrites a file."""
    text = run(
        *(find_program("openssl", "openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes"),
        *("-subj", "/CN=fanwall pair", "-days", "36500", "-keyout", "-"),
    )
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
    except FileExistsError:
        raise FanwallError(f"{path} exists; to replace the key, move that file away") from None
    except OSError as error:
        raise FanwallError(f"cannot write {path}: {error.strerror}") from None
    return read_key(path)


def read_key(path: Path) -> Key:
    try:
        if path.exists() and not path.is_file():
            raise ValueError
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o007:
                raise FanwallError(f"every user may use the pair's key {path}; `chmod o=` it")
            text = file.read(_LARGEST_FILE)
        return _key_in(path, text)
    except (ssl.SSLError, ValueError):
        raise FanwallError(f"{path} is not a whole key for a pair; {_HOW}") from None
    except FileNotFoundError:
        raise FanwallError(f"the pair's key {path} is missing; {_HOW}") from None
    except OSError as error:
        raise FanwallError(f"cannot read the pair's key {path}: {error.strerror}") from None


@lru_cache(maxsize=2)  # the file is read every second, and a TLS context is slow to make
def _key_in(path: Path, text: bytes) -> Key:
    found, private = _CERTIFICATE.search(text), _PRIVATE_KEY.search(text)
    if not private:
        raise ValueError
    certificate = ssl.PEM_cert_to_DER_cert(found[0].decode() if found else "")
    client = _context(ssl.PROTOCOL_TLS_CLIENT, path, certificate)
    server = _context(ssl.PROTOCOL_TLS_SERVER, path, certificate)
    secret = hashlib.sha256(b"".join(private[1].split())).digest()
    return Key(hashlib.sha256(certificate).hexdigest()[:16], client, server, secret)


def _context(protocol: int, path: Path, certificate: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    # Dates add nothing to a shared key, and a member whose clock is wrong must still link.
    context.verify_flags |= _NO_CHECK_TIME
    context.load_verify_locations(cadata=certificate)
    context.load_cert_chain(path, password="")  # OpenSSL would otherwise prompt for one
    return context
