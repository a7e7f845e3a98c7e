"""Mutual TLS to the switch: BMv2's own, or a proxy's in front of the embedded switch."""

import asyncio
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest

from fanwall.api import call
from fanwall.errors import FanwallError
from fanwall_lab.firewall import FANWALL
from fanwall_lab.namespaces import Namespace
from fanwall_lab.processes import Process
from fanwall_lab.switches import BMV2_PROGRAM, Switch, SwitchKind
from fanwall_lab.waiting import wait_until
from tests.support.labs import OFFICE

PORT = 9559  # in a namespace of the test's own


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")

    def issue(name, *options):
        command = [
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-nodes", "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"),
        ]
        subprocess.run([*command, *options], cwd=directory, check=True, capture_output=True)

    signed = ("-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE")
    issue("ca")
    issue("stranger")
    issue("switch", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    issue("controller", *signed)
    return directory


def tls_options(keys, authority="ca", name="controller"):
    files = {"ca": f"{authority}.pem", "cert": f"{name}.pem", "key": f"{name}.key"}
    return [word for kind, file in files.items() for word in (f"--tls-{kind}", keys / file)]


@contextmanager
def tls_proxy(namespace, keys, port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_verify_locations(keys / "ca.pem")
    context.load_cert_chain(keys / "switch.pem", keys / "switch.key")
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    stop = threading.Event()

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def serve():
        async with await asyncio.start_server(relay, "127.0.0.1", PORT, ssl=context):
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    with namespace.entered():
        thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.fixture(scope="module")
def guarded(switch_kind, keys):
    """A namespace with a switch that wants mutual TLS."""
    with ExitStack() as stack:
        namespace = stack.enter_context(Namespace.create())
        if switch_kind is SwitchKind.BMV2:
            command = [
                *(BMV2_PROGRAM, "--no-p4", "--device-id", 1, "--", "--cpu-port", 510),
                *("--grpc-server-addr", f"127.0.0.1:{PORT}", "--grpc-server-ssl"),
                *("--grpc-server-with-client-auth", "--grpc-server-cacert", keys / "ca.pem"),
                *("--grpc-server-cert", keys / "switch.pem"),
                *("--grpc-server-key", keys / "switch.key"),
            ]
            stack.enter_context(namespace.start("BMv2", command, keys / "switch.log"))
        else:
            switch = stack.enter_context(Switch(switch_kind, namespace, {}, keys / "switch.log"))
            switch.wait_listening()
            stack.enter_context(tls_proxy(namespace, keys, switch.grpc_port))
        wait_until(lambda: f":{PORT} " in namespace.run("ss", "-ltn"))
        yield namespace


def settled_status(namespace, directory, *options):
    def settled():
        controller.check()
        with suppress(FanwallError):
            status = call("status", socket=directory / "control.sock")
            return (status["ready"] or "cannot reach" in status["state"]) and status
        return None

    command = [*FANWALL, "run", OFFICE, "--p4runtime", f"127.0.0.1:{PORT}", *options]
    with namespace.entered():
        log = directory / "log"
        controller = Process("the controller", command, log, {"FANWALL_RUN_DIR": str(directory)})
    with controller:
        return wait_until(settled, 120)


def test_a_controller_with_a_signed_certificate_programs_the_switch(guarded, keys, tmp_path):
    status = settled_status(guarded, tmp_path, *tls_options(keys))
    assert (status["ready"], status["tls"]) == (True, True)


def test_the_switch_turns_away_a_certificate_from_another_authority(guarded, keys, tmp_path):
    assert not settled_status(guarded, tmp_path, *tls_options(keys, name="stranger"))["ready"]


def test_the_controller_turns_away_a_switch_that_it_cannot_verify(guarded, keys, tmp_path):
    status = settled_status(guarded, tmp_path, *tls_options(keys, authority="stranger"))
    assert "verif" in status["state"].lower()


@pytest.mark.parametrize("command", [("run", OFFICE), ("shell",)], ids=lambda words: words[0])
def test_clear_text_to_another_machine_must_be_asked_for(offline, keys, command):
    # In a namespace with no way out, so that a broken guard reaches nobody.
    with Namespace.create() as namespace, namespace.entered():
        words = (*command, "--p4runtime", "192.0.2.9:9559")
        assert "or ask for --clear-text" in offline.failure(*words)
        assert "needs all of" in offline.failure(*words, *tls_options(keys)[:4])


def test_files_that_are_not_a_certificate_and_its_key_are_named(offline, keys):
    words = ("run", OFFICE, "--p4runtime", f"127.0.0.1:{PORT}", *tls_options(keys))
    with Namespace.create() as namespace, namespace.entered():
        assert "stranger.key" in offline.failure(*words, "--tls-key", keys / "stranger.key")
        assert "office.yaml holds no" in offline.failure(*words, "--tls-ca", OFFICE)
