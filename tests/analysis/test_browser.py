"""The report and the previews in a real JupyterLab, in headless Chromium, in the light and the dark theme."""

import contextlib
import io
import os
import secrets
import shutil
import subprocess
import sys
import urllib.error
import urllib.request

import nbformat
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import jaxshard as js
from support import encoded, eventually, free_port

NAME = "$x^2$ <img src=x>"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

# Without a package that it does not need, and that takes seconds to import.
LAB = "import sys; sys.modules['rfc3987_syntax'] = None; from jupyterlab.labapp import main; main()"


@contextlib.contextmanager
def jupyterlab(folder):
    """Yields a function that opens one of the folder's notebooks, and returns the page. All is on loopback."""
    from playwright.sync_api import sync_playwright

    port, token = free_port(), secrets.token_hex()
    address = f"http://127.0.0.1:{port}"
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--expose-app-in-browser"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--ServerApp.jpserver_extensions=jupyter_lsp=False", "--ServerApp.terminals_enabled=False"]
    homes = {f"JUPYTER_{kind}_DIR": str(folder / ".jupyter") for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | homes | {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(folder / ".ipython")}
    server = subprocess.Popen([sys.executable, "-c", LAB, *options], cwd=folder, env=environment)

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(urllib.error.URLError):
            return urllib.request.urlopen(f"{address}/api").close() is None

    try:
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page()
            page.set_default_timeout(120_000)
            eventually(is_up, 120)

            def opened(name, height):
                page.set_viewport_size({"width": 1400, "height": height})
                page.goto(f"{address}/doc/tree/{name}?token={token}")
                page.wait_for_selector(".jp-OutputArea-output")
                page.add_style_tag(content=".jp-Dialog, .Toastify { display: none !important }")  # Jupyter's questions.
                return page

            yield opened
    finally:
        server.terminate()
        server.wait()


def set_theme(page, theme):
    page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", theme)
    page.wait_for_selector(f"body[data-jp-theme-name='{theme}']", state="attached")
    page.wait_for_selector("#jupyterlab-splash", state="detached")


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="no chromium on the PATH")
def test_stored_outputs_read_well_in_both_themes(tmp_path):
    images = [{"bytes": encoded(np.full((8, 8, 3), (250, 0, 0), "u1")), "path": None}] * 40
    pq.write_table(pa.table({"image": images, NAME: [f"{NAME}{n // 10}" for n in range(40)]}), tmp_path / "a.parquet")
    source = js.open(tmp_path / "a.parquet")
    # The notebook is not trusted, as one from elsewhere is not, so JupyterLab cleans its HTML.
    values = [source, js.explore(source, batch_size=8, label=NAME)]
    pages = [*(value._repr_html_() for value in values), "<p>$y^2$</p>"]
    outputs = [nbformat.v4.new_output("display_data", {"text/html": each}) for each in pages]
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=outputs)]), tmp_path / "a.ipynb")

    with jupyterlab(tmp_path) as opened:
        page = opened("a.ipynb", 2000)
        page.wait_for_selector("mjx-container")  # The last output shows that formulas have been typeset.
        ours = page.locator(".jaxshard")
        assert ours.locator("mjx-container").count() == 0
        assert all(f"{NAME}3" in text for text in ours.all_inner_texts())
        assert ours.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True] * 13
        assert ours.evaluate_all("all => all.map(each => each.scrollWidth <= each.clientWidth)") == [True, True]
        for theme, is_light in [("JupyterLab Light", True), ("JupyterLab Dark", False)]:
            set_theme(page, theme)
            picture = Image.open(io.BytesIO(page.screenshot())).convert("L")
            for selector in ("p", "table", "pre", "img"):  # The last is the plot, which brings its own background.
                box = ours.last.locator(selector).first.bounding_box()
                grey = np.array(picture.crop((box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"])))
                assert (np.median(grey) > 128) == (is_light or selector == "img"), (theme, selector)
                assert np.ptp(grey) > 150, (theme, selector)
