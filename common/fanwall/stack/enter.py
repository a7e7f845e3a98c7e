"""Runs a program in the stack's namespace, in place of this process."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from fanwall.errors import FanwallError
from fanwall.stack import namespaces
from fanwall.stack.client import Keeper

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell's


def enter(socket: Path, command: Sequence[str], *, with_sys: bool = False) -> NoReturn:
    try:
        keeper = Keeper(socket)
        namespaces.join(*keeper.namespaces())
        if with_sys:
            namespaces.remount_sys()
    except (FileNotFoundError, ConnectionError):
        raise FanwallError(
            f"no firewall's stack is at {socket}; start the controller, or if it is running, see"
            " `fanwall status` for why it has none"
        ) from None
    except OSError as error:
        raise FanwallError(f"cannot enter the stack: {error.strerror}; use sudo") from None
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except (OSError, ValueError) as error:
        print(
            f"fanwall: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}",
            file=sys.stderr,
        )
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)


if __name__ == "__main__":
    try:
        enter(Path(sys.argv[1]), sys.argv[2:])
    except FanwallError as error:
        sys.exit(str(error))
