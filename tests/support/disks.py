"""A small disk that a test can fill or make read-only."""

import subprocess
from contextlib import suppress


class SmallDisk:
    def __init__(self, directory):
        self._directory = directory
        self._filler = directory / "filler"

    def __enter__(self):
        self._directory.mkdir(exist_ok=True)
        self._mount("-t", "tmpfs", "-o", "size=2m", "tmpfs")
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self._directory], check=True)

    def _mount(self, *options):
        subprocess.run(["mount", *options, self._directory], check=True)

    def fill(self):
        with suppress(OSError), self._filler.open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))

    def make_room(self):
        self._filler.unlink()

    def make_read_only(self):
        self._mount("-o", "remount,ro")
