#!/usr/bin/env bash
# Builds mixprec offline on a GPU machine, then runs the GPU tests, the benchmarks and compute-sanitizer.
# Each step has a time limit and a log in FOLDER. The limits add up to 10 minutes, sized for 16 cores.
#
# It needs nvcc, and a Python with scikit-build-core, pybind11, cmake, ninja, numpy, ml_dtypes,
# safetensors, gfloat, pytest, pytest-xdist and CuPy. --dry-run takes tiny sizes, two cores and ten times
# the limits, and runs without cuBLAS, the sanitizer and the tests that need a real GPU.
set -uo pipefail
[[ $# -ge 1 && ${2:---dry-run} == --dry-run && $1 != -* ]] || { echo "usage: $0 FOLDER [--dry-run]" >&2; exit 2; }
mkdir -p "$1" && logs=$(cd "$1" && pwd) && cd "$(dirname "$0")/.." || exit 2
dry=${2:-}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export PYTHONPATH=$site MIXPREC_CUDA=ON
failed=0
: >"$logs/summary.txt"

step() { # NAME SECONDS COMMAND...
  local start=$SECONDS status=0
  timeout --kill-after=2 "$2${dry:+0}" "${@:3}" >"$logs/$1.log" 2>&1 || { status=$?; failed=1; }
  printf '%-10s exit %-3d %4d s  %s\n' "$1" $status $((SECONDS - start)) "$(tail -n 1 "$logs/$1.log" | cut -c1-90)" |
    tee -a "$logs/summary.txt"
  return $status
}

sanitize() { # TOOL SECONDS TESTS
  local sanitizer=(compute-sanitizer --tool "$1" --error-exitcode 1 --kernel-name kns=mixprec)
  [[ -z $dry ]] || sanitizer=()
  step "$1" "$2" "${sanitizer[@]}" "${tests[@]}" -k "not torch and not cupy and not through and ($3)"
}

tests=(python3 -m pytest -q -p no:cacheprovider -m "gpu${dry:+ and not hardware}" --require-gpu --tb=short)
bench=(python3 bench/run.py --device cuda --every-plan --rounds 5 --json "$logs/bench.json" ${dry:+--tiny --no-cublas})
[[ $dry ]] || step machine 5 nvidia-smi

step build 115 python3 -m pip install --verbose --no-build-isolation --no-index --no-deps --target "$site" . || exit 1
step tests 130 "${tests[@]}" --maxfail 30 -n "$([[ $dry ]] && echo 2 || echo 8)"
step bench 220 "${bench[@]}"
gemms="(main_loop and ragged) or test_groups"
training="test_steps_give or add_in_pairs"
sanitize memcheck 60 "$gemms or (addend and fp16) or alignment or test_shapes or test_dequantize or test_amax or views_match or $training"
sanitize racecheck 45 "test_groups or (columns_add and bf16) or (types_and_roundings and bf16 and nearest)"
sanitize synccheck 25 "$gemms or (types_and_roundings and bf16 and nearest)"
exit $failed
