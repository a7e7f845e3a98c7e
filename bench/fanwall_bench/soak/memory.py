"""Whether any process grows: while it is spared from restarts, or from one start to the next."""

import re
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from fanwall_lab.processes import descendants

# The bounded records of recent sessions fill in about 7 minutes. That must be within _SETTLED.
LEAST_SECONDS = 12 * 60

_SLICES, _SETTLED = 10, 6
_AGE = 10  # the sample of each life by which a restarted process is judged
_LEAST_LIVES = 4
# A process's size is that at its busiest moment so far, and a busier one may come late. Suricata's
# is mostly the flows of the last five minutes, of which the faults give each server more or fewer.
_ALLOWED_MB, _ALLOWED_SHARE, _SURICATAS_SHARE = 2, 0.04, 0.1
_ALLOWED_FILES = 4


class Sample(NamedTuple):
    megabytes: float  # resident and private, so without programs and packet rings
    files: int


def _each(combine: Callable[..., float], samples: Sequence[Sample]) -> Sample:
    megabytes, files = map(combine, zip(*samples, strict=True))
    return Sample(megabytes, int(files))


@dataclass(frozen=True)
class Growth:
    process: str
    settled: Sample
    last: Sample

    @classmethod
    def of(cls, process: str, samples: Sequence[Sample]) -> "Growth":
        """Compares the medians of tenths, so that a brief peak neither counts nor hides a leak."""
        count = len(samples)
        slices = (samples[n * count // _SLICES :][: count // _SLICES or 1] for n in range(_SLICES))
        medians = [_each(statistics.median_low, each) for each in slices]
        return cls(process, _each(max, medians[:_SETTLED]), medians[-1])

    @classmethod
    def of_lives(cls, process: str, lives: Sequence[Sample]) -> "Growth":
        """Shows state that outlasts a restart, and grows."""
        early, late = lives[: len(lives) // 2], lives[-2:]
        return cls(f"{process}, at {len(lives)} starts", _each(max, early), _each(min, late))

    @property
    def has_grown(self) -> bool:
        settled, last = self.settled, self.last
        share = _SURICATAS_SHARE if "Suricata" in self.process else _ALLOWED_SHARE
        return (
            last.megabytes > settled.megabytes + max(_ALLOWED_MB, share * settled.megabytes)
            or last.files > settled.files + _ALLOWED_FILES
        )


def _sample(pid: int) -> tuple[str, Sample]:
    status = Path(f"/proc/{pid}/status").read_text()
    kibibytes = sum(map(int, re.findall(r"^(?:RssAnon|VmSwap):\s*(\d+)", status, re.MULTILINE)))
    files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return status.split()[1], Sample(kibibytes * 1024 / 1e6, files)


@contextmanager
def measuring(
    parts: Callable[[], Mapping[str, int]], growths: list[Growth], log: TextIO, period: float = 1
) -> Iterator[None]:
    """Adds to `growths` each process that lives throughout, and each that starts often.

    `parts` gives each part's first process, as it is now.
    """
    samples: defaultdict[int, list[Sample]] = defaultdict(list)
    names: dict[int, str] = {}
    ending = threading.Event()

    def sample_all() -> set[int]:
        found = set()
        for part, root in parts().items():
            for pid in (root, *descendants(root)):
                with suppress(FileNotFoundError, ProcessLookupError):
                    program, sample = _sample(pid)
                    if sample.megabytes:  # one that has exited has none
                        names[pid] = part if pid == root else f"{part}'s {program}"
                        samples[pid].append(sample)
                        found.add(pid)
                        print(f"{time.time():.0f}", names[pid], pid, *sample, sep=",", file=log)
        return found

    def keep_sampling() -> None:
        while not ending.wait(period):
            sample_all()

    first = sample_all()
    (thread := threading.Thread(target=keep_sampling, daemon=True)).start()
    try:
        yield
    finally:
        ending.set()
        thread.join()
        log.flush()
    growths += [Growth.of(names[pid], samples[pid]) for pid in sorted(first & sample_all())]
    lives: defaultdict[str, list[Sample]] = defaultdict(list)
    for pid, its in samples.items():
        if pid not in first and len(its) > _AGE:
            lives[names[pid]].append(its[_AGE])
    growths += [Growth.of_lives(*each) for each in lives.items() if len(each[1]) >= _LEAST_LIVES]
