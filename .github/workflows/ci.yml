name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    # No GPU: kernels are interpreted, compiled and simulated.
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12" # megatron-core needs it; with 3.11 its tests and verl's would need micromamba
      - name: Create .venv, with the CPU build of torch
        # pip prefers this index's "+cpu" build to PyPI's, which would bring 3 GB of CUDA.
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
        run: make .venv/test.ready
      - run: .ci/run
