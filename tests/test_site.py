"""`make docs` fails on whatever would lead a reader nowhere. The manual here is a small one, with the real settings."""

import re
import shutil
import subprocess
import sys

import pytest

from support import ROOT, write_files

pytestmark = pytest.mark.slow

NAV = "nav:\n  - README.md\n  - CHANGELOG.md\n  - docs/tutorial.md\n"
MANUAL = {
    "README.md": "# Home\n\n[Part](docs/tutorial.md#part)\n",
    "CHANGELOG.md": "# Changelog\n",
    "docs/tutorial.md": "# Page\n\n## Part\n\n[Home](../README.md) [Config](../configs/a.yaml)\n",
    "benchmarks/a.py": "",
    "configs/a.yaml": "",
    "examples/a.py": "",
    "notebooks/a.py": "",
}


def build(root, additions):
    texts = MANUAL | {"mkdocs.yml": (ROOT / "mkdocs.yml").read_text().partition("\nnav:")[0] + "\n" + NAV}
    write_files(root, {name: (texts.get(name, "") + additions.get(name, "")).encode() for name in texts | additions})
    for name in ("build.py", "docstrings.py", "site.css"):
        shutil.copy(ROOT / "docs" / name, root / "docs")
    return subprocess.run([sys.executable, root / "docs/build.py", root / "site"], capture_output=True, text=True)


def test_a_whole_manual_builds_and_its_pages_load_nothing_from_elsewhere(tmp_path):
    done = build(tmp_path, {})
    assert done.returncode == 0, done.stderr
    loaded = re.findall(r'(?:src|<link[^>]* href)="([^"]*)', (tmp_path / "site/index.html").read_text())
    assert loaded and [path for path in loaded if not (tmp_path / "site" / path).is_file()] == []


@pytest.mark.parametrize(
    ("file", "addition", "message"),
    [
        ("docs/tutorial.md", "[A](nowhere.md)", "page does not exist"),
        ("README.md", "[A](docs/tutorial.md#nowhere)", "anchor does not exist"),
        ("docs/tutorial.md", "[A](../configs/nowhere.yaml)", "nowhere.yaml, which is not in the site"),
        ("docs/tutorial.md", "\n::: json.nowhere", "json.nowhere"),
        ("docs/reference.md", "# Orphan", "docs/reference.md is missing from the nav"),
        ("mkdocs.yml", "  - nowhere.md", "nowhere.md, which is not in the site"),
    ],
    ids=["link", "anchor", "file", "name", "page-not-in-nav", "nav-without-page"],
)
def test_a_fault_fails_the_build(file, addition, message, tmp_path):
    done = build(tmp_path, {file: addition + "\n"})
    assert done.returncode and message in done.stderr, done.stderr
