"""A switch process of either kind in a namespace of its own, with a plain P4Runtime client."""

import queue
import select
import socket
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress

import grpc
from finsy.proto import U128, p4r, p4r_grpc, rpc_status
from ptf import afpacket

from fanwall_lab.firewall import switch_interface
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.rig import bare_end
from fanwall_lab.switches import CPU_PORT, DEVICE_ID, Switch

MTU = 9000
PATIENCE = 60
PRIMARY = 10
SetConfig = p4r.SetForwardingPipelineConfigRequest


class Stream:
    def __init__(self, stub):
        self._requests = queue.SimpleQueue()
        self._answers = queue.SimpleQueue()
        self._call = stub.StreamChannel(iter(self._requests.get, None))
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        try:
            for answer in self._call:
                self._answers.put(answer)
        except grpc.RpcError as error:
            self._answers.put(error.code())

    def send(self, **message):
        self._requests.put(p4r.StreamMessageRequest(**message))

    def next(self, timeout=PATIENCE):
        """A message, or the code that ended the stream."""
        return self._answers.get(timeout=timeout)

    def bid(self, election_id):
        self.send(arbitration={"device_id": DEVICE_ID, "election_id": U128.encode(election_id)})
        return self.next()

    def close(self):
        self._requests.put(None)


class LiveSwitch:
    def __init__(self, process, stub, cables):
        self.process = process
        self.stub = stub
        self.cables = cables
        self.stream = Stream(stub)
        self.stream.bid(PRIMARY)
        self.sender = {"device_id": DEVICE_ID, "election_id": U128.encode(PRIMARY)}

    def push(self, program, action=SetConfig.VERIFY_AND_COMMIT):
        config = p4r.ForwardingPipelineConfig(
            p4info=program.p4info,
            p4_device_config=program.device_config,
            cookie={"cookie": program.cookie},
        )
        self.stub.SetForwardingPipelineConfig(
            SetConfig(action=action, config=config, **self.sender)
        )

    def try_write(self, updates, **request):
        """The status code of each update."""
        try:
            self.stub.Write(p4r.WriteRequest(updates=updates, **(self.sender | request)))
        except grpc.RpcError as error:
            encoded = dict(error.trailing_metadata()).get("grpc-status-details-bin", b"")
            details = rpc_status.Status.FromString(encoded).details
            if not details:
                raise
            return [p4r.Error.FromString(detail.value).canonical_code for detail in details]
        return [0] * len(updates)

    def write(self, updates):
        assert not any(self.try_write(updates))

    def read(self, entity):
        answers = self.stub.Read(p4r.ReadRequest(device_id=DEVICE_ID, entities=[entity]))
        return [found for answer in answers for found in answer.entities]

    def send(self, port, frame):
        if port == CPU_PORT:
            self.stream.send(packet={"payload": frame})
        else:
            self.cables[port].send(frame)

    def receive(self, port, timeout=PATIENCE):
        """The next frame to leave by a port, or None."""
        if port == CPU_PORT:
            with suppress(queue.Empty):
                return self.stream.next(timeout).packet.payload
        elif select.select([self.cables[port]], [], [], timeout)[0]:
            return afpacket.recv(self.cables[port], 2 * MTU)
        return None


def _pump(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def _tunnel(stack, switch):
    """gRPC connects from threads of its own, which are outside the switch's namespace."""
    path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/grpc"
    listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
    with switch.namespace.entered():
        inner = stack.enter_context(socket.create_connection(("127.0.0.1", switch.grpc_port)))
    inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def relay():
        with listener.accept()[0] as outer:
            threading.Thread(target=_pump, args=(inner, outer), daemon=True).start()
            _pump(outer, inner)

    threading.Thread(target=relay, daemon=True).start()
    return f"unix:{path}"


@contextmanager
def live_switch(kind, ports, log, options=(), mtu=MTU):
    with ExitStack() as stack:
        namespace = stack.enter_context(Namespace.create())
        cables = {}
        for port in ports:
            add_veth(namespace, switch_interface(port), namespace, bare_end(port), mtu)
            cables[port] = stack.enter_context(namespace.packet_socket(bare_end(port)))
            afpacket.enable_auxdata(cables[port])
        interfaces = {port: switch_interface(port) for port in ports}
        process = stack.enter_context(Switch(kind, namespace, interfaces, log, options=options))
        process.wait_listening()
        limits = [("grpc.max_receive_message_length", -1), ("grpc.max_metadata_size", 1 << 22)]
        channel = stack.enter_context(grpc.insecure_channel(_tunnel(stack, process), limits))
        switch = LiveSwitch(process, p4r_grpc.P4RuntimeStub(channel), cables)
        stack.callback(switch.stream.close)
        yield switch
