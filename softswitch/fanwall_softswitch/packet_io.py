"""Between frames on the CPU port and P4Runtime's packet-in and packet-out."""

from finsy.proto import p4i, p4r

from .status import invalid
from .table_entries import shortest_bytes
from .translate.layout import Slot


class ControllerHeader:
    """A @controller_header. Where the program has none, it has no fields and no bytes."""

    def __init__(self, p4info: p4i.P4Info, name: str) -> None:
        headers = [h for h in p4info.controller_packet_metadata if h.preamble.name == name]
        fields = headers[0].metadata if headers else ()
        self._size = (sum(field.bitwidth for field in fields) + 7) // 8
        self._slots: dict[int, Slot] = {}
        offset = 8 * self._size
        for field in fields:
            offset -= field.bitwidth
            self._slots[field.id] = Slot(field.id, offset, field.bitwidth)

    def packet_in(self, frame: bytes) -> p4r.StreamMessageResponse | None:
        if len(frame) < self._size:
            return None
        response = p4r.StreamMessageResponse()
        response.packet.payload = frame[self._size :]
        header = int.from_bytes(frame[: self._size])
        for slot in self._slots.values():
            response.packet.metadata.add(
                metadata_id=slot.id, value=shortest_bytes(slot.get(header))
            )
        return response

    def frame(self, packet: p4r.PacketOut) -> bytes:
        header = 0
        for metadata in packet.metadata:
            slot = self._slots.get(metadata.metadata_id)
            value = int.from_bytes(metadata.value)
            if slot is None or value >> slot.width:
                raise invalid(f"metadata {metadata.metadata_id} is unknown, or its value too wide")
            header |= value << slot.offset
        return header.to_bytes(self._size) + packet.payload
