"""What profiles cost: `python -m fanwall_bench.profiles [SIGNATURES]`, as root."""

import json
import random
import sys
import time
from pathlib import Path
from statistics import median

from fanwall_bench.cpu import run_seconds
from fanwall_bench.testbed import CLIENT, SERVER, Testbed
from fanwall_bench.transactions import start_nginx
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.lab import Lab
from fanwall_lab.processes import require
from fanwall_lab.switches import SwitchKind

DOMAINS = 1_000_000
ROUNDS = 10
SMALL, LARGE = 1000, 200_000_000  # bytes

_PROFILE = "profiles: {office: {applications: [http, tls], block_domains: {file: hosts}}}"


def write_hosts(path: Path, seed: int) -> None:
    """Unsorted, with names as long as those of real lists."""
    draw = random.Random(seed)
    names = (f"{draw.getrandbits(20):x}.{draw.getrandbits(48):x}.com" for _ in range(DOMAINS))
    path.write_text("".join(f"0.0.0.0 {name}\n" for name in names))


def server_pids(lab: Lab) -> list[int]:
    state = json.loads((lab.firewall.server_directory("ids1") / "serve.json").read_text())
    return [state["pid"], *state["agents"], *state["suricata"]]


def server_megabytes(lab: Lab) -> float:
    pages = (Path(f"/proc/{pid}/statm").read_text().split()[1] for pid in server_pids(lab))
    return sum(map(int, pages)) * 4096 / 1e6


def commit(lab: Lab, *, uses_profile: bool) -> float:
    """Returns the seconds until the server enforces it."""
    path = lab.firewall.settings.policy_file
    action = "action: inspect, profile: office" if uses_profile else "action: inspect"
    text = path.read_text().replace("action: inspect", action) + _PROFILE
    began = time.monotonic()
    lab.firewall.call("commit", path=str(path), text=text)
    return time.monotonic() - began


def cost(lab: Lab, protocol: str, size: int) -> tuple[float, float]:
    """Microseconds of CPU for a transaction: the server's, and the whole firewall's."""
    firewall, client = lab.firewall, lab.hosts[CLIENT]
    assert firewall.controller and firewall.switch
    groups = server_pids(lab), [firewall.controller.pid, firewall.switch.pid]
    url = f"{protocol}://{lab.hosts[SERVER].address()}/{size}"
    before = list(map(run_seconds, groups))
    if size == LARGE:
        client.run("curl", "-sSf", "-o", "/dev/null", "-H", "Host: www.example.org", url)
        count = 1
    else:
        headers = ("-H", "Connection: close", "-H", "Host: www.example.org")
        report = client.run("wrk", "-t1", "-c32", "-d1s", *headers, url)
        count = int(report.partition(" requests in")[0].split()[-1])
    server, rest = (run_seconds(pids) - start for pids, start in zip(groups, before, strict=True))
    return 1e6 * server / count, 1e6 * (server + rest) / count


def measure_lists(lab: Lab) -> None:
    hosts = lab.firewall.settings.policy_file.with_name("hosts")
    write_hosts(hosts, 1)
    before = server_megabytes(lab)
    print(f"commit of {DOMAINS:,} domains: {commit(lab, uses_profile=True):.1f} s")
    write_hosts(hosts, 2)
    began = time.monotonic()
    lab.firewall.call("block_reload")
    print(f"reload of as many others: {time.monotonic() - began:.1f} s")
    print(f"the server's memory grew by {server_megabytes(lab) - before:.0f} MB")


def measure_flows(lab: Lab) -> None:
    cases = [("http", SMALL), ("https", SMALL), ("http", LARGE)]
    costs: dict[tuple[str, int, bool], list[tuple[float, float]]] = {}
    for round_ in range(ROUNDS):
        for uses_profile in (False, True) if round_ % 2 else (True, False):
            commit(lab, uses_profile=uses_profile)
            for case in cases:
                costs.setdefault((*case, uses_profile), []).append(cost(lab, *case))
    for protocol, size in cases:
        plain, profiled = costs[protocol, size, False], costs[protocol, size, True]
        for index, part in enumerate(("server", "firewall")):
            ratios = sorted(b[index] / a[index] for a, b in zip(plain, profiled, strict=True))
            print(
                f"{protocol}, {size:,} bytes, {part}: {median(a[index] for a in plain):,.0f} us;"
                f" with the profile x{median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )


if __name__ == "__main__":
    require("nginx", "wrk", "curl")
    signatures = Path(sys.argv[1]) if sys.argv[1:] else LAB_RULES
    with Testbed(switch=SwitchKind.EMBEDDED, signatures=signatures).lab(1) as running:
        start_nginx(running.network, [SMALL, LARGE])
        measure_lists(running)
        measure_flows(running)
