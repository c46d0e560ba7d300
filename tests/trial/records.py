"""The records, each a function of its id, and what users' functions do to them. Workers import this, so it is light."""

import io

import numpy as np

import jaxshard as js

LONGEST = 16  # Tokens in a record.


def tokens(number):
    """No two records share a token."""
    return np.arange(number * LONGEST, number * LONGEST + 1 + number * 7 % LONGEST)


def record(number):
    return {"id": number, "episode": number // 9, "x": number / 2, "tokens": tokens(number)}


def end_token(source):
    """It is a token of no record."""
    return (1000 * source + 999) * LONGEST


def flaw(number):
    """What is wrong with its line, in a file of text."""
    return {3: "broken", 7: "null", 12: "no numbers"}.get(number % 17)


def red(number):
    return 30 + number * 37 % 200


def jpeg(number):
    """Its red tells the record, and its green and blue tell the crop."""
    from PIL import Image

    rows, columns = np.mgrid[: 20 + number % 13, : 24 + number % 11]
    pixels = np.dstack([np.full_like(rows, red(number)), 60 + 3 * rows, 60 + 3 * columns]).astype(np.uint8)
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=90)
    return stream.getvalue()


def from_npy(data):
    """`np.load` parses the header with `ast`, which now and then fails in threads under Python 3.11.7."""
    return np.frombuffer(data, "<i8", offset=data.index(b"\n", 10) + 1)


def parse(stored):
    """Gives the records of all formats the same fields and types."""
    fields = dict(stored)
    if "record" in fields:
        fields["tokens"] = np.frombuffer(fields.pop("record"), "<i8")
    if "npy" in fields:
        fields["tokens"] = from_npy(fields.pop("npy"))
    if "label" in fields:  # A folder's file holds only a picture.
        del fields["label"]
        fields["tokens"] = tokens(int(fields.pop("__key__").rpartition("/")[2].removesuffix(".jpg")))
    fields["tokens"] = np.asarray(fields["tokens"], np.int64)
    return record(int(fields["tokens"][0]) // LONGEST) | fields


def parse_text(stored):
    return {name: value for name, value in parse(stored).items() if name != "jpg"}


def pad(fields):
    """As `js.Pad` does, which would make each worker import Grain."""
    mask = np.arange(LONGEST) < len(fields["tokens"])
    return fields | {"tokens": np.resize(fields["tokens"], LONGEST) * mask, "tokens_mask": mask}


def add_square(fields):
    return fields | {"square": int(fields["id"]) ** 2}


def is_kept(fields):
    return fields["id"] % 5 != 2


def kind(fields):
    return int(fields["id"]) % 3


def tokenize(text):
    return [int(word) for word in text.split()]


def tokenize_chat(text):
    return {"tokens": tokenize(text), "loss_mask": [token % 2 for token in tokenize(text)]}


class Noise:
    def random_map(self, fields, rng):
        return fields | {"noise": rng.random()}


class Lines(js.Format):
    """A format of one's own: a record is a line of numbers."""

    suffixes = (".lines",)

    def index(self, file):
        lengths = list(map(len, file.read().splitlines(keepends=True)))
        blocks = [lengths[start : start + 11] for start in range(0, len(lengths), 11)]
        return {"block_sizes": list(map(len, blocks)), "offsets": np.cumsum([0, *map(sum, blocks)]).tolist()}

    def read(self, file, index, block, fields):
        start, stop = index["offsets"][block : block + 2]
        file.seek(start)
        return {"tokens": [np.array(line.split()).astype(np.int64) for line in file.read(stop - start).splitlines()]}
