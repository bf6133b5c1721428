name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Every test, and the linters.
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run

  # The tests that bear on a CPU or on an operating system.
  platforms:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, windows-2025]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # There is no virtual environment: on Windows its python.exe is a launcher, which the tests
      # that count or kill a program's children would take for the program.
      - run: python -m pip install --prefer-binary --editable ".[test]"
      - run: >-
          python -m pytest -n auto
          tests/test_same_bits.py tests/jit tests/kernels tests/scheduler/test_properties.py
          tests/passes/test_compact_weights.py tests/pool tests/hosts/test_endings.py tests/runtime
          tests/storage tests/session/test_files.py tests/session/test_changing_files.py
          tests/formats/onnx/test_external.py tests/formats/onnx/test_embedded.py tests/cli
