"""Reading routes from a real Linux namespace, and admitting them to a table that is too small."""

import asyncio
import random
import socket
from types import SimpleNamespace

import pytest

from fanwall.policy import make_plan, parse_policy
from fanwall.policy.fit import prefix_room
from fanwall.program.pipeline import GENERATED, Pipeline
from fanwall_controller.routing import kernel_routes, netlink
from fanwall_controller.routing.kernel_routes import KernelRoutes
from fanwall_controller.routing.netlink import Way
from fanwall_controller.routing.rib import Rib
from fanwall_lab.namespaces import Namespace
from tests.controller.harness import policy

LINKS = """link add near type veth peer name far
link set near up
link set far up
address add 192.0.2.1/24 dev near
address add 2001:db8::1/64 dev near nodad
"""


@pytest.fixture
def namespace():
    with Namespace.create() as made:
        made.sysctl("ipv6/conf/default/disable_ipv6", 0)
        made.run("ip", "-batch", "-", stdin=LINKS)
        yield made


def opener(namespace):
    def open_socket(family, kind):
        with namespace.entered():
            return socket.socket(family, kind)

    return open_socket


def batch(namespace, lines):
    namespace.run("ip", "-batch", "-", stdin="".join(f"route {line}\n" for line in lines))


def test_the_copy_catches_up_after_overruns_and_after_a_link_takes_its_routes(
    namespace, monkeypatch
):
    monkeypatch.setattr(kernel_routes, "_BUFFER_BYTES", 4096)
    doubts = []
    added = [f"11.{n >> 8}.{n & 255}.0/24 via 192.0.2.2" for n in range(2000)]
    added += [f"2001:db8:{n + 1:x}::/48 via 2001:db8::2" for n in range(2000)]
    odd = {(4, (11 << 16 | n) << 8, 24) for n in range(1, 2000, 2)}
    odd |= {(6, (0x20010DB8 << 16 | n + 1) << 80, 48) for n in range(1, 2000, 2)}

    async def scenario():
        copy = KernelRoutes(opener(namespace), lambda: None, lambda: doubts.append(True))
        reading = asyncio.create_task(copy.keep_reading())

        async def until_it_has(keys):
            async with asyncio.timeout(30):
                while copy.routes.keys() != keys:
                    await asyncio.sleep(0.02)

        batch(namespace, (f"add {route}" for route in added))  # nothing reads meanwhile
        await asyncio.to_thread(batch, namespace, [f"delete {route}" for route in added[::2]])
        await until_it_has(odd)
        namespace.run("ip", "link", "set", "near", "down")
        await until_it_has(set())
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
        copy.close()

    asyncio.run(scenario())
    assert doubts


def test_no_damaged_message_breaks_the_parser(namespace):
    with opener(namespace)(socket.AF_NETLINK, socket.SOCK_RAW) as listener:
        listener.bind((0, netlink.GROUPS))
        batch(
            namespace,
            [
                "add 11.0.0.0/8 nexthop via 192.0.2.2 nexthop via 192.0.2.3",
                "add 12.0.0.0/8 via inet6 2001:db8::2",
                "add unreachable 2001:db8:1::/48 metric 7",
            ],
        )
        samples = {}
        while len(samples) < 3:
            data = listener.recv(1 << 16)
            for kind, _, body in netlink.messages(data):
                if kind == netlink.NEW_ROUTE and (found := netlink.parse_route(body)):
                    samples[data] = found[1]
    shared, by_ipv6, unreachable = samples.values()
    assert [gateway & 255 for _, gateway in shared.hops] == [2, 3]
    assert "needs an IPv4 router" in by_ipv6.obstacle
    assert (unreachable.discards, unreachable.metric) == (True, 7)
    rng, parsed = random.Random(1), 0
    for _ in range(20_000):
        data = bytearray(rng.choice(list(samples)))
        for _ in range(rng.randrange(1, 4)):
            data[rng.randrange(len(data))] = rng.choice((0, 255, rng.randrange(256)))
        for _, _, body in netlink.messages(bytes(data[: rng.choice((None, rng.randrange(99)))])):
            netlink.parse_nexthop_id(body)
            parsed += netlink.parse_route(body) is not None
    assert parsed


def test_a_tofino_takes_the_routes_that_fit_and_the_rest_when_there_is_room():
    chip = Pipeline.from_files(GENERATED / "tofino1/p4info.txtpb", b"")
    loaded = parse_policy(policy())
    any_id = SimpleNamespace(take=lambda _: True, has_room=True)
    room = prefix_room(make_plan(loaded), chip)
    rib = Rib(loaded, room, any_id, lambda _: loaded.interfaces["wan"])
    ways = (Way(20, "bgp", ((2, 0xC0000202),)),)
    keys = [(4, (11 << 16 | n) << 8, 24) for n in range(3000)]
    rib.table.update(rib.admit(dict.fromkeys(keys, ways)))
    taken = len(rib.table.learned)
    assert len(rib.table.choices[4]) == chip.size("routes4")
    (cause,) = rib.causes
    assert f"table routes4 has room for {taken:,} learned routes" in cause
    assert list(rib.refused) == keys[taken:] and rib.worth_retrying() == []

    rib.table.update(rib.admit(dict.fromkeys(keys[:5], ())))
    retried = rib.worth_retrying()
    rib.table.update(rib.admit(dict.fromkeys(retried, ways)))
    assert list(rib.table.learned) == keys[5 : taken + 5]
