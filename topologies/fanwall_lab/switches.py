"""Starting a P4 switch, embedded or BMv2, with no program in it."""

import shutil
import socket
import sys
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_lab.namespaces import Namespace
from fanwall_lab.processes import Command, Process
from fanwall_lab.waiting import wait_until

CPU_PORT = 510
DEVICE_ID = 1
BMV2_PROGRAM = "simple_switch_grpc"

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 120


class SwitchKind(StrEnum):
    EMBEDDED = "embedded"
    BMV2 = "bmv2"


def has_bmv2() -> bool:
    return shutil.which(BMV2_PROGRAM) is not None


def choose_switch(wanted: str | None = None) -> SwitchKind:
    """The switch that was asked for; otherwise BMv2 wherever it is on PATH."""
    if not wanted:
        return SwitchKind.BMV2 if has_bmv2() else SwitchKind.EMBEDDED
    if wanted not in list(SwitchKind):
        raise FanwallError(f'unknown switch "{wanted}"; use {" or ".join(SwitchKind)}')
    if wanted == SwitchKind.BMV2 and not has_bmv2():
        raise FanwallError(f"BMv2 was asked for, but {BMV2_PROGRAM} is not on PATH")
    return SwitchKind(wanted)


def free_address(port: int = 0) -> tuple[str, int]:
    """A loopback address for P4Runtime, in this thread's namespace. Port 0 asks for any."""
    with socket.create_server((_LOOPBACK, port)) as free:
        return _LOOPBACK, free.getsockname()[1]


def switch_command(
    kind: SwitchKind, address: str, ports: Mapping[int, str], options: Command = ()
) -> Command:
    common: Command = [
        *("--device-id", DEVICE_ID),
        *(word for port, name in ports.items() for word in ("-i", f"{port}@{name}")),
        *options,
    ]
    if kind is SwitchKind.BMV2:
        target: Command = ["--grpc-server-addr", address, "--cpu-port", CPU_PORT]
        return [BMV2_PROGRAM, "--no-p4", "--log-level", "warn", *common, "--", *target]
    return [
        *(sys.executable, "-m", "fanwall_softswitch"),
        *("--grpc", address, "--cpu-port", CPU_PORT),
        *common,
    ]


class Switch(Process):
    """A switch whose `ports` are interfaces of `namespace`, with P4Runtime on its loopback."""

    def __init__(
        self,
        kind: SwitchKind,
        namespace: Namespace,
        ports: Mapping[int, str],
        log: Path,
        grpc_port: int = 0,
        options: Command = (),
    ) -> None:
        self.kind = kind
        self.namespace = namespace
        with namespace.entered():
            host, self.grpc_port = free_address(grpc_port)
            self.address = f"{host}:{self.grpc_port}"
            command = switch_command(kind, self.address, ports, options)
            super().__init__(f"the {kind} switch", command, log)

    def wait_listening(self) -> None:
        wait_until(self._listens, _START_SECONDS, f"{self.name} to listen")

    def _listens(self) -> bool:
        self.check()
        with self.namespace.entered(), socket.socket() as probe:
            return probe.connect_ex((_LOOPBACK, self.grpc_port)) == 0
