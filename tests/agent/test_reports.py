"""The controller's store of what servers report on sessions."""

import random

from fanwall.headers import ENUMS, HEADERS
from fanwall_controller.inspection import server_reports
from fanwall_controller.inspection.server_reports import (
    CAUSES,
    STAYS,
    SessionReport,
    SessionReports,
)

SESSIONS = ENUMS["topic_t"]["SESSIONS"]


def body(*reports):
    head = HEADERS["reports_h"].pack(topic=SESSIONS, count=len(reports))
    return head + b"".join(HEADERS["report_h"].pack(**each) for each in reports)


def test_the_sessions_reported_on_longest_ago_give_way(monkeypatch):
    monkeypatch.setattr(server_reports, "REMEMBERED_SESSIONS", 2)
    reports = SessionReports()
    drop = {"epoch": 1, "cause": ENUMS["cause_t"]["STALE"], "packets": 3}
    assert reports.take(body(*({"slot": slot, **drop} for slot in (1, 2, 1, 3))))
    assert [reports.of(slot, 1).drops for slot in (1, 2, 3)] == [{"stale": 6}, {}, {"stale": 3}]
    assert reports.of(1, 2) == SessionReport()


def test_any_bytes_give_only_known_names():
    chance, reports = random.Random(1), SessionReports()
    for _ in range(2000):
        noise = bytes(chance.choice([0, 0, 0, 1, 7, 255]) for _ in range(chance.randrange(80)))
        assert reports.take(bytes([SESSIONS]) + noise) == bool(noise)
    found = [reports.of(slot, epoch) for slot in (0, 1, 7) for epoch in (0, 1, 7)]
    assert any(report.drops for report in found)
    assert all(set(report.drops) <= set(CAUSES) and report.stay in STAYS for report in found)
