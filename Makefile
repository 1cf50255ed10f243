PYTHON_VERSION := $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

# The first interpreter of that version: on PATH, or installed by pyenv or uv.
PYTHON ?= $(shell \
	for candidate in python$(PYTHON_VERSION) python3 \
		"$$(pyenv prefix $(PYTHON_VERSION) 2>/dev/null)/bin/python3" \
		"$$(uv python find $(PYTHON_VERSION) 2>/dev/null)"; do \
		"$$candidate" --version 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." \
			&& echo "$$candidate" && break; \
	done)

define PYTHON_NOT_FOUND
epitool needs Python $(PYTHON_VERSION), which was not found. Install it with one of:
  uv python install $(PYTHON_VERSION)
  pyenv install $(PYTHON_VERSION)
  conda create -n epitool -c conda-forge python=$(PYTHON_VERSION) && conda activate epitool
or from python.org. To name an interpreter, run: make PYTHON=/path/to/python$(PYTHON_VERSION)
endef

.PHONY: install demo test docs bench gpu-check reference models

# Recreated when .python-version changes, since packages are built for one version.
$(VENV)/created: .python-version
	$(if $(PYTHON),,$(error $(PYTHON_NOT_FOUND)))
	"$(PYTHON)" -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)
	touch $@

$(VENV)/installed: $(VENV)/created pyproject.toml
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

install: $(VENV)/installed

demo: install
	$(BIN)/epitool demo

test: $(VENV)/installed-dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
		$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# The site, in build/docs. Any warning, such as a broken link, is an error.
docs: $(VENV)/installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

# The headline cases, or for example: make bench BENCH='--sizes small,large overlap convert'
bench: $(VENV)/installed-dev
	$(BIN)/python -m tests.benchmarks.run $(BENCH)

# Uses the PyTorch of $(PYTHON), which must be a CUDA build with epitool and its dev extra installed.
gpu-check:
	$(PYTHON) -m tests.benchmarks.gpu
	OMP_NUM_THREADS=2 $(PYTHON) -m pytest -n 4 tests/models/neural tests/api/test_train.py tests/api/test_cluster.py \
		-k 'cuda or learns or transfer'

reference: install
	$(BIN)/python -m tests.tools.command_reference > docs/commands.md

# Rebuilds the shipped models. For one only: make models MODELS=regulation
DATA ?= epitool-data
MODELS ?= all
models: $(VENV)/installed-dev
	$(BIN)/epitool fetch models --dir $(DATA)
	$(BIN)/epitool fetch eqtl --dir $(DATA)
	$(BIN)/python -m tests.tools.shipped $(MODELS) $(DATA)
