"""The cache folder keeps to its bound, and loses only what is ours, unused and can be made again."""

import bz2
import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import jaxshard as js
from jaxshard._storage import eviction
from support import write_files

SIZE = 100_000
USER = """import pathlib, sys
from jaxshard._storage import eviction
for name in sys.argv[2:]:
    eviction.use(pathlib.Path(sys.argv[1]), name)
print(flush=True)
sys.stdin.read()"""


@pytest.fixture(autouse=True)
def _bound(cache, monkeypatch):
    monkeypatch.setenv("JAXSHARD_CACHE_BYTES", str(int(3.8 * SIZE)))


def records(number):
    return [{"text": np.random.default_rng(number).bytes(SIZE).hex()}]


def opened(folder, number, **options):
    """Its copy takes about `SIZE`."""
    if not (path := folder / f"{number}.jsonl.bz2").exists():
        path.write_bytes(bz2.compress(json.dumps(records(number)[0]).encode()))
    return js.open(path, **options)


def end_of_process():
    os.close(eviction._ours.descriptor)
    eviction._ours = None


def copies(folder):
    return set(folder.rglob("copy-*"))


@contextlib.contextmanager
def other_process(cache, paths):
    command = [sys.executable, "-c", USER, cache, *(path.name for path in paths)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield
        process.kill()


def test_what_was_used_longest_ago_goes_first(tmp_path, cache):
    made = []
    for number in (0, 1, 2, 0, 3):
        opened(tmp_path, number)
        made += copies(cache) - set(made)
        end_of_process()
    assert copies(cache) == {made[0], made[2], made[3]}
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 3.8 * SIZE
    assert list(opened(tmp_path, 1)) == records(1)


def test_what_is_in_use_stays_beyond_the_bound(tmp_path, cache):
    for number in range(5):
        opened(tmp_path, number)
    assert len(copies(cache)) == 5
    end_of_process()
    opened(tmp_path, 5)
    assert len(copies(cache)) == 3


def test_a_rerun_keeps_what_it_has_yet_to_open(tmp_path, cache):
    for number in range(5):
        opened(tmp_path, number)
    end_of_process()
    before = {(path, path.stat().st_mtime_ns) for path in copies(cache)}
    (tmp_path / "5.jsonl.bz2").write_bytes(bz2.compress(json.dumps(records(5)[0]).encode()))
    source = js.open(tmp_path / "*.bz2")
    assert {(path, path.stat().st_mtime_ns) for path in copies(cache)} > before
    assert list(source) == [records(number)[0] for number in range(6)]


@pytest.mark.slow
def test_another_process_keeps_its_files_until_it_is_killed(tmp_path, cache, run):
    opened(tmp_path, 0)
    end_of_process()
    with other_process(cache, theirs := copies(cache)):
        assert run("cache", "--clear", "--json")["kinds"]["copies in small frames"]["bytes_in_use"] > SIZE
        assert set((cache / "indexes").iterdir()) == theirs
    assert run("cache", "--clear", "--json")["bytes"] == 0
    assert not copies(cache)


def test_a_loader_makes_again_what_no_lock_has_kept(tmp_path, cache):
    source = opened(tmp_path, 0)
    end_of_process()
    assert eviction.clear(cache) > SIZE
    assert [batch["text"][0] for batch in js.Loader(source, batch_size=1)] == [records(0)[0]["text"]]


@pytest.mark.parametrize("index_dir", ["indexes", "mine"])
def test_only_our_own_files_are_removed(tmp_path, cache, run, index_dir):
    old = f"unpacked/{'a' * 32}/{'b' * 32}.pages"
    others = ["notes.txt", "indexes/notes.txt", f"unpacked/{'c' * 32}/notes.txt", "unpacked/mine/data.pages"]
    others.append(f"unpacked/{'c' * 32}/{'d' * 32}")
    write_files(cache, dict.fromkeys(others, b"mine"))
    opened(tmp_path, 0, index_dir=cache / index_dir)
    (cache / f"unpacked/{'c' * 32}/{'e' * 32}.pages").symlink_to(cache / "notes.txt")
    users = {path for path in cache.rglob("*") if path.is_file() and path.suffix != ".ledger"}
    write_files(cache, {old: bytes(4 * SIZE)})
    assert "Unpacked copies of older releases: 390.6 KiB in 1 files." in run("cache")
    opened(tmp_path, 0)  # Its copy has the same name with an index_dir and without.
    opened(tmp_path, 1)
    assert not (cache / old).parent.exists()
    end_of_process()
    assert "Removed" in run("cache", "--clear")
    assert {path for path in cache.rglob("*") if path.is_file() and path.suffix != ".ledger"} == users


def test_an_index_dir_needs_no_home(tmp_path, monkeypatch):
    for name in ("JAXSHARD_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert list(opened(tmp_path, 0, index_dir=tmp_path / "indexes")) == records(0)


def test_ledgers_do_not_pile_up(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(eviction, "_MOST_LEDGERS", 3)
    for number in [0, *[1] * 8]:
        opened(tmp_path, number)
        end_of_process()
    assert len(list(cache.rglob("*.ledger"))) <= 4
    assert {item.path for item in eviction.items(cache)} == set((cache / "indexes").iterdir())


def test_the_default_bound_and_a_bad_one(cache, run, monkeypatch):
    monkeypatch.delenv("JAXSHARD_CACHE_BYTES")
    assert 0 < run("cache", "--clear", "--json")["bound"] <= 50 << 30
    assert not cache.exists()
    monkeypatch.setenv("JAXSHARD_CACHE_BYTES", "lots")
    assert "JAXSHARD_CACHE_BYTES must be a size" in run("cache", status=1)
