name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, python: "3.10", compiler: g++ }
          - { runner: ubuntu-24.04, python: "3.15", compiler: clang++ }
          - { runner: ubuntu-24.04-arm, python: "3.12", compiler: g++ }
    runs-on: ${{ matrix.runner }}
    env:
      CXX: ${{ matrix.compiler }}
      MIXPREC_CUDA: "OFF"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ./run test -q

  checks:
    runs-on: ubuntu-24.04
    env:
      MIXPREC_CUDA: "ON"
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Fetch nvcc
        run: |
          pip install --target "$RUNNER_TEMP/cuda" "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.*"
          echo "$RUNNER_TEMP/cuda/nvidia/cu13/bin" >> "$GITHUB_PATH"
      - run: .ci/run
      - run: source .venv/bin/activate && .ci/sanitize
