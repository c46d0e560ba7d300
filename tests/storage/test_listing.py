"""From what people type to files: brace ranges, and listings that fail."""

import contextlib
import glob
import os
import re
import tempfile
import tracemalloc
from pathlib import Path

import braceexpand
import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._storage.listing import count_names, listing
from jaxshard._storage.stores import Stores
from servers import Faulty
from support import write_tar

_ranges = st.sampled_from(["{1..3}", "{08..11}", "{2..-2}", "{0..9..4}", "{1..2..0}", "{a..d}", "{e..a..2}", "{1..}"])
_patterns = st.recursive(
    _ranges | st.sampled_from(["", "x", ","]),
    lambda inner: (
        st.lists(inner, max_size=3).map("".join) | st.lists(inner).map(lambda items: f"{{{','.join(items)}}}")
    ),
    max_leaves=6,
)


@given(_patterns)
def test_names_are_counted_without_being_made(pattern):
    assert count_names(pattern) == len(list(braceexpand.braceexpand(pattern, escape=False)))


def peak_bytes_of_refusing(pattern, words):
    opener = js.open
    tracemalloc.start()
    try:
        with pytest.raises(js.Error, match=words):
            opener(pattern)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("names", ["{0..2000000}", "{a,{3000000..0}}", "{0..999}{0..999}{a..z}", "{{0..2000000},"])
def test_a_huge_range_is_refused_before_it_takes_memory(names):
    assert peak_bytes_of_refusing(f"x-{names}.tar", "more than 2,000,000 files") < 1 << 20


@pytest.mark.slow
def test_a_long_range_of_absent_urls_stops_at_the_first(tmp_path):
    with Faulty(tmp_path) as server:
        with pytest.raises(js.Error):
            js.open(f"{server.url}/0.tar")  # Imports the client.
        assert peak_bytes_of_refusing(f"{server.url}/{{0..49999}}.tar", r"/0\.tar does not exist") < 40 << 20


NAMES = ["top.tar", *(f"d/{folder}/{name}.tar" for folder in ("a", "b", "b/deep", "c") for name in ("x0", "x1", "y"))]
PATTERNS = ["d/*/*.tar", "d/**/x*.tar", "**", "d/[ab]/y.tar", "*/b/*/x?.tar", "d/*/deep/**", "*.tar", "d/b/x*"]


@pytest.fixture
def server(tmp_path, cache):
    for name in NAMES:
        write_tar(tmp_path / "bucket" / name, [("0.txt", name.encode())])
    with Faulty(tmp_path) as server:
        yield server


class Flaky(MemoryFileSystem):
    """Fails to list a folder named b, so many times."""

    protocol = "flaky"
    failures = 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def ls(self, path, detail=True, **options):
        if path.endswith("/b") and Flaky.failures:
            Flaky.failures -= 1
            raise ConnectionResetError
        return super().ls(path, detail, **options)


def place(server, protocol):
    if protocol == "file":
        return server.root / "bucket", {}
    if protocol != "flaky":
        return server.place(protocol)
    fsspec.register_implementation("flaky", Flaky)
    Flaky.failures = 0
    Flaky().pipe({f"/flaky/{name}": b"x" for name in NAMES})
    return "flaky://flaky", {}


def found(root, pattern, options, **network):
    files = listing(f"{root}/{pattern}", Stores(options, network)).named
    return [file.name.removeprefix(f"{root}/") for file, _ in files]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["file", "s3", "gs", "hf", "flaky"])
def test_wildcards_find_what_pythons_glob_finds(server, protocol):
    root, options = place(server, protocol)
    for pattern in PATTERNS:
        expected = glob.glob(pattern, root_dir=server.root / "bucket", recursive=True)
        assert found(root, pattern, options) == sorted(set(expected) & set(NAMES))
    assert found(root, "d", options) == sorted(NAMES[1:])
    for pattern in ["d/*/*.zip", "absent/*.tar", "top.tar/*"]:
        with pytest.raises(js.Error, match="No file matches"):
            found(root, pattern, options)


def test_wildcards_on_a_real_s3_server(server, s3):
    options, upload = s3
    (server.root / "bucket/d/a b+c").mkdir()
    (server.root / "bucket/d/a b+c/é%20.tar").touch()
    url = upload(server.root / "bucket")
    for pattern in PATTERNS:
        assert found(url, pattern, options) == found(server.root / "bucket", pattern, {})


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["d/*/*.tar", "d/**/*.tar", "d"])
@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_a_listing_that_fails_is_tried_again_or_raises(server, waits, protocol, pattern):
    """It fails at each of the requests in turn."""
    root, options = place(server, protocol)
    expected = found(root, pattern, options)
    listings = [
        path for path in server.log if re.search("list-type|/o\\?", path) and not re.search(r"(s|keys)=1\b", path)
    ]
    assert len(listings) > 3
    for path in listings:
        server.intercept = lambda request, path=path: (403,) if request.path == path else None
        with pytest.raises(js.Error, match=r"Access to .*bucket/d.* was refused"):
            found(root, pattern, options)
    faults = dict.fromkeys(listings[-2:], (500,))
    server.intercept = lambda request: faults.pop(request.path, None)
    assert found(root, pattern, options) == expected
    assert not faults


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["d/*/*.tar", "d"])
@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_each_page_of_a_listing_has_its_own_retries(server, waits, protocol, pattern):
    root, options = place(server, protocol)
    expected = found(root, pattern, options)
    pages = [path for path in server.log if re.search("continuation-token|pageToken", path)]
    faults = {path: [(503,)] * 5 for path in pages}  # In all, more than one request may have.
    assert len(faults) > 1
    server.intercept = lambda request: faults[request.path].pop() if faults.get(request.path) else None
    assert found(root, pattern, options) == expected
    assert not any(faults.values())


@pytest.mark.parametrize("pattern", ["d/*/*.tar", "d/**/*.tar", "d"])
def test_a_listing_that_fails_in_any_other_file_system(server, pattern):
    root, options = place(server, "flaky")
    expected = found(root, pattern, options)
    Flaky.failures = 1
    assert found(root, pattern, options) == expected
    Flaky.failures = 2
    with pytest.raises(js.Error, match=r"flaky/d/b/ cannot be read.*2 tries"):
        found(root, pattern, options, retries=1)


@contextlib.contextmanager
def without_roots_rights():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.fixture
def public():
    """A folder that any user may reach."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        for file in NAMES:
            write_tar(Path(name, file), [])
        yield Path(name)


@pytest.mark.parametrize("pattern", ["d/*/*.tar", "d/**/*.tar", "d/*/y.tar", "*/b/deep/*", "d/[ab]", "d"])
def test_a_local_folder_that_cannot_be_read(public, pattern):
    (public / "d/b").chmod(0)
    with pytest.raises(js.Error, match=f"{public}/d/b.* cannot be listed: Permission denied"), without_roots_rights():
        found(public, pattern, {})


def test_folders_that_need_not_be_read(public):
    for name in ("d/b", "lost+found", "_temporary"):
        (public / name).mkdir(exist_ok=True)
        (public / name).chmod(0)
    with without_roots_rights():
        assert found(public, "*/[ac]/y.tar", {}) == ["d/a/y.tar", "d/c/y.tar"]


def test_links_to_folders(public):
    (public / "d/a/up").symlink_to("..")
    assert len(found(public, "d/**/y.tar", {})) == 4
    (public / "d/unmounted").symlink_to("/absent/disk")
    with pytest.raises(js.Error, match="d/unmounted is a link to /absent/disk"):
        found(public, "d/*/y.tar", {})
    assert len(found(public, "d/[!u]*/y.tar", {})) == 3


@pytest.mark.parametrize(
    "read", [js.FolderSource, lambda root: found(root, "d", {}), lambda root: found(root, "d/a/*", {})]
)
def test_a_link_to_itself_is_an_error_that_names_it(public, cache, read):
    (public / "d/a/self").symlink_to("self")
    with pytest.raises(js.Error, match="d/a/self cannot be read"):
        read(public)
