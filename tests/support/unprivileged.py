"""For tests that run the controller without root."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

# As the systemd unit runs it, on a machine whose /dev/net/tun has udev's usual mode. The one
# capability lets it read this Python, wherever that is installed.
UNPRIVILEGED = (
    *("unshare", "--mount", "--propagation=unchanged", "sh", "-c"),
    "mount --make-rprivate /dev && mount -nt tmpfs none /dev/net"
    ' && mknod -m 666 /dev/net/tun c 10 200 && exec "$@"',
    *("sh", "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--no-new-privs"),
    "--pdeathsig=KILL",
    *(f"--{kind}=-all,+dac_read_search" for kind in ("inh-caps", "ambient-caps", "bounding-set")),
)


@contextmanager
def open_directory():
    """A temporary directory that any account may use, as pytest's are root's alone."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)
