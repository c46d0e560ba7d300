"""Trains Tunix's `PeftTrainer` on a loader, and keeps the loader's state in Tunix's checkpoints."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

import jaxshard as js


def model_inputs(batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """For `with_gen_model_input_fn`: packed rows, as the arguments of Tunix's default loss."""
    segments, positions = batch["segment_ids"], batch["positions"]
    same_document = segments[:, :, None] == segments[:, None, :]
    # Neither a document's first token nor padding. Tunix knows no `__mask__`, but a masked row is all padding.
    predicted = positions > 0
    if "loss_mask" in batch:
        predicted &= batch["loss_mask"] > 0
    return {
        "input_tokens": batch["tokens"],
        "input_mask": predicted,
        "positions": positions,
        "attention_mask": same_document & jnp.tri(segments.shape[1], dtype=bool),
    }


def train(trainer: Any, loader: js.Loader, eval_loader: js.Loader | None = None) -> None:
    """Does what `trainer.train` does, but goes on from the loader's state in the checkpoint that was restored."""
    with iter(loader) as batches:
        if trainer.train_steps:
            if "jaxshard" not in (metadata := trainer._restored_custom_metadata or {}):
                raise ValueError("This checkpoint has no jaxshard state. Use a new checkpoint_root_directory.")
            batches.set_state(metadata["jaxshard"])

        save = trainer.checkpoint_manager.save
        state = batches.get_state()

        def save_with_state(*arguments: Any, force: bool = False, custom_metadata: Any = None, **options: Any) -> bool:
            # Tunix offers a save after each update. By the last one, which it forces, it has taken a batch too many.
            nonlocal state
            if not force:
                state = batches.get_state()
            metadata = {**(custom_metadata or {}), "jaxshard": state}
            return save(*arguments, force=force, custom_metadata=metadata, **options)

        trainer.checkpoint_manager.save = save_with_state
        # Tunix throws away a batch for each that it has trained on, so it gets that many blanks first.
        trainer.train(itertools.chain(itertools.repeat(None, trainer.iter_steps), batches), eval_loader)
