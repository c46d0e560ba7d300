"""The code in the README, the docs and the docstrings runs, and their links lead somewhere."""

import doctest
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from support import (
    ROOT,
    bpe,
    encoded,
    tar_bytes,
    write_array_records,
    write_files,
    write_tar,
    write_tfds,
)
from tfrecords import write_tfrecords

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What the pages leave to the reader: a model, and a cluster to join.
READERS_OWN = """
import jax
import numpy

jax.distributed.initialize = lambda: None
params = {"steps": numpy.zeros(1)}

def train_step(params, batch):
    return {"steps": params["steps"] + 1}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    picture = encoded(np.full((30, 40, 3), 99, np.uint8), "JPEG")
    for shard in range(4):
        members = [(f"{n}.{field}", data) for n in range(40) for field, data in [("jpg", picture), ("cls", b"%d" % n)]]
        write_tar(folder / f"data/train-{shard:03d}.tar", members)
    texts = [f"document number {n} " * (1 + n % 9) for n in range(800)]
    bpe(texts, 10).save(str(folder / "tokenizer.json"))
    documents = {"text": texts, "tokens": [list(text.encode()) for text in texts]}
    clicks = {"label": np.arange(800) // 400, "count": [None, 1] * 400, "score": np.linspace(0, 1, 800)}
    for name, columns in [("web", documents), ("code", documents), ("clicks", clicks)]:
        (folder / "data" / name).mkdir()
        pq.write_table(pa.table(columns), folder / f"data/{name}/0.parquet", row_group_size=50)
    for path in ["train/cat/0.jpg", "train/cat/1.jpg", "train/dog/0.jpg", "val/cat/0.jpg", "val/dog/0.jpg"]:
        write_files(folder / "data/pets", {path: picture})
    classes = [(f"{name}.tar", tar_bytes([(f"{name}_{n}.JPEG", picture) for n in range(4)])) for name in ("n01", "n02")]
    write_tar(folder / "data/imagenet/ILSVRC2012_img_train.tar", classes)
    write_array_records(folder / "data/records", [5])
    write_tfrecords(folder / "data/examples", [20, 20])
    write_tfds(folder / "data/tfds").parent.rename(folder / "data/tfds/cifar10")
    return folder


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or blocks(p, "console")], ids=lambda p: p.stem
)
def test_a_pages_code_runs(page, samples, warm_python, tmp_path, request):
    folder, code = shutil.copytree(samples, tmp_path / "work"), "\n".join(blocks(page, "python"))
    environment = {}
    if "s3://" in code:
        options, upload = request.getfixturevalue("s3")
        upload(folder / "data", "s3://bucket/train")
        environment["FSSPEC_S3"] = json.dumps(options)
    for config in blocks(page, "yaml"):
        (folder / config.splitlines()[0].removeprefix("# ")).write_text(config)
    commands = [["-c", READERS_OWN + code]] if code else []
    for line in "".join(blocks(page, "console")).splitlines():
        commands.append(["-m", *shlex.split(line.removeprefix("$ "))])
    for command in commands:
        if page.name == "README.md":  # As a newcomer runs it, with nothing imported beforehand.
            fresh = [sys.executable, *command]
            done = subprocess.run(fresh, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
        else:
            done = warm_python.run(*command, cwd=folder, env=environment)
        assert done.returncode == 0, done.stderr


def public_objects():
    """Every class, function and method that users can reach by a public name."""
    found = {"iterator": type(iter(js.Loader([1], batch_size=1)))}
    for module in (js, js.analysis, js.checkpoint, js.image, js.shuffle):
        found |= {name: getattr(module, name) for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
    methods = [
        getattr(kind, name)
        for kind in filter(inspect.isclass, found.values())
        for name in dir(kind)
        if not name.startswith("_") and inspect.isroutine(getattr(kind, name))
    ]
    ours = [method for method in methods if (getattr(method, "__module__", None) or "").startswith("jaxshard")]
    return list(found.values()), list(dict.fromkeys(ours))


@pytest.mark.filterwarnings("ignore")  # The examples leave files and figures open, for brevity.
def test_the_docstrings_give_arguments_and_examples_that_run(samples, tmp_path, monkeypatch):
    names, methods = public_objects()
    assert [each for each in names + methods if not inspect.getdoc(each)] == []
    assert [each for each in names if ">>>" not in each.__doc__] == []
    for each in names:
        arguments = [] if each in (js.Error, js.shuffle.Schedule, names[0]) else inspect.signature(each).parameters
        assert [name for name in arguments if name not in each.__doc__] == [], each
    for number, each in enumerate(names + methods):
        monkeypatch.chdir(shutil.copytree(samples, tmp_path / str(number)))
        given = {"js": js, "np": np, "grain": grain}
        example = doctest.DocTestParser().get_doctest(each.__doc__ or "", given, each.__qualname__, None, 0)
        assert not doctest.DocTestRunner().run(example).failed, each


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
