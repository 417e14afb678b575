#!/usr/bin/env bash
# Builds mixprec offline on a GPU machine, then tests, tunes and measures it, in three stages of under 10 minutes each.
# The limits are sized for an H100 and 16 cores. docs/benchmarks.md says what each stage does and needs.
set -uo pipefail
usage() { echo "usage: $0 FOLDER [check] [tune] [measure] [--no-build] [--dry-run]" >&2; exit 2; }
[[ ${1:--} != -* ]] || usage
stages=() build=yes dry=
for word in "${@:2}"; do
  case $word in
    check | tune | measure) stages+=("$word") ;;
    --no-build) build= ;;
    --dry-run) dry=yes ;;
    *) usage ;;
  esac
done
((${#stages[@]})) || stages=(check tune measure)
mkdir -p "$1" && logs=$(cd "$1" && pwd) && cd "$(dirname "$0")/.." || exit 2
readonly STAGE_SECONDS=570
work=$PWD/build/gpu_report
failed=0

# The seconds that the stage has left, less those kept for later steps.
left() { echo $((deadline - SECONDS - $1 > 1 ? deadline - SECONDS - $1 : 1)); }

step() { # NAME SECONDS COMMAND...
  local start=$SECONDS status=0 limit=$(($2 < $(left 0) ? $2 : $(left 0)))
  printf '\n==== %s: %s\n' "$1" "${*:3}" >>"$log"
  timeout --kill-after=2 $limit "${@:3}" >>"$log" 2>&1 || { status=$?; failed=1; }
  local outcome="exit $status"
  ((status != 124 && status != 137)) || outcome="cut off"
  printf '%-8s %-10s %-8s %4d s  %s\n' "$stage" "$1" "$outcome" $((SECONDS - start)) "$(tail -n 1 "$log" | cut -c1-90)" |
    tee -a "$logs/summary.txt"
  return $status
}

# It starts no case in its last 20 seconds, so that it can finish and print its tables.
bench() { # NAME SECONDS PROGRAM ARGUMENT...
  local limit=$(($2 < $(left 0) ? $2 : $(left 0)))
  step "$1" $limit python3 "${@:3}" --seconds $((limit > 21 ? limit - 20 : 1)) ${dry:+--tiny --rounds 1}
}

sanitize() { # TOOL SECONDS TESTS
  local sanitizer=(compute-sanitizer --tool "$1" --error-exitcode 1 --kernel-name kns=mixprec)
  [[ -z $dry ]] || sanitizer=()
  step "$1" "$2" "${sanitizer[@]}" "${tests[@]}" -k "not torch and not cupy and not through and ($3)"
}

tests=(python3 -m pytest -q -p no:cacheprovider -m gpu --require-gpu --tb=short ${dry:+--collect-only})
suite=(bench/run.py --device cuda ${dry:+--no-cublas})

check() {
  step emulate 90 "${tests[@]}" -n 8 --maxfail 30 tests/test_gemm_kernels.py
  step tests "$(left 130)" "${tests[@]}" -n 8 --maxfail 30 --ignore tests/test_gemm_kernels.py
  local gemms="(main_loop and ragged) or test_groups" roundings="types_and_roundings and bf16 and nearest"
  local others="alignment or test_shapes or test_dequantize or test_amax or views_match or test_steps_give or add_in_pairs"
  sanitize memcheck 60 "$gemms or (addend and fp16) or $others"
  sanitize racecheck 45 "test_groups or (columns_add and bf16) or ($roundings)"
  sanitize synccheck 25 "$gemms or ($roundings)"
}

tune() {
  mkdir -p "$work" && rm -f "$work/quick.json"
  bench quick 90 "${suite[@]}" --quick --json "$work/quick.json"
  bench sweep "$(left 100)" bench/sweep.py --json "$logs/sweep.json" ${dry:+--quick}
  local profiler=(ncu --profile-from-start off --clock-control none) section
  for section in SpeedOfLight LaunchStats Occupancy ComputeWorkloadAnalysis MemoryWorkloadAnalysis WarpStateStats; do
    profiler+=(--section $section)
  done
  [[ -z $dry ]] || profiler=()
  step profile 100 "${profiler[@]}" python3 bench/worst.py "$work/quick.json"
}

measure() {
  step host 30 python3 bench/host_time.py --json "$logs/host_time.json"
  bench suite "$(left 15)" "${suite[@]}" --json "$logs/cuda.json"
  step chart 15 python3 bench/chart.py "$logs/cuda.json" "$logs/cuda.png"
}

for stage in "${stages[@]}"; do
  deadline=$((SECONDS + STAGE_SECONDS)) log=$logs/$stage.log
  : >"$log"
  [[ $dry ]] || step machine 10 nvidia-smi
  if [[ $build ]]; then
    export PYTHONPATH=$work/site MIXPREC_CUDA=ON
    step build 360 python3 -m pip install --no-build-isolation --no-index --no-deps --upgrade \
      -Cbuild-dir="$work/cmake" --target "$work/site" . || exit 1
    build=
  fi
  $stage
done
exit $failed
