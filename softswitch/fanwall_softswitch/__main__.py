"""Runs the embedded switch. It starts with no program, and waits for a controller to push one."""

import argparse
import asyncio
import ipaddress
import json
import logging
import re
import signal
import sys
from contextlib import suppress

from fanwall.errors import FanwallError
from fanwall.rpc.connection import UNIX
from fanwall.rpc.server import serving

from .gnmi import Gnmi
from .imitation import SERVERS, Plain, StratumSubset
from .library import PORT_COUNT
from .ports import Ports
from .server import Service

DROP_PORT = PORT_COUNT - 1
MAX_RING_SLOTS = 1 << 18


def number_between(text: str, low: int, high: int) -> int:
    if not text.isdecimal() or not low <= int(text) <= high:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low} to {high}")
    return int(text)


def port_number(text: str) -> int:
    return number_between(text, 0, DROP_PORT - 1)


def interface(text: str) -> tuple[int, str]:
    port, _, name = text.partition("@")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not PORT@INTERFACE")
    return port_number(port), name


def loopback_address(text: str) -> tuple[str, int]:
    if text.startswith(UNIX):
        return text, 0
    host, _, port = text.rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host.strip("[]")
    if not ipaddress.ip_address(host).is_loopback:
        raise argparse.ArgumentTypeError(f"{host} is not loopback, and P4Runtime has no password")
    return host, number_between(port, 1, 65535)


def mac_address(text: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{2}(:[0-9a-fA-F]{2}){5}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a MAC address")
    return bytes.fromhex(text.replace(":", ""))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m fanwall_softswitch", description=__doc__)
    add = parser.add_argument
    add("-i", dest="interfaces", type=interface, action="append", default=[], metavar="N@IFACE")
    add("--grpc", type=loopback_address, default="127.0.0.1:9559", metavar="HOST:PORT")
    add("--cpu-port", type=port_number, default=DROP_PORT - 1)
    add("--device-id", type=lambda text: number_between(text, 0, 2**64 - 1), default=1)
    add(
        "--ring-slots",
        type=lambda text: number_between(text, 1, MAX_RING_SLOTS),
        default=4096,
        help="frames that can wait at each interface",
    )
    add("--arrival-order", action="store_true", help="keep frames in order across interfaces")
    add("--ignore-packet-outs-from", type=mac_address, metavar="MAC", help="for fanwall replay")
    add("--xdp", action="store_true", help="send faster on veths, unseen by tcpdump on this end")
    add("--stratum-subset", action="store_true", help="refuse the P4Runtime that Stratum lacks")
    add("--behave-as", choices=SERVERS, help="behave as this server on a Tofino does")
    arguments = parser.parse_args()
    given = [arguments.cpu_port, *(part for pair in arguments.interfaces for part in pair)]
    if repeated := [part for part in given if given.count(part) > 1]:
        parser.error(f"port or interface {repeated[0]} is given twice")
    return arguments


async def serve(ports: Ports, arguments: argparse.Namespace) -> None:
    def report() -> None:
        stats = ports.stats()
        stats[arguments.cpu_port]["unsent"] += service.cpu_port.undelivered
        print(json.dumps({"ports": stats, "counter_syncs": imitation.counter_syncs}), flush=True)

    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    loop.add_signal_handler(signal.SIGUSR1, report)
    imitation = SERVERS.get(
        arguments.behave_as, StratumSubset if arguments.stratum_subset else Plain
    )()
    service = Service(ports, arguments.device_id, imitation)
    service.cpu_port.ignored_source = arguments.ignore_packet_outs_from
    handlers = service.handlers() | (Gnmi(ports).handlers() if imitation.has_gnmi else {})
    async with serving(handlers, *arguments.grpc):
        while not stopping.is_set():
            ports.follow_interfaces()
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), 1)
    report()


def main() -> None:
    arguments = parse_arguments()
    logging.basicConfig(format="%(asctime)s %(message)s")
    try:
        ports = Ports(
            dict(arguments.interfaces),
            arguments.cpu_port,
            arguments.ring_slots,
            arrival_order=arguments.arrival_order,
            xdp=arguments.xdp,
        )
        try:
            asyncio.run(serve(ports, arguments))
        finally:
            ports.close()
    except FanwallError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
