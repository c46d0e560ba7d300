# `make demo` and `make test` each create their own environment. `make test PYTHON=python3.12` picks the Python.
PYTHON ?= python3
ENVS ?= .venv
DEMO := $(ENVS)/demo
TEST := $(ENVS)/test
S3 := $(ENVS)/s3

# Compiling all of the test environment takes minutes, so Python compiles what it imports, and must keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check s3-server

demo: $(DEMO)/installed
	$(DEMO)/bin/python examples/digits.py

test: $(TEST)/installed s3-server
	PATH="$$PATH:$(abspath $(S3))/bin" $(TEST)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

check: $(TEST)/installed
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy
	$(TEST)/bin/lint-imports

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install --quiet --disable-pip-version-check -e '.[examples]'
	touch $@

$(TEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(TEST)
	$(TEST)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -e '.[all,dev]'
	touch $@

# Without micromamba, the tests that need a real S3 server skip.
s3-server:
	@if [ ! -x $(S3)/bin/minio ] && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(abspath $(S3)) --override-channels -c conda-forge minio-server; \
	fi
