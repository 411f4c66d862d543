# `make pretrain` and `make test` need only Python 3.11 or later. ARGS goes to the command, as in
#   make pretrain ARGS="--data.path books/"
PYTHON ?= python3
VENV ?= .venv
NEWEST_TRANSFORMERS = 5.27.1
INSTALL = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: pretrain test test-all test-quick lint setup

pretrain: setup
	$(VENV)/bin/optimist pretrain $(ARGS)

# `test` leaves out a few long tests, to stay within half an hour on two cores.
test: SELECTED = -m "not thorough"
test test-all: lint
	$(VENV)/bin/pytest -n 2 --dist worksteal $(SELECTED) $(ARGS)
	$(VENV)/newest/bin/python -m pytest -n 2 --dist worksteal -m newest $(ARGS) || test $$? = 5  # 5: ARGS selects none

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
# Likewise, since torch would import it.
	$(INSTALL) --no-deps --upgrade --no-compile --target $(VENV)/triton --only-binary :all: "triton==3.7.1; sys_platform == 'linux'"
# What a user gets from upgrading transformers: that and its dependencies, over everything else.
	$(PYTHON) -m venv $(VENV)/newest
	$(VENV)/bin/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(VENV)/newest/bin/python -c 'import site; print(site.getsitepackages()[0])')/rest.pth"
	$(VENV)/newest/bin/python -m pip install --quiet --no-warn-conflicts transformers==$(NEWEST_TRANSFORMERS)
# The tests' S3 server, whose dependencies would conflict with s3fs's.
	$(PYTHON) -m venv $(VENV)/s3-server
	$(VENV)/s3-server/bin/python -m pip install --quiet --no-compile "moto[s3]==5.2.7" flask flask-cors
# For the tests of the GGUF export, which otherwise look for llama.cpp on the PATH, or are skipped.
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(VENV))/llama.cpp --channel conda-forge "llama.cpp=*=cpu*"; fi
	touch $@
