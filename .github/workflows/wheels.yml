name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: [cp310, cp311, cp312, cp313, cp314, cp315]
    runs-on: ${{ matrix.runner }}
    env:
      CIBW_BUILD: ${{ matrix.python }}-manylinux_*
      CIBW_ENVIRONMENT: MIXPREC_CUDA=ON
      CIBW_TEST_EXTRAS: test
      CIBW_TEST_COMMAND: python {project}/examples/fp8_matmul.py && pytest -q {project}/tests/ops/test_properties.py
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.python }}-${{ matrix.runner }}
          path: dist/*.whl
