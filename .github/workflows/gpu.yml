name: gpu

# Only by hand: a pull request must not run code on a self-hosted machine.
on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  report:
    runs-on: [self-hosted, linux, gpu] # With a CUDA 13 toolkit, compute-sanitizer and ncu.
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Install
        run: |
          python3 -m venv .venv
          MIXPREC_CUDA=ON .venv/bin/pip install ".[bench,cuda13,plot,test,torch]" pytest-xdist
      - name: Test, tune and measure
        run: source .venv/bin/activate && bench/gpu_report.sh report --no-build
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: report
