"""The controller's inspection package, with the test as its switch, its servers and its clock."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

from finsy.proto import p4r

from fanwall.headers import HEADERS, Kind, message_body, split_shim
from fanwall.policy import parse_policy
from fanwall.program.pipeline import DELETE, Pipeline
from fanwall_controller.inspection.homes_and_helpers import Dispatch
from fanwall_controller.inspection.servers import Servers
from fanwall_controller.p4runtime.context import Context, Options
from fanwall_controller.sessions.tally import Tally

PIPELINE = Pipeline.load()
_HEARTBEAT, _ROSTER = HEADERS["heartbeat_h"], HEADERS["roster_h"]
_INTERFACES = "interfaces: {lan: {port: 1, zone: inside, addresses: [10.0.0.1/24]}}\n"


def policy_with(ports, ids=None):
    """`ports` maps each server's name to its port."""
    servers = ", ".join(f"{name}: {{port: {port}}}" for name, port in ports.items())
    return parse_policy(f"{_INTERFACES}inspection: {{servers: {{{servers}}}}}", ids=ids)


class Roster(NamedTuple):
    to: int
    term: int
    helper_term: int
    trusted: set[int]


class FakeSwitch:
    """`log` has a table's name for each write, a Roster for each roster, and each "barrier"."""

    pipeline = PIPELINE
    traits = SimpleNamespace(longest_frame=0)

    def __init__(self):
        self.entries = {}
        self.groups = {}
        self.log = []
        self.before_write = lambda table: None

    async def read_tables(self, tables):
        return [each for each in self.entries.values() if each.table in tables]

    async def read(self, _):
        yield list(self.groups.values())

    async def write(self, updates):
        changes = p4r.WriteRequest.FromString(b"".join(updates)).updates
        if not changes:
            return
        is_table = changes[0].entity.HasField("table_entry")
        table = PIPELINE.decode(changes[0].entity.table_entry).table if is_table else "groups"
        await asyncio.sleep(0)
        self.before_write(table)
        self.log.append(table)
        for change in changes:
            if is_table:
                value = PIPELINE.decode(change.entity.table_entry)
                store, key = self.entries, (table, value.match)
            else:
                value = change.entity
                ((kind, group),) = value.packet_replication_engine_entry.ListFields()
                store, key = self.groups, (kind.name, group.ListFields()[0][1])
            if change.type == DELETE:
                del store[key]
            else:
                store[key] = value

    def send(self, frame):
        shim, rest = split_shim(frame)
        if shim["kind"] == Kind.ROSTER:
            body = _ROSTER.unpack(message_body(rest))
            trusted = {n + 1 for n in range(32) if body["trusted"] >> n & 1}
            self.log.append(Roster(shim["home"], body["term"], body["helper_term"], trusted))
        return True

    async def cross(self):
        self.log.append("barrier")

    def accepts(self, port, kind):
        found = self.entries.get(("signals", (("port", port), ("kind", kind))))
        return found is not None and found.action != "refuse"

    def shares(self, table):
        entries = (each for each in self.entries.values() if each.table == table)
        return Counter(dict(each.params)["server"] for each in entries)


class Cluster:
    """Three servers, with ids 1 to 3 on ports 11 to 13. Each is working once this is made."""

    def __init__(self, run):
        self.run = run
        self.policy = policy_with({"a": 11, "b": 12, "c": 13})
        self.switch = FakeSwitch()
        self.drained = {}
        self.agents = {}
        self.frozen = set()
        for server_id in (1, 2, 3):
            self.start_agent(server_id)
        self.start_controller()
        self.rounds(5)
        self.switch.log.clear()

    def start_agent(self, server_id):
        boot = self.agents.get(server_id, {"boot": 0})["boot"] + 1
        self.agents[server_id] = {"boot": boot, "ready": 1, "digest": 7, "capacity": 1000}

    def start_controller(self, grace=0):
        self.context = Context(self.switch, self.policy, Options(cpu_port=510, session_rate=1))
        self.table = SimpleNamespace(capacity=1024, writing=asyncio.Lock(), tally=Tally({}))
        self.servers = Servers(self.context, self.table, Dispatch(), self.switch, self.drained)
        self.servers.site_sync.is_in_force = lambda _: True
        self.run(self.servers.placement.adopt(grace))
        self.run(self.servers.follow_policy())

    def commit(self, ports):
        """Returns a coroutine."""
        self.context.policy = self.policy = policy_with(ports, self.policy.ids)
        return self.servers.follow_policy()

    def beat(self, server_id):
        self.servers.on_heartbeat(server_id, _HEARTBEAT.pack(**self.agents[server_id]))

    def rosters(self, to=None):
        sent = (each for each in self.switch.log if isinstance(each, Roster))
        return [each for each in sent if to in (None, each.to)]

    def apply(self):
        self.run(self.servers.placement.apply())

    def rounds(self, count):
        """In each, the servers that are not frozen read their rosters and send a heartbeat."""
        for _ in range(count):
            for server_id in sorted(self.agents.keys() - self.frozen):
                for roster in self.rosters(server_id)[-1:]:
                    terms = {"term": roster.term, "helper_term": roster.helper_term}
                    self.agents[server_id] |= terms | {"server": server_id}
                self.beat(server_id)
            self.run(self.servers._count_silence())
            self.apply()

    @property
    def trusted(self):
        """The servers whose releases as helpers the switch accepts."""
        return {n for n in self.agents if self.switch.accepts(10 + n, Kind.HELPER_RELEASE)}

    @property
    def helpers(self):
        return set(self.switch.shares("helper_buckets"))

    @property
    def homes(self):
        return set(self.switch.shares("home_buckets"))
