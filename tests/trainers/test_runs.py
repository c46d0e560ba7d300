"""The real trainers stop on two hosts and go on with three. `make test-trainers` installs them and runs this."""

import collections
import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import jaxshard as js
from support import free_port, take
from trainers.host import BATCH_SIZE, LENGTH, VOCABULARY

ROOT = Path(__file__).parents[2]
STOP, STEPS = 3, 6
# With those of conftest.py, these keep the trainers from the network.
OFFLINE = {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def write_data(folder):
    random = np.random.default_rng(0)
    for name, documents, more in [("train", 50, "shuffle: true\nseed: 7\nepochs: null"), ("eval", 15, "")]:
        with open(folder / f"{name}.jsonl", "w") as file:
            for size in random.integers(2, 8, documents).tolist():
                tokens = random.integers(2, VOCABULARY, size).tolist()
                print(json.dumps({"tokens": tokens, "loss_mask": [n >= size // 2 for n in range(size)]}), file=file)
        pack = f"{{field: tokens, length: {LENGTH}, aligned: [loss_mask], end_token: 1}}"
        config = f"version: 1\nsource: {{path: {name}.jsonl, pack: {pack}}}\nbatch_size: {BATCH_SIZE}\n{more}\n"
        (folder / f"{name}.yaml").write_text(config)


def run_hosts(python, trainer, folder, name, hosts, steps):
    """Returns each host's output. If one fails, the others are ended, since they would wait for it."""
    address = f"127.0.0.1:{free_port()}"
    path = os.pathsep.join([str(ROOT), str(ROOT / "examples/trainers")])
    environment = os.environ | OFFLINE | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": path}
    environment.pop("XLA_FLAGS", None)  # They suit the tests' JAX, and each trainer has another.
    logs = [folder / f"{name}-{index}-of-{hosts}.log" for index in range(hosts)]
    with contextlib.ExitStack() as stack:
        processes = []
        for index, log in enumerate(logs):
            command = [python, Path(__file__).with_name("host.py"), trainer, address, hosts, index, name, steps]
            outputs = {"stdout": stack.enter_context(log.open("w")), "stderr": subprocess.STDOUT}
            process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, **outputs)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.2)
    for status, log in zip(statuses, logs, strict=True):
        assert not status, log.read_text()[-5000:]
    return [log.read_text() for log in logs]


def outcome(outputs):
    """Returns the steps that were trained, the global batches of each kind, and the last loss."""
    batches, steps = collections.defaultdict(list), []
    for parts in zip(*(map(json.loads, re.findall(r"^BATCH (.*)", text, re.M)) for text in outputs), strict=True):
        first = parts[0]
        batches[first["kind"]].append({f: [row for part in parts for row in part["rows"][f]] for f in first["rows"]})
        steps += [first["step"]] if first["kind"] == "train" else []
    return steps, batches, float(re.findall(r"^LOSS (.*)", outputs[0], re.M)[-1])


@pytest.mark.parametrize("trainer", ["tunix", "maxtext", "kauldron"])
def test_a_run_goes_on_with_another_number_of_hosts(trainer, tmp_path):
    if not (environments := os.environ.get("JAXSHARD_TRAINERS")):
        pytest.skip("Each trainer needs an environment of its own: run `make test-trainers`.")
    python = Path(environments, trainer, "bin/python").absolute()
    write_data(tmp_path)

    all_steps, whole, loss = outcome(run_hosts(python, trainer, tmp_path, "whole", 1, STEPS))
    early_steps, before, _ = outcome(run_hosts(python, trainer, tmp_path, "stopped", 2, STOP))
    late_steps, after, resumed_loss = outcome(run_hosts(python, trainer, tmp_path, "stopped", 3, STEPS))

    per_update = 2 if trainer == "tunix" else 1  # It accumulates gradients.
    assert all_steps == list(range(STEPS * per_update))
    assert early_steps == all_steps[: STOP * per_update]
    # Kauldron saves before a step, so it takes the last one again.
    resumed_at = (STOP - 1 if trainer == "kauldron" else STOP) * per_update
    assert late_steps == all_steps[resumed_at:]
    assert before["train"] == whole["train"][: len(early_steps)]
    assert after["train"] == whole["train"][resumed_at:]
    assert resumed_loss == pytest.approx(loss, rel=1e-3)

    field = "inputs" if trainer == "maxtext" else "tokens"
    for name, given in [("train", whole["train"]), ("eval", after["eval"])]:
        loader = js.Loader.from_config(tmp_path / f"{name}.yaml")
        expected = [batch["tokens"].tolist() for batch in take(loader, len(given))]
        assert len(expected) > 1 and [batch[field] for batch in given] == expected * (len(given) // len(expected))
