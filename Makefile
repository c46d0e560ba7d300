# `make demo` and `make test` each create their own environment. `make test PYTHON=python3.12` picks the Python.
PYTHON ?= python3
ENVS ?= .venv
DATA ?= $(ENVS)/bench
DEMO := $(ENVS)/demo
TEST := $(ENVS)/test
LOWEST := $(ENVS)/lowest
S3 := $(ENVS)/s3
TRAINERS ?= $(ENVS)/trainers
TRAINERS_PYTHON ?= python3.12

# Compiling all of the test environment takes minutes, so Python compiles what it imports, and must keep the result.
unexport PYTHONDONTWRITEBYTECODE

# A third process uses the time in which tests wait for servers and children.
pytest = PATH="$$PATH:$(abspath $(S3))/bin" $(1)/bin/python -m pytest -n 3 --dist worksteal $(ARGS)

.PHONY: bench demo docs gpu-check quick test test-lowest test-trainers trial check kernel s3-server

demo: $(DEMO)/installed kernel
	$(DEMO)/bin/python examples/digits.py

test: $(TEST)/installed kernel s3-server
	$(call pytest,$(TEST))

# The tests that are not marked slow. They reach every module. It lists any that have grown slow, to be marked.
quick: $(TEST)/installed kernel
	$(call pytest,$(TEST)) -m 'not slow' --hypothesis-profile quick --durations 5 --durations-min 2

test-lowest: $(LOWEST)/installed kernel s3-server
	$(call pytest,$(LOWEST))

# The recipes in examples/trainers, in the real trainers. They need Python 3.12, and each gets an environment of its own.
test-trainers: $(TEST)/installed kernel $(patsubst tests/trainers/%.txt,$(TRAINERS)/%/installed,$(wildcard tests/trainers/*.txt))
	JAXSHARD_TRAINERS=$(abspath $(TRAINERS)) $(TEST)/bin/python -m pytest tests/trainers $(ARGS)

# Seeded rounds of faults and kills. ARGS='--seed 1 --kills 50' plays others, and fewer than 300.
trial: $(TEST)/installed kernel s3-server
	cd tests && PATH="$$PATH:$(abspath $(S3))/bin" $(abspath $(TEST))/bin/python -m trial $(ARGS)

# It installs the peers and makes the data under DATA, which takes about 50 GiB.
bench: $(TEST)/installed kernel
	$(TEST)/bin/python benchmarks/loaders.py $(DATA) $(ARGS)

# It installs nothing, and so needs no network: it runs in PYTHON, after `pip install -e '.[cuda12,gpu-check]'`.
gpu-check: kernel
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

# The manual as a site, in build/site. A link or an anchor that leads nowhere is an error, as is a page not in the nav.
docs: $(TEST)/installed
	rm -rf build/site
	PATH="$(abspath $(TEST))/bin:$$PATH" $(TEST)/bin/python docs/build.py build/site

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
	$(TEST)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(TEST)/bin/uv pip install --quiet --python $(TEST) -e '.[all,dev]'
	touch $@

# The oldest versions that pyproject.toml allows users, with today's test tools. pip cannot resolve downwards; uv can.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --extra all pyproject.toml \
		> $(LOWEST)/versions.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/versions.txt -e '.[all,dev]'
	touch $@

$(TRAINERS)/%/installed: tests/trainers/%.txt pyproject.toml
	$(TRAINERS_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --requirements $< --requirements pyproject.toml
	touch $@

# Without a C compiler or libjpeg-turbo's headers this says so and succeeds, and the kernel's tests skip.
kernel:
	@$(PYTHON) jaxshard/_native/build.py

# Without micromamba, the tests that need a real S3 server skip.
s3-server:
	@if [ ! -x $(S3)/bin/minio ] && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(abspath $(S3)) --override-channels -c conda-forge minio-server; \
	fi
