"""The check that other tests rely on can fail."""

import pytest
from scapy.layers.inet import IP, TCP, Ether
from scapy.utils import wrpcap

from fanwall_lab.arrivals import Order


@pytest.mark.parametrize(
    ("ids", "out_of_order", "missing"),
    [
        ([7, 8, 9], 0, 0),
        ([65534, 65535, 0, 1], 0, 0),
        ([7, 9, 10], 0, 1),
        ([7, 9, 8, 10], 1, 1),
        ([7, 8, 8, 9], 1, 0),
    ],
)
def test_overtaking_and_repeats_count_but_loss_does_not(tmp_path, ids, out_of_order, missing):
    link = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
    wrpcap(str(tmp_path / "in.pcap"), [link / IP(id=number) / TCP() for number in ids])
    order = Order()
    order.read((tmp_path / "in.pcap").read_bytes())
    assert order == Order(len(ids), out_of_order, missing)
