"""The code in the README, the docs and the docstrings runs and prints what they show, and the site is whole.

A `text` block after a `python` one, a comment after a `print`, and the lines under a `$` command are checked as its
output; `...` matches anything. A block that starts with a file's name, as `# train.py`, is saved as that, and every
`yaml` block is loaded as a config. Blocks marked `sh` or `py` are not run: they install things or need a cluster.
"""

import doctest
import html
import inspect
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from robots import write_robot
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
from videos import numbered_video

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These make their own data, and run as pasted. A guide may ask the reader for a tokenizer.
FROM_NOTHING = [ROOT / "README.md", ROOT / "docs/tutorial.md", *ROOT.glob("docs/guides/*.md")]

# What the other pages leave to the reader: a model, and a cluster to join.
READERS_OWN = """
import jax
import numpy

jax.distributed.initialize = lambda: None
params = {"steps": numpy.zeros(1)}

def train_step(params, batch):
    return {"steps": params["steps"] + 1}
"""


def blocks(page, language):
    """Each block's text, with that of any `text` block right after it."""
    pattern = rf"^```{language}\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def file_name(block):
    """The name that its first line gives it, as `# train.py` does."""
    found = re.match(r"# (\w+\.(py|yaml))\n", block)
    return found and found[1]


def check_output(shown, printed):
    printed = re.sub(r"^\[Gloo\].*\n", "", printed, flags=re.MULTILINE)  # JAX's CPU collectives greet each other.
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), f"Shown:\n{shown}Printed:\n{printed}"


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    picture = encoded(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8), "JPEG")
    for shard in range(4):
        members = [(f"{n}.{field}", data) for n in range(40) for field, data in [("jpg", picture), ("cls", b"%d" % n)]]
        write_tar(folder / f"data/train-{shard:03d}.tar", members)
    texts = [f"document number {n} " * (1 + n % 9) for n in range(800)]
    bpe(texts, 10, end=True).save(str(folder / "tokenizer.json"))
    documents = {"text": texts, "tokens": [list(text.encode()) for text in texts]}
    clicks = {"label": np.arange(800) // 400, "count": [None, 1] * 400, "score": np.linspace(0, 1, 800)}
    for name, columns in [("web", documents), ("code", documents), ("clicks", clicks)]:
        (folder / "data" / name).mkdir()
        pq.write_table(pa.table(columns), folder / f"data/{name}/0.parquet", row_group_size=50)
    for path in ["train/cat/0.jpg", "train/cat/1.jpg", "train/dog/0.jpg", "val/cat/0.jpg", "val/dog/0.jpg"]:
        write_files(folder / "data/pets", {path: picture})
    classes = [(f"{name}.tar", tar_bytes([(f"{name}_{n}.JPEG", picture) for n in range(4)])) for name in ("n01", "n02")]
    write_tar(folder / "data/imagenet/ILSVRC2012_img_train.tar", classes)
    write_tar(folder / "data/videos.tar", [(f"{n}.mp4", numbered_video(30)) for n in range(2)])
    write_robot(folder / "data/robot", codec="h264")
    write_array_records(folder / "data/records", [5])
    write_tfrecords(folder / "data/examples", [20, 20])
    write_tfds(folder / "data/tfds").parent.rename(folder / "data/tfds/cifar10")
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(blocks(page, language) for language in ("python", "console", "yaml"))],
    ids=lambda page: page.relative_to(ROOT).as_posix().removeprefix("docs/").removesuffix(".md"),
)
def test_a_pages_code_runs_and_prints_what_it_shows(page, samples, warm_python, tmp_path, request):
    folder, environment = tmp_path / "work", {}
    if page in FROM_NOTHING:
        folder.mkdir()
        shutil.copy(samples / "tokenizer.json", folder)
    else:
        shutil.copytree(samples, folder)
    if page.name == "tutorial.md":
        environment["JAX_NUM_CPU_DEVICES"] = "1"
    for text, _ in blocks(page, "python") + blocks(page, "yaml"):
        if name := file_name(text):
            (folder / name).write_text(re.sub(r"127\.0\.0\.1:\d+", free_address(), text))

    snippets = [(code, shown) for code, shown in blocks(page, "python") if not file_name(code)]
    for config, _ in blocks(page, "yaml"):
        snippets.append((f"import jaxshard\njaxshard.Loader.from_config({file_name(config)!r}).read(0)\n", ""))
    program = "".join(code + "print(end='\\f')\n" for code, _ in snippets)
    if "s3://" in program:
        options, upload = request.getfixturevalue("s3")
        upload(folder / "data", "s3://bucket/train")
        environment["FSSPEC_S3"] = json.dumps(options)
    if snippets:
        if page.name == "README.md":  # With nothing imported beforehand, either.
            fresh = [sys.executable, "-c", program]
            done = subprocess.run(fresh, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
        else:
            prelude = "" if page in FROM_NOTHING else READERS_OWN
            done = warm_python.run("-c", prelude + program, cwd=folder, env=environment)
        assert done.returncode == 0, done.stderr
        for (code, shown), printed in zip(snippets, done.stdout.split("\f")[:-1], strict=True):
            check_output(shown or "".join(re.findall(r"^ *print\(.*\)  # (.*\n)", code, re.MULTILINE)), printed)

    session = "".join(text for text, _ in blocks(page, "console"))
    for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE):
        commands = [shlex.split(command) for command in line.removesuffix("; wait").split(" & ")]
        commands = [words[1:] if words[0] == "python" else ["-m", *words] for words in commands]
        results = warm_python.run_together(commands, cwd=folder, env=environment)
        assert not any(done.returncode for done in results), "".join(done.stderr for done in results)
        if shown:
            check_output(shown, "".join(done.stdout for done in results))


def public_objects():
    """Every class, function and method that users can reach by a public name."""
    found = {"iterator": type(iter(js.Loader([1], batch_size=1)))}
    for module in (js, js.analysis, js.audio, js.checkpoint, js.image, js.shuffle, js.video):
        found |= {name: getattr(module, name) for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
    methods = [
        getattr(kind, name)
        for kind in filter(inspect.isclass, found.values())
        for name in dir(kind)
        if not name.startswith("_") and inspect.isroutine(getattr(kind, name))
    ]
    ours = [method for method in methods if (getattr(method, "__module__", None) or "").startswith("jaxshard")]
    return list(found.values()), list(dict.fromkeys(ours))


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_site_builds_and_its_reference_has_every_public_name(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "docs/build.py", tmp_path / "site"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    reference = (tmp_path / "site/docs/reference.html").read_text()
    entries = set(re.findall(r'<h[34] id="([\w.]+)"', reference))
    words = set(re.findall(r"\w+", html.unescape(re.sub(r"<[^>]*>", " ", reference))))

    modules = (js, js.analysis, js.audio, js.checkpoint, js.image, js.shuffle, js.video)
    kinds = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    for private in (type(iter(js.Loader([1], batch_size=1))), js.ArraySource.__base__):
        kinds[f"{private.__module__}.{private.__name__}"] = private
    _, methods = public_objects()
    wanted = {path for path, kind in kinds.items() if not inspect.ismodule(kind)}
    for path, kind in kinds.items():
        own = vars(kind) if inspect.isclass(kind) else ()
        wanted |= {f"{path}.{name}" for name in own if not name.startswith("_") and getattr(kind, name) in methods}
    described_once = {f"jaxshard.shuffle.{name}.order" for name in js.shuffle.__all__ if name != "Schedule"}
    assert wanted - entries == described_once

    # What has no entry of its own, such as an argument or a report's figure.
    pinned = re.findall(r"^(?:js|<\w+>)\.(.*)", (ROOT / "tests/fixtures/public.txt").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?<![\w=])[A-Za-z]\w*", " ".join(pinned))) - words == set()


def test_links_lead_somewhere_in_the_repository():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor and f"\n::: {anchor}\n" not in target.read_text():
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_the_source_files_that_the_pages_name_exist():
    text = "".join(page.read_text() for page in PAGES)
    named = [ROOT / name for name in re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.py", text)]
    named += [ROOT / "jaxshard" / name for name in re.findall(r"`(_[a-z]+/[\w/]+\.py)`", text)]
    assert named and [path for path in named if not path.exists()] == []


def test_the_pages_that_other_files_name_exist():
    folders = ("benchmarks", "configs", "examples", "jaxshard", "notebooks", "tests")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    texts = [path.read_text() for path in files if path.suffix in (".py", ".c", ".h", ".yaml", ".ipynb")]
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", "".join(texts)))
    assert named and [name for name in named if not (ROOT / name).exists()] == []
