"""The client of a running controller's control socket: one line of JSON each way."""

import json
from pathlib import Path
from socket import AF_UNIX
from socket import socket as Socket
from typing import Any

from fanwall.errors import FanwallError
from fanwall.paths import control_socket, short_address


def call(operation: str, /, socket: Path | None = None, **arguments: object) -> Any:
    path = socket or control_socket()
    request = json.dumps({"operation": operation, "arguments": arguments}).encode()
    try:
        with Socket(AF_UNIX) as connection:
            with short_address(path) as address:
                connection.connect(address)
            connection.sendall(request + b"\n")
            line = connection.makefile("rb").readline()
    except (FileNotFoundError, ConnectionRefusedError):
        raise FanwallError(
            f"no firewall is running at {path}; start one with `fanwall run` or `fanwall lab up`"
        ) from None
    except PermissionError:
        raise FanwallError(f"you may not use {path}; run as root, or join its group") from None
    except OSError as error:
        raise FanwallError(f"cannot talk to the controller at {path}: {error}") from None
    if not line.endswith(b"\n"):
        raise FanwallError("the controller stopped before it answered; see its log")
    answer = json.loads(line)
    if "error" in answer:
        raise FanwallError(answer["error"])
    return answer["result"]
