PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

# The hub's client, httpx2 2.19, fails on a timeout of more than 24 days. A day is as good.
ifdef HF_HUB_ETAG_TIMEOUT
export HF_HUB_ETAG_TIMEOUT := $(shell echo $$(($(HF_HUB_ETAG_TIMEOUT) < 86400 ? $(HF_HUB_ETAG_TIMEOUT) : 86400)))
endif

.PHONY: run test lint docs bench test-models test-calibration test-conda test-install test-slurm test-kills

run: .venv/.base  ## the default study; add options with ARGS="..."
	@$(BIN)/layerscope run $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n auto --dist loadgroup $(ARGS)

test-models test-calibration: test-%: .venv/.dev
	$(BIN)/pytest -n auto -m $* $(ARGS)

test-conda test-install test-slurm test-kills: test-%: .venv/.dev
	$(BIN)/pytest -m $* $(ARGS)

# Snakemake imports every plugin at each start, so the other tests are quicker without this one.
test-slurm: .venv/.slurm

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/snakefmt --check Snakefile workflow/rules
	$(BIN)/snakemake --lint
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.dev  ## the pages that are generated from the code
	$(BIN)/python tests/reference_page.py

bench: .venv/.bench  ## every section, or those named in ARGS
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	@$(BIN)/python -m compileall -q src
	@touch $@

.venv/.dev .venv/.bench .venv/.slurm: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	$(BIN)/python -m compileall -q src
	touch $@ .venv/.base
