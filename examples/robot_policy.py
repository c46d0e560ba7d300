"""Trains a small Flax policy on a LeRobot data set that it records; stops, and resumes.

    python examples/robot_policy.py
    python examples/robot_policy.py --dir RUN --hosts 2   # run it again to resume

A white robot steers to a red goal. From its last two pictures, the policy predicts its next eight moves.
"""

import json
import sys
import tempfile
from pathlib import Path

import av
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
from flax import nnx

import cluster
import jaxshard as js

CAMERA = "observation.images.top"
EPISODES, HELD_OUT, LENGTH = 100, 10, 12
FPS, SIDE, CHUNK = 10, 32, 8


def picture(robot: np.ndarray, goal: np.ndarray) -> np.ndarray:
    grid = np.stack(np.mgrid[:SIDE, :SIDE], -1) / SIDE
    white, red = (np.exp(-np.square((grid - place) / 0.15).sum(-1)) for place in (robot, goal))
    return (255 * np.stack([np.maximum(white, red), white, white], -1)).astype(np.uint8)


def record(root: Path) -> None:
    """Writes the layout of version 3, with all the episodes in one table and one video."""
    episode, frame = np.divmod(np.arange(EPISODES * LENGTH), LENGTH)
    starts, goals = np.random.default_rng(0).uniform(0.1, 0.9, (2, EPISODES, 2))[:, episode]
    robots = goals + (starts - goals) * 0.9 ** frame[:, None]
    actions = (0.1 * (goals - robots)).astype(np.float32)
    file = "chunk-000/file-000"
    for folder in ("data", f"videos/{CAMERA}", "meta/episodes"):
        (root / folder / file).parent.mkdir(parents=True)

    with av.open(root / f"videos/{CAMERA}/{file}.mp4", "w") as video:
        stream = video.add_stream("h264", FPS, {"g": "2"}, width=SIDE, height=SIDE)
        for pixels in map(picture, robots, goals):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())
    frames = {"action": pa.FixedSizeListArray.from_arrays(actions.ravel(), 2), "timestamp": np.float32(frame / FPS)}
    frames |= {"frame_index": frame, "episode_index": episode, "task_index": 0 * episode}
    pq.write_table(pa.table(frames), root / f"data/{file}.parquet", row_group_size=LENGTH)

    numbers = np.arange(EPISODES)
    episodes = {"episode_index": numbers, "length": np.full(EPISODES, LENGTH)}
    for place in ("data", f"videos/{CAMERA}"):
        episodes |= {f"{place}/chunk_index": 0 * numbers, f"{place}/file_index": 0 * numbers}
    episodes[f"videos/{CAMERA}/from_timestamp"] = numbers * LENGTH / FPS
    episodes[f"videos/{CAMERA}/to_timestamp"] = (numbers + 1) * LENGTH / FPS
    pq.write_table(pa.table(episodes), root / f"meta/episodes/{file}.parquet")
    pq.write_table(pa.table({"task_index": [0], "task": ["Go to the red dot."]}), root / "meta/tasks.parquet")
    statistics = {"action": {"mean": actions.mean(0).tolist(), "std": actions.std(0).tolist()}}
    (root / "meta/stats.json").write_text(json.dumps(statistics))
    features = {name: {"dtype": "float32" if name in ("action", "timestamp") else "int64"} for name in frames}
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "features": features | {CAMERA: {"dtype": "video"}},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    (root / "meta/info.json").write_text(json.dumps(info))


class Policy(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(2 * SIDE * SIDE * 3, 64, rngs=rngs)
        self.out = nnx.Linear(64, CHUNK * 2, rngs=rngs)

    def __call__(self, pictures: jax.Array) -> jax.Array:
        return self.out(nnx.gelu(self.hidden(pictures.reshape(len(pictures), -1) / 255))).reshape(-1, CHUNK, 2)


@nnx.jit
def errors(model: Policy, batch: dict, statistics: dict) -> jax.Array:
    """The sum of the squared errors of the normalised moves, and their count. Those past an episode's end are none."""
    targets = (batch["action"] - statistics["mean"]) / statistics["std"]
    counted = batch["action_mask"] & batch["__mask__"][:, None]
    return jnp.stack([jnp.square(model(batch[CAMERA]) - targets).mean(-1).sum(where=counted), counted.sum()])


@nnx.jit
def train_step(model: Policy, optimizer: nnx.Optimizer, batch: dict, statistics: dict) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: jnp.divide(*errors(model, batch, statistics)))(model)
    optimizer.update(model, gradients)
    return loss


def train(folder: Path, stop: int | None) -> None:
    sharding = cluster.data_parallel()
    training, held_out = (
        js.open(folder / "data", fields=[CAMERA, "action"], episodes=episodes)
        for episodes in (range(HELD_OUT, EPISODES), range(HELD_OUT))
    )
    statistics = training.statistics["action"]
    offsets = {CAMERA: [-1, 0], "action": range(CHUNK)}
    loader = js.Loader(training.windows(offsets), batch_size=32, shuffle=True, epochs=3, sharding=sharding)
    model = Policy(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    with iter(loader) as batches, cluster.Checkpoints(folder, (model, optimizer), batches, sharding) as checkpoints:
        for step, batch in enumerate(batches, checkpoints.restore() + 1):
            loss = train_step(model, optimizer, batch, statistics)
            if step % 50 == 0 or step == stop:
                cluster.say(f"step {step} of {len(loader)}: loss {loss:.6f}")
                checkpoints.save(step)
            if step == stop:
                return

    evaluation = js.Loader(held_out.windows(offsets), batch_size=32, sharding=sharding)
    total, count = np.sum([jax.device_get(errors(model, batch, statistics)) for batch in evaluation], axis=0)
    cluster.say(f"held-out error: {total / count:.6f} over {count:.0f} moves")


def main() -> None:
    arguments = cluster.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.dir or scratch).absolute()
        if not (folder / "data").exists():
            record(folder / "data")
        if cluster.launched(arguments, [*sys.argv, "--dir", str(folder)]):
            return
        if arguments.dir is None:
            train(folder, stop=arguments.stop or 40)
            arguments.stop = None
        train(folder, arguments.stop)


if __name__ == "__main__":
    main()
