"""Builds the agent and says how to run it. docs/protocol.md has its control lines."""

from collections.abc import Sequence
from pathlib import Path

from fanwall import native
from fanwall_inspect.agent.header import c_header
from fanwall_inspect.suricata.program import series

DIRECTORY = Path(__file__).parent
_EDGES = ("main.c", "control.c", "options.c")


def logic_sources() -> list[Path]:
    """All but the process around it. It needs an implementation of ring.h."""
    return [path for path in sorted(DIRECTORY.glob("*.[ch]")) if path.name not in _EDGES]


def executable() -> Path:
    sources = [*native.RING, *logic_sources(), *(DIRECTORY / name for name in _EDGES)]
    return native.build("fanwall-agent", sources, generated={"headers.h": c_header()})


def command(
    *,
    interface: str,
    home: tuple[str, str],
    filter: tuple[str, str],
    rejects: str,
    drop_log: int,
    mtu: int = 1500,
    tunnel_ports: Sequence[int] = (4789, 6081),
    netns: str | None = None,
    user: tuple[int, int] | None = None,
    workers: int = 1,
    worker: int = 0,
    shared_file: int | None = None,
) -> list[str]:
    """`home` and `filter` name the interfaces that lead to each Suricata and back from it.

    `rejects` is the peer of the home Suricata's --reject-dev, which all workers share.
    They are opened in the network namespace at `netns`, after which the agent becomes `user`.
    The agent must inherit `drop_log`, the descriptor of the home Suricata's DROP_PIPE.
    Several workers must all inherit `shared_file`, the descriptor of an empty file.
    """
    options = {
        "link": interface,
        "home-feed": home[0],
        "home-back": home[1],
        "filter-feed": filter[0],
        "filter-back": filter[1],
        "rejects": rejects,
        "drop-log": drop_log,
        "mtu": mtu,
        "namespace": netns,
        "uid": user[0] if user else None,
        "gid": user[1] if user else None,
        "workers": workers,
        "worker": worker,
        "shared-file": shared_file,
        "suricata": series(),
    }
    return [
        str(executable()),
        *(f"--{name}={value}" for name, value in options.items() if value is not None),
        *(f"--tunnel-port={port}" for port in tunnel_ports),
    ]
