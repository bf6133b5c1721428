PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
CLIENTS := .venv/clients
FUZZ := .venv/fuzz
FUZZ_SECONDS ?= 1800

.PHONY: demo test test-oldest test-clients test-arm test-windows fuzz lint bench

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

# The tests that bear on a platform, under QEMU and under Wine. Emulation is slow, so they draw few
# examples, and leave out the instruction sets of other CPUs and what only NumPy computes.
test-arm: .venv/arm/python
	$(call emulated,arm-tests.txt,avx or baseline)

# Wine's Python needs pipes for its standard streams.
test-windows: SHELL := bash -o pipefail
test-windows: .venv/windows/python
	$(call emulated,windows-tests.txt,neon) </dev/null 2>&1 | cat

emulated = HYPOTHESIS_PROFILE=brief $< -m pytest @.ci/$(1) \
	--disable-plugin-autoload -p timeout --timeout 1800 \
	-k 'not ($(2) or -numpy or these_checks or reach_a_native_kernel)'

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The two variables hold BLAS to an older kernel on some hosts, which would slow NumPy's rows.
bench: .venv/has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m bench.speed

.venv/arm/python .venv/windows/python: .venv/%/python: .ci/emulated-python pyproject.toml
	PYTHON=$(PYTHON) .ci/emulated-python $* $(@D)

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
