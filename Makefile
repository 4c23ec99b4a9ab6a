PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadgroup

.PHONY: setup bytecode demo test test-unit test-full lint lowest serve soak bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiled once, and not in each process that a test starts.
bytecode: setup
	$(BIN)/python -m compileall -q shardmill shardmill/*/ tests

test-unit: bytecode
	$(PYTEST) --numprocesses auto -m "not integration" $(addprefix --ignore=tests/,deploy examples flows)

test: lint bytecode
	$(PYTEST) --durations 15

test-full: lint bytecode
	SHARDMILL_TEST_FULL=1 SHARDMILL_CHECK_ADDRESSES=1 SHARDMILL_SUBPROCESSES=1 $(PYTEST) --timeout 1800 --durations 15

lowest: setup
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .lowest
	$(BIN)/uv pip install --quiet --python .lowest --resolution lowest-direct --only-binary :all: \
		--requirement pyproject.toml $(addprefix --extra=,audio azure delta flows gcs hub tokenizers torch video)
	$(BIN)/uv pip install --quiet --compile-bytecode --python .lowest --editable '.[dev]'
	.lowest/bin/pytest --numprocesses 3 --dist loadgroup

serve: setup
	$(BIN)/shardmill serve deploy/pipelines.yaml --local-server

soak: setup
	$(BIN)/pytest --capture no tests/deploy/soak.py

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks.publish
