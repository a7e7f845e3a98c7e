"""The real P4 program in the embedded switch, in this process, with no controller."""

from finsy.proto import p4r

from fanwall.headers import Reason
from fanwall.program.pipeline import INSERT, Pipeline
from fanwall_softswitch.pipeline import CompiledPipeline


class PlannedSwitch:
    def __init__(self, pipeline: Pipeline, entries):
        self._pipeline = pipeline
        self._switch = CompiledPipeline(pipeline.device_config, pipeline.p4info)
        updates = b"".join(pipeline.update(INSERT, each) for each in entries)
        self._switch.write_request(p4r.WriteRequest.FromString(updates))

    def counts(self, interface, frame, reasons: set[Reason], rule_index=None):
        """Whether the frame is counted for one of those reasons in its zone, and by that rule."""

        def counters():
            outcomes = (self._count("outcomes", each << 6 | interface.zone.id) for each in reasons)
            hits = [] if rule_index is None else [self._count("rule_hits", rule_index)]
            return [sum(outcomes), *hits]

        before = counters()
        self._switch.process(interface.port, frame)
        return [count - 1 for count in counters()] == before

    def _count(self, counter, index):
        cell = p4r.CounterEntry(counter_id=self._pipeline.counters[counter].preamble.id)
        cell.index.index = index
        (found,) = self._switch.read(p4r.Entity(counter_entry=cell))
        return found.counter_entry.data.packet_count
