"""Times one loader on one workload, in that loader's own environment, and prints a JSON line. loaders.py runs it.

    PYTHONPATH=PEERS_DIR python contender.py NAME WORKLOAD DATA_DIR [the options of peers.py]
    PYTHONPATH=PEERS_DIR python contender.py convert FORMAT WORKLOAD DATA_DIR

It adds jaxshard, and the workload big-jpeg-tar, to the scripts in PEERS_DIR, whose measurement it uses unchanged.
The peers' worker processes import this file again, so importing it starts nothing.
"""

import itertools
import json
import runpy
import sys
from pathlib import Path

import common
import peers

FOLDER = Path(peers.__file__).parent
common.WORKLOADS["big-jpeg-tar"] = (1_000, 64, 200)


class Job(common.Job):
    def __init__(self, workload, root, **options):
        super().__init__(workload, root, **options)
        if workload == "big-jpeg-tar":
            self.ext, self.files = "jpg", sorted(map(str, (self.root / workload).glob("*.tar")))


common.Job = peers.Job = Job


@peers.peer("jaxshard._loader.loader", "jaxshard._sources.opening", "jaxshard.image")
def jaxshard(job):
    """The variant is the lanes of Stratified, or "global". Without one, it is `shuffle=True` and nothing else."""
    import jaxshard as js

    shuffle = js.shuffle.Stratified(int(job.variant)) if job.variant.isdigit() else True
    shuffle = js.shuffle.Global() if job.variant == "global" else shuffle
    transforms = [js.image.RandomResizedCrop("jpg", 224), js.image.RandomFlip("jpg")] * (job.ext == "jpg")
    transforms += [js.Decode(["cls"])] * bool(job.ext)
    for epoch in itertools.count():
        # Each epoch opens the files anew, so that no block and no part of an index is carried over.
        source = js.open(job.files, keys=True) if job.ext else js.open(job.files)
        for batch in js.Loader(
            source, batch_size=job.batch, shuffle=shuffle, seed=epoch, remainder="drop", transforms=transforms
        ):
            if job.ext:
                batch = {"id": batch["__key__"].astype(int), "label": batch["cls"], "data": batch[job.ext]}
            yield batch


def main() -> None:
    if sys.argv[1] == "convert":
        del sys.argv[1]
        runpy.run_path(str(FOLDER / "convert.py"), run_name="__main__")
        return
    if sys.argv[2] == "big-jpeg-tar":  # Peers keep their best settings for jpeg-tar.
        best = json.loads((FOLDER / "best.json").read_text()).get(f"{sys.argv[1]} jpeg-tar", {})
        sys.argv += [f"--{name}={value}" for name, value in best.items()]
    peers.main()


if __name__ == "__main__":
    main()
