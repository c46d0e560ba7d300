"""One host of a training job. It resumes from the last whole checkpoint, and reports every row that it gets."""

import dataclasses
import hashlib
import itertools
import os
import random
from pathlib import Path

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import psutil

import jaxshard as js
from trial import job

SAVE_EVERY = 3


@dataclasses.dataclass(frozen=True)
class Attempt:
    number: int
    hosts: int
    processes: int
    threads: int
    checkpoints: str
    coordinator: str  # For `jax.distributed`.
    barrier: object  # Without it, this stands in for the collectives that keep hosts in step.


def describe(batch, index=0):
    """By row of the global batch and by field: the type, the shape and a digest of the bytes. `index` is the host's."""
    described = {}
    for name, column in batch.items():
        size = len(column)
        pieces = [(range(index * size, (index + 1) * size), column)]
        if isinstance(column, jax.Array):
            pieces = [(range(size)[shard.index[0]], np.asarray(shard.data)) for shard in column.addressable_shards]
        for ours, values in pieces:
            assert not values.dtype.hasobject, name
            for row, value in zip(ours, values, strict=True):
                digest = hashlib.blake2b(value.tobytes(), digest_size=16).hexdigest()
                described.setdefault(str(row), {})[name] = f"{values.dtype} {value.shape} {digest}"
    return described


def _join_job(attempt, index):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)  # Global arrays then have the types of NumPy's batches.
    address = attempt.coordinator
    jax.distributed.initialize(
        address, attempt.hosts, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.sharding.PartitionSpec("data"))


def _despite_a_killed_worker(batches, report, rng):
    """The batches, while one worker is killed. That counts once the loader has missed it, so it had work left."""
    fatal_step = rng.randrange(SAVE_EVERY)
    victim = None
    for step in itertools.count():
        try:
            yield next(batches)
        except StopIteration:
            return
        except js.Error as error:
            if not victim or "A worker process was killed by signal 9" not in str(error):
                raise
            report(worker_killed=victim.pid)
            victim = None
        if step == fatal_step and (workers := psutil.Process().children()):
            victim = rng.choice(workers)
            victim.kill()


def _evict(report, attempt, index):
    """Indexes other data, which takes from the full cache folder whatever no other host is using."""
    indexes = Path(os.environ["JAXSHARD_CACHE"], "indexes")
    before = set(indexes.glob("*.v1.*"))
    (other := Path(attempt.checkpoints).with_name(f"other-{attempt.number}-{index}.jsonl")).write_text('{"x": 1}\n')
    js.open(other)
    report(evicted=[path.name for path in before if not path.exists()])


def train(report, round, site, attempt, index):
    sharding = _join_job(attempt, index) if round.distributed else grain.sharding.ShardOptions(index, attempt.hosts)
    if round.outputs == "cache folder":
        _evict(report, attempt, index)
    manager = ocp.CheckpointManager(attempt.checkpoints)
    done = manager.latest_step() or 0
    renamed = round.renamed and done and attempt.number % 2  # A fresh run under another name has another order.
    machine = {"threads": attempt.threads, "processes": attempt.processes, "memory": round.memory}
    loader = job.loader(round, site, renamed=renamed, sharding=sharding, **machine)
    rng = random.Random(f"{round.seed} {attempt.number} {index}")

    with iter(loader) as batches, manager:
        if done:
            manager.restore(done, args=ocp.args.Composite(data=js.checkpoint.Restore(batches)))
        report(resumed_at=done)
        for step, batch in enumerate(_despite_a_killed_worker(batches, report, rng), done):
            job.steer(round, batches, step + 1, renamed)
            report(step=step, rows=describe(batch, index), state=batches.get_state())
            if (step + 1) % SAVE_EVERY == 0:
                if not round.distributed:
                    attempt.barrier.wait()
                if round.distributed or index == 0:
                    manager.save(step + 1, args=ocp.args.Composite(data=js.checkpoint.Save(batches)))
                if attempt.number % 3:  # Otherwise steps are so quick that few kills would find a whole checkpoint.
                    manager.wait_until_finished()
    if round.distributed:
        jax.distributed.shutdown()
