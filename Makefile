PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/has-tilert
	$(BIN)/tilert demo

test: .venv/has-dev
	$(BIN)/pytest -n auto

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
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/has-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev,bench]'
	touch $@
