# `make pretrain` and `make test` need only Python 3.11 or later. ARGS goes to the command, as in
#   make pretrain ARGS="--data.path books/"
PYTHON ?= python3
VENV ?= .venv
INSTALL = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: pretrain test test-quick lint setup

pretrain: setup
	$(VENV)/bin/optimist pretrain $(ARGS)

test: lint
	$(VENV)/bin/pytest -n 2 --dist worksteal $(ARGS)

# Without the tests that start several processes, compile or download.
test-quick: lint
	$(VENV)/bin/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: $(VENV)/.has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

setup: $(VENV)/.has-optimist

$(VENV)/.has-optimist: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".[wandb,bitsandbytes]"
	touch $@

$(VENV)/.has-dev: $(VENV)/.has-optimist
	$(INSTALL) --editable ".[dev]"
# Apart from the rest, since transformers would import it in every test.
	$(INSTALL) --no-deps --upgrade --target $(VENV)/optional torchao
# The tests' S3 server, whose dependencies would conflict with s3fs's.
	$(PYTHON) -m venv $(VENV)/s3-server
	$(VENV)/s3-server/bin/python -m pip install --quiet --no-compile "moto[s3]==5.2.7" flask flask-cors
# For the tests of the GGUF export, which otherwise look for llama.cpp on the PATH, or are skipped.
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(VENV))/llama.cpp --channel conda-forge "llama.cpp=*=cpu*"; fi
	touch $@
