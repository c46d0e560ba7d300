"""`js.explore`: its verdicts against a count over the loader's own batches, and its report as users get it."""

import collections
import html.parser
import re
import sys

import matplotlib.pyplot as plt
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxshard as js
from jaxshard._common.columns import Spec
from jaxshard._views.source import Source
from jaxshard._views.view import Costs, Stored
from jaxshard.analysis import _sample
from jaxshard.analysis._distance import RandomRows
from jaxshard.analysis._explore import findings_of
from jaxshard.shuffle import Global, Stratified
from support import encoded, numbers, write_tar

LAYOUTS = ["sorted", "clustered", "periodic", "shuffled"]


class Labelled(Stored):
    """Blocks of records of 1,000 bytes, with no files behind them. It counts the blocks that are read."""

    label = identity = "Labelled"

    def __init__(self, label_of, blocks, block):
        sizes = np.full(blocks, block)
        super().__init__(sizes, Costs(sizes * 1000, sizes * 1000, 1), reads_blocks=True)
        self.specs, self.data_bytes = {"y": Spec(np.dtype(np.int64))}, 1000 * blocks * block
        self.label_of, self.reads = label_of, []

    def read_block(self, block):
        self.reads.append(block)
        return {"y": self.label_of(self.block_starts[block] + np.arange(self.block_sizes[block]))}


def laid_out(layout, classes, records, run=50):
    labels, rng = np.arange(records) * classes // records, np.random.default_rng(classes)
    if layout == "clustered":
        return rng.permutation(labels.reshape(-1, run)).ravel()
    return {"sorted": labels, "periodic": np.arange(records) % classes, "shuffled": rng.permutation(labels)}[layout]


def source_of(labels, block=50):
    return Source(Labelled(labels.__getitem__, len(labels) // block, block))


def distance(groups, labels):
    """The mean total variation, counted over all the classes."""
    shares = np.bincount(labels) / len(labels)
    return np.mean([np.abs(np.bincount(each, minlength=len(shares)) / len(each) - shares).sum() / 2 for each in groups])


def expected_distance(labels, rows):
    """Of rows that are drawn at random, summed over every count that a class can have."""
    counts = np.arange(rows + 1)
    classes = collections.Counter((np.bincount(labels) / len(labels)).tolist())
    return sum(n * stats.binom.pmf(counts, rows, p) @ np.abs(counts / rows - p) for p, n in classes.items()) / 2


@pytest.mark.slow
@settings(max_examples=min(settings().max_examples, 16))
@given(
    layout=st.sampled_from(LAYOUTS),
    classes=st.sampled_from([2, 3, 10, 100, 1000, 10_000]),
    hosts=st.sampled_from([1, 2]),
    memory=st.sampled_from([200_000, 1_000_000, 5_000_000, 10**9]),
)
def test_verdicts_and_recommendations_are_what_a_count_gives(layout, classes, hosts, memory):
    labels, size = laid_out(layout, classes, 12_800), 128
    source = source_of(labels)
    report = js.explore(source, batch_size=size, hosts=hosts, devices=2, label="y", memory=memory)
    assert report.stored_shuffled is (layout == "shuffled")
    found = findings_of(report)
    same = ((np.bincount(labels) / len(labels)) ** 2).sum()
    limits = expected_distance(labels, 76), expected_distance(labels, 38), 1 - 0.9 * (1 - same)
    counted = {}
    for trial in found.tried:
        loader = js.Loader(source, batch_size=size, shuffle=trial.job.shuffle)
        batches = labels[[loader.records(step) for step in range(100)]]
        neighbours = np.mean(np.diff(batches.ravel()) == 0)
        counted[trial] = figures = distance(batches, labels), distance(batches.reshape(200, -1), labels), neighbours
        [line] = [line for line in str(report).splitlines() if line.startswith(f"{trial.name} ")]
        printed = re.findall(r"(\d\.\d+) (well|poor)", line)
        assert [float(text) for text, _ in printed] == pytest.approx(figures, abs=0.00051)
        assert [word == "well" for _, word in printed] == np.less_equal(figures, np.add(limits, 1e-9)).tolist()
    assert (np.diff([figures[0] for figures in counted.values()]) > -1e-9).all()

    chosen = counted[found.chosen][0]
    assert found.chosen.job.shuffle == report.schedule
    assert report.mixes_well == (chosen <= limits[0] + 1e-9)
    fitting = [figures[0] for trial, figures in counted.items() if trial.costs.fits]
    assert report.mixes_well or min(fitting) > limits[0]
    if found.better:  # The default is a true shuffle here, so only its cost can speak against it.
        assert found.better.costs.fits and not found.subject.costs.fits
        assert chosen <= max(min(fitting), expected_distance(labels, int(0.7 * size)))


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.9, 0.09, 0.01], [0.001] * 1000], ids=len)
def test_the_distance_of_random_rows(shares):
    labels = np.repeat(np.arange(len(shares)), np.rint(np.multiply(shares, 1000)).astype(int))
    random = RandomRows(np.array(shares))
    for rows in (1, 7, 100, 2001):
        assert random.distance(rows) == pytest.approx(expected_distance(labels, rows))
    assert random.worth(random.distance(300), 1000) in (300, 301)


@pytest.mark.slow
def test_far_more_classes_than_rows_do_not_hide_a_bad_mix():
    """Every distance is then near 1, and within 1% of a true shuffle's."""
    source = source_of(laid_out("sorted", 5000, 100_000), 500)
    report = js.explore(source, batch_size=32, label="y", shuffle=False)
    assert "How does your schedule mix? Poorly." in str(report)
    assert report.schedule == Global()


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "shuffle"), [("6MiB", "js.shuffle.Stratified"), ("1MiB", "True")])
def test_the_line_to_paste_gives_a_loader_that_mixes_well(tmp_path, memory, shuffle):
    labels = laid_out("sorted", 100, 14_400)
    pq.write_table(pa.table({"y": labels, "x": [b"%0500d" % n for n in range(14_400)]}), tmp_path / "a.parquet", 48)
    source = js.open(tmp_path)
    text = str(js.explore(source, batch_size=512, label="y", memory=memory, shuffle=Stratified(16)))
    assert f"batch_size=512, shuffle={shuffle}" in text
    loader = eval(re.search(r"js\.Loader\(.*", text)[0], {"js": js, "source": source})
    assert distance(labels[[loader.records(step) for step in range(28)]], labels) < expected_distance(labels, 307)
    (tmp_path / "c.yaml").write_text("source: a.parquet\nbatch_size: 512\n" + re.search(r"config, (.*)", text)[1])
    assert js.Loader.from_config(tmp_path / "c.yaml").schedule == loader.schedule


def test_the_memory_that_it_asks_for_is_enough(monkeypatch):
    view = Labelled(laid_out("sorted", 100, 25_600).__getitem__, 512, 50)
    view.data_bytes = 1 << 40  # So that the default is not a true shuffle.
    source, options = Source(view), {"batch_size": 1024, "label": "y"}
    monkeypatch.setattr("jaxshard.shuffle._default.MOST_LANES", 64)
    report = js.explore(source, memory="1MB", **options)
    assert not report.mixes_well
    assert js.explore(source, memory=re.search(r"would memory=([\d.]+ \w+)", str(report))[1], **options).mixes_well


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "classes"), [("sorted", 10), ("sorted", 1000), ("clustered", 10), ("periodic", 100), ("shuffled", 1000)]
)
def test_a_sample_of_the_labels_gives_about_the_figures_of_all(monkeypatch, layout, classes):
    source = source_of(laid_out(layout, classes, 51_200, run=100), 100)

    def worths():
        found = findings_of(js.explore(source, batch_size=256, label="y", memory="20MB"))
        return found, {trial.name: trial.mixing.worth for trial in found.tried}

    whole, of_all = worths()
    monkeypatch.setattr(_sample, "_BLOCKS", 64)
    sampled, of_sample = worths()
    assert ["The figures are estimates" in str(each.page()) for each in (sampled, whole)] == [True, False]
    assert sampled.stored.shuffled is whole.stored.shuffled
    assert of_sample == pytest.approx(of_all, rel=0.4)


@pytest.mark.slow
def test_of_a_billion_records_it_reads_few(monkeypatch):
    monkeypatch.setattr("jaxshard.analysis._study._SAMPLE_COST", 1 << 17)
    view = Labelled(lambda ids: ids // 10**8, 100_000, 10_000)
    report = js.explore(Source(view), batch_size=1024, hosts=16, label="y", memory="16GiB")
    assert (report.stored_shuffled, report.mixes_well) == (False, True)
    assert "These are estimates" in str(report)
    assert sum(view.costs.read_bytes[view.reads]) < 600 << 20


def test_a_slow_source_of_ones_own_is_asked_for_fewer_records(monkeypatch):
    class Slow:
        asked = 0

        def __len__(self):
            return 10**6

        def __getitem__(self, n):
            self.asked += 1
            return np.zeros(3), n // 10**5

    source = Slow()
    monkeypatch.setattr(_sample, "time", type("Clock", (), {"perf_counter": lambda: source.asked / 100}))
    monkeypatch.setattr("jaxshard.analysis._study._WHOLE_EPOCH", 0)
    monkeypatch.setattr("jaxshard.analysis._study._SAMPLE_COST", 1 << 15)
    assert "'1' is sorted" in str(js.explore(source, batch_size=4096))
    assert source.asked < 500


RANDOM = np.random.default_rng(0)
TEXTS = ["x" * n for n in RANDOM.integers(100, 900, 2000)]


@pytest.mark.parametrize(
    ("columns", "shuffled", "words"),
    [
        ({"id": np.arange(2000), "x": RANDOM.random(2000)}, True, "judged by 'x' in all 2,000 records. Left aside"),
        (
            {"x": RANDOM.random(2000), "time": np.cumsum(RANDOM.integers(9, size=2000))},
            False,
            "order, 'time' is sorted.",
        ),
        ({"text": TEXTS}, True, "the size of 'text'"),
        ({"text": sorted(TEXTS)}, False, "the size of 'text' is sorted"),
        ({"site": np.tile(np.repeat(["a", "b"], 100), 10)}, False, "'site' comes in clumps"),
        ({"id": np.arange(2000), "x": np.zeros((2000, 3))}, None, "Nothing that is cheap to read differs"),
        ({"x": RANDOM.random(9)}, None, "too few records"),
    ],
)
def test_without_a_label_it_says_what_it_looked_at(tmp_path, columns, shuffled, words):
    report = js.explore(js.ArraySource(columns), batch_size=200)
    assert report.stored_shuffled is shuffled
    assert words in str(report)


def test_files_that_are_each_shuffled_but_differ_are_not_shuffled(tmp_path):
    for number in range(4):
        sizes = np.random.default_rng(number).integers(10, 40 + 20 * number, 200)
        write_tar(tmp_path / f"{number}.tar", [(f"{n}.bin", bytes(size)) for n, size in enumerate(sizes.tolist())])
    assert "the size of 'bin' comes in clumps" in str(js.explore(js.open(tmp_path), batch_size=80))


@pytest.mark.slow
def test_chance_is_not_taken_for_an_order():
    rng = np.random.default_rng(0)
    for records in (40, 300, 2000):
        columns = {"coin": rng.integers(2, size=records), "rare": rng.random(records) < 0.02}
        columns |= {"skewed": rng.zipf(1.5, records), "many": rng.integers(records // 4, size=records)}
        for seed in range(8):
            source = js.ArraySource({name: rng.permutation(values) for name, values in columns.items()})
            report = js.explore(source, batch_size=records // 2, seed=seed)
            assert report.stored_shuffled and report.mixes_well


@pytest.mark.slow
@pytest.mark.parametrize(
    "column",
    [
        pa.array(np.linspace(0, 1, 2000), mask=np.random.default_rng(1).random(2000) < 0.15),
        pa.array(np.arange(2000).astype("datetime64[s]")),
        pa.array(np.arange(2000).astype("datetime64[D]")),
        pa.array(np.arange(2000).astype("timedelta64[s]")),
        pa.array(np.arange(2000) / 4).cast(pa.decimal128(9, 2)),
    ],
    ids=lambda column: str(column.type),
)
def test_times_decimals_and_numbers_with_nulls_are_judged_by_their_size(tmp_path, column):
    for shuffled, order in [(False, np.arange(2000)), (True, np.random.default_rng(0).permutation(2000))]:
        pq.write_table(pa.table({"x": column.take(order)}), path := tmp_path / f"{shuffled}.parquet")
        assert js.explore(js.open(path), batch_size=200).stored_shuffled is shuffled
        report = js.explore(js.open(path), batch_size=200, label="x")
        assert report.stored_shuffled is shuffled and "the 10 classes of 'x'" in str(report)


def test_a_drift_shows_in_a_label_whose_values_hardly_repeat():
    rng = np.random.default_rng(0)
    values = rng.permuted(np.sort(rng.integers(60_000, size=20_000)).reshape(4, -1), axis=1).ravel()
    assert js.explore(js.ArraySource({"y": values}), batch_size=200, label="y").stored_shuffled is False


def test_the_reads_of_blocks_that_do_not_fit_are_called_estimates():
    for memory in ("1MB", "1GB"):
        text = str(js.explore(source_of(laid_out("sorted", 10, 2000)), batch_size=200, memory=memory))
        assert ("does not fit" in text) == ("These are estimates" in text) == (memory == "1MB")


def test_padding_is_not_counted_as_a_class():
    report = js.explore(js.ArraySource({"y": np.arange(40) // 10}), batch_size=240, label="y")
    assert findings_of(report).subject.mixing.batch.figure == pytest.approx(0)


def test_a_poor_verdict_on_data_that_looks_shuffled_says_what_it_supposes():
    for layout in ("shuffled", "sorted"):
        text = str(js.explore(source_of(laid_out(layout, 10, 2000)), batch_size=200, shuffle=False))
        assert ("mix, were the data sorted? Poorly" in text) == ("this matters only if" in text) == (layout != "sorted")


def test_labels_that_are_no_classes():
    values = {"price": np.linspace(0, 1, 400), "name": [f"n{n}" for n in range(400)], "one": [1] * 400}
    source = js.ArraySource(values | {"long": ["x" * 2000] * 400})
    assert "the 10 classes of 'price'" in str(js.explore(source, batch_size=40, label="price"))
    for label in ("name", "one"):
        assert re.search(f"'{label}' .* so it tells nothing", str(js.explore(source, batch_size=40, label=label)))
    for options, words in [({"label": "long"}, "too long"), ({"label": "prize"}, "'price'"), ({"hosts": 3}, "divide")]:
        with pytest.raises(js.Error, match=words):
            js.explore(source, batch_size=40, **options)


def test_a_mixture_is_judged_by_its_weights():
    sources = {
        "a": js.ArraySource({"y": np.arange(900) // 300}),
        "b": js.ArraySource({"y": RANDOM.integers(3, 5, 900)}),
    }
    for weights in ({"a": 9, "b": 1}, {0: {"a": 1, "b": 0}, 900: {"a": 0, "b": 1}}):
        report = js.explore(js.Mixture(sources, weights), batch_size=60, label="y")
        assert (report.stored_shuffled, report.mixes_well) == (False, True)
        assert "Source 'a': In storage order" in str(report) and "Source 'b'" not in str(report)


def test_other_loaders_schedules_appear_when_asked_for():
    texts = [str(js.explore(numbers(400), batch_size=40, others=others)) for others in (False, True)]
    assert [["Buffer(" in text, "Sliding(" in text, "Block(" in text] for text in texts] == [[False] * 3, [True] * 3]


@pytest.mark.slow
def test_the_plots_show_the_figures_of_the_table():
    source = source_of(laid_out("sorted", 100, 12_800))
    found = findings_of(js.explore(source, batch_size=256, label="y", memory="8MB", shuffle=Stratified(16)))
    against_reads, over_time = found.figure().axes
    *points, limit = against_reads.lines
    assert [tuple(point.get_xydata()[0]) for point in points] == [
        (trial.costs.read_amplification, trial.mixing.batch.figure) for trial in found.tried
    ]
    assert [point.get_ydata()[0] <= limit.get_ydata()[0] for point in points] == [t.passes[0] for t in found.tried]
    followed = [trial for trial in found.tried if trial in (found.subject, found.better) or trial.is_true_shuffle]
    means = [np.mean(line.get_ydata()) for line in over_time.lines[:-1]]
    assert len(means) == 3 and means == pytest.approx([trial.mixing.batch.figure for trial in followed])


@pytest.mark.slow
@pytest.mark.parametrize("classes", [21, 100, 5000])
def test_a_worse_mix_looks_worse_however_many_classes_there_are(classes):
    drawn = []
    for schedule in (Global(), Stratified(8), False):
        options = {"batch_size": 256, "labels": classes}
        ax = js.analysis.plot_batches([50] * 512, schedule, **options)
        figure = js.analysis.quality([50] * 512, schedule, **options).batch_distance
        assert float(re.search(r"distance ([\d.]+)", ax.get_title())[1]) == pytest.approx(figure, abs=0.00051)
        assert ("mixes well" in ax.get_title()) == (schedule == Global())
        drawn.append(np.std(ax.collections[0].get_array()))
    plt.close("all")
    assert drawn[0] < 1.001 * drawn[1] and drawn[0] < drawn[2] / 2


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.sources, self.text = set(), [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_saved_report_is_one_file_in_which_users_text_stays_text(tmp_path):
    name = "<script>$\\x^$\x1b[2J"
    images = [{"bytes": encoded(np.full((8, 8), n, "u1")), "path": None} for n in range(80)]
    pq.write_table(pa.table({"image": images, name: [f"{name}{n // 20}" for n in range(80)]}), tmp_path / "a.parquet")
    report = js.explore(js.open(tmp_path), batch_size=16, label=name)
    assert "\x1b" not in str(report) and "an image of" in str(report)
    for _ in range(2):  # The second replaces the first.
        report.save(tmp_path / "report.html")
    page = Tags((tmp_path / "report.html").read_text())
    assert "script" not in page.names and "<script>$\\x^$\\x1b[2J3" in page.text
    assert len(page.sources) == 1 + 16 and all(each.startswith("data:image/") for each in page.sources)

    data = (tmp_path / "a.parquet").read_bytes()
    for path, words in [("a.parquet", "not an earlier report"), ("absent/a.html", "no folder")]:
        with pytest.raises(js.Error, match=words):
            report.save(tmp_path / path)
    assert (tmp_path / "a.parquet").read_bytes() == data


def test_without_matplotlib_a_notebook_still_gets_the_answers(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    text = Tags(js.explore(numbers(400), batch_size=40)._repr_html_()).text
    assert "Keep the default" in text and "pip install 'jaxshard[plot]'" in text
