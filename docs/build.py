"""Builds the manual as a site: `python docs/build.py NEW_FOLDER`.

Zensical reads all that is under one folder, and at the repository's root that would include the environments. So it is
given a copy of what the pages need, in the same layout, where their links hold as written. It checks the links to
pages, anchors and images. The navigation and the links to other files are checked here.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = ("README.md", "CHANGELOG.md")
FOLDERS = ("docs", "benchmarks", "configs", "examples", "notebooks")


def build(site: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        manual = Path(work, "manual")
        for name in FOLDERS:
            shutil.copytree(ROOT / name, manual / name)
        for name in PAGES:
            shutil.copy(ROOT / name, manual)
        settings = shutil.copy(ROOT / "mkdocs.yml", work)
        if subprocess.run([sys.executable, "-m", "zensical", "build", "-f", settings], cwd=ROOT).returncode:
            sys.exit(1)
        shutil.copytree(Path(work, "site"), site)


def faults(site: Path) -> list[str]:
    pages = {*PAGES, *(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))}
    listed = set(re.findall(r"\S+\.md$", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"), re.MULTILINE))
    found = [f"{page} is missing from the nav of mkdocs.yml." for page in sorted(pages - listed)]
    for page in sorted(site.rglob("*.html")):
        links = re.findall(r'(?:href|src)="([^"#:/][^"#:]*)["#]', page.read_text(encoding="utf-8"))
        dead = [link for link in links if not (page.parent / link).is_file()]
        found += [f"{page} links to {link}, which is not in the site." for link in dead]
    return found


if __name__ == "__main__":
    site = Path(sys.argv[1])
    build(site)
    sys.exit("\n".join(faults(site)) or None)
