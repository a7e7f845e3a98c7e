"""The leases that the firewall's own uplinks hold, kept in a file to outlast a restart."""

import json
import logging
import time
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

from fanwall.policy.leases import Lease

log = logging.getLogger(__name__)


def replace_file(path: Path, text: str) -> None:
    """Leaves either the old text or the new one, whenever the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".new")
    draft.write_text(text)
    draft.chmod(0o644)
    draft.replace(path)


class UplinkLeases:
    def __init__(self, state_directory: Path) -> None:
        self.directory = state_directory / "dhcp"
        self.file = self.directory / "uplinks.json"
        self.problem: str | None = None
        self.held: dict[str, Lease] = {}  # by interface; the oldest first
        self.load()

    def load(self) -> bool:
        """Returns whether that changed the leases."""
        before = self.held
        try:
            stored = {
                name: Lease(
                    IPv4Interface(each["address"]),
                    IPv4Address(each["router"]) if each["router"] else None,
                    tuple(map(IPv4Address, each["dns"])),
                    float(each["expires"]),
                )
                for name, each in json.loads(self.file.read_text()).items()
            }
        except FileNotFoundError:
            return False
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            log.error("cannot read %s (%s), so the uplinks ask for new leases", self.file, error)
            return False
        self.held = {name: lease for name, lease in stored.items() if lease.expires > time.time()}
        return self.held != before

    def become(self, held: dict[str, Lease]) -> None:
        """A full disk must not cost the uplink its address, so a failure only sets `problem`."""
        self.held = held
        text = json.dumps({name: vars(lease) for name, lease in held.items()}, default=str)
        try:
            replace_file(self.file, text)
            self.problem = None
        except OSError as error:
            self.problem = (
                f"cannot write {self.file}: {error.strerror}; a restart now would end the"
                " sessions of the DHCP uplinks"
            )
