"""Our gRPC client and server, against each other and against grpcio."""

import asyncio
import random
import subprocess
from contextlib import asynccontextmanager, closing

import grpc
import pytest
from finsy.proto import rpc_code

from fanwall.rpc import client
from fanwall.rpc.client import connect, receive
from fanwall.rpc.connection import RpcError
from fanwall.rpc.server import serving
from fanwall_controller.p4runtime.endpoint import make_endpoint
from fanwall_lab.namespaces import Namespace

PATIENCE = 60
LIMITS = [("grpc.max_receive_message_length", -1), ("grpc.max_metadata_size", 1 << 22)]
CAUSE = "100% wrong:\nnaïve"
STATUS = random.Random(0).randbytes(100_001)
# Small ones share frames, and the last is larger than any window.
MESSAGES = [b"", *(bytes([n % 256]) * n for n in range(2000)), bytes(range(256)) * 40_000]


@asynccontextmanager
async def our_server():
    async def echo(call):
        while messages := await call.receive():
            for message in messages:
                call.send(message)
            await call.drain()

    async def fail(call):
        raise RpcError(rpc_code.NOT_FOUND, CAUSE, STATUS)

    async def stall(call):
        await asyncio.Event().wait()

    handlers = {"/t/Echo": echo, "/t/Fail": fail, "/t/Stall": stall}
    async with serving(handlers, "127.0.0.1", 0) as port:
        yield f"127.0.0.1:{port}"


@asynccontextmanager
async def grpcio_server(credentials=None):
    async def echo(requests, context):
        async for request in requests:
            yield request

    async def fail(requests, context):
        await context.abort(
            grpc.StatusCode.NOT_FOUND, CAUSE, (("grpc-status-details-bin", STATUS),)
        )

    async def stall(requests, context):
        await asyncio.Event().wait()

    methods = {"Echo": echo, "Fail": fail, "Stall": stall}
    handlers = {name: grpc.stream_stream_rpc_method_handler(each) for name, each in methods.items()}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("t", handlers)], options=LIMITS
    )
    if credentials:
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


@pytest.fixture(params=[our_server, grpcio_server])
def with_channel(request):
    async def run(story):
        async with asyncio.timeout(PATIENCE), request.param() as address:
            with closing(await connect(address)) as channel:
                await story(channel)

    return lambda story: asyncio.run(run(story))


async def failure_of(awaitable):
    with pytest.raises(RpcError) as raised:
        await awaitable
    return raised.value


def test_stream_carries_messages_of_any_size_in_order(with_channel):
    async def story(channel):
        call = channel.open("/t/Echo")
        for message in MESSAGES:
            call.send(message)
        call.finish()
        echoed = []
        while answers := await receive(call):
            echoed += answers
        assert echoed == MESSAGES

    with_channel(story)


def test_many_calls_at_once_each_get_their_answer(with_channel):
    async def story(channel):
        requests = [b"%d" % n for n in range(1200)]
        calls = (channel.call("/t/Echo", request, PATIENCE) for request in requests)
        assert await asyncio.gather(*calls) == requests
        assert not channel.calls

    with_channel(story)


def test_failed_calls_say_why_and_leave_the_connection_usable(with_channel):
    async def story(channel):
        failure = await failure_of(channel.call("/t/Fail", MESSAGES[-1], PATIENCE))
        assert (failure.code, str(failure), failure.status) == (rpc_code.NOT_FOUND, CAUSE, STATUS)
        missing = await failure_of(channel.call("/t/Missing", b"", PATIENCE))
        assert missing.code == rpc_code.UNIMPLEMENTED
        late = await failure_of(channel.call("/t/Stall", b"", 0.05))
        assert late.code == rpc_code.DEADLINE_EXCEEDED
        assert await channel.call("/t/Echo", b"still", PATIENCE) == b"still"

    with_channel(story)


def test_reader_that_stalls_holds_back_its_sender_only(with_channel):
    async def story(channel):
        call = channel.open("/t/Stall")
        for _ in range(4):
            call.send(MESSAGES[-1])
        assert await channel.call("/t/Echo", b"beside", PATIENCE) == b"beside"
        assert call.backlog > len(MESSAGES[-1])

    with_channel(story)


@pytest.mark.parametrize("server", [our_server, grpcio_server])
def test_losing_the_server_fails_open_and_later_calls(server):
    async def story():
        async with server() as address:
            channel = await connect(address)
            call = channel.open("/t/Stall")
            await channel.call("/t/Echo", b"", PATIENCE)
        lost = await failure_of(receive(call, PATIENCE))
        assert lost.code in (rpc_code.UNAVAILABLE, rpc_code.CANCELLED)
        later = await failure_of(channel.call("/t/Echo", b"", PATIENCE))
        assert later.code in (rpc_code.UNAVAILABLE, rpc_code.CANCELLED)

    asyncio.run(story())


def test_grpcio_client_understands_our_server_even_after_garbage():
    async def story():
        async with our_server() as address, grpc.aio.insecure_channel(address, LIMITS) as channel:
            reader, writer = await asyncio.open_connection(*address.split(":"))
            writer.write(b"GET / HTTP/1.1\r\n\r\n" * 9)
            await asyncio.wait_for(reader.read(), PATIENCE)
            writer.close()

            echo = channel.stream_stream("/t/Echo")(iter(MESSAGES), timeout=PATIENCE)
            assert [answer async for answer in echo] == MESSAGES
            failing = channel.unary_unary("/t/Fail")(b"")
            assert (await failing.code(), await failing.details()) == (
                grpc.StatusCode.NOT_FOUND,
                CAUSE,
            )
            assert (await failing.trailing_metadata())["grpc-status-details-bin"] == STATUS

    asyncio.run(story())


def self_signed(directory, name):
    certificate, key = directory / f"{name}.pem", directory / f"{name}.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *subject, *files], check=True, capture_output=True)
    return certificate, key


def test_mutual_tls_needs_both_ends_to_be_known(tmp_path):
    switch, controller, stranger = (self_signed(tmp_path, name) for name in "abc")
    credentials = grpc.ssl_server_credentials(
        [(switch[1].read_bytes(), switch[0].read_bytes())], controller[0].read_bytes(), True
    )

    async def echo(address, authority, identity):
        endpoint = make_endpoint(address, 1, (authority, *identity), clear_text=False)
        with closing(await connect(address, endpoint.credentials)) as channel:
            return await channel.call("/t/Echo", b"secret", PATIENCE)

    async def story():
        async with grpcio_server(credentials) as address:
            assert await echo(address, switch[0], controller) == b"secret"
            assert "certificate" in str(await failure_of(echo(address, stranger[0], controller)))
            assert (
                await failure_of(echo(address, switch[0], stranger))
            ).code == rpc_code.UNAVAILABLE

    asyncio.run(story())


@pytest.mark.parametrize("is_sending", [False, True])
def test_a_server_that_vanishes_without_a_word_is_noticed(monkeypatch, is_sending):
    """As when a switch loses power. A standby sends nothing, and would wait for ever."""
    monkeypatch.setattr(client, "SILENT_SECONDS", 2, raising=False)

    async def lose_power(namespace):
        async with our_server() as address:
            with closing(await connect(address)) as channel:
                call = channel.open("/t/Echo")
                call.send(b"there?")
                assert await receive(call, PATIENCE) == [b"there?"]
                await asyncio.sleep(0.3)  # for the last acknowledgements
                namespace.run("ip", "link", "set", "lo", "down")
                if is_sending:
                    call.send(b"there?")
                with pytest.raises(RpcError) as failure:
                    await receive(call, 20)
                assert failure.value.code == rpc_code.UNAVAILABLE

    with Namespace.create() as namespace, namespace.entered():
        asyncio.run(lose_power(namespace))


def test_both_clients_reach_our_server_by_a_unix_socket_that_others_cannot_use(tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "s"

    async def echo(call):
        call.send(*await call.receive())

    async def talk():
        async with serving({"/t/Echo": echo}, f"unix:{path}", 0):
            with closing(await connect(f"unix:{path}")) as ours:
                assert await ours.call("/t/Echo", b"hello", PATIENCE) == b"hello"
            async with grpc.aio.insecure_channel(f"unix:{path}") as theirs:
                assert await theirs.unary_unary("/t/Echo")(b"hello", timeout=PATIENCE) == b"hello"

    for _ in range(2):  # the second server finds the socket of the first
        asyncio.run(talk())
    assert path.stat().st_mode & 0o777 == 0o660
