"""The pipe on which the home Suricata tells the agent why it dropped each packet.

A pipe loses nothing, unlike Suricata's sockets, and needs no room on a disk.
"""

import contextlib
import fcntl
import os

from fanwall.errors import FanwallError

PIPE_FILE = "drops.pipe"
_PIPE_BYTES = 1 << 20

# An eve-log output. The MAC addresses hold the serial number that names the packet.
EVE_OUTPUT = {
    "enabled": "yes",
    "filetype": "regular",
    "filename": PIPE_FILE,
    "ethernet": "yes",
    "metadata": "no",
    "types.0": "drop",
    "types.0.drop.alerts": "yes",
    "types.0.drop.flows": "all",
}


def open_pipe(directory: int, uid: int) -> int:
    """Makes the pipe in Suricata's log directory, and returns the descriptor for the agents."""
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(PIPE_FILE, dir_fd=directory)
        os.mkfifo(PIPE_FILE, 0o600, dir_fd=directory)
        pipe = os.open(PIPE_FILE, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=directory)
        os.fchown(pipe, uid, -1)
    except OSError as error:
        raise FanwallError(f"cannot make {PIPE_FILE} for Suricata: {error.strerror}") from error
    with contextlib.suppress(PermissionError):  # a smaller pipe only makes Suricata wait
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return pipe
