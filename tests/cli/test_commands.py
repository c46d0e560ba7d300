"""The command, as people and scripts run it."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._formats.files import Files
from jaxshard.shuffle import Stratified
from support import bpe, compiled, state_after, write_parquet, write_tar, write_tars


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("jaxshard"), "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("index", "inspect", "plan", "show", "bench"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "jax", "grain", "pyarrow", "pydantic"}


def test_index(run, tmp_path):
    write_tars(tmp_path / "data", [3, 4])
    assert run("index", "data", "--index-dir", "index", "--json")[0]["records"] == 7
    assert len(list(tmp_path.glob("index/*.jsidx"))) == 2


def test_index_reads_the_lengths_for_a_configs_buckets(run, tmp_path):
    pq.write_table(pa.table({"tokens": [[1] * (n % 7 + 1) for n in range(50)]}), tmp_path / "rows.parquet")
    config = tmp_path / "config.yaml"
    config.write_text("{source: rows.parquet, index_dir: kept, batch_size: 4, buckets: {fields: tokens, lengths: 8}}")
    run("index", config)
    built = sorted(tmp_path.glob("kept/lengths-*"))
    js.Loader.from_config(config).read(0)
    assert built and built == sorted(tmp_path.glob("kept/*"))


def test_index_writes_a_manifest_that_the_other_commands_take(run, tmp_path):
    write_tars(tmp_path / "tars", [3, 4])
    assert "7 records in 2 files" in run("index", "tars", "--fields", "cls", "--manifest", "m")
    assert list(js.open(tmp_path / "m")) == list(js.open(tmp_path / "tars", fields=["cls"]))
    assert "001.tar" in run("show", "m", "--step", "1", "--batch-size", "4", "--shuffle", "false")
    assert "is not replaced" in run("index", "tars", "--manifest", "m", status=1)


def test_inspect(run, tmp_path):
    write_parquet(tmp_path / "data", [25, 10])
    (facts,) = run("inspect", "data", "--json")["sources"]
    assert (facts["files"], facts["records"], facts["blocks"], facts["block_records"]) == (2, 35, 4, [5, 10, 10])
    assert facts["fields"] == {"id": "int64", "x": "fixed_size_list<element: float>[3]", "text": "string"}
    assert "Every record was read" in run("inspect", "data/000.parquet", "data/001.parquet", "--verify")


def test_verify_lists_the_bad_records_as_plain_text(run, tmp_path):
    key = "[red]\x1b[2J"
    members = [("0.cls", b"1"), (f"{key}.cls", b"?"), ("2.cls", b"2"), ("2.json", b"{"), (".DS_Store", b"")]
    write_tar(tmp_path / "a.tar", members)
    bad = run("inspect", "a.tar", "--verify", "--json", status=1)["bad"]
    assert len(bad) == 2
    assert "record 2 (key '2')" in bad[1]
    text = run("inspect", "a.tar", "--verify", status=1)
    assert "\x1b" not in text
    assert all(words in text for words in ("[red]", "2 records lack a field", "Skipped hidden files: 1."))


@pytest.mark.slow
def test_plan(run, tmp_path):
    write_parquet(tmp_path / "data", [8000], 10, width=100)
    options = "plan", "data", "--hosts", 4, "--batch-size", 64, "--memory", "200kB", "--fields", "x"
    found = run(*options, "--json", "--plot", "plan.png")
    report = js.explore(js.open("data", fields=["x"]), batch_size=64, hosts=4, memory="200kB")
    assert found["recommended"] == repr(report.schedule) != "Global()"
    fits = {row["forecast"]["schedule"]: row["forecast"]["fits"] for row in found["schedules"]}
    assert fits[found["recommended"]] and not fits["Global()"]
    assert run(*options, "--html", "plan.html") == f"{report}\n"
    assert report._repr_html_() in (tmp_path / "plan.html").read_text()
    assert "not an earlier report" in run(*options, "--html", "plan.png", status=1)
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert "plan.png exists" in run(*options, "--plot", "plan.png", status=1)


def test_show(run, tmp_path):
    source = js.open(write_tars(tmp_path / "data", [50, 50]))
    loader = js.Loader(source, batch_size=8, shuffle=Stratified(4), seed=3, epochs=None)
    options = "--batch-size", 8, "--shuffle", "Stratified(4)", "--seed", 3
    rows = run("show", "data", "--step", 81234, *options, "--json")["records"]
    assert [row["record"] for row in rows] == loader.records(81234).tolist()
    assert all((r["key"], r["file"][-7:]) == (f"{r['record']:06d}", f"00{r['record'] // 50}.tar") for r in rows)

    Path("run.yaml").write_text("{source: data, batch_size: 8, shuffle: {type: Stratified, lanes: 4}, seed: 3}")
    Path("state.json").write_text(json.dumps(state_after(loader, 5)))
    text = run("show", "run.yaml", "--step", 2, "--state", "state.json")
    assert [int(line.split()[1]) for line in text.splitlines()[2:10]] == loader.records(7).tolist()


def test_show_lists_the_documents_of_packed_rows_and_reads_each_block_once(run, tmp_path, monkeypatch):
    texts = [f"line {n}\n\x1b" * (1 + n % 3) for n in range(60)]
    bpe(texts, 5).save("tokenizer.json")
    pq.write_table(pa.table({"text": texts}), "a.parquet", row_group_size=20)
    pack = "{field: text, length: 64, mode: best_fit, end_token: false, tokenizer: tokenizer.json}"
    source = f"{{path: a.parquet, pack: {pack}}}"
    Path("run.yaml").write_text(
        f"{{mixture: {{sources: {{a: {source}, b: {source}}}}}, batch_size: 16, shuffle: true}}"
    )
    batch = js.Loader.from_config("run.yaml").read(0)
    tokenizer = compiled(bpe(texts, 5))

    reads = []
    read_block = Files.read_block
    monkeypatch.setattr(Files, "read_block", lambda files, block: reads.append(block) or read_block(files, block))
    rows = run("show", "run.yaml", "--step", 0, "--text", "--json")["records"]
    assert sorted(reads) == [0, 0, 0, 0, 1, 1, 2, 2]  # Each source reads block 0 as it opens, too.
    for row, tokens, segment_ids in zip(rows, batch["text"], batch["segment_ids"], strict=True):
        assert len(row["documents"]) == segment_ids.max()
        for each in row["documents"]:
            assert tokenizer.decode(tokens[each["start"] : each["stop"]].tolist()) == each["text"]
            assert each["text"] == texts[each["index"]]

    out = run("show", "run.yaml", "--step", 0, "--text")
    assert out.split()[:9] == ["row", "record", "epoch", "file", "index", "source", "start", "stop", "text"]
    assert sum("\\n\\x1b" in line for line in out.splitlines()) == batch["segment_ids"].max(1).sum()
    assert run("show", "run.yaml", "--step", 0).split()[6:9] == ["start", "stop", "---"]


def test_bench(run, tmp_path):
    write_parquet(tmp_path / "data", [1000])
    found = run("bench", "data", "--seconds", 0.2, "--batch-size", 10, "--json")
    assert found["records_per_second"] == pytest.approx(10 * found["steps_per_second"])
    assert found["wait_seconds"][found["bottleneck"]] == max(found["wait_seconds"].values())


def test_bench_does_not_blame_storage_that_it_did_not_read(run, tmp_path):
    write_parquet(tmp_path / "data", [1000], group=1000)
    assert "faster storage" not in str(run("bench", "data", "--seconds", 0.2, "--batch-size", 10))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("inspect absent", 1, "No file matches"),
        ("inspect absent.yaml", 1, "cannot be read"),
        ("inspect data --fields idd", 1, "Did you mean 'id'"),
        ("plan data", 1, "Give --batch-size"),
        ("plan data --batch-size 10 --hosts 4", 1, "does not divide"),
        ("plan data --batch-size 8 --memory much", 1, "memory must be"),
        ("show data --step 1 --batch-size 4 --shuffle false --text", 1, "Give a config with pack"),
        ("show data --step 1 --batch-size 4", 1, "Give --shuffle"),
        ("show data --step 1 --batch-size 4 --shuffle exit()", 1, "Unknown schedule"),
        ("show data --step -1 --batch-size 4 --shuffle true", 1, "no step -1"),
        ("show data --step x", 2, "--step"),
        ("inspekt data", 2, "inspect"),
    ],
)
def test_errors_take_one_line(run, tmp_path, arguments, status, words):
    write_parquet(tmp_path / "data", [20])
    (line,) = run(*arguments.split(), status=status).splitlines()
    assert line.startswith("error: ")
    assert words in line


def test_inspect_lists_the_splits(run, tmp_path):
    write_parquet(tmp_path / "data/train", [5, 5])
    write_parquet(tmp_path / "data/test", [3])
    assert "test 1, train 2" in run("inspect", "data")
    (facts,) = run("inspect", "data", "--split", "test", "--json")["sources"]
    assert (facts["records"], facts["splits"]) == (3, {"test": 1, "train": 2})
