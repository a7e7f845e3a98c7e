"""For tests that run a pair of firewalls in a lab."""

import os
import socket
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fanwall_lab.processes import descendants
from fanwall_lab.waiting import wait_until

PATIENCE = 60


def members(lab):
    """The names of the active member and of the standby, once that has caught up."""
    lab.pair.wait_settled()
    return lab.pair.active, lab.pair.standby


def await_roles(lab, **roles):
    wait_until(lambda: roles.items() <= lab.pair.roles().items(), PATIENCE, f"the roles {roles}")


def problems(firewall):
    return "\n".join(problem["message"] for problem in firewall.status()["problems"])


def await_problem(firewall, text):
    wait_until(lambda: text in problems(firewall), PATIENCE, f'the problem "{text}"')


def commit(firewall, text):
    return firewall.call("commit", path=str(firewall.settings.policy_file), text=text)


def running(firewall, program):
    """The ids of the controller's processes of that name, parents first."""
    found = []
    for pid in descendants(firewall.controller.pid):
        with suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().strip() == program:
                found.append(pid)
    return found


@contextmanager
def steady_roles(lab):
    """Fails if either member changes its role in the block, however briefly."""

    def changes():
        return {name: lab.pair.state(name)["since"] for name in lab.pair.members}

    before = changes()
    yield
    assert changes() == before, [lab.pair.state(name) for name in before]


@contextmanager
def cut(lab, *whats):
    with ExitStack() as mending:
        for what in whats:
            lab.pair.cut(what)
            mending.callback(lab.pair.mend, what)
        yield


@contextmanager
def killed(lab, name, **how):
    lab.pair.kill(name, **how)
    try:
        yield
    finally:
        lab.pair.start(name)


class Call:
    """A TCP connection between two hosts."""

    def __init__(self, lab, address, port=5201, near="lan", far="wan"):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with lab.hosts[far].namespace.entered():
            listener = socket.create_server((address, port), family=family)
        with listener, lab.hosts[near].namespace.entered():
            listener.settimeout(PATIENCE)
            self.client = socket.create_connection((address, port), PATIENCE)
            self.server, (self.seen_from, *_) = listener.accept()
        self.server.settimeout(PATIENCE)
        self._port, self._address = self.client.getsockname()[1], address

    def __enter__(self):
        self.talk()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.server.close()

    def talk(self):
        """The server speaks first, so a firewall without the session cannot take it for new."""
        for sender, receiver in ((self.server, self.client), (self.client, self.server)):
            words = os.urandom(20).hex().encode()
            sender.sendall(words)
            assert receiver.recv(100) == words

    def session(self, firewall):
        listed = firewall.call("sessions", where={"destination": self._address})
        return next((each for each in listed if each["source_port"] == self._port), {})

    def await_copy(self, firewall):
        wait_until(lambda: self.session(firewall).get("state") == "established", PATIENCE, "a copy")
