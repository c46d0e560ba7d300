"""One host of a trainer's run, in that trainer's environment: `host.py TRAINER ADDRESS HOSTS INDEX RUN STEPS`.

It runs in a folder that holds `train.yaml` and `eval.yaml`, and keeps its checkpoints under RUN. For each batch that
reaches a step it prints a line of JSON with the rows on this host's device.
"""

import json
import sys
from pathlib import Path

BATCH_SIZE = 6
LENGTH = 12
VOCABULARY = 96
SAVE_EVERY = 2


def only_loopback(event, arguments):
    """The trainers bring cloud clients with them. All are turned off, and this fails the run if one is not."""
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        address = arguments[0] if "get" in event else arguments[1][0] if isinstance(arguments[1], tuple) else None
        if address not in (None, "127.0.0.1", "::1", "localhost"):
            sys.exit(f"{event} was refused for {address}.")


def report(kind, step, batch):
    import jax

    with jax.transfer_guard("allow"):
        rows = {name: array.addressable_data(0).tolist() for name, array in batch.items()}
    print("\nBATCH", json.dumps({"kind": kind, "step": step, "rows": rows}), flush=True)


def tunix(run, steps):
    import for_tunix
    import jax
    import numpy as np
    import optax
    import tunix
    from flax import nnx
    from orbax.checkpoint import v1
    from tunix.models.llama3 import model as llama
    from tunix.sft import checkpoint_options

    import jaxshard as js

    class Trainer(tunix.PeftTrainer):
        def _prepare_inputs(self, batch):
            report(str(self._mode), self.iter_steps, batch)
            return batch

    every = v1.training.save_decision_policies.FixedIntervalPolicy(SAVE_EVERY)
    config = tunix.TrainingConfig(
        eval_every_n_steps=100,
        max_steps=steps,
        gradient_accumulation_steps=2,
        checkpoint_root_directory=str(run),
        checkpointing_options=checkpoint_options.create_checkpointing_options(save_decision_policy=every),
    )
    sizes = {"embed_dim": 12, "hidden_dim": 12, "num_heads": 1, "num_kv_heads": 1, "head_dim": 12}
    tiny = llama.ModelConfig(num_layers=1, vocab_size=VOCABULARY, rope_theta=100, norm_eps=1e-5, **sizes)
    mesh = jax.sharding.Mesh(np.array(jax.devices())[:, None], ("fsdp", "tp"))
    sharding = jax.NamedSharding(mesh, jax.P("fsdp"))
    loaders = [js.Loader.from_config(f"{name}.yaml", sharding=sharding) for name in ("train", "eval")]
    model = llama.Llama3(tiny, rngs=nnx.Rngs(0))
    weights = nnx.state(model)
    nnx.update(model, jax.device_put(jax.device_get(weights), nnx.get_named_sharding(weights, mesh)))
    with mesh:
        trainer = Trainer(model, optax.adam(1e-2), config).with_gen_model_input_fn(for_tunix.model_inputs)
        for_tunix.train(trainer, *loaders)
    print("\nLOSS", float(trainer.metrics_logger.get_metric_history("", "loss", "train")[-1]))


def maxtext(run, steps):
    import for_maxtext
    import jax
    import maxtext
    from maxtext.common.metric_logger import MetricLogger

    settings = {
        "dataset_type": "grain",
        "grain_train_files": "train.yaml",
        "grain_eval_files": "eval.yaml",
        "train_data_columns": ["tokens"],
        "eval_data_columns": ["tokens"],
        "base_output_directory": run,
        "steps": steps,
        "learning_rate_schedule_steps": 10,
        "learning_rate": 1e-2,
        "eval_interval": 1,
        "enable_checkpointing": True,
        "checkpoint_period": SAVE_EVERY,
        "per_device_batch_size": BATCH_SIZE // jax.device_count(),
        "max_target_length": LENGTH,
        "max_prefill_predict_length": LENGTH,
        "vocab_size": VOCABULARY,
        "base_emb_dim": 12,
        "base_mlp_dim": 12,
        "base_num_query_heads": 1,
        "base_num_kv_heads": 1,
        "base_num_decoder_layers": 1,
        "head_dim": 12,
        "dtype": "float32",
        "prng_impl": "threefry2x32",  # The default draws other weights on another mesh.
        "hardware": "cpu",
        "enable_tensorboard": False,
    }
    write = MetricLogger.buffer_and_write_metrics
    load = for_maxtext.loader
    taken = []

    def report_step(self, metrics, step, *others, is_training=True, **options):
        report("train" if is_training else "eval", step, taken.pop())
        if is_training and step == steps - 1:
            print("\nLOSS", float(metrics["scalar"]["learning/loss"]))
        return write(self, metrics, step, *others, is_training=is_training, **options)

    MetricLogger.buffer_and_write_metrics = report_step
    for_maxtext.loader = lambda *given: load(*given).map(lambda batch: taken.append(batch) or batch)
    base = Path(maxtext.__file__).parent / "configs/decoupled_base_test.yml"  # It turns off all that is Google Cloud's.
    for_maxtext.main(["train.py", str(base), *(f"{key}={value}" for key, value in settings.items())])


def kauldron(run, steps):
    import dataclasses

    import for_kauldron
    import jax
    import optax
    from flax import linen
    from kauldron import kd

    import jaxshard as js

    class Model(linen.Module):
        tokens: kd.kontext.Key = "batch.tokens"

        @linen.compact
        def __call__(self, tokens):
            return {"position": linen.Embed(VOCABULARY, 1)(tokens)[..., 0]}

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Loss(kd.losses.Loss):
        guess: kd.kontext.Key = "preds.position"
        truth: kd.kontext.Key = "batch.positions"

        def get_values(self, guess, truth):
            return (guess - truth) ** 2

    class TrainStep(kd.train.TrainStep):
        def step(self, state, batch, **options):
            with jax.transfer_guard("allow"):
                report("train", int(state.step), batch)
            return super().step(state, batch, **options)

    class Evaluator(kd.evals.Evaluator):
        def step(self, *, step_nr, state, batch):
            report("eval", None, batch)
            return super().step(step_nr=step_nr, state=state, batch=batch)

    def pipeline(name, **options):
        source = js.Loader.from_config(f"{name}.yaml").source
        return for_kauldron.Pipeline(source=source, batch_size=BATCH_SIZE, options=options)

    masked = {"square": Loss(mask="batch.__mask__[:,None]")}
    trainer = kd.train.Trainer(
        seed=7,
        workdir=run,
        train_ds=pipeline("train", shuffle=True, epochs=None),
        eval_ds=pipeline("eval"),
        evals={"eval": Evaluator(run=kd.evals.EveryNSteps(4), num_batches=None, losses=masked)},
        model=Model(),
        trainstep=TrainStep(),
        train_losses={"square": Loss()},
        optimizer=optax.adam(0.1),
        num_train_steps=steps - 1,  # It counts from 0, and takes this step too.
        log_metrics_every=1,
        checkpointer=kd.ckpts.Checkpointer(save_interval_steps=SAVE_EVERY),
    )
    assert trainer.train_ds.element_spec["tokens"].shape == (BATCH_SIZE // jax.process_count(), LENGTH)
    _, last = trainer.train()
    print("\nLOSS", float(last.loss_states["square"].compute()))


if __name__ == "__main__":
    sys.addaudithook(only_loopback)
    import jax

    trainer, address, hosts, index, run, steps = sys.argv[1:]
    del sys.argv[1:]
    jax.distributed.initialize(
        address, int(hosts), int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    {"tunix": tunix, "maxtext": maxtext, "kauldron": kauldron}[trainer](Path(run).absolute(), int(steps))
    jax.distributed.shutdown()
