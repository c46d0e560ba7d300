"""Compiles the kernel into a plain shared library, which suits any Python. As a script, it leaves that in this folder.

It imports nothing but the standard library, since pip's build and `make` run it before jaxshard is installed.
"""

import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
NEEDS = "a C compiler and, for JPEGs, the headers of libjpeg-turbo 2.1 or later (Debian: apt install gcc libjpeg-dev)"
# A fused multiply-add, or fast math in the user's CFLAGS, would round the boxes and the weights in another way.
_FLAGS = ["-std=c11", "-O3", "-fno-fast-math", "-ffp-contract=off", "-fvisibility=hidden"]


class BuildFailed(Exception):
    """The kernel could not be compiled. The message is what the compiler said."""


def version() -> str:
    """Returns a digest of the C. It is in the library's name, so that a library built from other C is never loaded."""
    sources = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("[a-z]*.[ch]")))
    return hashlib.sha256(sources).hexdigest()[:12]


def library_name() -> str:
    return f"kernel-{version()}.so"


def compile_to(target: Path, *arguments: str, jpeg: bool = True) -> None:
    """Heeds CC, CPPFLAGS, CFLAGS and LDFLAGS, which can name a libjpeg-turbo outside the system's folders."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    given = [flag for name in ("CPPFLAGS", "CFLAGS", "LDFLAGS") for flag in shlex.split(os.environ.get(name, ""))]
    sources = [str(path) for path in sorted(FOLDER.glob("[a-z]*.c")) if jpeg or not path.name.startswith("jpeg")]
    command = [*compiler, *given, *_FLAGS, *arguments, *sources, *["-ljpeg"] * jpeg, "-lm", "-o", str(target)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except subprocess.CalledProcessError as error:
        raise BuildFailed(error.stderr.strip()) from None
    except OSError as error:
        raise BuildFailed(f"{compiler[0]}: {error.strerror}") from None


def _compile_what_can_be(target: Path) -> bool:
    """Compiles the library, if need be without its routines for JPEGs, and says what it left out."""
    for jpeg in (True, False):
        try:
            compile_to(target, "-shared", "-fPIC", jpeg=jpeg)
        except BuildFailed as error:
            if jpeg:
                reason = f"It needs {NEEDS}.\n{error}"
            if os.environ.get("JAXSHARD_KERNEL") == "1":
                raise BuildFailed(f"jaxshard's kernel was not built. {reason}") from None
        else:
            if not jpeg:
                print(f"jaxshard's kernel was built without JPEGs, which load more slowly. {reason}", file=sys.stderr)
            return True
    print(f"jaxshard's kernel was not built, so it loads more slowly. {reason}", file=sys.stderr)
    return False


def build(folder: Path = FOLDER) -> Path | None:
    """Builds the library. Without the means to build one it says why, and fails only if JAXSHARD_KERNEL is 1."""
    target = folder / library_name()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if not _compile_what_can_be(Path(scratch, target.name)):
            return None
        Path(scratch, target.name).replace(target)  # A running process keeps the one that it has loaded.
    for stale in set(folder.glob("kernel-*.so")) - {target}:
        stale.unlink()
    return target


if __name__ == "__main__":
    build()
