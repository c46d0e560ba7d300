"""The guide to language models, from a bucket: two hosts and then three get the batches of one that never stopped."""

import json
import re

import pytest

import jaxshard as js
from support import ROOT, bpe, take
from test_manual import blocks, free_address


@pytest.mark.slow
def test_the_recipe_runs_from_an_object_store(tmp_path, s3, warm_python, monkeypatch):
    options, upload = s3
    page = ROOT / "docs/guides/language-models.md"
    (write_data, _), (program, _) = blocks(page, "python")
    ((config, _),) = blocks(page, "yaml")
    (data := tmp_path / "data").mkdir()
    monkeypatch.chdir(data)
    exec(write_data, {})
    url = upload(data)
    bpe(["web code document number 0123456789."], 10, end=True).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "corpus.yaml").write_text(re.sub(r"path: (\w+)", rf"path: {url}/\1", config))
    program = program.replace("corpus.manifest", f"{url}/corpus.manifest")

    def run(name, *commands):
        (tmp_path / "pretrain.py").write_text(program.replace("127.0.0.1:29500", free_address()))
        environment = {"FSSPEC_S3": json.dumps(options), "JAXSHARD_CACHE": str(tmp_path / name)}
        results = warm_python.run_together(commands, cwd=tmp_path, env=environment)
        assert not any(done.returncode for done in results), "".join(done.stderr for done in results)
        return list(map(int, re.findall(r"sum (\d+)", results[0].stdout)))

    run("preparing", ["-m", "jaxshard", "index", "corpus.yaml", "--manifest", f"{url}/corpus.manifest"])
    sums = run("two", *(["pretrain.py", "2", "2", host] for host in "01"))
    sums += run("three", *(["pretrain.py", "4", "3", host] for host in "012"))
    assert not [file for name in ("two", "three") for file in (tmp_path / name).rglob("*") if file.is_file()]

    (data / "corpus.yaml").write_text(config.replace("tokenizer.json", "../tokenizer.json"))
    expected = []
    for batch in take(js.Loader.from_config(data / "corpus.yaml", shuffle=True), 4):
        segments = batch["segment_ids"]
        expected.append(batch["text"][:, 1:][(segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)].sum())
    assert sums == expected
