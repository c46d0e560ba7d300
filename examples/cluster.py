"""What the examples share: several hosts on one machine, a data-parallel mesh, and Orbax checkpoints."""

import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxshard as js


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dir", help="where the data and the checkpoints are kept; by default a temporary folder")
    parser.add_argument("--hosts", type=int, default=1, help="processes on this machine, each with one CPU device")
    parser.add_argument("--stop", type=int, help="save and stop after this step")
    parser.add_argument("--join", nargs=2, help=argparse.SUPPRESS)
    return parser


def launched(arguments: argparse.Namespace, command: list[str]) -> bool:
    """With --hosts, runs `command` once for each and gives True. In each of those, joins the others.

    On a real cluster, the scheduler starts the processes and a plain `jax.distributed.initialize()` joins them.
    """
    if arguments.join:
        address, index = arguments.join
        jax.distributed.initialize(
            address,
            arguments.hosts,
            int(index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    if arguments.join or arguments.hosts == 1:
        return False
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    hosts = [
        subprocess.Popen([sys.executable, *command, "--join", address, str(index)], env=environment)
        for index in range(arguments.hosts)
    ]
    if any([host.wait() for host in hosts]):  # noqa: C419
        sys.exit("A host failed.")
    return True


def data_parallel() -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))


def replicate(modules: Any, sharding: NamedSharding) -> None:
    everywhere = NamedSharding(sharding.mesh, PartitionSpec())
    nnx.update(modules, jax.device_put(jax.device_get(nnx.state(modules)), everywhere))


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


class Checkpoints:
    """Saves Flax modules, which it replicates over the mesh, together with the iterator."""

    def __init__(self, folder: Path, modules: Any, batches: Any, sharding: NamedSharding) -> None:
        self._modules, self._batches = modules, batches
        self._manager = ocp.CheckpointManager(
            folder / "checkpoints", options=ocp.CheckpointManagerOptions(max_to_keep=2)
        )
        replicate(modules, sharding)

    def save(self, step: int) -> None:
        train = ocp.args.StandardSave(nnx.state(self._modules))
        self._manager.save(step, args=ocp.args.Composite(train=train, data=js.checkpoint.Save(self._batches)))

    def restore(self) -> int:
        """Continues from the latest checkpoint, if there is one, and gives its step."""
        if (step := self._manager.latest_step()) is None:
            return 0
        train = ocp.args.StandardRestore(nnx.state(self._modules))
        arguments = ocp.args.Composite(train=train, data=js.checkpoint.Restore(self._batches))
        nnx.update(self._modules, self._manager.restore(step, args=arguments)["train"])
        say(f"resumed after step {step} on {jax.process_count()} host(s)")
        return step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()
