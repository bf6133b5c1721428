PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
CLIENTS := .venv/clients
FUZZ := .venv/fuzz
FUZZ_SECONDS ?= 1800

.PHONY: demo test test-oldest test-clients fuzz lint bench

demo: .venv/has-tilert
	$(BIN)/tilert demo

test: .venv/has-dev
	$(BIN)/pytest -n auto

# The tests on the oldest release of each dependency that pyproject.toml allows.
test-oldest: $(OLDEST)/has-test
	$(OLDEST)/bin/pytest -n auto

# Real programs written for ONNX Runtime. They need gigabytes, and download their models.
test-clients: $(CLIENTS)/has-clients
	$(CLIENTS)/bin/pytest tests/clients

# Coverage-guided fuzzing of the parsers, on one core. FUZZ_TARGETS may name some of them.
fuzz: $(FUZZ)/has-fuzz
	OPENBLAS_NUM_THREADS=1 $(FUZZ)/bin/python -m tests.fuzz $(FUZZ_SECONDS) $(FUZZ_TARGETS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The two variables hold BLAS to an older kernel on some hosts, which would slow NumPy's rows.
bench: .venv/has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m bench.speed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-tilert: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/has-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

.venv/has-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,bench]'
	touch $@

$(OLDEST)/has-test: pyproject.toml .ci/oldest.py
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python .ci/oldest.py > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --no-compile --constraint $(OLDEST)/constraints.txt --editable '.[test]'
	touch $@

$(CLIENTS)/has-clients: pyproject.toml
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --no-compile --editable '.[clients]'
	touch $@

$(FUZZ)/has-fuzz: pyproject.toml
	$(PYTHON) -m venv $(FUZZ)
	$(FUZZ)/bin/pip install --quiet --no-compile --editable '.[fuzz]'
	touch $@
