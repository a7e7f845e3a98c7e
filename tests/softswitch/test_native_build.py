"""The helper that compiles the project's C."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from fanwall import native
from fanwall.errors import FanwallError


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FANWALL_SANITIZE", raising=False)


def build(body):
    return native.build("sample", [], generated={"main.c": f"int main(void) {{ {body} }}"})


def test_callers_at_once_share_one_build_and_new_source_gets_its_own():
    with ThreadPoolExecutor(4) as pool:
        built = set(pool.map(lambda _: (path := build("return 3;"), path.stat().st_ino), range(4)))
    ((path, _),) = built
    assert subprocess.run([path]).returncode == 3
    assert subprocess.run([build("return 4;")]).returncode == 4


def test_sanitizers_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("FANWALL_SANITIZE", "undefined")
    run = subprocess.run([build("volatile int n = 40; return 1 << n;")], capture_output=True)
    assert run.returncode != 0 and b"shift exponent" in run.stderr


def test_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(FanwallError, match='no C compiler "no-such-cc" on PATH; install gcc'):
        build("return 0;")


def test_failed_build_gives_the_compilers_words_each_time():
    for _ in range(2):
        with pytest.raises(FanwallError, match="undeclared"):
            build("return missing;")
