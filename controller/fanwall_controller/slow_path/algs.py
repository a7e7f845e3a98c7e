"""The application-level gateways for FTP and TFTP, whose control packets all pass through here.

They work on the inside view of a packet, after inspection. So Suricata sees what the hosts really
sent, and what it drops announces nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from fanwall.flows import UDP
from fanwall.packets.edited_stream import EditedStream
from fanwall.packets.fragments import Datagram
from fanwall.packets.ftp import Announcement, Dialogue
from fanwall.packets.parsing import RST, SYN, Drop, Packet
from fanwall.packets.rewriting import transport_is_intact
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.expectations import Expectations, is_named
from fanwall_controller.sessions.ftp_edits import Edits, FtpEdits, Streams
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import SessionTable

_LOWEST_DATA_PORT = 1024  # so that an announcement exposes no system service
_TFTP_REQUESTS = (b"\0\1", b"\0\2")


@dataclass
class _Ftp:
    streams: Streams
    dialogue: Dialogue = field(default_factory=Dialogue)


class Algs:
    def __init__(self, context: Context, table: SessionTable) -> None:
        self._context = context
        self.expectations = Expectations(context, table)
        self._ftp: dict[Session, _Ftp] = {}
        self._edits = FtpEdits(context.options.ledger)
        self.on_edit: list[Callable[[Session], None]] = []  # before the edited segment leaves
        table.on_end.append(self._forget)

    def _forget(self, session: Session, _: str) -> None:
        if session.is_proxied:
            self._ftp.pop(session, None)
            self._edits.forget(session)

    def _state_of(self, session: Session) -> _Ftp:
        if session not in self._ftp:
            self._ftp[session] = _Ftp(self._edits.load(session))
        return self._ftp[session]

    def edits_of(self, session: Session) -> Edits:
        client, server = self._state_of(session).streams
        return client.saved(), server.saved()

    def take_edits(self, session: Session, edits: Edits) -> None:
        """Takes those that another firewall has made, unless it has missed later ones here."""
        own = self.edits_of(session)
        client, server = (
            max(pair, key=lambda each: each[-1:]) for pair in zip(own, edits, strict=True)
        )
        if (client, server) != own:
            self._ftp[session] = _Ftp(streams := (EditedStream(client), EditedStream(server)))
            self._edits.save(session, streams)

    def skip_ahead(self) -> None:
        """Reads each dialogue on from its next segment, as another firewall has seen the last."""
        for session in self._ftp:
            client, server = map(EditedStream, self.edits_of(session))
            self._ftp[session] = _Ftp((client, server))

    def arriving(self, session: Session, reply: bool, packet: Packet) -> Packet:
        if not packet.is_tcp:
            return packet
        if not transport_is_intact(packet):  # an edit would give it a right checksum
            raise Drop("bad_checksum")
        return self._state_of(session).streams[not reply].answered(packet)

    def leaving(
        self, session: Session, reply: bool, datagram: Datagram, send: Callable[[Datagram], None]
    ) -> None:
        packet, announces = datagram.packet, False
        if packet.is_tcp:
            ftp = self._state_of(session)
            announces = self._read_ftp(session, reply, ftp, packet)
            edited = ftp.streams[reply].sent(packet)
            is_same_length = len(edited.ip) == len(packet.ip)
            datagram = replace(datagram, packet=edited) if is_same_length else Datagram(edited)
        elif packet.flow.protocol == UDP and not reply and packet.data[:2] in _TFTP_REQUESTS:
            announces = self._expect_tftp(session)
        if announces:
            self.expectations.when_written(partial(send, datagram))
        else:
            send(datagram)

    def _expect_tftp(self, session: Session) -> bool:
        """The server answers the client's own port, from a new one."""
        _, inside, leaves = session.client
        if not is_named(session) or inside.source_port < _LOWEST_DATA_PORT:
            return False
        self.expectations.add(session, True, inside.source_port, leaves.source_port)
        return True

    def _read_ftp(self, session: Session, reply: bool, ftp: _Ftp, segment: Packet) -> bool:
        stream = ftp.streams[reply]
        start, data = stream.start_of(segment), segment.data
        if stream.next is None and (data or segment.tcp_flags & SYN):
            stream.begin(start)
        if stream.next is None or not data or segment.tcp_flags & RST:
            return False
        if start > stream.next:  # what is missing may yet move these bytes
            raise Drop("ftp_out_of_order")
        first, announces = stream.next, False
        new = data[first - start :]
        stream.next += len(new)
        for found in ftp.dialogue.read(reply, new):
            try:
                if is_named(session):
                    self._expect_ftp(session, reply, found, partial(self._edit, session, first))
                    announces = True
            except Drop as refusal:  # the line goes on as it is, and opens nothing
                self._context.events[str(refusal)] += 1
        return announces

    def _expect_ftp(
        self,
        session: Session,
        reply: bool,
        found: Announcement,
        edit: Callable[[bool, Announcement, bytes], None],
    ) -> None:
        _, inside, leaves = session.views(reply)
        # A server behind another NAT may name any address. Its client is expected at the server.
        is_foreign = not reply and (found.version, found.address) != (inside.version, inside.source)
        if is_foreign or found.port < _LOWEST_DATA_PORT:
            raise Drop("ftp_refused")
        if inside.source == leaves.source:
            self.expectations.add(session, not reply, found.port, found.port)
            return
        keeps_text = reply and found.address in (None, leaves.source)
        if found.start < 0 and not keeps_text:
            raise Drop("ftp_refused")
        # A client shares its outside address with others, and must not choose the port there.
        port = self.expectations.add(session, not reply, found.port, found.port if reply else None)
        if not keeps_text:
            edit(reply, found, found.spelling(leaves.source, port))

    def _edit(
        self, session: Session, first: int, reply: bool, found: Announcement, text: bytes
    ) -> None:
        streams = self._ftp[session].streams
        streams[reply].edit(first + found.start, first + found.end, text)
        self._edits.save(session, streams)
        for listener in self.on_edit:
            listener(session)
