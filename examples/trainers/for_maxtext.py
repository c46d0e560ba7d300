"""MaxText's `train.py`, on the packed rows of jaxshard configs, with the loader's state in MaxText's checkpoints.

python for_maxtext.py MODEL.yml dataset_type=grain grain_train_files=train.yaml grain_eval_files=eval.yaml ...
"""

import functools
from typing import Any, Self

import numpy as np

import jaxshard as js

FIELDS = [side + kind for side in ("inputs", "targets") for kind in ("", "_segmentation", "_position")]


def maxtext_fields(field: str, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Packed rows, under MaxText's names. A target counts where its segment is not 0."""
    tokens, segments, positions = rows[field], rows["segment_ids"], rows["positions"]
    predicted = (positions > 0) & (rows.get("loss_mask", 1) > 0)  # Neither padding, nor a document's first token.
    targets, target_segments = (np.pad(each[:, 1:], [(0, 0), (0, 1)]) for each in (tokens, segments * predicted))
    return dict(zip(FIELDS, [tokens, segments, positions, targets, target_segments, positions], strict=True))


def loader(path: str, field: str, batch_size: int, sharding: Any) -> js.Loader:
    transforms = [functools.partial(maxtext_fields, field)]
    rows = js.Loader.from_config(path, batch_size=batch_size, sharding=sharding, batch_transforms=transforms)
    return rows.map(lambda batch: {name: batch[name] for name in FIELDS})  # No `__mask__`: a masked row has no targets.


class Evaluation:
    """A loader, as the iterator that MaxText resets before each evaluation."""

    def __init__(self, loader: js.Loader) -> None:
        self._loader = loader
        self.reset()

    def reset(self) -> None:
        self._batches = iter(self._loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        return next(self._batches)


def check(config: Any) -> None:
    """Refuses the settings under which MaxText would repeat or lose rows without a word."""
    if config.dataset_type != "grain":
        raise ValueError("Set dataset_type=grain: with any other, MaxText saves no data state.")
    for key in ("enable_emergency_checkpoint", "enable_multi_tier_checkpointing", "enable_rampup_batch_size"):
        if getattr(config, key):
            raise ValueError(f"With {key}, MaxText's checkpoints do not say which rows it has trained on.")
    if config.global_batch_size_to_load != config.global_batch_size_to_train_on:
        raise ValueError("MaxText would drop rows under expansion_factor_real_data, or per_device_batch_size < 1.")


def create_data_iterator(config: Any, mesh: Any) -> tuple[Any, Evaluation | None]:
    from maxtext.utils.sharding import get_input_data_sharding

    check(config)
    sharding = get_input_data_sharding(config, mesh)
    size = config.global_batch_size_to_load
    batches = iter(loader(config.grain_train_files, config.train_data_columns[0], size, sharding))
    if config.eval_interval <= 0:
        return batches, None
    size = config.global_batch_size_to_load_eval
    return batches, Evaluation(loader(config.grain_eval_files, config.eval_data_columns[0], size, sharding))


def main(argv: list[str]) -> None:
    from maxtext.common import grain_utility
    from maxtext.input_pipeline import input_pipeline_interface
    from maxtext.trainers.pre_train import train

    input_pipeline_interface.create_data_iterator = create_data_iterator
    # MaxText lets the iterator save itself, but would then look for a file from each host.
    grain_utility.for_restore = lambda manager, step, batches, factor: grain_utility.GrainCheckpointable(batches)
    train.main(argv)


if __name__ == "__main__":
    from absl import app

    app.run(main)
