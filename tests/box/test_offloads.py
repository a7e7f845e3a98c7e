"""The ring completes what a sender left to an offload, exactly as Linux itself would."""

import ctypes
import random
import select
import struct
import subprocess
from pathlib import Path

import pytest
from scapy.layers.inet import IP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt
from scapy.layers.l2 import Dot1Q, Ether

from fanwall import native
from fanwall_lab.namespaces import Namespace, add_veth
from tests.support.seeds import SEED

SOL_PACKET, PACKET_VNET_HDR = 263, 15
ETHERNET = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
V4, V6 = {"src": "10.0.0.1", "dst": "10.0.0.2"}, {"src": "fd00::1", "dst": "fd00::2"}
NETWORKS = {
    "ipv4": IP(**V4, id=0xFFFE, flags="DF"),
    "options": IP(**V4, options=[IPOption_NOP()] * 4),
    "ipv6": IPv6(**V6),
    "extension": IPv6(**V6) / IPv6ExtHdrDestOpt(),
    "vlan": Dot1Q(vlan=30) / IP(**V4),
}
TRANSPORTS = {"tcp": TCP(seq=2**32 - 2000, flags="FPAC", options=[("NOP", None)] * 4), "udp": UDP()}


class Frame(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("length", ctypes.c_uint32))


def offloaded(network, transport, size, segment):
    """A virtio_net_hdr and a frame whose checksum field holds only the pseudo-header's sum."""
    packet = ETHERNET / NETWORKS[network] / TRANSPORTS[transport] / random.randbytes(size)
    frame, is_tcp, is_ipv6 = bytearray(bytes(packet)), transport == "tcp", IPv6 in packet
    length = size + len(TRANSPORTS[transport])
    start, field = len(frame) - length, 16 if is_tcp else 6
    addresses = 2 * 0xFD00 + 3 if is_ipv6 else 2 * 0x0A00 + 3
    struct.pack_into(
        "!H", frame, start + field, (addresses + (6 if is_tcp else 17) + length) % 0xFFFF
    )
    kind = 0 if size <= segment else 5 if not is_tcp else 0x80 | (4 if is_ipv6 else 1)
    return struct.pack("BBHHHH", 1, kind, 0, segment if kind else 0, start, field) + frame


@pytest.fixture(scope="module")
def cables():
    """Sends by a veth with offloads and one without, and gives what two rings then receive."""
    library = ctypes.CDLL(native.build("doctor", native.RING, shared=True))
    with Namespace.create() as namespace:
        ends = []
        for name in ("ours", "linux"):
            add_veth(namespace, name, namespace, f"{name}-far")
            ring, sender = ctypes.c_void_p(), namespace.packet_socket(f"{name}-far")
            sender.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
            with namespace.entered():
                assert library.ring_open(name.encode(), 256, ctypes.byref(ring)) == 0
            ends.append((ring, sender))
        namespace.run("ethtool", "-K", "ours-far", "tx", "on", "tso", "on", "gso", "on")
        assert "tcp6-segmentation: on" in namespace.run("ethtool", "-k", "ours-far")

        def through(ring, sender, message):
            last = bytes(ETHERNET).ljust(60, b"z")
            sender.send(message)
            sender.send(bytes(10) + last)
            received, batch = [], (Frame * 7)()
            while last not in received:
                assert select.select([library.ring_fd(ring)], [], [], 20)[0]
                count = library.ring_receive(ring, batch, ctypes.c_size_t(len(batch)))
                received += [ctypes.string_at(each.data, each.length) for each in batch[:count]]
                library.ring_release(ring)
            return received[:-1]

        yield lambda message: [through(*end, message) for end in ends]
        for ring, sender in ends:
            library.ring_close(ring)
            sender.close()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("network", NETWORKS)
def test_frames_are_those_of_the_kernels_own_segmentation(cables, network, transport):
    for size, segment in ((0, 1400), (333, 1400), (1001, 500), (2800, 1400), (64_001, 1399)):
        message = offloaded(network, transport, size, segment)
        try:
            ours, linux = cables(message)
        except OSError:
            if transport == "tcp":
                raise
            pytest.skip("packet sockets have UDP segmentation from Linux 6.2")
        assert len(linux) == max(-(-size // segment), 1)
        assert ours == linux


def test_no_frame_makes_the_segmenter_overrun(tmp_path):
    sources = [*native.DIRECTORY.glob("offload.*"), Path(__file__).with_name("offload_fuzz.c")]
    flags = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    fuzzer = native.build("fuzz-offload", sources, flags=flags, compiler="clang")
    for network in NETWORKS:
        for transport in TRANSPORTS:
            (tmp_path / f"{network}-{transport}").write_bytes(offloaded(network, transport, 99, 40))
    command = [fuzzer, "-runs=200000", f"-seed={SEED + 1}", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
