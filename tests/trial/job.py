"""The user's code: a round's source and loader. Indexers, hosts and the uninterrupted run all call it."""

from unittest import mock

import jaxshard as js
from trial import records
from trial.formats import FORMATS
from trial.rounds import BATCH_SIZE

SHARES = {"train": 0.8, "valid": 0.2}
OFFSETS = [-1, 0, 2]


def selection(count):
    """Out of order, and with a repeat."""
    return [*range(count // 2, count), 0, *range(count // 3)]


def weight(number):
    return number % 3


def _options(round, site, number):
    format = FORMATS[round.formats[number]]
    options = format.options | site.network | {"index_dir": f"{site.outputs}/indexes"}
    if format.columns and round.batches != "images":
        options["fields"] = ["id", "episode", "x"] + ["tokens"] * (round.batches != "columns")
    return options


def prepare_manifests(round, site, executor):
    for number, paths in enumerate(site.paths):
        js.prepare(paths, f"{site.outputs}/{number}.manifest", executor=executor, **_options(round, site, number))


def _open(round, site, number, executor):
    options = _options(round, site, number)
    if not round.manifest:
        return js.open(site.paths[number], executor=executor, **options)
    unpinned = {name: value for name, value in options.items() if name in ("format", *site.network)}
    return js.open(f"{site.outputs}/{number}.manifest", executor=executor, **unpinned)


def _view(name, source, site):
    match name:
        case "select":
            return source.select(selection(len(source)))
        case "split":
            return source.split(SHARES)["train"]
        case "map":
            return source.map(records.add_square, version=1)
        case "filter":
            return source.filter(records.is_kept, version=1, fields=["id"])
        case "join":
            scores = js.open(site.scores, index_dir=f"{site.outputs}/indexes", **site.network)
            return source.join(scores, on="id", other_on="key", missing="skip")
        case "windows":
            return source.windows({"x": OFFSETS}, within="episode")


def _source(round, site, number, executor):
    source = _open(round, site, number, executor)
    needs_fields = {*round.views} - {"select", "split"} or round.weighted or round.packed or round.batches == "buckets"
    if needs_fields and not FORMATS[round.formats[number]].columns:
        source = source.map(records.parse if round.batches == "images" else records.parse_text, version=1)
    for name in round.views:
        source = _view(name, source, site)
    if round.written:
        # So little data would otherwise make one task.
        with mock.patch.multiple("jaxshard._write.plan", LEAST_TASK_BYTES=1, PIECE_BYTES=1000, GROUP_BYTES=2000):
            options = {"shuffle": round.written == "shuffled", "executor": executor} | site.network
            source = js.write(source, f"{site.outputs}/written-{number}", **options)
    if round.weighted:
        weights = weight(source.column("id"))
        source = source.weighted(weights, length=int(weights.sum()))
    if round.packed:
        keep_tokens = round.rng("packing").random() < 0.5
        source = js.Packed(source, "tokens", length=records.LONGEST, mode=round.batches, keep_tokens=keep_tokens)
    return source


def loader(round, site, executor=None, **options):
    sources = {str(number): _source(round, site, number, executor) for number in range(len(round.formats))}
    source = sources["0"]
    if len(sources) > 1:
        weights = round.weights and dict(zip(sources, round.weights, strict=True))
        source = js.Mixture(sources, weights, layout=round.layout)
    match round.batches:
        case "images":  # A batch of this size leaves a worker through shared memory.
            crops = [js.image.RandomResizedCrop("jpg", 64), js.image.RandomFlip("jpg")]
            options["transforms"] = [*crops, records.parse, js.Pad("tokens", records.LONGEST)]
        case "padded":
            options["transforms"] = [records.parse_text, records.pad, records.Noise()]
        case "buckets":
            options["transforms"] = [records.parse_text, records.Noise()]
            options["buckets"] = js.Buckets("tokens", [4, 9, records.LONGEST], window=4 * BATCH_SIZE)
    order = {"shuffle": round.shuffle, "seed": round.seed, "epochs": round.epochs}
    return js.Loader(source, batch_size=BATCH_SIZE, **order, **options)
