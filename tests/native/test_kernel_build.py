"""The kernel is optional: jaxshard is built and runs without it, and says which way JPEGs go."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from packaging import tags
from typer.testing import CliRunner

import jaxshard as js
from jaxshard._cli.app import app
from jaxshard._native import build, jpeg, library
from support import ROOT, encoded, write_tar

KERNEL = "jaxshard/_native"
HAS_KERNEL = (build.FOLDER / build.library_name()).exists()
needs_kernel = pytest.mark.skipif(not HAS_KERNEL, reason="The kernel has not been built.")


@pytest.fixture(autouse=True)
def _by_default(monkeypatch):
    monkeypatch.delenv("JAXSHARD_KERNEL", raising=False)


def package(folder, hook, into, setup="", **environment):
    """Calls the build backend as pip does."""
    code = f"{setup}\nimport hatchling.build as backend; print(backend.{hook}({str(into)!r}))"
    environment = os.environ | {"CFLAGS": ""} | environment
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return into / done.stdout.splitlines()[-1], done.stderr


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    with tarfile.open(package(ROOT, "build_sdist", folder)[0]) as tar:
        tar.extractall(folder, filter="data")
    return next(path for path in folder.iterdir() if path.is_dir())


def libraries(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return [name for name in archive.namelist() if name.endswith(".so")]


@pytest.mark.slow
@needs_kernel
def test_a_wheel_from_the_sdist_has_the_kernel(sdist, tmp_path):
    assert not list(sdist.rglob("*.so"))
    wheel, _ = package(sdist, "build_wheel", tmp_path)
    assert libraries(wheel) == [f"{KERNEL}/{build.library_name()}"]
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    assert wheel.stem.rpartition("-")[2] in tags.platform_tags()
    with zipfile.ZipFile(wheel) as archive:  # The library is found by a digest of these.
        assert {f"{KERNEL}/{path.name}" for path in build.FOLDER.glob("*.[ch]")} < set(archive.namelist())


AS_ON_A_MAC = """
import platform, sys, sysconfig
import hatchling.builders.wheel
sysconfig.get_config_vars()
sys.platform = "darwin"
sysconfig.get_platform = lambda: "macosx-14.5-arm64"
platform.system = lambda: "Darwin"
platform.machine = lambda: "arm64"
platform.mac_ver = lambda: ("14.5", ("", "", ""), "arm64")
"""


@pytest.mark.slow
@needs_kernel
def test_a_macs_wheel_has_a_tag_that_pip_accepts_there(sdist, tmp_path):
    wheel, _ = package(sdist, "build_wheel", tmp_path, AS_ON_A_MAC)
    assert wheel.stem.rpartition("-")[2] in tags.mac_platforms((14, 5), "arm64")


@pytest.mark.slow
@pytest.mark.parametrize("lack", [{"CC": "/absent/cc"}, {"CPPFLAGS": "-nostdinc"}], ids=["compiler", "headers"])
def test_without_the_means_a_wheel_is_pure(sdist, tmp_path, lack):
    wheel, said = package(sdist, "build_wheel", tmp_path, **lack)
    assert (libraries(wheel), wheel.name.endswith("-py3-none-any.whl")) == ([], True)
    assert "libjpeg-turbo" in said


def test_a_build_fails_only_if_the_kernel_is_insisted_on(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "/absent/cc")
    assert build.build(tmp_path) is None
    monkeypatch.setenv("JAXSHARD_KERNEL", "1")
    with pytest.raises(build.BuildFailed, match="/absent/cc: No such file"):
        build.build(tmp_path)
    assert not list(tmp_path.iterdir())


def compiles_after(lines, folder, *flags):
    """Checks the C without making code, with these lines before each file. They precede its own macros."""
    (folder / "first.h").write_text("\n".join(lines))
    first = "-D_POSIX_C_SOURCE=200809L", "-include", str(folder / "first.h")
    build.compile_to(folder / "unused", "-fsyntax-only", *first, *flags, jpeg=jpeg.why_not() is None)


@pytest.mark.slow
@needs_kernel
@pytest.mark.skipif(sys.platform != "linux", reason="Only there can the system's headers be read first.")
def test_the_c_for_other_processors_compiles_without_warnings(tmp_path):
    headers = ["errno", "fcntl", "math", "setjmp", "stdint", "stdio", "stdlib", "string", "sys/stat", "unistd"]
    lines = [f"#include <{name}.h>" for name in headers]
    compiles_after([*lines, "#undef __x86_64__"], tmp_path, "-Wall", "-Wextra", "-Werror")


@pytest.mark.slow
@needs_kernel
def test_a_users_fast_math_does_not_reach_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-ffast-math")
    compiles_after(["#ifdef __FAST_MATH__", "#error Boxes would differ from Python's.", "#endif"], tmp_path)


@pytest.fixture
def copy_of_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "FOLDER", shutil.copytree(build.FOLDER, tmp_path / "kernel"))
    caches = library._loaded, library._found, jpeg._check
    for cache in caches:
        cache.cache_clear()
    yield build.FOLDER
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("fault", ["changed C", "damaged library"])
def test_a_kernel_that_cannot_be_used_leaves_jpegs_to_python(copy_of_kernel, monkeypatch, fault):
    (copy_of_kernel / ("jpeg_resize.c" if fault == "changed C" else build.library_name())).write_text("/* Other. */")
    record = {"jpg": encoded(np.full((16, 16), 77, np.uint8), "JPEG")}
    loader = js.Loader([record], batch_size=1, transforms=[js.image.Resize("jpg", 1)])
    assert loader.read(0)["jpg"].tolist() == [[[[77] * 3]]]
    assert "Python. The kernel cannot be loaded" in jpeg.status()
    for switch, message in [("1", "insists on the compiled kernel.*make kernel"), ("off", "must be 0.*not 'off'")]:
        monkeypatch.setenv("JAXSHARD_KERNEL", switch)
        with pytest.raises(js.Error, match=message):
            loader.read(0)


@pytest.mark.slow
@needs_kernel
def test_a_kernel_built_with_another_libjpegs_headers_is_not_said_to_be_in_use(copy_of_kernel, tmp_path, monkeypatch):
    header = tmp_path / "other.h"
    lines = ["#include <stdio.h>", "#include <jpeglib.h>", "#undef JPEG_LIB_VERSION", "#define JPEG_LIB_VERSION 90"]
    header.write_text("\n".join(lines))
    flags = (
        "-O0",
        "-D_POSIX_C_SOURCE=200809L",
        "-include",
        str(header),
    )  # The header comes before any file's own macros.
    build.compile_to(copy_of_kernel / "other.so", "-shared", "-fPIC", *flags)
    (copy_of_kernel / "other.so").replace(copy_of_kernel / build.library_name())
    assert re.match("Python. .* headers .* another libjpeg", jpeg.status())
    monkeypatch.setenv("JAXSHARD_KERNEL", "1")
    with pytest.raises(js.Error, match=r"insists.*another libjpeg"):
        jpeg.why_not()


@pytest.mark.slow
@needs_kernel
def test_without_libjpegs_headers_records_still_have_a_kernel(copy_of_kernel, tmp_path, monkeypatch, capsys):
    (tmp_path / "jpeglib.h").write_text("#error There is no such header.")
    monkeypatch.setenv("CPPFLAGS", f"-I{tmp_path}")
    built = build.build(copy_of_kernel)
    assert re.search("built without JPEGs.*libjpeg-dev.*no such header", capsys.readouterr().err, re.DOTALL)
    assert re.match("Python. .* built without libjpeg-turbo", jpeg.status())
    source = js.open(write_tar(tmp_path / "a.tar", [("0.txt", b"zero"), ("1.txt", b"one")]))
    monkeypatch.setattr("jaxshard._formats.framed.read_slabs", lambda *_: pytest.fail("It took the plain way."))
    assert source.__getitems__([1, 0]) == [{"txt": b"one"}, {"txt": b"zero"}]
    assert library.load()._name == str(built)


@pytest.mark.parametrize(
    ("switch", "transform", "expected"),
    [
        pytest.param("", "Resize, size: 8", "by the compiled kernel.*JAXSHARD_KERNEL=0", marks=needs_kernel),
        ("0", "Resize, size: 8", "by Python. JAXSHARD_KERNEL=0 .* Unset it"),
        ("", "RandomFlip", "by Python. The compiled kernel takes only a bilinear crop"),
    ],
)
def test_bench_says_which_way_jpegs_go(tmp_path, monkeypatch, switch, transform, expected):
    monkeypatch.setenv("JAXSHARD_KERNEL", switch)
    write_tar(tmp_path / "a.tar", [("0.jpg", encoded(np.zeros((16, 16), np.uint8), "JPEG"))])
    config = f"version: 1\nsource: a.tar\nbatch_size: 1\ntransforms: [{{field: jpg, type: {transform}}}]"
    (tmp_path / "run.yaml").write_text(config)
    result = CliRunner().invoke(app, ["bench", str(tmp_path / "run.yaml"), "--seconds", "0.1"])
    assert re.search(expected, " ".join(result.output.split()))
