"""A machine in a namespace, whose NICs are veths with every setting at its default."""

import json
import os
import re
import shlex
import signal
import sys
from contextlib import ExitStack, suppress
from difflib import unified_diff
from pathlib import Path

from fanwall import api
from fanwall.errors import FanwallError
from fanwall_box.layout import DEFAULT_SIGNATURES
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.namespaces import Namespace
from fanwall_lab.waiting import wait_until
from tests.support.labs import Terminal
from tests.support.shared import ROOT

UNIT = (ROOT / "deploy/systemd/fanwall-up.service").read_text()
MANAGED_AT = "192.0.2.10"


def unit_values(key):
    return re.findall(rf"^{key}=(.*)", UNIT, re.MULTILINE)


def ip(namespace, commands):
    namespace.run("ip", "-batch", "-", stdin=commands.replace(";", "\n") + "\n")


class Machine(ExitStack):
    """It is managed through eth0. `far[N]` is the host at the other end of ethN."""

    def __init__(self, directory, nics=3):
        super().__init__()
        self.directory = directory
        self.policy = directory / "etc/policy.yaml"
        self.terminal = Terminal(directory)
        self.env = self.terminal.env | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "POLICY": str(self.policy),
            "OPTIONS": f"--signatures {LAB_RULES}",
        }
        self.up = None
        self.box, *self.far = (self._host() for _ in range(nics + 1))
        for number in range(nics):
            self.plug(number)
        ip(self.box, f"link set eth0 up; address add {MANAGED_AT}/24 dev eth0")
        ip(self.box, "route add default via 192.0.2.1")

    def _host(self):
        namespace = self.enter_context(Namespace.create())
        self.callback(namespace.kill_all)
        namespace.sysctl("ipv6/conf/default/disable_ipv6", 0)
        namespace.sysctl("ipv6/conf/default/accept_dad", 0)
        return namespace

    def plug(self, number):
        ip(self.box, f"link add eth{number} type veth peer name eth0 netns {self.far[number].path}")
        ip(self.far[number], "link set eth0 up")

    def sh(self, script):
        """Runs a script on the machine, with /etc/fanwall and the signatures in the test's own."""
        script = script.replace(str(DEFAULT_SIGNATURES), str(LAB_RULES))
        script = script.replace("/etc/fanwall", str(self.policy.parent))
        variables = [f"{name}={value}" for name, value in self.env.items() - os.environ.items()]
        return self.box.run("env", *variables, "bash", "-e", stdin=script)

    def start(self, options="", env=()):
        """Runs the unit's ExecStart, with no more capabilities than the unit has."""
        (command,) = unit_values("ExecStart")
        kept = " ".join(unit_values("CapabilityBoundingSet")).lower().replace("cap_", "+").split()
        script = f"exec {command.removeprefix('/usr/local/bin/')} {options}"
        limited = ["setpriv", "--no-new-privs", f"--bounding-set=-all,{','.join(kept)}"]
        log = self.directory / f"up-{len(list(self.directory.glob('up-*')))}.log"
        process = self.box.start("up", [*limited, "sh", "-c", script], log, self.env | dict(env))
        self.callback(process.stop)
        return process

    def bring_up(self, options=""):
        self.up = self.start(options)
        self.up.wait_for_output("the firewall is up", 180)

    def refusal(self, options="", env=()):
        process = self.start(options, env)
        assert process.wait(120) == 1, process.output()
        assert "Traceback" not in process.output()
        return process.output()

    def stop(self, number=signal.SIGTERM):
        os.kill(self.up.pid, number)
        assert self.up.wait(60) == (-number if number == signal.SIGKILL else 0), self.up.output()
        assert "Traceback" not in self.up.output()
        assert "cannot put" not in self.up.output()
        wait_until(lambda: not self.terminal.processes(), 20, "every part to end")

    def systemctl(self, words):
        match shlex.split(words):
            case ["enable", "--now", "fanwall-up"]:
                return self.bring_up()
            case ["reload", "fanwall-up"]:
                lines = "\n".join(unit_values("ExecReload")).replace("/usr/local/bin/", "")
                return self.sh(f"MAINPID={self.up.pid}\n{lines.replace('/bin/kill', 'kill')}")
        raise AssertionError(f"the tests cannot stand in for systemctl {words}")

    def status(self):
        try:
            return api.call("status", socket=self.terminal.run_dir / "control.sock")
        except FanwallError:
            return {"ready": False}

    def wait_working(self):
        def works():
            status = self.status()
            return status["ready"] and all(each["live"] for each in status["servers"].values())

        wait_until(works, 120, "the controller and the servers")

    def pid(self, part):
        return json.loads((self.terminal.run_dir / "parts.json").read_text())[part]["pid"]

    def server_state(self, name="ids1"):
        path = self.terminal.run_dir / "state/servers" / name / "serve.json"
        return json.loads(path.read_text())

    def settings(self):
        """All that the kernel says of the machine's network, less what changes by itself."""
        script = """
            ip -details address; ip route show table all; ip -6 route show table all
            ip neighbour show nud permanent; tc qdisc
            for nic in /proc/sys/net/ipv4/conf/eth*; do
                nic=${nic##*/}
                ethtool -k $nic; tc filter show dev $nic ingress; tc filter show dev $nic egress
            done
            grep -rs . /proc/sys/net/ipv[46]/conf || true
        """
        # A link gets its default qdisc when it first comes up, and keeps it.
        changing = r"\d+sec|qdisc noqueue 0:.*\n|qdisc no(op|queue)"
        return sorted(re.sub(changing, "", self.sh(script)).splitlines())

    def assert_settings_are(self, before):
        """A link's state and its link-local address follow a change by a moment."""
        with suppress(FanwallError):
            wait_until(lambda: self.settings() == before, 10)
        changes = [line for line in unified_diff(before, self.settings(), n=0) if line[0] != "@"]
        assert not changes, "\n".join(changes)
