"""Whether any process of a part grows while the part is spared from restarts."""

import re
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from fanwall_lab.processes import descendants

_SAMPLE_SECONDS = 1
_SETTLED, _LAST = 0.6, 0.9  # shares of the samples
_ALLOWED_MB = 2  # an allocator's steps
_ALLOWED_FILES = 4


class Sample(NamedTuple):
    megabytes: float  # resident and private, so without programs and packet rings
    files: int


@dataclass(frozen=True)
class Growth:
    process: str
    settled: Sample  # the most in the first 60% of the time
    last: Sample  # the median in the last 10%

    @classmethod
    def of(cls, process: str, samples: Sequence[Sample]) -> "Growth":
        early, late = (
            samples[: int(len(samples) * _SETTLED) + 1],
            samples[int(len(samples) * _LAST) :],
        )
        settled = Sample(*map(max, zip(*early, strict=True)))
        return cls(process, settled, Sample(*map(statistics.median_low, zip(*late, strict=True))))

    @property
    def megabytes(self) -> float:
        return self.last.megabytes - self.settled.megabytes

    @property
    def has_grown(self) -> bool:
        return self.megabytes > _ALLOWED_MB or self.last.files > self.settled.files + _ALLOWED_FILES


def _sample(pid: int) -> tuple[str, Sample]:
    status = Path(f"/proc/{pid}/status").read_text()
    kibibytes = sum(map(int, re.findall(r"^(?:RssAnon|VmSwap):\s*(\d+)", status, re.MULTILINE)))
    files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return status.split()[1], Sample(kibibytes * 1024 / 1e6, files)


@contextmanager
def measuring(parts: Mapping[str, int], growths: list[Growth], log: TextIO) -> Iterator[None]:
    """Adds to `growths` each process that lives throughout. `parts` gives their first processes."""
    samples: defaultdict[tuple[str, int], list[Sample]] = defaultdict(list)
    names: dict[int, str] = {}
    ending = threading.Event()

    def sample_all() -> None:
        for part, root in parts.items():
            for pid in (root, *descendants(root)):
                with suppress(FileNotFoundError, ProcessLookupError):
                    program, sample = _sample(pid)
                    names[pid] = part if pid == root else f"{part}'s {program}"
                    samples[part, pid].append(sample)
                    print(f"{time.time():.0f}", names[pid], pid, *sample, sep=",", file=log)

    def keep_sampling() -> None:
        while not ending.wait(_SAMPLE_SECONDS):
            sample_all()

    sample_all()
    (thread := threading.Thread(target=keep_sampling, daemon=True)).start()
    try:
        yield
    finally:
        ending.set()
        thread.join()
        log.flush()
    growths += [
        Growth.of(names[pid], its)
        for (part, pid), its in samples.items()
        if len(its) == len(samples[part, parts[part]])
    ]
