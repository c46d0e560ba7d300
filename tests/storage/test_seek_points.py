"""Reading on from any seek point gives what zlib gives from the start."""

import gzip
import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxshard._storage import seek_points
from jaxshard._storage.local import DISK

RNG = np.random.default_rng(0)
TEXT = b" ".join(b"%d" % n for n in RNG.zipf(1.2, 300_000))
CONTENTS = {"text": TEXT, "noise": RNG.bytes(len(TEXT)), "zeros": bytes(len(TEXT))}


def check_points(folder, data, content):
    (folder / "a.gz").write_bytes(data)
    points = list(seek_points.gzip_points(DISK.stat(str(folder / "a.gz"))))[:-1]
    assert seek_points.Inflating(b"", data).read(len(content)) == content
    for point in points:
        size = min(len(content) - point.content, 200_000)
        assert seek_points.Inflating(point.lead, data[point.offset :]).read(size) == content[point.content :][:size]
    for one, other in itertools.pairwise(points):  # No byte past the next point is needed.
        found = seek_points.Inflating(one.lead, data[one.offset : other.offset]).read(other.content - one.content)
        assert found == content[one.content : other.content]
    return points


def test_blocks_that_start_at_each_bit_of_a_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(seek_points, "_SEARCHED", 100_000)
    packer = zlib.compressobj(1, zlib.DEFLATED, 31, 4)
    points = check_points(tmp_path, packer.compress(TEXT * 3) + packer.flush(), TEXT * 3)
    assert len({len(point.lead) for point in points}) == 8
    assert np.diff([0, *(point.content for point in points), len(TEXT) * 3]).max() < 200_000


MEMBER = st.tuples(
    st.sampled_from(list(CONTENTS)),
    st.sampled_from([0, 1, 65_280, 300_000]) | st.integers(0, 500_000),
    st.sampled_from([0, 1, 4]),
    st.sampled_from([zlib.Z_NO_FLUSH, zlib.Z_SYNC_FLUSH, zlib.Z_FULL_FLUSH, zlib.Z_PARTIAL_FLUSH]),
    st.sampled_from([0, 0, 3, 150_000]),
)


@pytest.mark.slow
@given(st.lists(MEMBER, min_size=1, max_size=4), st.integers(20_000, 300_000), st.sampled_from([50, 1 << 17]))
def test_any_members_flushes_and_padding(tmp_path_factory, members, searched, step):
    data = content = b""
    for kind, size, level, flush, padding in members:
        packer = zlib.compressobj(level, zlib.DEFLATED, 31)
        ours = CONTENTS[kind][:size]
        data += b"".join(packer.compress(ours[at : at + 50_000]) + packer.flush(flush) for at in range(0, size, 50_000))
        data += packer.flush() + bytes(padding)
        content += ours
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(seek_points, "_SEARCHED", searched)
        patch.setattr(seek_points, "_INPUT", max(step, len(data) // 2000))
        check_points(tmp_path_factory.getbasetemp(), data, content)


def test_a_search_that_ends_anywhere_between_two_members(tmp_path, monkeypatch):
    first = gzip.compress(TEXT[:150_000], 1)
    second = first[:3] + b"\x08" + first[4:10] + b"a name\0" + first[10:]
    for size in range(len(first) - 12, len(first) + 30):
        monkeypatch.setattr(seek_points, "_SEARCHED", size)
        assert check_points(tmp_path, first + second + first, TEXT[:150_000] * 3)
