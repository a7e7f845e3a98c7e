"""The lab daemon, which `fanwall lab up` leaves running, and how other commands find it."""

import fcntl
import json
import os
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

from fanwall import api
from fanwall.errors import FanwallError
from fanwall.paths import control_socket, run_dir, session_ledger, short_address
from fanwall_lab.caps import remove_group
from fanwall_lab.interrupts import uninterrupted, unwind_on_signals
from fanwall_lab.waiting import wait_until

if TYPE_CHECKING:
    from fanwall_lab.lab import Lab
    from fanwall_lab.topology import LabSettings

_DOWN_SECONDS = 60


@dataclass(frozen=True)
class State:
    """What other commands need to know of a running lab."""

    hosts: dict[str, int]  # by name: the process id of the host's Mininet shell
    boxes: dict[str, int]  # the same for the firewall, the servers and the cables
    links: list[list[str]]  # node, interface, node, interface
    cgroups: list[str]
    p4runtime: str  # the switch's address, in the firewall node's namespace
    firewall: str  # the name of that node
    # By each firewall's node: the variables that aim `fanwall` commands at it.
    environments: dict[str, dict[str, str]] = field(default_factory=dict)

    def pid_of(self, node: str) -> int:
        nodes = self.hosts | self.boxes
        if node not in nodes:
            raise FanwallError(f'the lab has no host "{node}"; use one of {", ".join(nodes)}')
        return nodes[node]


def lab_dir() -> Path:
    return run_dir().absolute() / "lab"


def _lock_file() -> Path:
    """Holds the daemon's process id. The daemon keeps it locked for as long as it runs."""
    return lab_dir() / "daemon.lock"


def _state_file() -> Path:
    return lab_dir() / "state.json"


def _request_socket() -> Path:
    return lab_dir() / "daemon.sock"


def _daemon_pid() -> int | None:
    with suppress(FileNotFoundError), _lock_file().open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(wait_until(lock.read, what="the lab to start"))
    return None


def read_state() -> State:
    if not _daemon_pid():
        raise FanwallError(f"no lab is running in {run_dir()}; start one with `fanwall lab up`")
    try:
        return State(**json.loads(_state_file().read_text()))
    except FileNotFoundError:
        raise FanwallError("the lab is still starting; wait for `fanwall lab up`") from None


def ask(operation: str, **arguments: object) -> None:
    """Has the daemon call one of its Pair's methods. A part ends with whoever started it."""
    read_state()
    api.call(operation, socket=_request_socket(), **arguments)


def up(settings: "LabSettings", logs: Path | None, report: Callable[[list[str]], None]) -> None:
    """Forks the daemon and returns once the lab is ready. An interrupt removes the lab."""
    receiver, sender = Pipe(duplex=False)
    sys.stdout.flush()
    daemon, ready = 0, False
    try:
        with uninterrupted():
            lock = _claim()
            daemon = os.fork()
        if not daemon:
            receiver.close()
            _run_daemon(settings, logs, lock, sender)
        lock.close()
        sender.close()
        while late := receiver.recv():
            if isinstance(late, FanwallError):
                raise late
            report(late)
        ready = True
    except EOFError:
        raise FanwallError("the lab was stopped before it was ready") from None
    finally:
        if daemon and not ready:
            with uninterrupted():
                os.kill(daemon, signal.SIGTERM)
                os.waitpid(daemon, 0)
                down()


def down() -> bool:
    """Stops the lab, or removes the files of one that was killed. False if there was none."""
    if not _lock_file().exists():
        return False
    if daemon := _daemon_pid():
        os.kill(daemon, signal.SIGTERM)
        wait_until(lambda: not _daemon_pid(), _DOWN_SECONDS, f"the lab (process {daemon}) to stop")
    _remove_files()
    return True


def _claim() -> TextIO:
    if not _daemon_pid():
        down()
        _refuse_real_firewall()
    try:
        run_dir().mkdir(parents=True, exist_ok=True)
        lab_dir().mkdir()
        lock = _lock_file().open("w")
    except FileExistsError:
        if _daemon_pid():
            raise FanwallError(
                "a lab is already running; stop it with `fanwall lab down`, "
                "or set FANWALL_RUN_DIR to another directory to run a second"
            ) from None
        raise FanwallError(f"{lab_dir()} is in the way; set FANWALL_RUN_DIR elsewhere") from None
    except OSError as error:
        raise FanwallError(f"cannot make {lab_dir()}: {error.strerror}") from error
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def _refuse_real_firewall() -> None:
    try:
        api.call("status")
    except FanwallError:
        return
    raise FanwallError(f"a firewall is running in {run_dir()}; set FANWALL_RUN_DIR elsewhere")


def _remove_files() -> None:
    with suppress(FileNotFoundError):
        groups = [Path(group) for group in json.loads(_state_file().read_text())["cgroups"]]
        for group in groups:
            remove_group(group)
    shutil.rmtree(lab_dir(), ignore_errors=True)
    tidy_run_dir()


def tidy_run_dir() -> None:
    """Removes the controller's files, unless one is still running."""
    lock_file = control_socket().with_suffix(".lock")
    with suppress(FileNotFoundError, BlockingIOError), lock_file.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        control_socket().unlink(missing_ok=True)
        for file in run_dir().glob(f"{session_ledger().name}*"):  # with the notes beside it
            file.unlink(missing_ok=True)
        shutil.rmtree(run_dir() / "keepalived", ignore_errors=True)
        lock_file.unlink()
    with suppress(OSError):  # the directory is not empty
        run_dir().rmdir()


def _run_daemon(
    settings: "LabSettings", logs: Path | None, lock: TextIO, up: Connection
) -> NoReturn:
    """Sends `up` the names of the parts still starting, then an empty list or an error."""
    try:
        # Deferred for start-up time: `lab exec` and `lab down` need neither Mininet nor the policy.
        from fanwall_lab.lab import running_firewall
        from fanwall_lab.network import running_network

        unwind_on_signals()
        print(os.getpid(), file=lock, flush=True)
        _detach()
        with (
            running_network(settings, lab_dir()) as network,
            running_firewall(network, up.send, logs=logs, run_directory=run_dir()) as lab,
        ):
            with short_address(_request_socket()) as address:
                listener = socket.create_server(address, family=socket.AF_UNIX)
            _request_socket().chmod(0o600)
            _write_state(lab)
            up.send([])
            while True:
                with suppress(OSError, ValueError), listener.accept()[0] as client:  # it hung up
                    _answer(lab, client)
    except FanwallError as error:
        up.send(error)
    except OSError as error:
        up.send(FanwallError(f"cannot start the lab: {error}"))
    except Exception:
        up.send(FanwallError(f"the lab failed:\n{traceback.format_exc()}"))
    finally:
        try:
            with uninterrupted():  # `up` sends SIGTERM as soon as it hears of a failure
                _remove_files()
        finally:
            os._exit(0)


def _answer(lab: "Lab", client: socket.socket) -> None:
    with client.makefile("rb") as lines:
        request = json.loads(lines.readline())
    try:
        if not lab.pair:
            raise FanwallError("this lab has one firewall; start one with `fanwall lab up --pair`")
        answer = {"result": getattr(lab.pair, request["operation"])(**request["arguments"])}
    except FanwallError as error:
        answer = {"error": str(error)}
    client.sendall(json.dumps(answer).encode() + b'\n{"end": true}\n')


def _detach() -> None:
    """Leaves the terminal, and closes inherited descriptors so that no caller waits on them."""
    os.setsid()
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        with suppress(OSError):  # the descriptor that listed the directory is already closed
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)
    with Path(os.devnull).open("r+") as nothing:
        for stream in range(3):
            os.dup2(nothing.fileno(), stream)


def _write_state(lab: "Lab") -> None:
    assert lab.firewall.switch
    state = State(
        hosts={node.name: node.pid for node in lab.network.net.hosts},
        boxes={node.name: node.pid for node in lab.network.net.switches},
        links=[
            [word for end in (link.intf1, link.intf2) for word in (end.node.name, end.name)]
            for link in lab.network.net.links
        ],
        cgroups=[str(group) for group in lab.caps.groups.values()],
        p4runtime=lab.firewall.switch.address,
        firewall=lab.network.topo.firewall,
        environments={
            machine.node: lab.firewalls[name].environment
            for name, machine in lab.network.topo.machines.items()
        },
    )
    draft = _state_file().with_suffix(".new")
    draft.write_text(json.dumps(asdict(state)))
    draft.rename(_state_file())
