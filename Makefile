PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint wheel benchmark

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/toposentry demo

test: .venv/.installed-dev
	$(BIN)/pytest

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/.installed-dev
	.ci/check-wheel

benchmark: .venv/.installed-dev .venv/peers
	PYTHONPATH=.venv/peers $(BIN)/python benchmarks/speed.py $(ARGS)

# The peers stay off the product's path: giotto-ph is under the AGPL, and alibi-detect is not open source.
.venv/peers: benchmarks/peers.txt | $(BIN)/pip
	$(BIN)/pip install --no-deps --upgrade --target $@ --requirement $<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/.installed
