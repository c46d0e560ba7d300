"""The user's code: a round's source and loader. Indexers, hosts and the uninterrupted run all call it."""

import jaxshard as js
from robots import TOP
from trial import media, records
from trial.formats import FORMATS
from trial.rounds import BATCH_SIZE

SHARES = {"train": 0.8, "valid": 0.2}
OFFSETS = [-1, 0, 2]
CATEGORIES = 50
NEW_NAME = "renamed"  # It sorts after the other sources' names.
_SKIPPING = {"on_error": "skip", "max_skipped": 0.5}


def selection(count):
    """Out of order, and with a repeat."""
    return [*range(count // 2, count), 0, *range(count // 3)]


def weight(number):
    return number % 3


def _index_dir(round, site):
    return None if round.outputs == "cache folder" else f"{site.outputs}/indexes"


def _options(round, site, number):
    format = FORMATS[round.formats[number]]
    options = format.options | site.network | {"index_dir": _index_dir(round, site)}
    if format.columns and not format.only and round.batches != "images":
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


def _view(name, source, round, site):
    match name:
        case "select":
            return source.select(selection(len(source)))
        case "split":
            return source.split(SHARES)["train"]
        case "map":
            return source.map(records.add_square, version=1)
        case "filter":
            options = _SKIPPING if round.batches in ("text", "chats") else {}
            return source.filter(records.is_kept, version=1, fields=["id"], **options)
        case "join":
            scores = js.open(site.scores, index_dir=_index_dir(round, site), **site.network)
            return source.join(scores, on="id", other_on="key", missing="skip")
        case "windows":
            across_gaps = False if round.views[2:] else None  # The default would refuse so many gaps.
            return source.windows({"x": OFFSETS}, within="episode", across_gaps=across_gaps)


def _source(round, site, number, executor):
    source = _open(round, site, number, executor)
    needs_fields = {*round.views} - {"select", "split"} or round.weighted or round.packed
    if (needs_fields or round.batches in ("buckets", "groups")) and not FORMATS[round.formats[number]].columns:
        source = source.map(records.parse if round.batches == "images" else records.parse_text, version=1)
    if round.batches == "frames":
        source = source.windows({TOP: OFFSETS})
    for name in round.views:
        source = _view(name, source, round, site)
    if round.written:
        options = {"shuffle": round.written == "shuffled", "executor": executor} | site.network
        source = js.write(source, f"{site.outputs}/written-{number}", **options)
    if round.weighted:
        weights = weight(source.column("id"))
        source = source.weighted(weights, length=int(weights.sum()))
    return _packed(round, source, number) if round.packed else source


def _packed(round, source, number):
    options = {"length": records.LONGEST + 1, "keep_tokens": round.rng("packing").choice([None, False, False, True])}
    match round.batches:
        case "text":
            options |= {"tokenize": records.tokenize, "end_token": records.end_token(number)}
            return js.Packed(source, "text", **options, **_SKIPPING)
        case "chats":
            return js.Packed(source, "text", tokenize=records.tokenize_chat, **options, **_SKIPPING)
    return js.Packed(source, "tokens", mode=round.batches, **options)


def names(round, renamed=False):
    return [NEW_NAME if renamed else "0", *map(str, range(1, len(round.formats)))]


def steer(round, batches, done, renamed=False):
    """Call it after each step, with the count of those that are done."""
    if round.reweight and done == round.reweight[0]:
        batches.reweight(dict(zip(names(round, renamed), round.reweight[1], strict=True)))


def loader(round, site, executor=None, renamed=False, **options):
    sources = {name: _source(round, site, number, executor) for number, name in enumerate(names(round, renamed))}
    source = next(iter(sources.values()))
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
        case "groups":
            options["transforms"] = [records.parse_text, records.pad, records.Noise()]
            options["buckets"] = js.Groups(records.kind, batch_sizes=round.batch_sizes, version=1)
        case "table":
            dense = [js.Categories("episode", buckets=CATEGORIES), js.Stack(["id", "episode"], "stacked")]
            options["transforms"] = [*dense, js.Pad("tokens", records.LONGEST, side="left")]
        case "frames":
            options["transforms"] = [records.pad]
        case "media":
            clip, sound = js.video.RandomClip("video", media.CLIP_FRAMES), js.audio.Resample("sound", media.RATE)
            options["transforms"] = [clip, sound, js.image.RandomResizedCrop("pictures", 16), records.pad]
    order = {"shuffle": round.shuffle, "seed": round.seed, "epochs": round.epochs}
    loader = js.Loader(source, batch_size=BATCH_SIZE, id_field=round.id_field, **order, **options)
    return loader.map(lambda batch: batch | {"real": batch["__mask__"]}) if round.mapped else loader
