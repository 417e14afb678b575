#!/usr/bin/env bash
# Builds mixprec offline for the GPU at hand, then checks, tests, tunes and measures it, in stages of under 10 minutes.
# The limits are sized for an H100 and 16 cores. docs/reference/benchmarks.md says what each stage does and needs.
# shellcheck disable=SC2329  # The stages are called by name.
set -uo pipefail
usage() {
  echo "usage: $0 FOLDER [first] [tests] [sanitize] [tune] [measure] [--seconds N] [--no-build] [--dry-run]" >&2
  exit 2
}
[[ ${1:--} != -* ]] || usage
folder=$1 stages=() build=yes dry='' stage_seconds=560
while shift && (($#)); do
  case $1 in
    first | tests | sanitize | tune | measure) stages+=("$1") ;;
    --seconds) stage_seconds=${2:-} && shift ;;
    --no-build) build= ;;
    --dry-run) dry=yes ;;
    *) usage ;;
  esac
done
[[ $stage_seconds =~ ^[1-9][0-9]{0,5}$ ]] || usage
((${#stages[@]})) || stages=(first tests sanitize tune measure)
mkdir -p "$folder" && logs=$(cd "$folder" && pwd) && cd "$(dirname "$0")/.." || exit 2
work=$PWD/build/gpu_report
failed=0
MIXPREC_COMMIT=${MIXPREC_COMMIT:-$(git describe --always --dirty --abbrev=12 2>/dev/null)}
export MIXPREC_COMMIT PYTHONUNBUFFERED=1

say() { tee -a "$logs/summary.txt"; }
row() { printf '%-9s %-10s %-8s %4d s  %s\n' "$stage" "$1" "$2" "$3" "$4" | say; }

# The seconds that the stage has left, less those kept for later steps.
left() { echo $((deadline - SECONDS - $1 > 1 ? deadline - SECONDS - $1 : 1)); }
within() { echo $(($1 < $(left 0) ? $1 : $(left 0))); }

# A step is stopped with SIGINT, after which pytest and mixprec still report what they have.
running='' stopped='' output=''
trap 'stopped=yes; [[ -z $running ]] || kill -INT "$running"' INT TERM HUP

# The command's output joins the stage's log, but for its standard output if `output` names a file for that.
attempt() { # NAME SECONDS COMMAND...
  local status
  printf '\n==== %s: %s\n' "$1" "${*:3}" >>"$log"
  first_line=$(($(wc -l <"$log") + 1))
  set -m  # Without job control, a command in the background would ignore SIGINT.
  timeout --signal=INT --kill-after=10 "$(within "$2")" "${@:3}" </dev/null >>"${output:-$log}" 2>>"$log" &
  running=$!
  set +m
  wait $running
  status=$?
  [[ -z $stopped ]] || { wait $running; status=124; }
  running=
  return $status
}
logged() { tail -n "+$first_line" "$log"; }
last_line() { logged | tail -n 1 | cut -c1-100; }

step() { # NAME SECONDS COMMAND...
  local start=$SECONDS status=0
  attempt "$@" || { status=$? failed=1; }
  local outcome="exit $status"
  ((status != 124 && status != 137)) || outcome="cut off"
  row "$1" "$outcome" $((SECONDS - start)) "$(last_line)"
  # pytest names each failure as it happens, so the names are here however the step ended.
  logged | sed -nE 's/^\[gw[0-9]+\] \[ *[0-9]+%\] (FAILED|ERROR) /    \1 /p' | say
  [[ -z $stopped ]] || exit 1
  return $status
}

# A tool that is absent, or that this GPU refuses, is no fault of mixprec's.
works() { # NAME COMMAND...
  local start=$SECONDS
  attempt "$1" 45 "${@:2}" && return
  [[ -z $stopped ]] || exit 1
  row "$1" "SKIPPED" $((SECONDS - start)) "it does not work here: $(last_line)"
  return 1
}

# It starts no case in its last 15 seconds, so that it can finish and print its tables.
bench() { # NAME SECONDS ARGUMENT...
  local limit
  limit=$(within "$2")
  step "$1" "$limit" python3 -m mixprec bench --device cuda "${@:3}" \
    --seconds $((limit > 16 ? limit - 15 : 1)) ${dry:+--tiny}
}
without_progress() { logged | grep -v '^\[[0-9]*/[0-9]*\] ' | say; }

pytest=(python3 -m pytest -v -p no:cacheprovider -p support.hang_limit -m gpu --require-gpu --tb=short ${dry:+--collect-only})
pytest_path() { echo "PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$PWD/tests"; }

stage_first() {
  # Five minutes from the start, unless the build was so slow that the steps would have no time.
  local end=$((started + 280 > SECONDS + 150 ? started + 280 : SECONDS + 150))
  ((deadline < end)) || deadline=$end
  rm -f "$logs/check.json" "$logs/quick.json"
  output=$logs/check.json step check "$(left 70)" python3 -m mixprec check --device cuda --json ${dry:+--quick}
  [[ ! -s $logs/check.json ]] || python3 - "$logs/check.json" <<'PYTHON' | say
import json, sys
from mixprec._cli.check import describe
print(*describe(json.load(open(sys.argv[1]))), "", sep="\n")
PYTHON
  bench ratios "$(left 0)" --save "$logs/quick.json"
  without_progress
}

stage_tests() {
  local run=(env "$(pytest_path)" "${pytest[@]}" -n 8 --maxfail 30)
  step gemms 120 "${run[@]}" --hang-seconds 60 tests/gemm/test_gemm_kernels.py
  step others "$(left 0)" "${run[@]}" --ignore tests/gemm/test_gemm_kernels.py
}

sanitize() { # TOOL TESTS FILE...
  local sanitizer=(compute-sanitizer --tool "$1" "${sanitizer_options[@]}")
  [[ -z $dry ]] || sanitizer=()
  step "$1" 170 env "$(pytest_path)" "${sanitizer[@]}" "${pytest[@]}" -n 4 --hang-seconds 90 \
    -k "not torch and not cupy and not through and ($2)" "${@:3}"
}

stage_sanitize() {
  sanitizer_options=(--target-processes all --error-exitcode 1 --report-api-errors no --kernel-name kns=mixprec)
  [[ $dry ]] || works sanitizer compute-sanitizer --error-exitcode 1 --report-api-errors no \
    python3 -c "import mixprec, numpy; mixprec.to_host(mixprec.to_device(numpy.zeros(1)))" || return
  local gemms="(main_loop and ragged) or test_groups" roundings="types_and_roundings and bf16 and nearest"
  local others="alignment or test_shapes or test_dequantize or test_amax or views_match or test_steps_give or add_in_pairs"
  local files=(tests/gemm/test_gemm_kernels.py tests/ops/test_{quantize,quantize_with_transpose}.py)
  sanitize memcheck "$gemms or (bias_and_c and fp16) or $others" "${files[@]}" \
    tests/ops/test_{cast,quantized,transfer,sums}.py tests/training/test_{adamw,delayed}.py
  sanitize racecheck "test_groups or (columns_add and bf16) or ($roundings)" "${files[@]}" tests/ops/test_sums.py
  sanitize synccheck "$gemms or ($roundings)" "${files[@]}"
}

stage_tune() {
  [[ -s $logs/quick.json ]] || bench ratios 75 --save "$logs/quick.json"
  local everything=(--all)
  [[ -z $dry ]] || everything=()
  bench plans "$(left 120)" --tune "${everything[@]}" --save "$logs/tune.json"
  without_progress
  local profiler=(ncu --target-processes all --clock-control none) section
  [[ $dry ]] || works ncu "${profiler[@]}" python3 -c "import cupy; cupy.arange(9).get()" || return
  for section in SpeedOfLight LaunchStats Occupancy ComputeWorkloadAnalysis MemoryWorkloadAnalysis WarpStateStats; do
    profiler+=(--section "$section")
  done
  profiler+=(--profile-from-start off)
  [[ -z $dry ]] || profiler=()
  step profile 110 "${profiler[@]}" python3 -m mixprec bench --profile --load "$logs/quick.json"
}

stage_measure() {
  rm -f "$logs/cuda.json"
  bench suite "$(left 20)" --all --save "$logs/cuda.json"
  logged | grep '^|' | say
  works matplotlib python3 -c "import matplotlib" &&
    output=/dev/null step chart 20 python3 -m mixprec bench --load "$logs/cuda.json" --plot "$logs/cuda.png"
}

for stage in "${stages[@]}"; do
  started=$SECONDS deadline=$((SECONDS + stage_seconds)) log=$logs/$stage.log
  : >"$log"
  [[ $dry ]] || works nvidia-smi nvidia-smi
  if [[ $build ]]; then
    export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH}
    step build "$(left 0)" env MIXPREC_CUDA=ON MIXPREC_CUDA_ARCH=native python3 -m pip install --no-build-isolation \
      --no-index --no-deps --upgrade -Cbuild-dir="$work/cmake" --target "$work/site" . || exit 1
    build=
  fi
  "stage_$stage"
done
exit $failed
