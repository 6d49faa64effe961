PYTHON ?= python3
PORT ?= 9092
BENCH ?= peers_table
BIN := .venv/bin

.PHONY: demo test test-registry test-operations test-oldest lint bench kafka install

demo: install
	$(BIN)/nextwatch demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Through a real schema registry, which Maven builds the first time.
test-registry: install
	$(BIN)/pytest -m registry tests/nextwatch/test_registry.py $(ARGS)

# The files in docker/ on a real Prometheus and Kubernetes API server, and the procedures of docs/operations.md.
test-operations: install
	$(BIN)/pytest -m operations tests/operations $(ARGS)

# Holds the lower bounds in pyproject.toml true. The second install adds the tools, and keeps those versions.
test-oldest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution lowest-direct --requirements pyproject.toml
	$(BIN)/uv pip install --quiet --python .venv-oldest --reinstall-package nextwatch '.[dev]'
	.venv-oldest/bin/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p nextwatch
	$(BIN)/lint-imports

# The peers need other versions of some libraries, so they get an environment of their own.
bench: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-bench
	$(BIN)/uv pip install --quiet --python .venv-bench --reinstall-package nextwatch '.[bench]'
	.venv-bench/bin/python -m benchmarks.$(BENCH) $(ARGS)

kafka: install
	$(BIN)/python -m harness.broker $(PORT)

install: .venv/installed

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	@touch $@
