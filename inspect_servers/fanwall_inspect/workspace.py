"""A server's log directory, and the files in it from which its Suricata and agent load."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.site import Site
from fanwall.system import Account
from fanwall_inspect.suricata.roles import ALERT_PIPE, DROP_PIPE, EVE_FILE

STATE_FILE = "serve.json"
FETCHED_DIRECTORY = "fetched"  # in `config`: the files from the controller, each named by its hash
_SITE_FILE = "site.json"
PIPE_BYTES = 1 << 20


class Workspace:
    """Suricata can read `config` and write `output`, and touch nothing else of the directory.

    It reaches them by working directory and by descriptor, so their parents may be closed to it.
    """

    def __init__(self, directory: Path, account: Account) -> None:
        self.directory = directory
        self.config = directory / "config"
        self.fetched = self.config / FETCHED_DIRECTORY
        self.alert_log = directory / EVE_FILE
        self._account = account
        self._published: Mapping[str, object] = {}
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(directory, os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.config_descriptor = self._own(self.config, os.geteuid())
            os.close(self._own(self.fetched, os.geteuid()))
            self.output = self._own(directory / "suricata", account.uid)
        except BlockingIOError:
            raise FanwallError(
                f"another server is using {directory}; give this one its own --log-dir"
            ) from None
        except OSError as error:
            raise FanwallError(f"{error.filename or directory}: {error.strerror}") from error
        self.alert_pipe = self._open_pipe(ALERT_PIPE)
        self.drop_pipe = self._open_pipe(DROP_PIPE)
        self.share_alert_log()

    @property
    def output_path(self) -> str:
        """The output directory's path in a child process that inherits the `output` descriptor."""
        return f"/proc/self/fd/{self.output}"

    def install(self, files: Mapping[str, bytes]) -> None:
        """Writes all of a bundle's files, and removes the copies that only earlier rules named."""
        self.write(files)
        for copy in self.config.glob("file-" + "[0-9a-f]" * 32):
            if copy.name not in files:
                copy.unlink()

    def write(self, files: Mapping[str, bytes]) -> None:
        """If the disk is full, none of the files is replaced."""
        drafts = {name: self.config / f"{name}.new" for name in files}
        try:
            for name, draft in drafts.items():
                draft.write_bytes(files[name])
                os.chown(draft, -1, self._account.gid)
                draft.chmod(0o640)
        except OSError as error:
            raise FanwallError(f"cannot write to {self.config}: {error.strerror}") from error
        for name, draft in drafts.items():
            draft.replace(self.config / name)

    def share_alert_log(self) -> None:
        """Hard-links the log directory's eve.json into the directory that Suricata may write."""
        path = self.alert_log
        try:
            descriptor = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o640)
            os.fchown(descriptor, self._account.uid, self._account.gid)
            os.close(descriptor)
            (self.directory / "suricata" / EVE_FILE).unlink(missing_ok=True)
            os.link(path, EVE_FILE, dst_dir_fd=self.output)
        except OSError as error:
            raise FanwallError(f"{path}: {error.strerror}") from error

    def _open_pipe(self, name: str) -> int:
        """Makes a pipe in Suricata's output directory. Reads never block or reach end of file."""
        try:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self.output)
            os.mkfifo(name, 0o600, dir_fd=self.output)
            flags = os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW
            descriptor = os.open(name, flags, dir_fd=self.output)
            os.fchown(descriptor, self._account.uid, self._account.gid)
        except OSError as error:
            raise FanwallError(f"{self.directory}/suricata/{name}: {error.strerror}") from error
        with suppress(PermissionError):  # a smaller pipe only makes Suricata wait sooner
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        return descriptor

    def disk_error(self) -> str | None:
        """Checks for a full disk, because Suricata does not report failures to write its logs."""
        try:
            return None if shutil.disk_usage(self.directory).free else os.strerror(errno.ENOSPC)
        except OSError as error:
            return error.strerror

    def last_site(self) -> Site | None:
        with suppress(OSError, ValueError):
            return Site.decode((self.directory / _SITE_FILE).read_bytes())
        return None

    def remember(self, site: Site) -> None:
        with suppress(OSError):  # the next start then waits for the controller
            (self.directory / _SITE_FILE).write_bytes(replace(site, trial="").encode())

    def publish(self, state: Mapping[str, object]) -> None:
        if state == self._published:
            return
        draft = self.directory / f"{STATE_FILE}.new"
        draft.write_text(json.dumps(state) + "\n")
        draft.replace(self.directory / STATE_FILE)
        self._published = state

    def close(self) -> None:
        (self.directory / STATE_FILE).unlink(missing_ok=True)
        for name in (ALERT_PIPE, DROP_PIPE):
            (self.directory / "suricata" / name).unlink(missing_ok=True)
        directories = self.config_descriptor, self.output, self._lock
        for descriptor in (self.alert_pipe, self.drop_pipe, *directories):
            os.close(descriptor)

    def _own(self, path: Path, uid: int) -> int:
        path.mkdir(exist_ok=True)
        descriptor = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
        os.fchown(descriptor, uid, self._account.gid)
        os.fchmod(descriptor, 0o750)
        return descriptor
