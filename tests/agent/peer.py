"""The other server of a `Bed`, which a test plays: as a home, or as a helper."""

from collections import defaultdict

from scapy.layers.inet import TCP
from scapy.layers.l2 import Ether

from fanwall import headers
from fanwall.headers import CONSTANTS, ENUMS, HEADERS, MACS, Kind

SERVER, OTHER = 1, 2
STRIPE = 1 << CONSTANTS["STRIPE_BITS"]
VERDICTS = ENUMS["verdict_t"]
RECORDS, RECORD, FORWARD = (HEADERS[f"{name}_h"] for name in ("records", "record", "forward"))


def places(tags):
    return sum(1 << tag % STRIPE for tag in tags)


def tags_at(tag, chosen):
    """The tags at the `chosen` places of `tag`'s stripe."""
    return [tag - tag % STRIPE + place for place in range(STRIPE) if chosen >> place & 1]


def _format(kind):
    return HEADERS.get(f"{Kind(kind).name.lower()}_h")


class Peer:
    """As a helper it obeys every message but those of the kinds in `ignores`. It has no filter,
    and sends records only when the test tells it to."""

    def __init__(self, bed):
        self.bed = bed
        self.ignores = set()
        self._inbox = defaultdict(list)  # by slot and kind
        self._held = {}  # (slot, tag): (shim, frame)
        self._orders = {}  # by slot and first tag
        self._turns = set()  # (slot, tag)

    def got(self, slot, kind):
        """The messages so far. Each is the fields of its shim and its header, and the `rest`."""
        return self._inbox[slot.number, kind]

    def wait(self, slot, kind, count=1):
        self.bed.until(lambda: len(self.got(slot, kind)) >= count)
        return self.got(slot, kind)

    def send(self, slot, kind, tag, **body):
        self._send({"slot": slot.number, "epoch": slot.epoch}, kind, tag, **body)

    def _send(self, about, kind, tag, **body):
        packed = _format(kind).pack(**body) if body else b""
        session = {name: about[name] for name in ("slot", "epoch")}
        self.bed.send(
            headers.message(packed, kind=kind, home=SERVER, helper=OTHER, tag=tag, **session)
        )

    def take(self, shim, body):
        kind, header = shim["kind"], _format(shim["kind"])
        message = shim | (header.unpack(body) | {"rest": body[header.size :]} if header else {})
        self._inbox[shim["slot"], kind].append(message)
        if kind in self.ignores:
            return
        if kind == Kind.ASK:
            self._send(shim, Kind.ANSWER, shim["tag"], sync=message["sync"], workers=1)
        elif kind == Kind.RECALL:
            for tag in tags_at(shim["tag"], message["places"]):
                self._forward(shim, tag, recalled=1)
        elif kind in (Kind.ORDER, Kind.GO):
            run = shim["slot"], shim["tag"]
            if kind == Kind.ORDER:
                self._orders[run] = message
            if kind == Kind.GO or message["go"]:
                self._turns.add(run)
            if run in self._turns and run in self._orders:
                self._obey(self._orders.pop(run))

    def _obey(self, order):
        for tag in tags_at(order["tag"], order["release"]):
            if packet := self._held.pop((order["slot"], tag), None):
                self.bed.release(*packet)
        if order["next_helper"]:
            self._send(order, Kind.GO, order["next_tag"], home=SERVER)
        if order["repeat"] or not order["next_helper"]:
            self._send(order, Kind.DONE, (order["last"] + 1) % 2**32)

    def hold(self, shim, frame):
        self._held[shim["slot"], shim["tag"]] = shim, frame

    def discard(self, slot, tags):
        for tag in tags:
            del self._held[slot.number, tag]

    def forward(self, slot, tag, verdict):
        self._forward({"slot": slot.number, "epoch": slot.epoch}, tag, verdict=VERDICTS[verdict])

    def _forward(self, about, tag, **header):
        if (about["slot"], tag) not in self._held:
            self._send(about, Kind.FORWARD, tag, **header)
            return
        shim, frame = self._held.pop((about["slot"], tag))
        body = CONSTANTS["TYPE_MESSAGE"].to_bytes(2) + FORWARD.pack(**header) + frame[MACS:]
        whole = headers.with_shim(
            frame[:MACS] + body, headers.SHIM.pack(**shim | {"kind": Kind.FORWARD})
        )
        self.bed.send(whole.ljust(60, b"\0"))

    def record(self, talk, tags, **options):
        self.bed.send(self.records_frame(talk, tags, **options))

    def records_frame(self, talk, tags, *, clean=1, digest=None, **shim_fields):
        """RECORDS of TCP packets that it holds, which are in one stripe."""
        body = RECORDS.pack(
            digest=digest or self.bed.heartbeat["digest"], count=len(tags), **described(talk)
        )
        for tag in tags:
            shim, frame = self._held[talk.slot.number, tag]
            body += RECORD.pack(
                place=tag % STRIPE, clean=clean, reply=shim["reply"], **segment_fields(frame)
            )
        shim = shim | {"kind": Kind.RECORDS, "tag": tags[0], "reply": 0} | shim_fields
        del shim["ether_type"]
        return headers.message(body, **shim)

    def records(self, slot):
        """The records that it has had as a home, by tag, apart from reminders."""
        found = {}
        for message in self.got(slot, Kind.RECORDS):
            if message["reminder"]:
                continue
            for index in range(message["count"]):
                record = RECORD.unpack(message["rest"], index * RECORD.size)
                found[message["tag"] - message["tag"] % STRIPE + record["place"]] = record
        return found

    def wait_for_records(self, slot, tags):
        self.bed.until(lambda: self.records(slot).keys() >= set(tags))
        return self.records(slot)

    def order(self, slot, run, *, without=(), **fields):
        release = places(tag for tag in run if tag not in without)
        self.send(slot, Kind.ORDER, run[0], last=run[-1], release=release, **fields)

    def ask(self, slot, first, end, *, sync=0):
        """Returns the answers, once every worker has given one."""
        answers = self.got(slot, Kind.ANSWER)
        answers.clear()
        self.send(slot, Kind.ASK, end, first=first, sync=sync)
        self.bed.until(lambda: answers and len(answers) == answers[0]["workers"])
        return list(answers)

    def flush(self):
        """Returns each worker's answer, once it has dealt with every frame sent so far."""
        return self.ask(self.bed.new_slot(), 0, 0)


def described(talk):
    """The fields of records_h that name the session."""
    client, server = (int.from_bytes(each.ljust(16, b"\0")) for each in talk.addresses)
    return {
        "client": client,
        "server": server,
        "client_port": talk.ports[0],
        "server_port": talk.ports[1],
        "version": talk.version,
        "protocol": talk.protocol,
        "vlan": talk.vlan,
    }


def segment_fields(frame):
    """The fields of record_h that come from a TCP segment."""
    segment = Ether(frame)[TCP]
    stamps = dict(segment.options).get("Timestamp")
    return {
        "seq": segment.seq,
        "ack": segment.ack,
        "window": segment.window,
        "length": len(segment.payload),
        "timestamp": stamps[0] if stamps else 0,
        "has_timestamp": int(bool(stamps)),
    }
