# Build a precompiled wheel for each system and Python, and test it where it was built.
name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [".github/**", ".ci/**", "gbdt_fast/engine/**", "hatch_build.py", "pyproject.toml"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.14", "3.15"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - name: Keep line endings as they are
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install OpenMP, which the tests' LightGBM and XGBoost need
        if: runner.os == 'macOS'
        run: brew install libomp

      - name: Build
        run: HATCH_BUILD_HOOKS_ENABLE=1 python -m pip wheel --no-deps --wheel-dir dist .
      - name: Install
        run: python -m pip install "$(echo dist/*.whl)[pinned,test]"
      - name: Check that nothing compiles
        run: .ci/check-wheel
      - name: Test
        run: |
          # The tests import the checkout, so it gets the wheel's kernels.
          python -m zipfile --extract dist/*.whl build
          cp -r build/gbdt_fast/engine/jit/portable gbdt_fast/engine/jit/
          python -m pytest

      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.system }}-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
