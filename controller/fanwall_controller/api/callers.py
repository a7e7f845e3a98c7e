"""Who is at the other end of the control socket, for the history and the log."""

import asyncio
import pwd
import socket
import struct
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from fanwall.text import printable

_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid and gid
_NO_LOGIN = 2**32 - 1
_LONGEST_NAME = 256


class Caller(NamedTuple):
    uid: int
    login_uid: int  # of whoever logged in; sudo and su leave it alone
    sudo_user: str | None

    @classmethod
    def of(cls, connection: socket.socket, sudo_user: object) -> "Caller":
        """`sudo_user` is the client's own claim, so only root is believed."""
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, uid, _ = _CREDENTIALS.unpack(credentials)
        login_uid = _NO_LOGIN
        with suppress(OSError, ValueError):  # a kernel without audit, or another PID namespace
            login_uid = int(Path(f"/proc/{pid}/loginuid").read_text())
        if uid != 0 or not isinstance(sudo_user, str):
            return cls(uid, login_uid, None)
        return cls(uid, login_uid, printable(sudo_user[:_LONGEST_NAME]))

    def name(self) -> str:
        """The person behind the account, where that is known."""
        if self.login_uid not in (_NO_LOGIN, 0):
            return _account(self.login_uid)
        return self.sudo_user or _account(self.uid)


caller: ContextVar[Caller] = ContextVar("caller")  # set by the control socket


async def caller_name() -> str | None:
    """None for what the controller does by itself."""
    found = caller.get(None)
    return await asyncio.to_thread(found.name) if found else None  # NSS may ask a slow directory


def _account(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)
