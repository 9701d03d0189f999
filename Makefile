VERSION := $(shell cat .python-version)
BIN := .venv/bin
# An environment that another version of Python made counts as missing, and is made again.
VENV := $(if $(shell .ci/find-python $(VERSION) $(BIN)/python 2>/dev/null),,new-venv)

.PHONY: install demo test lint wheel benchmark new-venv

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
.venv/peers: benchmarks/peers.txt $(VENV)
	$(BIN)/pip install --no-deps --upgrade --target $@ --requirement $<
	touch $@

new-venv:
	@python="$$(.ci/find-python $(VERSION) $(PYTHON))" && "$$python" -m venv --clear .venv

.venv/.installed: pyproject.toml $(VENV)
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/.installed
