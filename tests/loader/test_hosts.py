"""Real processes under jax.distributed, on loopback; and the examples."""

import json
import re

import pytest

import jaxshard as js
from jaxshard._native import build
from jaxshard._views.mixture import sources_of
from loader import test_groups
from loader.test_buckets import assert_padded, write
from support import ROOT, free_port, state_after, take, write_parquet

pytestmark = pytest.mark.timeout(600)


def run_hosts(python, commands, devices):
    return python.run_together(commands, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)})


def run_job(python, task, folder, hosts, devices):
    """Each host's reports."""
    command = [ROOT / "tests/host.py", task, folder, f"127.0.0.1:{free_port()}", hosts]
    done = run_hosts(python, [[*command, index] for index in range(hosts)], devices)
    statuses = [host.returncode for host in done]
    assert -9 in statuses if task == "killed" else not any(statuses), [host.stderr for host in done]
    logs = [folder / f"{task}-{index}-of-{hosts}.jsonl" for index in range(hosts)]
    return [list(map(json.loads, log.read_text().splitlines())) for log in logs]


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # Orbax leaves event loops unclosed.
def test_rows_come_from_the_sharding_and_hosts_must_agree(warm_python, tmp_path):
    from orbax.checkpoint import v1

    source = js.open(write_parquet(tmp_path / "data", [40, 32], width=4))
    logs = run_job(warm_python, "layouts", tmp_path, 4, 2)
    reports = [{facts.pop("name"): facts for facts in log} for log in logs]
    low, high = [0, 1, 2, 3], [4, 5, 6, 7]
    for name, rows in {
        "data parallel": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "model axis across hosts": [low, low, high, high],
        "interleaved": [[0, 4], [1, 5], [2, 6], [3, 7]],
        "sequence axis across hosts": [low, low, high, high],
        "irregular": [[0, 1], [2, 3, 4, 5], [2, 3, 6, 7], high],
        "replicated": [low + high] * 4,
    }.items():
        assert [host[name] for host in reports] == [{"steps": 9, "rows": ours} for ours in rows]
    assert [host["none"]["ids"] for host in reports] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    for name in ("seed", "schedule", "data"):
        assert all(f"disagree on the {name}" in host[name]["error"] for host in reports)
    for host in reports:  # One has turned the kernel off, which matters if the others have it.
        error = host["decoder"]["error"]
        assert "disagree on the JPEG decoder" in error if any(build.FOLDER.glob(build.library_name())) else not error

    assert len(list(tmp_path.glob("v1/data/*.json"))) == 1
    with iter(js.Loader(source, batch_size=4)) as batches:
        v1.load_checkpointables(tmp_path / "v1", {"data": batches})
        assert next(batches)["id"].tolist() == [8, 9, 10, 11]


def test_the_comparison_suits_any_thread_and_order_and_names_a_missing_host(warm_python, tmp_path):
    write_parquet(tmp_path / "data", [6])
    first, second, other = sum(range(6)), sum(range(6, 12)), sum(range(100, 106))
    for index, log in enumerate(run_job(warm_python, "comparisons", tmp_path, 3, 1)):
        got = {facts.pop("name"): facts for facts in log}
        assert got["main thread"] == got["asked again"] == {"sum": first}
        assert got["side thread"] == {"sums": [second, other]}
        assert got["either order"] == {"positions": [6, 6]}
        odd_host = 0 if index == 2 else 2
        assert re.search(f"disagree on the position: host {index} .* host {odd_host} has", got["position"]["error"])
        assert index != 1 or "is closed" in got["closed"]["error"]
        assert got["mended"] == {"sum": second}
        assert index == 1 or re.match(rf"Host {index} has waited \d+ seconds for host 1 to", got["time-out"]["error"])
        assert got["one more loader on one host"] == {"sums": [first, other]}
        assert got["fork"]["ids"] == [2 * index, 2 * index + 1]
        assert "cannot run in a forked process" in got["fork"]["error"]
        assert got["no service"]["sum"] == first
        disagreement, refusal = got["no service"]["errors"]
        assert "disagree on the seed" in disagreement and "Call jax.distributed.initialize()" in refusal


def test_a_preempted_job_steps_on_to_a_save(warm_python, tmp_path):
    write_parquet(tmp_path / "data", [40])
    [first], [second] = run_job(warm_python, "preempted", tmp_path, 2, 1)
    assert first == second == {"step": first["step"], "position": 4 * first["step"]}
    assert first["step"] >= 3


def test_a_killed_job_resumes_on_other_host_counts(warm_python, tmp_path):
    write_parquet(tmp_path / "data", [50, 37], width=4)
    expected = run_job(warm_python, "uninterrupted", tmp_path, 1, 4)[0]
    assert len(expected) == 17
    for task, hosts, steps in [("killed", 2, expected[:9]), ("resumed", 1, expected[6:]), ("resumed", 4, expected[6:])]:
        for log in run_job(warm_python, task, tmp_path, hosts, 4 // hosts):
            assert log == [facts | {"loss": pytest.approx(facts["loss"], rel=1e-5)} for facts in steps]


def test_buckets_give_all_hosts_the_shapes_and_batches_of_one(warm_python, tmp_path):
    (tmp_path / "data").mkdir()
    source = write(tmp_path / "data/a.parquet", range(101))
    buckets = js.Buckets("x", [3, 6, 12], window=40)
    loader = js.Loader(source, batch_size=8, shuffle=js.shuffle.Stratified(4), epochs=2, buckets=buckets)
    alone = take(loader)
    assert_padded(alone)
    assert len({batch["x"].shape for batch in alone}) > 1

    # The hosts have an index folder of their own, so they race to measure the lengths.
    for *steps, last in run_job(warm_python, "buckets", tmp_path, 2, 2):
        for step, batch in zip(steps, alone, strict=True):
            assert step["batch"] == {field: column.tolist() for field, column in batch.items()}
            assert step["shapes"] == [[2, batch["x"].shape[1]]] * 2
            assert step["tokens"] == batch["x_mask"].sum()
        assert steps[6]["state"] == state_after(loader, 7)
        assert "disagree on the buckets" in last["error"]


def test_groups_give_all_hosts_the_keys_and_batches_of_one_from_its_state(warm_python, tmp_path):
    (tmp_path / "data").mkdir()
    source = test_groups.write(tmp_path / "data/a.parquet", range(101))
    groups = js.Groups("width", batch_sizes={2: 16, 5: 4})
    loader = js.Loader(source, batch_size=8, shuffle=js.shuffle.Stratified(4), epochs=2, buckets=groups)
    (tmp_path / "state.json").write_text(json.dumps(state_after(loader, 5)))
    alone = take(loader)[5:]
    assert {batch["x"].shape for batch in alone} == {(16, 2), (8, 3), (4, 5), (8, 7)}
    for *steps, last in run_job(warm_python, "groups", tmp_path, 2, 2):
        for step, batch in zip(steps, alone, strict=True):
            assert step["batch"] == {field: column.tolist() for field, column in batch.items()}
            assert step["total"] == batch["x"].sum()
        assert steps[1]["state"] == state_after(loader, 7)
        assert "disagree on the groups" in last["error"]


@pytest.fixture
def example(warm_python):
    """Gives what an example prints. The hosts that it starts are fresh interpreters, each with its own hash seed."""

    def run(name, *arguments):
        done = warm_python.run(ROOT / f"examples/{name}.py", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_digits_example(example, tmp_path):
    demo = example("digits")
    assert "resumed after step 175" in demo
    right = int(re.search(r"held-out accuracy: (\d+) of 359", demo)[1])
    assert right > 340
    spread = example("digits", "--dir", tmp_path, "--hosts", 2, "--format", "parquet")
    losses = [dict(re.findall(r"step (\d+) of 450: loss ([\d.]+)", out)) for out in (demo, spread)]
    assert float(losses[1]["450"]) == pytest.approx(float(losses[0]["450"]), rel=0.01)
    assert abs(int(re.search(r"accuracy: (\d+) of 359", spread)[1]) - right) <= 1


def test_the_grain_loader_example_resumes_exactly(example):
    uninterrupted, note, resumed = example("grain_loader").splitlines()
    assert (note, resumed) == ("resumed after step 30", uninterrupted)
    assert int(re.fullmatch(r"step 67: .* accuracy: (\d+) of 359", resumed)[1]) > 310


def test_the_language_model_resumes_on_more_hosts_with_new_weights(example, warm_python, tmp_path, monkeypatch):
    outs = [example("language_model", "--dir", tmp_path, "--stop", 6)]
    # These hosts are started for the example, as a scheduler would.
    command = [ROOT / "examples/language_model.py", "--dir", tmp_path, "--hosts", 2, "--stop", 12, "--docs", 0.3]
    address = f"127.0.0.1:{free_port()}"
    done = run_hosts(warm_python, [[*command, "--join", address, index] for index in range(2)], 1)
    assert [host.returncode for host in done] == [0] * 2, [host.stderr for host in done]
    outs.append("".join(host.stdout for host in done))
    assert "rows so far: {'code': 36, 'docs': 84}" in outs[0]
    assert "rows so far: {'code': 120, 'docs': 120}" in outs[1]
    steps = re.findall(r"loss ([\d.]+), token sum (\d+)", "".join(outs))
    assert float(steps[11][0]) < float(steps[5][0]) < float(steps[0][0])

    monkeypatch.syspath_prepend(ROOT / "examples")
    from language_model import make_loader

    before, after = make_loader(tmp_path, 0.7), make_loader(tmp_path, 0.3)
    state = state_after(before, 6)
    records = [before.records(n) for n in range(6)] + [after.records(n, state=state) for n in range(6)]
    by_id = js.Mixture(sources_of(before.source))
    assert [sum(by_id[n]["text"].sum() for n in ids) for ids in records] == [int(total) for _, total in steps]
    assert len({n for ids in records for n in ids}) == 240
