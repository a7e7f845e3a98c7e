"""The peer of a pair: two Linux routers with nftables, keepalived and conntrackd."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from fanwall_bench.peers import NAT_RULESET
from fanwall_bench.testbed import SERVER, Testbed
from fanwall_lab.firewall import switch_interface
from fanwall_lab.network import Network
from fanwall_lab.nodes import set_silent
from fanwall_lab.processes import Process, require, stop_all
from fanwall_lab.topology import PAIR_INTERFACE
from fanwall_lab.waiting import wait_until

ADVERT_SECONDS = 0.1

_FIRST_SPARE_HOST = 251  # each router needs an address of its own on every network

_INSTANCE = """
vrrp_instance {name} {{
    interface {device}
    state BACKUP
    nopreempt
    virtual_router_id {port}
    advert_int {advert}
    virtual_ipaddress {{
        {address}
    }}
}}
"""
_KEEPALIVED = """
global_defs {{
    vrrp_version 3
}}
vrrp_sync_group all {{
    group {{
        {names}
    }}
}}
"""
# With no external cache, the standby's kernel has each session before it takes over.
_CONNTRACKD = """
Sync {{
    Mode FTFW {{
        DisableExternalCache On
        StartupResync On
    }}
    UDP {{
        IPv4_address {own}
        IPv4_Destination_Address {peer}
        Port 3780
        Interface {interface}
        SndSocketBuffer 16777216
        RcvSocketBuffer 16777216
    }}
}}
General {{
    Systemd off
    HashSize 32768
    HashLimit 1048576
    LockFile {directory}/conntrackd.lock
    UNIX {{
        Path {directory}/conntrackd.sock
    }}
    NetlinkBufferSize 16777216
    NetlinkBufferSizeMaxGrowth 67108864
    Filter From Kernelspace {{
        Address Ignore {{
            IPv4_address {own}
            IPv4_address {peer}
        }}
    }}
}}
"""


class LinuxPair:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._interfaces = list(network.settings.policy.interfaces.values())
        self._nodes = [network.net[each.node] for each in network.topo.machines.values()]
        self._daemons: list[list[Process]] = []

    def start(self) -> None:
        """The first router becomes the active one."""
        shared = self.network.settings.policy.interfaces[SERVER].addresses[0]
        for index, node in enumerate(self._nodes):
            for own in self._interfaces:
                network = own.addresses[0].network
                spare = f"{network[_FIRST_SPARE_HOST + index]}/{network.prefixlen}"
                node.run("ip", "address", "add", spare, "dev", switch_interface(own.port))
            rules = NAT_RULESET.replace("masquerade", f"snat to {shared.ip}")
            rules = rules.replace("policy drop;", "policy drop; ct state invalid drop;")
            node.run("nft", "-f", "-", stdin=rules)
            node.namespace.sysctl("ipv4/ip_forward", 1)
            # The standby never saw the window scale, so it could not check sequence numbers.
            node.namespace.sysctl("netfilter/nf_conntrack_tcp_be_liberal", 1)
            self._daemons.append([self._start_conntrackd(index), self._start_keepalived(index)])
            self._daemons[-1][-1].wait_for_output("Entering BACKUP" if index else "to MASTER state")

    def _start_conntrackd(self, index: int) -> Process:
        node, addresses = self._nodes[index], list(self.network.settings.members.values())
        node.logs.mkdir(parents=True, exist_ok=True)
        text = _CONNTRACKD.format(
            own=addresses[index],
            peer=addresses[1 - index],
            interface=PAIR_INTERFACE,
            directory=node.logs,
        )
        (file := node.logs / "conntrackd.conf").write_text(text)
        daemon: Process = node.spawn("conntrackd", ["conntrackd", "-C", file])
        wait_until(lambda: daemon.exit_code is not None or (node.logs / "conntrackd.sock").exists())
        daemon.check()
        return daemon

    def _start_keepalived(self, index: int) -> Process:
        node = self._nodes[index]
        text = _KEEPALIVED.format(names="\n".join(own.name for own in self._interfaces))
        for own in self._interfaces:
            text += _INSTANCE.format(
                name=own.name,
                device=switch_interface(own.port),
                port=own.port,
                advert=ADVERT_SECONDS,
                address=own.addresses[0],
            )
        (file := node.logs / "keepalived.conf").write_text(text)
        command = ["keepalived", "--vrrp", "--dont-fork", "--log-console", "--no-syslog"]
        command += [f"--use-file={file}", f"--pid={node.logs}/keepalived.pid"]
        daemon: Process = node.spawn("keepalived", [*command, f"--vrrp_pid={node.logs}/vrrp.pid"])
        return daemon

    def stop_machine(self) -> None:
        """Killing the processes would not do, since the kernel would forward on."""
        for daemon in self._daemons[0]:
            daemon.signal_all(signal.SIGSTOP)
        for own in self._interfaces:
            set_silent(self._nodes[0].pid, True, switch_interface(own.port))

    def hand_over(self) -> None:
        """keepalived resigns as it ends."""
        self._daemons[0][-1].stop()

    def stop(self) -> None:
        stop_all([daemon for daemons in self._daemons for daemon in daemons])


@contextmanager
def linux_pair(testbed: Testbed) -> Iterator[LinuxPair]:
    require("nft", "keepalived", "conntrackd")
    with replace(testbed, pair=True).network() as network, ExitStack() as stack:
        pair = LinuxPair(network)
        stack.callback(pair.stop)
        pair.start()
        yield pair
