"""The settings of a server's Suricata: the user's, with the overrides that the agent needs."""

import re
from dataclasses import dataclass

from fanwall.errors import FanwallError
from fanwall_inspect.suricata.encryption import bypass_overrides
from fanwall_inspect.suricata.program import LOG_FORMAT, series
from fanwall_inspect.suricata.settings import Settings

EVE_FILE = "eve.json"
ALERT_PIPE = "alerts.pipe"
# The home Suricata tells the agent here what it saw in each packet, and why it dropped any. A pipe
# loses nothing, unlike Suricata's socket outputs, and needs no room on a disk.
DROP_PIPE = "drops.pipe"
LINK_OVERHEAD = 64  # bytes that a server's links carry beyond the data ports' MTU


@dataclass(frozen=True)
class Links:
    """Two veth pairs: the agent feeds `capture`, and hears on `back` what passed to `copy`."""

    feed: str
    capture: str
    copy: str
    back: str

    @staticmethod
    def of(worker: int) -> "Links":
        return Links(*(f"home{worker}-{end}" for end in ("feed", "in", "out", "back")))


_RING_FRAMES = 1024
# These settings say how the process runs, which `fanwall serve` decides.
_REPLACED = (
    "af-packet",
    "bpf-filter",
    "coredump",
    "daemon-directory",
    "default-log-dir",
    "engine",
    "logging",
    "pid-file",
    "rule-files",
    "run-as",
    "threading",
    "unix-command",
)
_REQUIRED = {
    "default-rule-path": ".",
    "coredump.max-dump": "0",
    "detect.sgh-mpm-caching": "no",  # bundle.py restores it, with a directory that is writable
    "detect.delayed-detect": "no",  # or packets would pass while the rules load
    "host-mode": "sniffer-only",  # so that `reject` answers on the link that the packet came by
    "logging.default-log-level": "info",
    "logging.outputs.0.console.enabled": "yes",
    "logging.outputs.0.console.format": LOG_FORMAT,
    "stream.bypass": "no",
    "stream.checksum-validation": "yes",  # the agent cannot check a fragmented segment
    "stream.inline": "yes",
    "unix-command.enabled": "no",
}
_ERROR_POLICY = "app-layer.error-policy"
_LENIENT_POLICIES = ("ignore", "pass-packet", "pass-flow", "bypass")
_ALERT_LOG = {
    "filename": EVE_FILE,
    "append": "yes",
    "threaded": "no",
    "buffer-size": "0",
    "community-id": "yes",  # joins an alert to the controller's record of its session
    "community-id-seed": "0",
}
_DROP_LOG = {
    "enabled": "yes",
    "filetype": "regular",
    "filename": DROP_PIPE,
    "ethernet": "yes",  # the agent puts each packet's serial number in its MAC addresses
    "metadata": "no",
    "types.0": "drop",
    "types.0.drop.alerts": "yes",
    "types.0.drop.flows": "all",
    "types.1": "metadata",  # what the rules in agent/sightings.py saw
    "types.2": "alert",  # for the profiles that drop by severity
    "types.2.alert.metadata": "no",
}


def quieted(stock: Settings) -> Settings:
    """The stock settings without statistics, fast.log and flow records, which miscount tails."""
    unwanted = [*_eve_records(stock, "stats", "flow"), *_outputs(stock, "fast", "stats")]
    return stock.without(*unwanted).updated({"stats.enabled": "no"})


def refuse_unworkable(user: Settings) -> None:
    if user.get("stream.inline") != "auto" and not user.is_on("stream.inline", default=True):
        raise FanwallError(
            "stream.inline is off, so Suricata would judge data after it has left; set it to auto"
        )
    if user.is_on("multi-detect.enabled"):
        raise FanwallError("multi-detect is on, but a server runs one rule set; turn it off")
    if user.is_on("firewall.enabled"):
        raise FanwallError(
            "firewall.enabled is on, but fanwall's policy decides what is permitted; turn it off"
        )


def overridden(user: Settings) -> list[str]:
    """A warning for each of the user's settings that the server overrides."""
    notes = []
    if user.is_on("stream.bypass"):
        notes.append("stream.bypass is turned off: it would let tails leave uninspected")
    for key, value in bypass_overrides(user).items():
        notes.append(f"{key} is set to {value}: bypass would let packets leave uninspected")
    if _eve_records(user, "drop"):
        notes.append('EVE "drop" records go to the agent instead; see `fanwall why`')
    if user.get(_ERROR_POLICY) in ("drop-flow", "drop-packet", "reject"):
        notes.append(
            f"{_ERROR_POLICY} is not followed: a parser error resets a TCP session,"
            " and leaves a UDP datagram to the packet rules"
        )
    return notes


def home_settings(user: Settings) -> Settings:
    settings = user.without(*_REPLACED, *_eve_records(user, "drop")).updated(_REQUIRED)
    return settings.updated(_alert_log(settings)).updated(bypass_overrides(user))


def parses_sip_over_tcp(settings: Settings) -> bool:
    keys = ("app-layer.protocols.sip.enabled", "app-layer.protocols.sip.tcp.enabled")
    return series() >= 8 and all(settings.is_on(key, default=True) for key in keys)


def capturing(settings: Settings, mtu: int, workers: int) -> Settings:
    """Adds the capture settings: a pair of links and a Suricata thread for each agent worker."""
    sides = []
    for worker in range(workers):
        links = Links.of(worker)
        sides += [(links.capture, links.copy, _RING_FRAMES), (links.copy, links.capture, 32)]
    changes = {
        "runmode": "workers",
        "capture.disable-offloading": "no",
        "default-packet-size": str(mtu + LINK_OVERHEAD),
        "livedev.use-for-tracking": "yes",  # keeps the workers' flows apart when a tuple is reused
    }
    for index, (interface, peer, frames) in enumerate(sides):
        side = {
            "interface": interface,
            "copy-iface": peer,
            "copy-mode": "ips",
            "threads": "1",
            "cluster-id": str(index + 1),
            "bpf-filter": "inbound",  # capture the agent's frames, not Suricata's own rejects
            "ring-size": str(frames),
            "use-mmap": "yes",
            "tpacket-v3": "no",
            "checksum-checks": "yes",
            "defrag": "no",
        }
        changes |= {f"af-packet.{index}.{key}": value for key, value in side.items()}
    return settings.updated(_drop_settings(settings)).updated(changes)


def _drop_settings(settings: Settings) -> dict[str, str]:
    """Settings that let the agent read each drop's cause and handle parser errors itself."""
    changes = _new_eve_log(settings, _DROP_LOG)
    changes["vlan.use-for-tracking"] = "yes"  # the agent adds a tag to bypass a flow's parser
    if settings.get(_ERROR_POLICY, settings.get("exception-policy")) not in _LENIENT_POLICIES:
        changes[_ERROR_POLICY] = "drop-packet"
    return changes


def _outputs(settings: Settings, *names: str) -> list[str]:
    return _items(settings, r"outputs\.\d+", names)


def _eve_records(settings: Settings, *names: str) -> list[str]:
    return _items(settings, r"outputs\.\d+\.eve-log\.types\.\d+", names)


def _items(settings: Settings, pattern: str, names: tuple[str, ...]) -> list[str]:
    return [
        key
        for key, value in settings.values.items()
        if value in names and re.fullmatch(pattern, key)
    ]


def _alert_output(settings: Settings) -> tuple[str, str]:
    """The keys of the first EVE output that writes alerts to a file, and of its alert options."""
    for record in _eve_records(settings, "alert"):
        log = record.rpartition(".types.")[0]
        if (
            settings.is_on(f"{log}.enabled")
            and settings.is_on(f"{record}.alert.enabled", default=True)
            and settings.get(f"{log}.filetype", "regular") == "regular"
        ):
            return log, record
    return "", ""


def _alert_log(settings: Settings) -> dict[str, str]:
    """Points the user's EVE file of alerts at eve.json, or adds one."""
    if log := _alert_output(settings)[0]:
        return {f"{log}.{key}": value for key, value in _ALERT_LOG.items()}
    return _new_eve_log(settings, {**_ALERT_LOG, "enabled": "yes", "types.0": "alert"})


def alerts_to_pipe(home: Settings) -> dict[str, str]:
    """One more EVE output, which copies eve.json's alerts to the pipe for the controller."""
    log, record = _alert_output(home)
    unwanted = ("types.", "rotate-interval", "filemode", "prefix", "buffer-size")
    options = {key: value for key, value in home.under(log).items() if not key.startswith(unwanted)}
    options |= {f"types.0.{key}": value for key, value in home.under(record).items()}
    return _new_eve_log(home, options | {"types.0": "alert", "filename": ALERT_PIPE})


def _new_eve_log(settings: Settings, options: dict[str, str]) -> dict[str, str]:
    last = max((int(key.partition(".")[0]) for key in settings.under("outputs")), default=-1)
    return {f"outputs.{last + 1}.eve-log.{key}": value for key, value in options.items()}
