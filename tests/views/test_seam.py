"""What a view forwards to its source, and what it must not."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._common.digest import digest
from jaxshard._views import passes
from jaxshard._views.footprint import Footprint
from jaxshard._views.source import Source, view_of
from jaxshard._views.view import Derived, Need, View

IDS = np.array([3, 0, 2])


class Same(Derived):
    pass


class Reversed(Derived):
    def __init__(self, source):
        super().__init__(source)
        self.identity = digest(source.identity, "reversed")
        self.block_sizes = source.block_sizes[::-1]

    def needs(self, ids, epochs):
        return [Need(self.source, self.records - 1 - ids, epochs)]


class Doubled(Derived):
    def make(self, ids, needed):
        return needed[0] | {"x": needed[0]["key"] * 2}


class Fingerprinted(list):
    fingerprint = "first"


def need(view):
    found = view.need_of(IDS, ["x"])
    return found.view, found.ids, found.epochs, found.fields


def cost(view):
    return list(view.specs), view.record_bytes, view.field_settings()


QUESTIONS = {
    "with_fields": lambda view: cost(view.with_fields(["x"])),
    "narrowed": lambda view: cost(view.narrowed(["x"])),
    "need_of": need,
    "unchanged_from": lambda view: view.unchanged_from(),
    "rebuilt_on": lambda view: (stored := view.unchanged_from()) and view.rebuilt_on(stored) is view,
    "lengths": lambda view: view.lengths("x", IDS),
    "uneven_records": lambda view: view.uneven_records(),
    "locate": lambda view: view.locate(3),
    "stored_specs": lambda view: view.stored_specs(),
    "type_name": lambda view: [view.type_name(field) for field in view.specs],
    "field_settings": lambda view: view.field_settings(),
    "state_data": lambda view: (view.state_data(), view.state_data(bare=True)),
    "blocks_of": lambda view: view.blocks_of(IDS),
}
SOURCES = {
    "files": lambda files: files,
    "subset": lambda files: files.select([9, 1, 2, 7, 8]),
    "map": lambda files: files.map(dict, version=1),
    "join": lambda files: files.join(js.ArraySource({"key": range(10), "y": range(10)}), on="key"),
    "windows": lambda files: files.windows({"x": [0, 1]}),
    "weighted": lambda files: files.weighted(np.arange(10)),
    "packed": lambda files: js.Packed(Fingerprinted({"x": [n, n]} for n in range(10)), "x", length=4),
    "user's": lambda files: Source(view_of(Fingerprinted({"x": n} for n in range(10)))),
}


@pytest.fixture
def files(tmp_path):
    columns = {"key": pa.array(range(10), pa.int16()), "x": [[n] * (n % 3) for n in range(10)]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=4)
    return js.open(tmp_path / "a.parquet")


@pytest.mark.parametrize("kind", SOURCES)
def test_a_view_that_changes_nothing_is_its_source_in_every_respect(files, kind):
    source = SOURCES[kind](files)
    plain = view_of(source)
    same = Same(plain)
    for name in {*View.__annotations__, *(name for name in vars(View) if not name.startswith("_"))}:
        if callable(vars(View).get(name)):
            np.testing.assert_equal(QUESTIONS[name](same), QUESTIONS[name](plain), name)
        else:
            np.testing.assert_equal(getattr(same, name), getattr(plain, name), name)
    assert passes.name_of(same) == passes.name_of(plain)
    np.testing.assert_equal(Footprint(same).used, Footprint(plain).used)
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(Source(same)))), list(source))


def test_a_view_that_renumbers_asks_its_source_about_the_right_records(files, monkeypatch):
    plain = view_of(files)
    view = Reversed(plain)
    assert Source(view).column("key").tolist() == list(range(9, -1, -1))
    assert list(view.narrowed(["key"]).specs) == ["key"]
    assert view.locate(0).index == 9
    assert view.need_of(IDS, ["x"]).ids.tolist() == [6, 9, 7]
    assert view.type_name("x") == plain.type_name("x")
    assert Footprint(view).under(np.array([0]))[plain].tolist() == [2]
    assert view.state_data() != plain.state_data()
    monkeypatch.setattr(plain, "lengths", lambda field, ids: 10 * ids)
    assert view.lengths("x", IDS).tolist() == [60, 90, 70]


def test_a_view_that_makes_other_values_does_not_answer_with_its_sources(files, monkeypatch):
    monkeypatch.setattr(view_of(files), "lengths", lambda field, ids: ids)
    view = Doubled(view_of(files))
    assert view.lengths("x", IDS) is None
    assert view.need_of(IDS, ["x"]).view is view
    assert Source(view).column("x").tolist() == list(range(0, 20, 2))
