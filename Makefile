PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install $(PIP_FLAGS) --quiet --disable-pip-version-check \
	--constraint constraints.txt --editable

.PHONY: demo test lint docs check-install check-lowest gpu-check wine-check bench

demo: .venv/base
	$(BIN)/lmp train builtin:python --name demo --time 60s
	$(BIN)/lmp eval demo
	$(BIN)/lmp generate demo "def read(" --max-tokens 100

test: .venv/dev
	$(BIN)/pytest --quiet --numprocesses logical --maxprocesses 8

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/base
	$(BIN)/python -m scripts.settings_page

# Each of these makes a temporary environment of its own, without constraints.txt.
check-install:
	$(PYTHON) scripts/check_install.py

check-lowest:
	$(PYTHON) scripts/check_install.py --lowest

# This installs nothing, since a GPU machine has its own torch and may have no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m scripts.gpu_check

wine-check:
	$(PYTHON) scripts/under_wine.py .venv/wine

# make bench CORPORA=... NANOGPT=... NANOCHAT=... JOEY=... EARLIER=...; see docs/performance.md.
bench: .venv/bench
	$(BIN)/python -m benchmarks $(PARTS) --corpora "$(CORPORA)" \
		$(if $(NANOGPT),--nanogpt "$(NANOGPT)") $(if $(NANOCHAT),--nanochat "$(NANOCHAT)") \
		$(if $(JOEY),--joey "$(JOEY)") $(if $(EARLIER),--earlier "$(EARLIER)")

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/dev .venv/bench: .venv/%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[$*]"
	touch $@
