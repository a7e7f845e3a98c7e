"""What the servers have reported, as lines for a person."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fanwall.text import counted, printable

_Report = Mapping[str, Any]
_Servers = Mapping[str, Mapping[str, Any]]  # as in `status`

PROGRESS = {
    "fetching": "is fetching the policy's signatures",
    "checking": "is checking its new signatures",
    "waiting": "waits for its turn to load its new signatures",
    "loading": "is loading its signatures",
    "in_force": "runs the signatures in force",
    "failed": "cannot load the signatures in force",
}
_SOURCES = {
    "policy": "from the policy",
    "user": "set on the server",
    "stock": "Suricata's stock value; name yours in the policy's home_networks",
}


def home_nets(servers: _Servers) -> list[str]:
    return _grouped(servers, _home_net)


def warnings(servers: _Servers) -> list[str]:
    return _grouped(servers, _troubles)


def signature_problems(servers: _Servers) -> Iterator[dict[str, str]]:
    for name, server in servers.items():
        if (report := server["report"]) and report["progress"] == "failed":
            fate = "keeps its old ones" if server["live"] else "gets no sessions"
            message = f"{name} {PROGRESS['failed']}, and {fate}: {report['signatures_error']}"
            yield {"kind": "signatures", "file": "", "server": name, "message": message}


def skipped_rules(report: _Report) -> Iterator[str]:
    yield from (f"skips {rule}" for rule in report["skipped_rules"])
    if more := report["skipped"] - len(report["skipped_rules"]):
        yield f"skips {counted(more, 'more rule')}; `fanwall signatures audit` names them all"


def _home_net(report: _Report) -> Iterator[str]:
    if home_net := report["home_net"]:
        yield f"HOME_NET is {home_net['value']} ({_SOURCES[home_net['source']]})"


def _troubles(report: _Report) -> Iterator[str]:
    if report["progress"] not in (None, "in_force", "failed"):  # a failure is among the problems
        yield PROGRESS[report["progress"]]
    elif report["home_net"] and not report["site_in_force"] and report["progress"] != "failed":
        yield "the policy's latest networks are not in force yet"
    yield from skipped_rules(report)
    yield from report["no_spreading"]
    if report["sessions"] < report["capacity"]:
        yield (
            f"Suricata's memcaps hold {report['sessions']:,} of the firewall's"
            f" {report['capacity']:,} sessions"
        )
    if report["outdated_timeouts"]:
        yield (
            "Suricata takes the policy's longer timeouts at its next start;"
            " until then a session that it forgets goes on with a new head"
        )
    if error := report["reload_error"]:
        yield f"the old rules stay in force: {error}"
    yield from filter(None, (report["files_error"], report["profiles_error"]))
    if error := report["log_error"]:
        yield f"cannot write its log: {error}"
    if lost := report["alerts_lost"]:
        yield f"lost {counted(lost, 'alert')}"


def _grouped(servers: _Servers, describe: Callable[[_Report], Iterable[str]]) -> list[str]:
    """Describes each server's report, merging equal lines into one that names all its servers."""
    names: dict[str, list[str]] = {}
    for name, server in servers.items():
        for line in describe(server["report"]) if server.get("report") else ():
            names.setdefault(line, []).append(name)
    return [printable(f"{', '.join(these)}: {line}") for line, these in names.items()]
