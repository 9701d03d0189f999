VERSION := $(shell cat .python-version)
BIN := .venv/bin
# An environment that another version of Python made counts as missing, and is made again.
VENV := $(if $(shell .ci/find-python $(VERSION) $(BIN)/python 2>/dev/null),,new-venv)

.PHONY: install demo test lint docs wheel benchmark cuda new-venv

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/toposentry demo

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Never add --clean. It deletes all of .cache, where `evaluate` and the benchmarks keep hours of results.
docs: .venv/.installed-dev
	$(BIN)/python docs/write_commands.py
	$(BIN)/zensical build --strict

wheel: .venv/.installed-dev
	.ci/check-wheel

benchmark: .venv/.installed-dev .venv-peers/.installed
	$(BIN)/python benchmarks/speed.py $(ARGS)

cuda: .venv/.installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'error: PyTorch finds no GPU')"
	$(BIN)/pytest -k cuda tests/sentry tests/topology
	$(BIN)/python benchmarks/speed_cuda.py

# Two peers get an environment of their own. giotto-ph has no build past Python 3.12 and is under the AGPL, and
# alibi-detect needs an older torch and is not open source. OpenVINO is installed without its telemetry package.
.venv-peers/.installed: benchmarks/peers.txt
	@python="$$(.ci/find-python 3.12 $(PEERS_PYTHON))" && "$$python" -m venv --clear .venv-peers
	.venv-peers/bin/pip install --requirement $<
	.venv-peers/bin/pip install --no-deps openvino
	touch $@

new-venv:
	@python="$$(.ci/find-python $(VERSION) $(PYTHON))" && "$$python" -m venv --clear .venv

.venv/.installed: pyproject.toml $(VENV)
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/.installed
