"""The committed output of p4c."""

import re
import shutil

import pytest

from fanwall.errors import FanwallError
from fanwall.headers import P4SRC
from fanwall.p4c import bmv2
from fanwall.program.pipeline import GENERATED, Pipeline

each_profile = pytest.mark.parametrize("profile", bmv2.PROFILES, ids=lambda profile: profile.name)


@each_profile
def test_generated_files_are_up_to_date(profile):
    assert profile.is_current(GENERATED / profile.name), "p4src has changed; run `make p4`"


def test_a_change_to_any_part_of_the_program_makes_them_stale(tmp_path):
    standard, large = bmv2.PROFILES
    sources = [shutil.copy(path, tmp_path) for path in P4SRC.glob("*.p4")]
    ignored = set()
    for path in map(tmp_path.joinpath, sources):
        before = standard.digest(tmp_path)
        path.write_text(path.read_text() + "\n")
        if standard.digest(tmp_path) == before:
            ignored.add(path.name)
    assert ignored == {"messages.p4", "tna.p4", "tna_layout.p4"}
    assert standard.digest() != large.digest()


def test_generated_files_name_no_path_of_the_machine_that_made_them():
    for path in GENERATED.glob("*/*"):
        assert re.findall(r'"/\w+/[^"]*"', path.read_text()) == [], path


@pytest.mark.parametrize(("name", "sessions"), [("standard", 1 << 16), ("large", 1 << 20)])
def test_profiles_hold_their_sessions(name, sessions):
    pipeline = Pipeline.load(name)
    assert pipeline.size("sessions4") == pipeline.size("egress_sessions") == 2 * sessions


def test_a_missing_compiler_is_named_and_nothing_is_written(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FanwallError, match="p4c-bm2-ss is not on PATH"):
        bmv2.generate(bmv2.PROFILES[0], tmp_path)
    assert list(tmp_path.iterdir()) == []
