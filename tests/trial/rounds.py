"""What a round is, and how it is drawn."""

import dataclasses
import random

from jaxshard.shuffle import Block, Buffer, Global, Sequential, Sliding, Stratified
from trial.formats import FORMATS

BATCH_SIZE = 12
VIEWS = ["select", "split", "map", "filter", "join", "windows"]
BATCHES = ["images", "images", "padded", "columns", "table", "buckets", "groups", "concat", "best_fit"]
PACKED = ("concat", "best_fit", "text", "chats")
PLACES = ["local", "local", "faulty HTTP", "faulty S3", "faulty GCS", "MinIO"]


@dataclasses.dataclass(frozen=True)
class Round:
    seed: int
    formats: list[str]  # One for each source. Several are mixed.
    shuffle: object = True
    views: list[str] = dataclasses.field(default_factory=list)  # From the lowest up, in each source.
    written: str | None = None  # After those views, the source goes through `js.write`.
    weighted: bool = False
    batches: str = "padded"  # One of `BATCHES`, or of a format's `only`.
    weights: list[int] | None = None  # Of a mixture.
    layout: str = "spread"
    reweight: tuple[int, list[int]] | None = None  # After so many steps, the mixture gets these weights.
    renamed: bool = False  # Whether the mixture's first source has another name in every second attempt.
    id_field: str | None = None
    mapped: bool = False  # By `loader.map`.
    memory: str | None = None  # Of the hosts. It is too little for the open blocks.
    epochs: int = 2
    files: list[int] = dataclasses.field(default_factory=lambda: [30, 7, 41, 22])  # Their counts of records.
    place: str = "local"
    outputs: str = "local"  # Where indexes and written sources go. With "cache folder", indexes get evicted.
    cache_bytes: str | None = None
    manifest: bool = False  # Whether hosts open what `js.prepare` has left, or else the files.
    dask: bool = False
    distributed: bool = False  # With `jax.distributed` and global arrays, or else with `ShardOptions`.
    kills: int = 5  # At most so many of indexers, and as many of hosts.
    processes: list[int] = dataclasses.field(default_factory=lambda: [0, 0, 1, 2])  # Each attempt draws one.

    @property
    def packed(self):
        return self.batches in PACKED

    @property
    def batch_sizes(self):
        """By key of `js.Groups`. Under `jax.distributed`, there may be four or six devices."""
        return {0: 24} if self.distributed else {0: 24, 1: 6}

    def ids(self, source):
        """Those that are written for one of the sources."""
        return range(1000 * source, 1000 * source + sum(self.files))

    def rng(self, purpose):
        return random.Random(f"{self.seed} {purpose}")

    def choices(self):
        """For the report."""
        flags = {
            f"js.write {self.written}": self.written,
            "weighted": self.weighted,
            "Mixture": len(self.formats) > 1,
            "reweight": self.reweight,
            "renamed": self.renamed,
            "id_field": self.id_field,
            "loader.map": self.mapped,
        }
        machinery = {
            "disk cache": self.cache_bytes,
            "indexes in MinIO": self.outputs == "MinIO",
            "evicting cache folder": self.outputs == "cache folder",
            "little memory": self.memory,
            "manifest": self.manifest,
            "Dask": self.dask,
            "jax.distributed": self.distributed,
        }
        return {
            "formats": sorted(set(self.formats)),
            "views": self.views + [name for name, chosen in flags.items() if chosen],
            "batches": [f"Packed {self.batches}" if self.packed else self.batches],
            "schedules": ["shuffle=True" if self.shuffle is True else type(self.shuffle).__name__],
            "files": [self.place],
            "with": [name for name, chosen in machinery.items() if chosen],
        }


def _schedules(rng):
    size = rng.randint(5, 90)
    lanes = rng.randint(1, 6)
    flag = rng.random() < 0.5
    stratified = Stratified(rng.choice([1, 2, 4, 16]), interleave=rng.random() < 0.5)
    windowed = [Block(size, lanes, flag), Sliding(size, lanes), Buffer(size, lanes, flag)]
    return [True, Global(), Sequential(lanes), stratified, *windowed]


def _formats_for(batches):
    needs = {"images": "pictures", "columns": "columns", "table": "columns"}.get(batches)
    plain = [name for name, format in FORMATS.items() if not format.only and (not needs or getattr(format, needs))]
    return [name for name, format in FORMATS.items() if batches in format.only] or plain


def draw(seed, number, *, minio):
    """A trial's round. Without `minio`, it needs none."""
    rng = random.Random(f"{seed} {number}")

    def deal(purpose, options):
        """As from a deck of cards, so that a few rounds cover all the options."""
        deck, card = divmod(number, len(options))
        return random.Random(f"{seed} {purpose} {deck}").sample(options, len(options))[card]

    first = deal("format", list(FORMATS))
    batches = deal("batches", BATCHES)
    if first not in _formats_for(batches):
        batches = rng.choice(FORMATS[first].only or ["padded", "buckets", "groups", "concat", "best_fit"])
    formats = [first, *rng.choices(_formats_for(batches), k=deal("sources", [0, 0, 0, 1, 1, 2]))]
    weights = rng.choice([None, *2 * [[rng.randint(1, 4) for _ in formats]]]) if formats[1:] else None
    reweight = rng.randint(1, 3), rng.sample(range(5), len(formats))

    place = deal("place", PLACES)
    if (place == "MinIO" and not minio) or (place == "faulty HTTP" and {"folder", "LeRobot"} & {*formats}):
        place = "faulty S3"  # HTTP cannot list.
    views = [view for view in [deal("view", [*VIEWS, None, None])] if view]
    views += rng.sample([view for view in VIEWS if view not in views], rng.randint(0, 2) if views else 0)
    is_text = batches in ("text", "chats")  # Only some views can pass over its bad lines.
    unfit = ["map", "join", "windows"] if is_text else ["windows"] * (batches == "frames")
    views = [view for view in views if view not in unfit]
    memory = deal("memory", [None, None, None, "6KiB"])
    outputs = ["local", "cache folder", *2 * ["MinIO"] * (minio and place in ("local", "MinIO"))]
    small_cache = "512KiB" if "ArrayRecord" in formats else "128KiB"  # It must hold such a file twice.
    return Round(
        seed=rng.getrandbits(64),
        formats=formats,
        shuffle=True if memory else deal("schedule", _schedules(rng)),  # Any other would be refused.
        views=rng.sample(views, len(views)),
        written=None if is_text else deal("written", [None, None, None, "in order", "shuffled"]),
        weighted=deal("weighted", [False, False, True]) and batches not in PACKED,
        batches=batches,
        weights=weights,
        layout=rng.choice(["spread", "by_source"]),
        reweight=reweight if weights and rng.random() < 0.7 else None,
        renamed=len(formats) > 1 and rng.random() < 0.5,
        id_field=deal("id_field", [None, "record_id"]),
        mapped=deal("mapped", [False, False, True]),
        memory=memory,
        epochs=rng.randint(2, 3),
        files=[rng.randint(2, 50) for _ in range(6 - len(formats))] + [40],
        place=place,
        # One source has one set of storage options, so its files and its indexes are on one server or on disk.
        outputs=rng.choice(outputs),
        cache_bytes=None if place == "local" else rng.choice([None, small_cache, "1GiB"]),
        manifest=deal("manifest", [False, True]) and "LeRobot" not in formats,  # None can hold it.
        dask=deal("dask", [False, False, True]),
        distributed=deal("distributed", [False, False, False, True]),
        # These kinds' transforms make each worker import Grain and JAX, which takes seconds.
        processes=[0, 0, 0, 0, 0, 0, 1, 2] if batches in ("images", "media", "table") else [0, 0, 0, 1, 2],
    )
