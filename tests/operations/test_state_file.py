"""The state file: an earlier release's, a damaged one, and one on a disk that takes no more."""

import random
import shlex
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from fanwall.errors import FanwallError
from fanwall.policy.model import AddressSet
from fanwall.transfer import Parcel
from fanwall_controller.config.store import Feed, Revision, Store
from tests.support.disks import SmallDisk

# Written by release 0.1.0. The others are the same, as later formats upgraded it.
VERSION_1 = Path(__file__).with_name("data") / "state-1.sqlite3"
POLICY = "interfaces:\n  lan: {port: 1, zone: inside, addresses: [192.0.2.1/24]}\n"
IDS = {"zones": {"inside": 1}, "interfaces": {"lan": 1}, "servers": {}}
FEED = Path("/etc/fanwall/drop.txt")
HELD = (
    [
        Revision(
            *(2, 1790000100.25, "commit", Path("/etc/fanwall/café.yaml")),
            *(POLICY + "# café\nrules: [{action: allow}]\n", IDS, 1790000160.25),
        ),
        Revision(1, 1790000000.5, "start", Path("/etc/fanwall/policy.yaml"), POLICY, IDS),
    ],
    {(4, 0xC6336400, 24), (4, 0xCB007107, 32), (6, 0x20010DB8 << 96, 48)},
    {"ids1": True, "ids2": False},
)


def contents(store):
    return store.revisions(), store.blocks(), store.drained()


@pytest.fixture
def state(tmp_path):
    return Path(shutil.copy(VERSION_1, tmp_path / "state.sqlite3"))


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_earlier_format_opens_whole_and_takes_changes(state, version):
    shutil.copy(VERSION_1.with_name(f"state-{version}.sqlite3"), state)
    store = Store(state.parent)
    assert contents(store) == HELD
    store.confirm(2)
    assert store.add_revision(replace(HELD[0][1], user="ada", comment="café")).number == 3
    before = store.manual_blocks()
    store.change_blocks(before, after := before.adding(AddressSet(((1, 1),)), time.monotonic() + 9))

    store = Store(state.parent)
    assert [(each.confirm_by, each.user, each.comment) for each in store.revisions()] == [
        *[(None, "ada", "café"), (None, None, None), (None, None, None)]
    ]
    assert store.manual_blocks() == after


def test_format_4_keeps_its_feeds_and_takes_a_pairs_copies(state):
    shutil.copy(VERSION_1.with_name("state-4.sqlite3"), state)
    store, copies = (
        Store(state.parent),
        {Path("/missing"): Feed(0, "", ()), Path("/a"): Feed(0, "", (1,))},
    )
    store.keep_feeds(copies)
    store.set_note("name", [1])
    store = Store(state.parent)
    assert store.feed(FEED) == Feed(1, "192.0.2.0/24\n")
    assert ({path: store.feed(path) for path in copies}, store.note("name")) == (copies, [1])


@pytest.mark.parametrize("fault", ["fill", "make_read_only"])
def test_version_1_opens_whole_on_a_disk_that_takes_no_more(tmp_path, fault):
    with SmallDisk(tmp_path) as disk:
        shutil.copy(VERSION_1, tmp_path / "state.sqlite3")
        getattr(disk, fault)()
        store = Store(tmp_path)
        assert contents(store) == HELD
        with pytest.raises(FanwallError, match=r"state\.sqlite3: .*has room and is writable"):
            store.set_drained("ids1", None)

        if fault == "fill":
            disk.make_room()
            store.set_drained("ids1", None)
            assert store.drained() == Store(tmp_path).drained() == {"ids2": False}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:5000]),
        lambda file: file.write_text("<html>\n" * 100),
        lambda file: file.write_bytes(file.read_bytes().replace(b"allow", b"alloW")),
        lambda file: file.write_bytes(file.read_bytes().replace(b"113.7/32", b"113.8/32", 1)),
        lambda file: file.unlink(),
    ],
    ids=["emptied", "cut", "replaced", "policy", "block", "removed"],
)
def test_a_spoilt_file_is_left_alone_and_the_advice_brings_all_back(state, spoil):
    Store(state.parent).file.back_up()
    spoil(state)
    files = {file: file.read_bytes() for file in state.parent.iterdir()}
    with pytest.raises(FanwallError, match=f"^{state} is (empty|damaged|missing)") as refusal:
        Store(state.parent)
    assert {file: file.read_bytes() for file in state.parent.iterdir()} == files
    subprocess.run(shlex.split(str(refusal.value).split("`")[1]), check=True)
    assert contents(Store(state.parent)) == HELD


def test_damage_never_reaches_the_backup(state):
    store = Store(state.parent)
    store.file.back_up()
    good = store.file.backup.read_bytes()
    state.write_bytes(b"")
    with pytest.raises(FanwallError, match="is damaged"):
        store.file.back_up()
    assert store.file.backup.read_bytes() == good


@pytest.mark.parametrize("tries", [300, pytest.param(20_000, marks=pytest.mark.long)])
def test_a_changed_byte_is_harmless_or_is_noticed(state, tries):
    feed = Feed(1, "192.0.2.0/24\n")
    Store(state.parent).keep_feeds({FEED: feed})
    whole, draw, noticed = state.read_bytes(), random.Random(1), 0
    used = [at for at, byte in enumerate(whole) if byte or at % 4096 < 128]
    for at in draw.choices(used, k=tries):
        spoilt = bytearray(whole)
        spoilt[at] ^= draw.choice([1, 0x80, draw.randrange(1, 256)])
        state.write_bytes(spoilt)
        try:
            store = Store(state.parent)
        except FanwallError as error:
            assert str(state) in str(error) and "move it away" in str(error), at
            assert state.read_bytes() == spoilt, at
            noticed += 1
        else:
            assert (contents(store), store.feed(FEED)) == (HELD, feed), at
    assert noticed


def revision_with(store, *contents):
    parcel = Parcel.of(contents[0], contents[1:])
    wanted = replace(HELD[0][1], parcels={"signatures": parcel.root})
    return store.add_revision(wanted, [parcel]), parcel


def test_revisions_share_their_files_and_the_oldest_lose_them_first(state, monkeypatch):
    monkeypatch.setattr("fanwall_controller.config.store.KEPT_FILE_BYTES", 650_000)
    store, chance = Store(state.parent), random.Random(1)
    shared = chance.randbytes(100_000)
    added = [revision_with(store, chance.randbytes(100_000), shared) for _ in range(30)]

    store = Store(state.parent)
    for revision, parcel in added[-5:]:
        assert store.parcels(store.revision(revision.number)) == {"signatures": parcel}
    with pytest.raises(FanwallError, match=r"signatures of revision 27 are no longer kept; .*27`"):
        store.parcels(added[-6][0])
    assert state.stat().st_size < 1_000_000


def test_the_revision_before_keeps_its_files_however_large(state, monkeypatch):
    monkeypatch.setattr("fanwall_controller.config.store.KEPT_FILE_BYTES", 0)
    store = Store(state.parent)
    (before, parcel), _, (failed, _) = (revision_with(store, text) for text in (b"a", b"b", b"c"))
    store.remove_revision(failed.number)
    assert store.parcels(before) == {"signatures": parcel}


def test_damage_to_a_revisions_files_is_noticed(state):
    content = random.Random(1).randbytes(20_000)
    revision_with(Store(state.parent), content)
    state.write_bytes(state.read_bytes().replace(content[9000:9008], bytes(8)))
    with pytest.raises(FanwallError, match="a row of its files is corrupt"):
        Store(state.parent)
