"""One round: write the data, load it undisturbed, and then prepare and load it again through faults and kills."""

import dataclasses
import json
import os
from pathlib import Path
from unittest import mock

from support import host as shard
from trial import host, indexing, job, sites, small, training, written_data


def uninterrupted(round, folder, counts):
    """Writes the data, and loads it on one host, with no manifest. Gives each step's rows and state."""
    round = dataclasses.replace(round, manifest=False)
    sites.write_data(round, folder / "data/bucket")
    batches = []
    steps = []
    with (
        mock.patch.dict(os.environ, JAXSHARD_CACHE=str(folder / "uninterrupted/user-cache")),
        small.sizes(),
        sites.calm(round, folder / "data/bucket", folder / "uninterrupted") as site,
        iter(job.loader(round, site, sharding=shard(0, 1), threads=1)) as iterator,
    ):
        for batch in iterator:
            batches.append(batch)
            job.steer(round, iterator, len(batches))
            state = json.loads(json.dumps(iterator.get_state()))
            steps.append({"rows": host.describe(batch), "state": state})
    counts["compared"]["rows with the written data"] += written_data.check(round, batches)
    return steps


def play(round, folder, minio, counts):
    """Raises AssertionError at the first thing that is wrong. `counts` has a `Counter` for each line of the report."""
    expected = uninterrupted(round, folder, counts)
    with sites.troubled(round, folder / "data/bucket", folder, minio, counts) as site:
        indexing.prepare(round, site, folder, counts)
        if round.written:
            _compare_written(round, folder / "uninterrupted", site.outputs, minio, counts)
        training.train(round, site, folder, expected, counts)
    counts["compared"]["global batches"] += len(expected)
    for heading, names in round.choices().items():
        counts[heading].update(names)


def _compare_written(round, undisturbed, outputs, minio, counts):
    """`js.write` leaves the same files. Only its receipt differs, which is named for the versions of its input."""

    def files(folder):
        if str(folder).startswith("s3://"):
            client = sites.s3_client(minio)
            found = {path.rpartition("/")[2]: data for path, data in client.cat(client.find(folder)).items()}
        else:
            found = {path.name: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
        return {name: data for name, data in found.items() if not name.startswith("_jaxshard-v")}

    for source in range(len(round.formats)):
        wanted = files(undisturbed / f"written-{source}")
        assert files(f"{outputs}/written-{source}") == wanted, f"js.write has left other files for source {source}."
        counts["compared"]["written files"] += len(wanted)
