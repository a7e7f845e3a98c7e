"""What the open sessions use up, as limits, NAT and the placement of homes need to know it."""

from collections import Counter
from collections.abc import Mapping

from fanwall_controller.counting import count_down
from fanwall_controller.sessions.keys import ends_in
from fanwall_controller.sessions.nat import Mappings
from fanwall_controller.sessions.session import Record


class Tally:
    def __init__(self, capacities: Mapping[int, int]) -> None:
        self.room = dict(capacities)  # by IP version
        self.mappings = Mappings()
        self.by_zone: dict[tuple[int, int], int] = {}  # by zone and IP version
        self.by_source: dict[tuple[int, int], int] = {}  # by IP version and address
        self.by_home_bucket: Counter[int] = Counter()

    def add(self, record: Record) -> None:
        arrives, leaves = ends_in(record.client_key, record.server_key)
        version, protocol, source, _, port, _ = arrives
        self.room[version] -= 1
        zone, sender = (record.client_key[0], version), (version, source)
        self.by_zone[zone] = self.by_zone.get(zone, 0) + 1
        self.by_source[sender] = self.by_source.get(sender, 0) + 1
        if record.home_bucket is not None:
            self.by_home_bucket[record.home_bucket] += 1
        _, _, address, _, outside_port, _ = leaves
        if address != source or outside_port != port:
            self.mappings.hold(protocol, source, port, address, outside_port)

    def remove(self, record: Record) -> None:
        arrives, leaves = ends_in(record.client_key, record.server_key)
        version, protocol, source, _, port, _ = arrives
        self.room[version] += 1
        count_down(self.by_zone, (record.client_key[0], version))
        count_down(self.by_source, (version, source))
        if record.home_bucket is not None:
            count_down(self.by_home_bucket, record.home_bucket)
        _, _, address, _, outside_port, _ = leaves
        if address != source or outside_port != port:
            self.mappings.release(protocol, address, outside_port)

    def in_zone(self, zone_id: int) -> int:
        return self.by_zone.get((zone_id, 4), 0) + self.by_zone.get((zone_id, 6), 0)
